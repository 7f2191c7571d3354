"""User-defined shortcuts, orderings, activations and optimisers, from docs/own-ideas.md."""

import json
import re

import jax
import numpy as np
import pytest
from flax import linen as nn

import resnets
from resnets.errors import ConfigError, RunError
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory
from tests.support import (
    IMAGES,
    ROOT,
    TINY,
    assert_same_run,
    copy_rewound_run,
    make_random_images,
    make_random_model,
    make_random_variables,
    make_tiny_config,
    make_tiny_flags,
    read_file_tree,
    start_command,
    wait_for_success,
)

GUIDE = (ROOT / "docs" / "own-ideas.md").read_text()
IDEAS, _, OTHER_PARTS, *_ = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
SETTINGS = {"model.depth": None, "model.stages": (3,), "train.checkpoint_every": 13}
FLAGS = make_tiny_flags(**SETTINGS)[1:]


def execute_cells(*sources):
    """Executes code without a source file, as a notebook does."""
    namespace = {"__name__": "__main__"}
    for source in sources:
        exec(source, namespace)
    return namespace


@pytest.fixture(scope="module")
def ideas(tmp_path_factory):
    """Returns the guide's config file, and the result of training it."""
    directory = tmp_path_factory.mktemp("ideas")
    (directory / "ideas.py").write_text(IDEAS)
    config = resnets.load_config(directory / "ideas.py", TINY | SETTINGS)
    return directory / "ideas.py", resnets.train(config, directory / "run")


def test_a_fresh_process_evaluates_the_run(ideas):
    file, result = ideas
    output = wait_for_success(
        start_command("evaluate", result["workdir"], f"--config={file}", "--json")
    )
    assert json.loads(output)["test_loss"] == pytest.approx(result["test_loss"], rel=1e-6)


def test_a_run_resumes_exactly_after_a_change_of_comments_and_file_name(ideas, tmp_path, cli):
    original = ideas[0].parent / "run"
    run, file = copy_rewound_run(original, tmp_path / "run", 13), tmp_path / "renamed.py"
    file.write_text(IDEAS.replace("        if unit", "\n        # Huang et al.\n        if unit"))
    assert "Resuming at step 13" in cli(f"--config={file}", *FLAGS, f"--workdir={run}")[1]
    assert_same_run(run, original)


@pytest.mark.parametrize(
    ("old", "new"), [("(unit.index + 1)", "unit.index"), ("survival=0.8", "survival=0.7")]
)
def test_an_edited_unit_never_opens_the_old_run(old, new, ideas, tmp_path, cli):
    run, file = ideas[0].parent / "run", tmp_path / "ideas.py"
    file.write_text(IDEAS.replace(old, new))
    before = read_file_tree(run)
    for argv in [*FLAGS, f"--workdir={run}"], ["evaluate", run]:
        status, _, err = cli(*argv, f"--config={file}")
        assert status == 1
        assert "model.shortcut: stored StochasticDepth(last_survival=0.8) with digest" in err
    assert read_file_tree(run) == before


def test_a_missing_part_is_named(ideas):
    with pytest.raises(RunError, match="your own model.shortcut, StochasticDepth. Pass the config"):
        resnets.load(ideas[1]["workdir"])


def test_each_unit_has_an_independent_mask_and_a_survival_rate():
    class Recorded(execute_cells(IDEAS)["StochasticDepth"]):
        def __call__(self, skip, branch, unit):
            self.sow("intermediates", "factor", super().__call__(0.0, 1.0, unit))
            return skip

    model = resnets.build_model(make_tiny_config(model__depth=20, model__shortcut=Recorded()))
    variables, images = make_random_variables(model), make_random_images(2)

    def sample_factors(key, train):
        sown = model.apply(variables, images, train, rngs={"dropout": key}, mutable="intermediates")
        return jax.numpy.hstack(jax.tree.leaves(sown[1]))

    keys = jax.random.split(jax.random.key(0), 4000)
    masks = jax.jit(jax.vmap(lambda key: sample_factors(key, True)))(keys)
    survival = 1 - 0.5 * np.arange(1, 10) / 9
    np.testing.assert_allclose(
        jax.jit(lambda: sample_factors(keys[0], False))(), survival, rtol=1e-6
    )
    np.testing.assert_allclose(masks.mean(0), survival, atol=0.03)
    assert np.abs(np.corrcoef(masks.T) - np.eye(9)).max() < 0.06


def test_a_notebooks_parts_train_together_and_an_edit_starts_a_new_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make_config(ideas):
        namespace = execute_cells(ideas, OTHER_PARTS)
        small = {"model.stages": (2, 1), "model.width": 0.25, "data.pad": 0, "train.steps": 10}
        namespace["config"].update_from_flattened_dict(small)
        namespace["config"].model.shortcut = namespace["ReZero"]()
        return namespace["config"]

    result = resnets.train(make_config(IDEAS))
    trained = resnets.load(result["workdir"], make_config(IDEAS))
    units = [unit for n in (1, 2) for unit in trained.variables["params"][f"stage{n}"].values()]
    assert len(set(np.hstack([unit["shortcut"]["alpha"] for unit in units])) - {0}) == 3
    assert len(read_rows(tmp_path / result["workdir"])[-1]["activations"]["beta"]) == 5
    assert resnets.train(make_config(IDEAS)) == result
    edited = resnets.train(make_config(IDEAS.replace("initializers.zeros", "initializers.ones")))
    assert edited["workdir"] != result["workdir"]
    assert edited["test_loss"] != result["test_loss"]


def store_source_digest(run):
    """Rewrites the shortcut's record as release 0.4.0 stored it."""
    record = RunDirectory(run).read_record().settings["model.shortcut"]
    record = {"part": record["part"], "arguments": record["arguments"], "digest": "0" * 16}
    RunDirectory(run).update_settings({"model.shortcut": record})


def test_a_run_with_a_source_digest_resumes_in_its_default_directory(
    ideas, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    original = ideas[0].parent / "run"
    store_source_digest(run := copy_rewound_run(original, tmp_path / "runs" / "ideas-0123abcd", 13))
    assert resnets.load(run, ideas[0]).step == 13
    _, out, err = cli(f"--config={ideas[0]}", *FLAGS)
    assert "Resuming at step 13" in out
    assert "only names and arguments identify StochasticDepth" in err
    assert_same_run(run, original)
    assert RunDirectory(run).read_record() == RunDirectory(original).read_record()
    assert "ideas-0123abcd is already finished" in cli(f"--config={ideas[0]}", *FLAGS)[1]


def test_a_run_with_a_source_digest_rejects_a_part_with_another_loss(ideas, tmp_path, cli):
    store_source_digest(run := copy_rewound_run(ideas[0].parent / "run", tmp_path / "run", 30))
    (file := tmp_path / "ideas.py").write_text(IDEAS.replace("(unit.index + 1)", "unit.index"))
    status, _, err = cli(f"--config={file}", *FLAGS, f"--workdir={run}")
    assert status == 1
    assert "its test loss at step 30 was" in err
    assert "already" not in cli(f"--config={ideas[0]}", *FLAGS, f"--workdir={run}")[1]
    assert (run / "result.json").exists()


GLOBAL_FACTOR = """
import jax, resnets
K = 1.0
@jax.jit
def scale(x):
    return K * x
class Scaled(resnets.Shortcut):
    def __call__(self, skip, branch, unit):
        return skip + scale(branch)
"""


def test_compiled_code_follows_a_global_that_changes_in_one_process():
    namespace = execute_cells(GLOBAL_FACTOR)
    config = make_tiny_config(model__depth=8, model__shortcut=namespace["Scaled"]())
    for namespace["K"] in 1.0, 0.0:
        scales = {"model__shortcut_scale": 1, "model__branch_scale": namespace["K"]}
        expected = make_random_model(
            make_tiny_config(model__depth=8, model__shortcut="scaled", **scales)
        )(IMAGES)
        trained = make_random_model(config)
        np.testing.assert_allclose(trained(IMAGES), expected, atol=1e-5)
    namespace["K"] = 2.0
    np.testing.assert_allclose(trained(IMAGES), expected, atol=1e-5)
    with pytest.raises(RunError, match="has changed since the run was loaded"):
        trained(IMAGES[:2])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.random.rand() * x", "something different each time"),
        ("x.reshape(7)", r"model.activation failed at <string>, line 2: TypeError"),
    ],
)
def test_an_invalid_part_is_rejected_before_any_file_is_written(expression, message, tmp_path):
    activation = execute_cells(f"import numpy as np\nactivate = lambda x: {expression}")["activate"]
    with pytest.raises(ConfigError, match=message):
        resnets.train(make_tiny_config(model__activation=activation), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_micro_batches_are_rejected_where_only_a_part_has_batch_statistics(tmp_path):
    class Normalized(resnets.Shortcut):
        @nn.compact
        def __call__(self, skip, branch, unit):
            return skip + nn.BatchNorm(not unit.training)(branch)

    settings = {"model.bn_before_activation": False, "speed.micro_batches": 2}
    config = resnets.load_config("quickstart", settings | {"model.shortcut": Normalized()})
    with pytest.raises(ConfigError, match="speed.micro_batches=2 would change the batch stat"):
        resnets.train(config, tmp_path)


def test_a_class_instead_of_an_instance_is_rejected():
    with pytest.raises(ConfigError, match=r"an instance, ReZero\(\)"):
        resnets.build_model(make_tiny_config(model__shortcut=execute_cells(IDEAS)["ReZero"]))
