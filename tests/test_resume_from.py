"""Runs that start from another run: train.resume_from, --config=RUN and step 0."""

import json
import shlex
import shutil
from datetime import UTC, datetime, timedelta

import jax
import optax
import pytest
from flax import linen as nn

import resnets
from resnets.config import identity
from resnets.config.resolver import resolve
from resnets.errors import ConfigError, RunError
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.training.trainer import make_seed_keys
from tests.run_fixtures import ONE_UNIT
from tests.support import (
    IMAGES,
    assert_same_run,
    assert_trees_close,
    copy_rewound_run,
    load_last_checkpoint,
    make_tiny_config,
    make_tiny_flags,
    read_file_tree,
)

# The learning rate drops at steps 15 and 22 of 30. Step 10 is inside a log window and the last
# epoch, so its checkpoint has partial sums of both.
RECIPE = {
    **ONE_UNIT,
    "train__schedule": "piecewise",
    "train__keep_steps": (10,),
    "train__eval_every": 12,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    resnets.train(make_tiny_config(**RECIPE, seed=3), path := tmp_path_factory.mktemp("original"))
    return path


@pytest.fixture
def parent(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my parent")


@pytest.fixture(scope="module")
def extension(original, tmp_path_factory):
    config = make_tiny_config(**RECIPE, train__resume_from=original, train__steps=48)
    resnets.train(config, path := tmp_path_factory.mktemp("extension"))
    return path


def read_record(run):
    return RunDirectory(run).read_record()


def test_unchanged_branch_is_bit_identical_and_leaves_its_parent_untouched(parent, tmp_path, cli):
    before, branch = read_file_tree(parent), tmp_path / "branch"
    # The command has no seed, which therefore is the parent's.
    flags = *make_tiny_flags(**RECIPE, train__resume_from=f"{parent}@10"), f"--workdir={branch}"
    status, out, err = cli(*flags)
    assert (status, err) == (0, "")
    assert f"Continuing {parent} from step 10" in out
    assert_same_run(branch, parent)
    assert read_file_tree(parent) == before
    assert "already finished" in cli(*flags)[1]

    record = read_record(branch)
    assert shlex.split(record.command) == ["resnets", *flags]
    assert abs(datetime.now(UTC) - datetime.fromisoformat(record.date)) < timedelta(hours=1)
    seconds = [RunDirectory(run).read_elapsed_seconds(10) for run in (branch, parent)]
    assert seconds[0] == seconds[1] is not None


def test_extension_equals_an_unbroken_run_whose_rate_drops_at_the_same_steps(
    original, extension, tmp_path
):
    config = make_tiny_config(**RECIPE, seed=3, train__steps=48)
    config.train.milestones = 15 / 48, 22 / 48
    resnets.train(config, tmp_path)
    actual, expected = load_last_checkpoint(extension), load_last_checkpoint(tmp_path)
    # The last epoch begins before step 30, and the extension has summed its own steps only.
    assert actual.pop("last_epoch")["examples"] == 18 * 64
    del expected["last_epoch"]
    assert_trees_close(actual, expected)
    history, inherited = read_rows(extension), read_rows(original)
    assert history[: len(inherited)] == inherited
    assert [row["learning_rate"] for row in history[len(inherited) :]] == 5 * [0.001]


def test_extension_resumes_without_its_parent(parent, extension, tmp_path):
    overrides = {"train.resume_from": parent, "train.steps": 48}
    resnets.train(resnets.load_config(parent, overrides), child := tmp_path / "child")
    copy_rewound_run(child, rewound := tmp_path / "rewound", 30)
    initial = resnets.load(parent, step=0).variables
    shutil.rmtree(parent)
    resnets.train(rewound, rewound)
    assert_same_run(rewound, extension)
    assert_trees_close(resnets.load(rewound, step=0).variables, initial)


def test_only_passed_and_unchanged_milestones_keep_their_steps(original, extension):
    def resolve_drop_steps(source, **overrides):
        config = make_tiny_config(
            **RECIPE, train__resume_from=source, train__steps=120, **overrides
        )
        config = resolve(config)
        assert resolve(config).train == config.train
        return [round(120 * fraction) for fraction in config.train.milestones]

    assert resolve_drop_steps(original) == resolve_drop_steps(extension) == [15, 22]
    assert resolve_drop_steps(f"{original}@15") == [60, 90]
    assert resolve_drop_steps(f"{original}@16") == [15, 90]
    assert resolve_drop_steps(original, train__milestones=(0.9,)) == [108]
    # The stored milestones of an extension were rescaled for its own length.
    longer = resolve(resnets.load_config(extension, {"train.steps": 120}))
    assert (longer.seed, longer.train.milestones) == (3, (15 / 120, 22 / 120))
    assert identity.format_setting_value(list(longer.train.milestones)) == "[0.125, 0.183333]"


def test_seeds_that_were_extended_alike_share_an_identity(extension, tmp_path):
    def extend_seed(name, **overrides):
        resnets.train(make_tiny_config(**RECIPE, **overrides), tmp_path / name)
        config = make_tiny_config(**RECIPE, train__resume_from=tmp_path / name, train__steps=48)
        return read_record(resnets.train(config, tmp_path / f"{name} extended")["workdir"])

    expected, alike = read_record(extension), extend_seed("seed 4", seed=4)
    assert alike.identity != expected.identity
    assert alike.seedless_identity == expected.seedless_identity
    unlike = RunRecord(**vars(alike) | {"parent": alike.parent | {"experiment": "another"}})
    assert unlike.seedless_identity != expected.seedless_identity
    assert alike.parent["experiment"] in identity.compute_hash(
        read_record(tmp_path / "seed 4").seedless_identity
    )


@pytest.mark.parametrize(
    ("suffix", "overrides", "message"),
    [
        ("", {}, "is at step 30, and train.steps=30 counts from step 0"),
        ("@11", {}, r"has no step 11. It has \[10, 30\]"),
        ("@0", {}, "is the start of that run"),
        ("@last", {}, "is not a run directory"),
        ("@10", {"model__activation": "elu"}, "model.activation: stored relu, requested elu"),
        ("@10", {"train__optimizer": "caffe_sgd"}, "train.optimizer: stored sgd"),
        ("@10", {"train__batch_size": 32}, "train.batch_size: stored 64, requested 32"),
        ("@10", {"data__validation": True}, "data.validation: stored False"),
        ("@10", {"train__init_from": "resnet20"}, "are both set"),
    ],
)
def test_impossible_continuation_creates_nothing(suffix, overrides, message, original, tmp_path):
    config = make_tiny_config(**RECIPE, **overrides, train__resume_from=f"{original}{suffix}")
    with pytest.raises(resnets.ResnetsError, match=message):
        resnets.train(config, tmp_path / "child")
    assert not (tmp_path / "child").exists()


def test_parent_is_refused_as_the_workdir(parent):
    before = read_file_tree(parent)
    with pytest.raises(RunError, match="holds a different experiment"):
        resnets.train(resnets.load_config(parent, {"train.resume_from": f"{parent}@10"}), parent)
    assert read_file_tree(parent) == before


def test_run_without_optimizer_state_does_everything_but_continue(parent, original, tmp_path):
    checkpoint = load_last_checkpoint(parent)
    shutil.rmtree(parent / "checkpoints")
    (parent / "initial_weights.npz").unlink()
    weights = {name: checkpoint[name] for name in ("params", "batch_stats")}
    Checkpoints(parent / "checkpoints").save(30, weights)
    result = json.loads((parent / "result.json").read_text())
    assert resnets.evaluate(parent)["test_loss"] == result["test_loss"]
    assert_trees_close(*(resnets.load(run, step=0).variables for run in (parent, original)), 1e-6)
    with pytest.raises(ConfigError, match="my parent has no optimiser state .* train.init_from"):
        resnets.train(resnets.load_config(parent, {"train.resume_from": parent}), tmp_path / "a")

    resnets.train(resnets.load_config(parent, {"train.init_from": parent}), child := tmp_path / "b")
    assert_trees_close(resnets.load(child, step=0).variables, weights)
    moved = parent.rename(tmp_path / "moved")
    assert_trees_close(resnets.load(child, step=0).variables, weights)
    (child / "initial_weights.npz").write_bytes(b"damaged")  # It is recomputed, as for 0.5.0.
    with pytest.raises(RunError, match="its parent cannot be loaded"):
        resnets.load(child, step=0)
    moved.rename(parent)
    assert_trees_close(resnets.load(child, step=0).variables, weights)
    shutil.rmtree(parent / "checkpoints")
    Checkpoints(parent / "checkpoints").save(30, jax.tree.map(lambda a: a + 1, weights))
    with pytest.raises(RunError, match="have changed"):
        resnets.load(child, step=0)


def test_step_0_has_the_weights_of_the_seed(original):
    initial = resnets.load(original, step=0)
    assert (initial.step, initial.history) == (0, [])
    expected = initial.model.initial_variables(make_seed_keys(3)[0])
    assert_trees_close(initial.variables, expected, 1e-6)


def test_run_as_a_config_gives_the_same_experiment(original, extension, cli):
    for run in original, extension:
        for source in run, run / "config.json":
            assert "already finished" in cli(f"--config={source}", f"--workdir={run}")[1]
    config = resolve(resnets.load_config(original, {"train.epochs": 2, "train.schedule": "cosine"}))
    assert (config.seed, config.train.steps, config.train.milestones) == (3, 45, None)
    config = resolve(resnets.load_config(extension, {"train.init_from": original}))
    assert (config.train.init_from, config.train.resume_from) == (str(original), None)
    assert resnets.summary("resnet20")["parameters"] == 269_722


class HalfShortcut(resnets.Shortcut):
    def __call__(self, skip, branch, unit):
        return 0.5 * skip + branch


@pytest.mark.parametrize(
    ("name", "part"), [("model.shortcut", HalfShortcut()), ("train.optimizer", optax.adam)]
)
def test_run_as_a_config_needs_its_user_defined_parts(name, part, original, tmp_path):
    run, config = RunDirectory(tmp_path / "run"), resnets.load_config(original, {name: part})
    settings = identity.serialize_settings(resolve(config))
    with run.claim(RunRecord(settings, "data", "float32", tuple("0123456789")), "cpu"):
        pass
    with pytest.raises(ConfigError, match=f"uses your own {name}"):
        resnets.train(run.path, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    assert resolve(resnets.load_config(run.path, {name: part})) == resolve(config)


class GatedBranch(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        gain = self.param("gain", nn.initializers.ones, ())
        return gain * unit.conv(x, unit.features, 3, stride=unit.stride)


def test_run_with_user_defined_parts_branches_and_loads_with_its_networks_parts_only(tmp_path):
    network = {"model.branch": GatedBranch(), "model.norm": "group", "model.stages": (2,)}
    network |= {"model.channels": (4,), "train.steps": 8, "train.log_every": 3, "train.ema": 0.5}
    training = {
        "model.init": nn.initializers.normal(0.1),
        "train.loss": lambda logits, targets: ((logits - targets) ** 2).mean(-1),
        "train.metrics": {"peak": lambda logits, targets: logits.max(-1)},
        "train.schedule": lambda step: 0.1 / (1 + step),
        "data.augment": lambda key, images, targets: (images[::-1], targets[::-1]),
        "train.callbacks": (lambda trained, row: {"size": trained.step + 0.5},),
        "train.keep_steps": (4,),
    }
    parent, branch = tmp_path / "parent", tmp_path / "branch"
    result = resnets.train(config := resnets.load_config("quickstart", network | training), parent)
    config.train.resume_from = f"{parent}@4"
    resnets.train(config, branch)
    assert_same_run(branch, parent)

    with pytest.raises(RunError, match="uses your own model.branch, GatedBranch"):
        resnets.load(branch)
    parts = resnets.load_config("quickstart", network)
    trained, initial = resnets.load(branch, parts), resnets.load(branch, parts, step=0)
    assert initial.layer_variables["stage1/unit2/gain"] == 1
    scores = resnets.evaluate(trained)
    assert [scores[f"{prefix}test_loss"] for prefix in ("", "ema_")] == [
        result["test_loss"],
        result["ema_test_loss"],
    ]
    edited = trained.replace(layer_variables={"stage1/unit2/gain": 2.0})
    saved = resnets.load(edited.save(tmp_path / "saved"), parts)
    names = ["stage1/unit1", "stage1/unit2/conv1", "stage1/unit2"]
    x, convolved, y = saved.features(IMAGES, names).values()
    assert_trees_close(y, x + 2 * convolved, 1e-5)
