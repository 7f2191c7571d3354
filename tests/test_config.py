import copy
import doctest
import json
import shutil
import subprocess
import sys

import pytest
from ml_collections import ConfigDict

import resnets
from resnets.config import documentation, identity, loader
from resnets.config.resolver import resolve
from resnets.config.schema import flatten, get_assigned_settings
from resnets.config.settings import SETTINGS
from resnets.config.shipped import CONFIGS, list_shipped_names
from resnets.errors import ConfigError
from resnets.models.orderings import ORDERINGS
from resnets.models.spec import Norm
from resnets.runs.run_directory import RunRecord
from resnets.training.run_lookup import find_run_directory
from tests.support import ROOT, TIMEOUT_SECONDS


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--config.model.dept=20", "no setting model.dept. Did you mean model.depth?"),
        ("--config.depth=20", "Did you mean model.depth?"),
        ("--config.model.depth=21", "Nearest valid: 20 and 26"),
        ("--config.model.depth=0", "Nearest valid: 8."),
        ("--config.model.depth=26 --config.model.unit=bottleneck", "Nearest valid: 20 and 29"),
        ("--config.model.depth=20006", "limit of 20,000"),
        ("--config.model.depth=deep", "model.depth must be an integer, not 'deep'"),
        ("--config.model.ordering=preact", "one of original, bn_after_add"),
        ("--config.train.learning_rate=nan", "train.learning_rate must be"),
        ("--config.train.steps=0", "train.steps must be"),
        ("--config.train.steps=5 --config.train.epochs=2", "train.epochs=2.0 would have no effect"),
        ("--config.train.milestones=32000,48000", "a fraction of the run"),
        ("--config.train.batch_size=127", "does not divide into model.bn_groups=2"),
        ("--config.model.gate_bias=-6", "model.gate_bias=-6.0 would have no effect"),
        ("--config.model.shortcut=none --config.model.widening=pad", "model.widening=pad would"),
        ("--config.model.pelu_form=div_div", "only when model.activation is pelu"),
        ("--config=cifar_all_cnn --config.model.depth=110", "model.depth=110 would have no effect"),
        ("--config=cifar_all_cnn --config.model.bn_groups=2", "only when the network has BN"),
        ("--config=cifar_all_cnn --config.data.name=digits", "Set data.resize=32"),
        ("--config=quickstart --config.data.dir=.", "data.dir=. would have no effect"),
        ("--config=cifar_preac", "no config file cifar_preac. Shipped configs:"),
        ("--config=imagenet_resnet --config.model.depth=20", "choose from 18, 34, 50"),
        ("--config.model.stride_on=3x3", "only when model.unit is bottleneck"),
        ("--config.eval.crops=10", "eval.crops=10 would have no effect"),
        ("--config.speed.micro_batches=4", "must divide model.bn_groups"),
        ("--config.data.name=cifra10", "Did you mean cifar10?"),
        ("--config=finetune", "needs --config.data.dir"),
        ("--config.model.shortcut=None", "use model.shortcut=none"),
        ("--config.train.weight_decay=None", "use train.weight_decay=0"),
        ("--config.train.milestones=None", "use train.milestones=()"),
        ("--config.model.bn_groups=None", "model.bn_groups cannot be None"),
        ("--config.seed=None", "seed cannot be None"),
        ("--config.train.steps=64.000", "digits only, such as 64000"),
        ("--config.train.keep_steps=1.000,2.000", "not a thousands separator"),
        ("--config=quickstart --config.data.cutout=16", "larger than the 8×8 images"),
        ("--config=quickstart --config.data.pad=8", "could hold only padding"),
        (
            "--config=quickstart --config.model.layout=imagenet --config.model.depth=18 "
            "--config.train.batch_size=1",
            "one value per channel",
        ),
        ("--wrkdir=x", "unrecognized arguments: --wrkdir=x"),
        ("evaluat", "Unknown command 'evaluat'; expected one of train, prepare"),
        ("evaluate", "arguments are required: RUN"),
    ],
)
def test_invalid_arguments_get_a_one_line_error(command_line, message, cli):
    if "--config=" not in command_line:
        command_line += " --config=cifar_preact"
    status, _, err = cli(*command_line.split())
    assert status == 2
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("command_line", "has_bias"),
    [
        ("summary --config=quickstart --json --config.model.conv_bias false", False),
        ("--config.model.conv_bias False summary --config quickstart --json", False),
        ("--config quickstart --json --config.model.conv_bias summary", True),
        (
            "--json summary --config.model.conv_bias --config.model.depth 14 --config=quickstart",
            True,
        ),
    ],
)
def test_options_may_precede_the_command_and_take_separate_values(command_line, has_bias, cli):
    expected = resnets.summary(resolve_model("quickstart", conv_bias=has_bias))["parameters"]
    assert json.loads(cli(*command_line.split())[1])["parameters"] == expected


def test_help_and_config_errors_do_not_import_jax():
    script = (
        "import sys; from resnets.main import main\n"
        "assert main(['--config=quickstart', '--config.model.depth=9']) == 2\n"
        "try: main(['--help'])\n"
        "finally: assert 'jax' not in sys.modules"
    )
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=TIMEOUT_SECONDS)
    assert all(f"--config.{name}=" in output for name in SETTINGS)
    assert "gradflow" in output


def resolve_model(name, **overrides):
    return resolve(resnets.load_config(name, {f"model.{k}": v for k, v in overrides.items()}))


def test_the_default_unit_is_the_papers():
    models = [resolve_model("cifar_preact", depth=depth).model for depth in (110, 164, 1001, 29)]
    assert [(m.unit, m.widening) for m in models] == [("basic", "pad")] + 3 * [
        ("bottleneck", "project")
    ]


def test_a_loaded_files_settings_may_become_inactive():
    assert resolve_model("cifar_pelu", activation="elu").model.pelu_form is None
    assert resolve_model("cifar_caffe", shortcut="none").model.widening is None
    config = copy.deepcopy(resnets.load_config("cifar_preact"))
    config.train.epochs = 2
    assert resolve(config).train.steps == 782
    assert resolve(resnets.load_config("cifar_pelu", {"train.steps": 10})).train.steps == 10


@pytest.mark.parametrize("name", list_shipped_names())
def test_resolving_twice_changes_nothing(name):
    once = resolve(
        resnets.load_config(name, {"data.name": "imagenet2012"} if name == "finetune" else {})
    )
    assert flatten(resolve(once)) == flatten(once)
    assert once.name == name


def write_config(directory, line):
    path = directory / "mine.py"
    start = "import resnets\n\ndef get_config():\n  c = resnets.load_config('cifar_preact')\n"
    text = f"{start}  {line}\n  return c\n"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("c.model.dept = 20", r"mine.py, line 5: .*dept"),
        ("c.model.depth = = 20", r"mine.py, line 5: invalid syntax"),
        ("c.model.gate_bias = -3", r"model.gate_bias=-3.0 would have no effect"),
        ("c.model.shortcut = None", r"use model.shortcut=none"),
        ("c.train.weight_decay = None", r"use train.weight_decay=0"),
        ("c = None", r"must define get_config\(\)"),
    ],
)
def test_an_error_in_a_config_file_is_located(line, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        resolve(resnets.load_config(write_config(tmp_path, line)))


def test_a_derived_file_may_change_the_unit_of_length(tmp_path):
    path = write_config(tmp_path, "c.train.epochs = 1")
    assert resolve(resnets.load_config(path)).train.steps == 391
    assert resolve(resnets.load_config(path, {"train.steps": 64_000})).train.steps == 64_000


def test_none_may_unset_a_setting_that_has_no_effect():
    config = resolve_model("cifar_preact", shortcut="exclusive_gate")
    config.model.shortcut, config.model.gate_bias = "identity", None
    assert resolve(copy.deepcopy(config)).model.gate_bias is None
    config.model.shortcut = None
    with pytest.raises(ConfigError, match="cannot be None"):
        resolve(copy.deepcopy(config))


def test_a_value_that_a_derived_file_made_inactive_stays_discarded():
    assert resnets.load_config("imagenet_torch").train.nesterov
    assert resnets.load_config("finetune", {"train.optimizer": "sgd"}).train.nesterov is None


@pytest.mark.parametrize("name", list_shipped_names())
def test_a_shipped_recipes_values_are_not_user_assignments(name):
    assert get_assigned_settings(resnets.load_config(name, {"data.pad": 4})).keys() == {"data.pad"}


def test_a_copy_of_a_recipe_is_the_users_file(tmp_path, monkeypatch):
    same_name = shutil.copy(CONFIGS / "quickstart.py", tmp_path)
    assert "model.depth" in get_assigned_settings(resnets.load_config(same_name))
    monkeypatch.setattr(loader, "CONFIGS", tmp_path.resolve())
    assert not get_assigned_settings(resnets.load_config(same_name))
    same_directory = shutil.copy(same_name, tmp_path / "mine.py")
    assert "model.depth" in get_assigned_settings(resnets.load_config(same_directory))


def test_a_plain_config_dict_may_be_partial_or_complete():
    complete = ConfigDict(resnets.load_config("quickstart").to_dict())
    assert flatten(resolve(complete)) == flatten(resolve_model("quickstart"))
    assert resolve(ConfigDict({"model": {"depth": 8}})).model.shortcut == "identity"
    with pytest.raises(ConfigError, match="cannot be None"):
        resolve(ConfigDict({"model": {"shortcut": None}}))


def test_only_stored_values_may_be_inactive():
    stored = flatten(resolve_model("quickstart")) | {"model.gate_bias": -3.0}
    config = loader.restore_config(stored)
    assert config.model.gate_bias is None
    config = loader.override_evaluation(config, {"eval.bn_statistics": "batch"})
    assert config.eval.batch_size == 100
    config = loader.override_evaluation(config, {"eval.bn_statistics": "running"})
    assert config.eval.batch_size is None
    with pytest.raises(ConfigError, match="eval.batch_size=50 would have no effect"):
        loader.override_evaluation(config, {"eval.batch_size": 50})


def test_a_reference_follows_an_override(tmp_path):
    path = write_config(
        tmp_path, "c.train.learning_rate = c.train.get_ref('batch_size') * 0.1 / 64"
    )

    def get_rate(overrides):
        return resolve(resnets.load_config(path, overrides)).train.learning_rate

    assert get_rate({"train.batch_size": 64}) == 0.1
    assert get_rate({"train.batch_size": 256}) == 0.4
    assert get_rate({"train.batch_size": 256, "train.learning_rate": 0.3}) == 0.3
    config = copy.deepcopy(resnets.load_config(path))
    config.train.batch_size = 32
    assert resolve(config).train.learning_rate == 0.05


@pytest.mark.parametrize("name", ["shortcut_scale", "branch_scale"])
def test_the_scale_factors_are_independent(name):
    default = flatten(resolve_model("quickstart", shortcut="scaled"))
    for value in 0.5, 0.7:
        actual = flatten(resolve_model("quickstart", shortcut="scaled", **{name: value}))
        assert actual == default | {f"model.{name}": value}


@pytest.mark.parametrize("ordering", ORDERINGS)
@pytest.mark.parametrize("widening", ["pad", "project"])
def test_bn_settings_apply_exactly_where_the_network_has_bn(ordering, widening):
    settings = {"ordering": ordering, "widening": widening, "bn_before_activation": False}
    config = resolve_model("cifar_preact", **settings)
    blocks = resnets.build_model(config).description.blocks()
    has_bn = any(isinstance(layer, Norm) for block in blocks for layer in block.layers)
    assert config.model.bn_groups == (2 if has_bn else None)


def test_different_networks_have_different_titles():
    variants = [
        {},
        {"bn_before_activation": False},
        {"conv_bias": True},
        {"zero_channels": "centered"},
        {"depth": 50, "widening": "project", "unit": "basic"},
        {"depth": 101},
        {"depth": 101, "layout": "imagenet"},
        {"depth": 101, "layout": "imagenet", "stem_pool": "padded"},
        *({"shortcut": "scaled", "branch_scale": scale} for scale in (0.5, 1)),
        *({"shortcut": "shortcut_gate", "gate_bias": bias} for bias in (0, -6)),
        *({"shortcut": "dropout", "inverted_dropout": inverted} for inverted in (False, True)),
        *({"activation": "pelu", "pelu_form": form} for form in ("div_mul", "mul_mul")),
        *({"ordering": resnets.Ordering(before=steps)} for steps in ((), ("bn",))),
        *({"family": "all_cnn", "dropout": dropout} for dropout in (False, True)),
    ]
    models = [
        resnets.build_model(resolve_model("cifar_preact", **settings)) for settings in variants
    ]
    assert len({model.description.title for model in models}) == len(variants)


@pytest.mark.parametrize("name", ["../escaped", "/absolute", "a\\b", "[x]*", "n" * 300])
def test_a_name_is_never_a_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = resolve(resnets.load_config("quickstart", {"name": name}))
    record = RunRecord(identity.serialize_settings(config), "data", "float32", ())
    find_run_directory(config, record, None).path.mkdir(parents=True)
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["runs"]


CONFIG_WITH_IMPORTS = """
import resnets
from tools.numbers import DEPTH

def activate(x):
    import helper
    return helper.FACTOR * x

def get_config():
    return resnets.load_config("quickstart", {"model.depth": DEPTH, "model.activation": activate})
"""


def test_each_config_file_imports_the_modules_in_its_directory(tmp_path, monkeypatch):
    def write_and_load(directory, factor):
        (directory / "tools").mkdir(parents=True, exist_ok=True)
        (directory / "c.py").write_text(CONFIG_WITH_IMPORTS)
        (directory / "helper.py").write_text(f"FACTOR = {factor}")
        (directory / "tools" / "numbers.py").write_text(
            "import helper\nDEPTH = helper.FACTOR * 6 + 2"
        )
        (directory / "resnets.py").write_text("raise ImportError")
        return resnets.load_config(directory / "c.py").model

    monkeypatch.syspath_prepend(tmp_path / "a")  # As `python -m` does with the working directory.
    models = [write_and_load(tmp_path / name, factor) for factor, name in enumerate("aba", 1)]
    assert [(m.depth, m.activation(1)) for m in models] == [(8, 1), (14, 2), (20, 3)]


def test_the_settings_page_is_current():
    """To fix a failure, run `python -m resnets.config.documentation docs/settings.md`."""
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert page == documentation.update_page(page)
    assert all(f"| `{name}` " in page for name in SETTINGS)


@pytest.mark.parametrize(
    "name", ["default_config", "load_config", "grid", "Row", "Study", "load_study", "ResnetsError"]
)
def test_a_docstring_example_runs(name):
    docstring = getattr(resnets, name).__doc__
    example = doctest.DocTestParser().get_doctest(docstring, {"resnets": resnets}, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
