"""Runs the recipes of docs/own-training.md, from the page's text, together in one small run."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import resnets
from resnets import build
from resnets.config import identity
from resnets.config.resolver import resolve
from resnets.config.schema import get_assigned_settings
from resnets.data.augmentation import Augmentation
from resnets.data.order import get_example_indices
from resnets.errors import ConfigError
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.training import checkpoint_state, freezing
from resnets.training.callbacks import run_callbacks
from resnets.training.metrics import Metrics, TrainMetrics, compute_metrics
from resnets.training.train_step import TrainState
from resnets.training.trainer import make_seed_keys
from tests.support import (
    ROOT,
    assert_same_run,
    assert_trees_close,
    copy_rewound_run,
    make_random_variables,
    make_tiny_config,
)

STEPS = 60
SMALL = {
    "model.stages": (3,),
    "model.channels": (3,),
    "data.pad": 0,
    "train.steps": STEPS,
    "train.log_every": 1,
    "train.eval_every": 30,
    "train.keep_steps": (1, 2, 3, 30),
    "train.label_smoothing": 0.1,
    "train.freeze": ("stem", "stage1/unit3/conv1"),
}


def execute_recipes():
    """Returns the names that the page's Python code defines."""
    namespace = {}
    page = (ROOT / "docs" / "own-training.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    return namespace


@pytest.fixture(scope="module")
def config():
    config = execute_recipes()["config"]
    config.update_from_flattened_dict(SMALL)
    config.train.callbacks = functools.partial(*config.train.callbacks, image_count=2)
    config.data.augment = functools.partial(config.data.augment, alpha=2.0)  # Strong mixing.
    return config


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    """The one run of a study, whose row has every setting of the recipes."""
    directory = tmp_path_factory.mktemp("study")
    row = resnets.Row("recipes", {name: config[name] for name in get_assigned_settings(config)})
    resnets.study(resnets.Study("quickstart", [row], seeds=1), directory)
    (path,) = directory.glob("*/seed0")
    return path


@pytest.fixture(scope="module")
def initial(run, config):
    return resnets.load(run, config, step=0)


def restore(run, step):
    return Checkpoints(run / "checkpoints").restore(step)


def test_the_first_step_follows_the_recipes_equations(run, config, initial):
    examples = resnets.load_data(config).train
    batch = examples[get_example_indices(0, len(examples), 0, 64)]
    key = jax.random.fold_in(jax.random.fold_in(make_seed_keys(0)[1], 0), 3)
    inputs = initial.preprocess(batch.images), jax.nn.one_hot(batch.labels, 10)
    images, targets = jax.device_get(jax.jit(config.data.augment)(key, *inputs))
    assert (targets.max(1) < 0.9).any()

    def compute_focal_loss(params):
        logits, updated = initial.model.apply(
            initial.variables | {"params": params},
            images,
            train=True,
            frozen_blocks=("stem",),
            mutable=["batch_stats", "metrics"],
        )
        p = jax.nn.softmax(logits)
        loss = -((0.9 * targets + 0.01) * (1 - p) ** 2 * jnp.log(p)).sum(1).mean()
        return loss, (p, updated["metrics"]["stage1"])

    params = jax.device_get(initial.variables["params"])
    (loss, (p, sown)), grads = jax.jit(jax.value_and_grad(compute_focal_loss, has_aux=True))(params)
    p, grads = np.array(p), jax.tree.map(np.array, grads)
    powers = np.hstack([sown[units]["shortcut"]["branch_power"][0] for units in ("first", "rest")])
    expected = {
        "learning_rate": 0.01 / 50,
        "train_objective": float(loss),
        "train_loss": -(targets * np.log(p)).sum(1).mean(),
        "train_error": 100 * (1 - targets[np.arange(64), p.argmax(1)].mean()),
        "train_brier": ((p - targets) ** 2).sum(1).mean(),
        "branch_power": powers.mean(),
    }
    row = read_rows(run)[1]
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert row["branch_power_by_site"] == pytest.approx(powers, rel=1e-4)

    # Adam's first moment is a tenth of the gradient, which is zero where the weights are frozen.
    grads["stem"] = jax.tree.map(np.zeros_like, grads["stem"])
    grads["stage1"]["rest"]["conv1"]["kernel"][1] = 0
    arrays = [array for _, array in sorted(restore(run, 1)["optimizer"].items())]
    leaves = jax.tree.leaves(grads)
    assert_trees_close([10 * mu for mu in arrays[1 : 1 + len(leaves)]], leaves, 1e-4)


def test_the_recipes_train_and_leave_frozen_variables_bit_identical(run, initial):
    rows, first, last = read_rows(run), initial.variables, restore(run, STEPS)
    objectives = [row["train_objective"] for row in rows[1:]]
    assert np.mean(objectives[-10:]) < np.mean(objectives[:10]) - 0.05
    for name in "params", "batch_stats":
        assert_trees_close(last[name]["stem"], first[name]["stem"])
        assert_trees_close(last["ema"][name]["stem"], first[name]["stem"])
    before, after = (v["params"]["stage1"]["rest"]["conv1"]["kernel"] for v in (first, last))
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [False, True]
    assert last["batch_stats"]["stage1"]["rest"]["norm1"]["mean"].all()


def test_the_average_weights_each_step_by_its_age(run):
    steps = [{n: restore(run, step)[n] for n in ("params", "batch_stats")} for step in (1, 2, 3)]
    shares = [0.99**2, 0.99, 1]
    expected = jax.tree.map(lambda *arrays: np.average(arrays, 0, shares), *steps)
    assert_trees_close(restore(run, 3)["ema"], expected, 1e-6)


def test_the_logged_eigenvalue_is_that_of_the_dense_hessian(run, config, initial):
    batch = resnets.load_data(config).train[:2]
    inputs, unravel = initial.preprocess(batch.images), ravel_pytree(initial.variables["params"])[1]

    def compute_loss(weights):
        variables = initial.variables | {"params": unravel(weights)}
        logits = initial.model.apply(variables, inputs, batch_statistics=True)
        return -jax.nn.log_softmax(logits)[np.arange(2), batch.labels].mean()

    @jax.jit
    def compute_hessian(params):
        return jax.hessian(compute_loss)(ravel_pytree(params)[0])

    logged = {r["step"]: r["top_eigenvalue"] for r in read_rows(run) if "top_eigenvalue" in r}
    assert list(logged) == [0, 30, STEPS]
    for step, params in (0, initial.variables["params"]), (STEPS, restore(run, STEPS)["params"]):
        assert logged[step] == pytest.approx(np.linalg.eigvalsh(compute_hessian(params))[-1], 1e-3)


def test_the_run_resumes_bit_for_bit(run, config, tmp_path):
    resnets.train(config, copy_rewound_run(run, tmp_path / "run", 30))
    assert_same_run(tmp_path / "run", run)


def test_the_run_is_evaluated_and_reported_without_its_training_functions(run, config, cli):
    result = json.loads((run / "result.json").read_text())
    assert result["top_eigenvalue"] == read_rows(run)[-1]["top_eigenvalue"]
    shortcut_only = make_tiny_config(model__shortcut=config.model.shortcut)
    scores = resnets.evaluate(run, config=shortcut_only)
    assert "test_brier" not in scores
    for name in "test_loss", "test_error", "ema_test_loss", "ema_test_error":
        assert scores[name] == pytest.approx(result[name], rel=1e-6)

    test = resnets.load_data(config).test[:]
    p = np.array(jax.nn.softmax(resnets.load(run, shortcut_only, ema=True)(test.images)))
    brier = ((p - np.eye(10)[test.labels]) ** 2).sum(1).mean()
    assert result["ema_test_brier"] == pytest.approx(brier, rel=1e-5)
    assert result["ema_test_brier"] != result["test_brier"]
    status, output, _ = cli("report", run.parents[1])
    assert status == 0
    assert f"{result['test_error']:.2f}" in output


def test_a_checkpoint_serves_a_branch_with_other_averages(tmp_path):
    params = {"head": {"bias": np.float32([1, 2])}}
    state = TrainState(np.int32(7), params, {}, (np.float32(3),))
    batch = compute_metrics(jnp.eye(2), jnp.arange(2))
    batch = batch._replace(extra={"old": batch.loss}, sown={"a/b.c": jnp.ones(2)})
    stored = Metrics.empty(batch.extra, batch.sown).accumulate(batch)
    packed = checkpoint_state.pack_checkpoint(state, TrainMetrics(stored, stored))
    Checkpoints(tmp_path).save(7, packed)
    requested = stored._replace(extra={"new": stored.loss})
    shapes = state._replace(ema=state.variables), TrainMetrics(requested, requested)
    state, metrics = checkpoint_state.unpack_checkpoint(Checkpoints(tmp_path).restore(7), shapes)
    assert_trees_close(state.ema["params"], params)
    assert metrics.since_log.report("train") == {
        name: value for name, value in stored.report("train").items() if name != "train_old"
    }
    assert metrics.since_log.extra["new"].count == 0


@pytest.mark.parametrize("shape", [(6, 6), (4, 9), (9, 4)])
def test_cutout_is_centred_on_any_pixel_of_an_image(shape):
    transform = jax.jit(Augmentation(cutout=1).transform_for_training)
    is_cut = np.array(transform(jax.random.key(0), np.ones((500, *shape, 1)))) == 0
    assert (is_cut.sum((1, 2, 3)) == 1).all()
    assert is_cut.any(0).all()


def test_one_hot_targets_score_like_their_labels():
    logits = np.random.default_rng(0).integers(3, size=(200, 7)).astype(np.float32)  # With ties.
    logits[0], labels = np.nan, np.arange(200) % 7
    soft, hard = (jax.jit(compute_metrics)(logits, t) for t in (np.eye(7)[labels], labels))
    np.testing.assert_allclose(soft[:3], hard[:3], rtol=1e-6)


@pytest.mark.parametrize(
    ("setting", "make_part"),
    [
        ("train.loss", lambda c: lambda logits, targets: c * (logits * targets).sum(1)),
        ("train.metrics", lambda c: {"margin": lambda logits, targets: logits.max(1) > c}),
        ("train.schedule", lambda c: optax.piecewise_constant_schedule(0.1, {700 + c: 0.1})),
        ("data.augment", lambda c: lambda key, images, targets: (c * images, targets)),
    ],
)
def test_a_function_is_identified_by_what_it_computes(setting, make_part):
    hashes = [compute_hash({setting: make_part(constant)}) for constant in (2, 2, 3)]
    assert hashes[0] == hashes[1]
    assert len({*hashes, compute_hash({})}) == 3


def compute_hash(overrides):
    settings = identity.serialize_settings(resolve(resnets.load_config("quickstart", overrides)))
    return identity.compute_hash(identity.build_identity(settings, None, None))


def test_callbacks_and_the_spelling_of_frozen_names_are_not_in_the_identity():
    assert compute_hash({"train.callbacks": lambda trained, row: None}) == compute_hash({})
    spellings = "stem,stage1", "('stage1', 'stem')", ["stem", "stage1", "stem"]
    (digest,) = {compute_hash({"train.freeze": names}) for names in spellings}
    assert len({digest, compute_hash({"train.ema": 0.9}), compute_hash({})}) == 3


def scale_by_numpy(key, images, targets):
    return np.random.default_rng().random() * images, targets


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("train.loss", "focal", r"must be a function \(logits, targets\)"),
        ("train.loss", lambda logits: logits, r"1 positional.*\(logits, targets\)"),
        ("train.loss", lambda x, y: (x * y).sum(), r"shape \(\), expected \(64,\).*\(logits, t"),
        ("train.loss", lambda x, y: x.argmax(1), "dtype int32"),
        ("train.loss", lambda x, y: None, "is a NoneType"),
        ("train.metrics", {"gap": lambda x, y: x - y}, r"gap has shape \(64, 10\)"),
        ("train.metrics", [lambda x, y: x[:, 0]], "'<lambda>'.*dict"),
        ("train.metrics", {"error": lambda x, y: x[:, 0]}, "'error'"),
        ("train.metrics", ("brier",), r"must be a function \(logits, targets\)"),
        ("train.schedule", lambda step: 1 if step else 0, r"own_training.py, line.*\(step\)"),
        ("train.schedule", lambda step: jnp.ones(2), r"shape \(2,\), expected \(\)"),
        ("data.augment", lambda key, x, y: x, r"not a pair.*\(key, images, targets\)"),
        ("data.augment", lambda key, x, y: (x, y.argmax(1)), r"targets has shape \(64,\)"),
        ("data.augment", scale_by_numpy, "different each time"),
        ("train.callbacks", [lambda row: None], r"must be a function \(trained, row\)"),
        ("train.freeze", "stage4", "'stage4' matches no parameter.*stem"),
        ("train.freeze", "*", "no parameter to train"),
    ],
)
def test_a_wrong_part_is_refused_before_data_is_loaded(setting, value, message, monkeypatch):
    monkeypatch.setattr(build, "open_dataset", lambda _: pytest.fail("The data was loaded."))
    with pytest.raises(ConfigError, match=f"{setting}.*{message}"):
        resnets.train(make_tiny_config(**{setting: value}, model__depth=8))


@pytest.mark.parametrize("name", ["train.learning_rate", "train.warmup_steps"])
def test_a_schedule_replaces_a_recipes_rate_and_refuses_an_assigned_one(name):
    config = resnets.load_config("cifar_preact", {"train.schedule": lambda step: 0.5})
    assert resolve(config)[name] is None
    config.update_from_flattened_dict({name: 1})
    with pytest.raises(ConfigError, match=f"{name}=1.* no effect"):
        resolve(config)


def test_callbacks_see_earlier_scalars_and_cannot_change_the_row(initial):
    def count_steps(trained, row):
        return row.pop("step") + 1

    row, callbacks = (
        {"step": 4},
        (count_steps, lambda _, r: {"twice": jnp.int32(2 * r["count_steps"])}),
    )
    assert run_callbacks(callbacks, initial, row) == {"count_steps": 5, "twice": 10}
    assert row == {"step": 4}


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda trained, row: {"norms": np.ones(3)}, "dict of scalars, but norms is array"),
        (lambda trained, row: "0.5", "dict of scalars"),
        (lambda trained, row: {"train_loss": 0}, "cannot log 'train_loss'"),
        (lambda trained, row: {"test_brier": 0}, "cannot log 'test_brier'"),
        (lambda trained, row: row["loss"], r"step 0 \(.*own_training.py, line \d+\): KeyError"),
    ],
)
def test_a_wrong_callback_is_named(callback, message, initial):
    with pytest.raises(ConfigError, match=f"train.callbacks: <lambda>.*{message}"):
        run_callbacks((callback,), initial, {"step": 0, "test_brier": 1.0})


@pytest.mark.parametrize(
    ("patterns", "description"),
    [
        (
            ("bn_statistics",),
            "0 parameters, and BN's statistics in head, stage1, stage2, stage3, stem",
        ),
        (("stage1/unit2",), "304 parameters, and BN's statistics in no block"),
        (("stage1/unit?", "head/norm"), "632 parameters, and BN's statistics in head, stage1"),
        (("*/dense/bias", "stem"), "54 parameters, and BN's statistics in stem"),
    ],
)
def test_frozen_names_select_units_layers_and_statistics(patterns, description):
    variables = make_random_variables(resnets.build_model(make_tiny_config()))
    assert freezing.describe_frozen(patterns, variables) == f"Frozen: {description}"
