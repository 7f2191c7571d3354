"""Checks gradient flow against the equations of He et al. 2016b, §2 and §3."""

import dataclasses
import itertools
import json
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import resnets
from resnets.config import identity
from resnets.errors import ResnetsError
from resnets.models.context import Context, Execution
from resnets.models.layer_outputs import compute_layer_outputs
from resnets.models.segments import split_segments
from resnets.models.variables import unstack
from resnets.training.trainer import make_seed_keys
from tests import reference
from tests.run_fixtures import draw_run_figures
from tests.support import (
    IMAGES,
    assert_trees_close,
    load_last_checkpoint,
    make_random_model,
    make_tiny_config,
    make_tiny_flags,
)

LABELS = np.arange(6)


def make_config(stages=(4,), **settings):
    """Each stage is compiled apart, so a test has only as many as it needs."""
    layout = {"model__depth": None, "model__stages": stages, "model__unit": "single"}
    return make_tiny_config(**layout | settings)


def get_column(flow, name, stage=None):
    return np.array([u[name] for u in flow["units"] if stage in (None, u["stage"])], float)


def compute_loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def compute_output(name, trained):
    """Returns the output of the unit `name`, in float64 and with batch statistics."""
    network = trained.model.description
    variables, inputs = reference.to_float64((trained.variables, (IMAGES - 128.0) / 64))
    context = Context(network, Execution(), False, True)
    return jax.jit(lambda *a: compute_layer_outputs(*a, [name], context))(variables, inputs)[name]


def apply_conv(x, p):
    numbers = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, p["kernel"], (1, 1), "SAME", dimension_numbers=numbers)
    return y + p.get("bias", 0)


def apply_batch_norm(x, p):
    return (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * p["scale"] + p["bias"]


def assert_terms(unit, gradient, direct, residual):
    np.testing.assert_allclose(direct + residual, gradient, atol=1e-12)
    norms = [np.linalg.norm(term) for term in (gradient, direct, residual)]
    names = "gradient_norm", "direct_norm", "residual_norm"
    assert [unit[name] for name in names] == pytest.approx(norms, rel=1e-9)
    assert unit["cosine"] == pytest.approx(
        np.vdot(direct, residual) / norms[1] / norms[2], rel=1e-7
    )


def test_equations_4_and_5():
    trained = make_random_model(make_config())
    units = resnets.gradient_flow(trained, images=(IMAGES, LABELS))["units"]
    params = unstack(jax.tree.map(jnp.asarray, trained.variables["params"]))
    stage, head = reference.to_float64((params["stage1"]["rest"], params["head"]))

    def sum_branches(x):
        total = 0
        for p in stage:
            total += apply_conv(jax.nn.relu(apply_batch_norm(x + total, p["norm0"])), p["conv1"])
        return total

    def compute_error(x):
        features = jax.nn.relu(apply_batch_norm(x, head["norm"])).mean((1, 2))
        return compute_loss(features @ head["dense"]["kernel"] + head["dense"]["bias"])

    with jax.enable_x64():
        x, last = compute_output("stage1/unit1", trained), compute_output("stage1/unit4", trained)
        branches, vjp = jax.vjp(sum_branches, x)
        np.testing.assert_allclose(last, x + branches, atol=1e-12)  # Eq. 4
        direct = jax.grad(compute_error)(last)
        gradient = jax.grad(lambda x: compute_error(x + sum_branches(x)))(x)
        assert_terms(units[-3], gradient, direct, *vjp(direct))  # Eq. 5
        assert units[-1]["stream_rms"] == pytest.approx(np.sqrt(np.mean(last**2)))


def test_the_direct_term_passes_constant_gates_and_the_post_addition_relu():
    settings = {"model__ordering": "original", "model__shortcut": "exclusive_gate"}
    trained = make_random_model(make_config(**settings))
    units = resnets.gradient_flow(trained, images=(IMAGES, LABELS))["units"]
    params = unstack(jax.tree.map(jnp.asarray, trained.variables["params"]))
    stage, dense = reference.to_float64((params["stage1"]["rest"], params["head"]["dense"]))

    def compute_gate_and_branch(x, p):
        return jax.nn.sigmoid(apply_conv(x, p["shortcut"]["gate"])), apply_batch_norm(
            apply_conv(x, p["conv1"]), p["norm1"]
        )

    def apply_unit(skip, x, p):
        gate, branch = compute_gate_and_branch(x, p)
        return jax.nn.relu((1 - gate) * skip + gate * branch)

    def compute_error(x, remaining):
        for p in remaining:
            x = apply_unit(x, x, p)
        return compute_loss(x.mean((1, 2)) @ dense["kernel"] + dense["bias"])

    with jax.enable_x64():
        xs = [compute_output("stage1/unit1", trained)]
        for p in stage:
            xs.append(apply_unit(xs[-1], xs[-1], p))
        direct, residual = jax.grad(compute_error)(xs[-1], []), 0
        for n in 2, 1, 0:
            x, p, measured = xs[n], stage[n], units[n - 3]
            (gate, branch), is_active = compute_gate_and_branch(x, p), xs[n + 1] > 0
            _, through_branch_and_gate, _ = jax.vjp(apply_unit, x, x, p)[1](direct + residual)
            direct = (1 - gate) * is_active * direct
            residual = (1 - gate) * is_active * residual + through_branch_and_gate
            assert_terms(measured, jax.grad(compute_error)(x, stage[n:]), direct, residual)
            names = "gate_mean", "branch_rms", "dead_share", "dead_channel_share"
            signal = (
                gate.mean(),
                (branch**2).mean() ** 0.5,
                (~is_active).mean(),
                (~is_active).all((0, 1, 2)).mean(),
            )
            assert [measured[name] for name in names] == pytest.approx(np.array(signal), rel=1e-6)


class Projection(resnets.Shortcut):
    @nn.compact
    def __call__(self, skip, branch, unit):
        return unit.project(branch.shape[-1], 0.0, name="projection") + branch


def test_the_direct_term_includes_a_projection_of_the_unit_input():
    trained = make_random_model(make_config((2,), model__shortcut=Projection()))
    units = resnets.gradient_flow(trained, images=(IMAGES, LABELS))["units"]
    params = unstack(jax.tree.map(jnp.asarray, trained.variables["params"]))
    (last,), head = reference.to_float64((params["stage1"]["rest"], params["head"]))

    def compute_path_loss(skip_input, branch_input):
        branch = apply_conv(
            jax.nn.relu(apply_batch_norm(branch_input, last["norm0"])), last["conv1"]
        )
        x = apply_conv(skip_input, last["shortcut"]["projection"]) + branch
        features = jax.nn.relu(apply_batch_norm(x, head["norm"])).mean((1, 2))
        return compute_loss(features @ head["dense"]["kernel"] + head["dense"]["bias"])

    with jax.enable_x64():
        x = compute_output("stage1/unit1", trained)
        direct, residual = jax.grad(compute_path_loss, (0, 1))(x, x)
        assert_terms(units[-1], direct + residual, direct, residual)
    assert all(unit["direct_norm"] > 0 for unit in units)


class Route(resnets.Shortcut):
    """Adds the two paths, and backpropagates through the one that `takes_branch` selects."""

    takes_branch: jax.Array

    def __call__(self, skip, branch, unit):
        selected = jnp.where(self.takes_branch[unit.index], branch, skip)
        return jax.lax.stop_gradient(skip + branch - selected) + selected


class ExcitedBranch(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        x = unit.act(unit.norm(unit.conv(x, unit.features, 3, unit.stride, groups=2)))
        x = nn.Dropout(0.25, deterministic=not unit.training)(nn.Conv(unit.features, (1, 1))(x))
        excitation = unit.act(nn.Dense(unit.features)(unit.input.mean((1, 2))))
        return x * unit.gate(nn.sigmoid(excitation))[:, None, None]


class BranchWithoutParameters(resnets.Branch):
    def __call__(self, x, unit):
        return jnp.sin(jnp.roll(x, 1, axis=-1))


def enumerate_path_terms(trained):
    """Backpropagates along each of the 2ⁿ paths in turn, and sums the gradients by length."""
    network, key = trained.model.description, make_seed_keys(trained.config.seed)[1]

    def run_segments(selection, variables, x, takes_branch):
        routed = dataclasses.replace(network, shortcut=Route(takes_branch), bn_groups=1)
        context = Context(routed, Execution(), True, True)
        for segment in split_segments(network)[selection]:
            x = segment.run(segment.select_variables(variables), x, context, key, 0, segment.length)
        return x

    @jax.jit
    def backpropagate(variables, images, path):
        x = run_segments(slice(1), variables, images, path)
        return jax.grad(lambda x: compute_loss(run_segments(slice(1, None), variables, x, path)))(x)

    terms = [0] * (network.unit_count + 1)
    with jax.enable_x64():
        arguments = reference.to_float64((trained.variables, (IMAGES - 128.0) / 64))
        for path in itertools.product([False, True], repeat=network.unit_count):
            terms[sum(path)] += np.asarray(backpropagate(*arguments, np.array(path)))
    return terms


@pytest.mark.parametrize(
    ("stages", "settings"),
    [
        ((3, 1), {"model__ordering": "original", "model__widening": "project"}),
        ((3,), {"model__branch": ExcitedBranch(), "model__norm": "group"}),
        ((3,), {"model__branch": BranchWithoutParameters(), "model__norm": "none"}),
    ],
    ids=["built_in", "user_branch", "no_parameters"],
)
def test_path_terms_match_the_enumeration_of_all_paths(stages, settings):
    config = make_config(stages, model__unit="basic", **settings)
    trained = make_random_model(config)
    flow = resnets.gradient_flow(trained, images=(IMAGES, LABELS), paths=True)
    terms = enumerate_path_terms(trained)
    gradient = sum(terms)
    assert flow["path_norms"] == pytest.approx(list(map(np.linalg.norm, terms)), rel=1e-9, abs=0)
    shares = [np.vdot(term, gradient) / np.vdot(gradient, gradient) for term in terms]
    assert flow["path_shares"] == pytest.approx(shares, rel=1e-8)
    assert sum(flow["path_shares"]) == pytest.approx(1, rel=1e-12)
    assert min(flow["path_norms"]) > 0
    assert_terms(flow["units"][0], gradient, terms[0], sum(terms[1:]))


@pytest.mark.parametrize("statistics", ["batch", "running"])
def test_weight_gradients_match_jax_grad(statistics):
    trained = make_random_model(make_config((1, 2), model__widening="project"))
    flow = resnets.gradient_flow(trained, images=(IMAGES, LABELS), bn_statistics=statistics)

    def compute_error(params):
        variables, inputs = {**trained.variables, "params": params}, trained.preprocess(IMAGES)
        return compute_loss(
            trained.model.apply(variables, inputs, batch_statistics=statistics == "batch")
        )

    grads = jax.jit(jax.grad(compute_error))(trained.variables["params"])
    norms = [optax.tree.norm(unit) for n in "12" for unit in grads[f"stage{n}"].values()]
    np.testing.assert_allclose(get_column(flow, "weight_gradient_norm"), norms, rtol=1e-3)
    assert flow["bn_statistics"] == statistics


def test_each_convolution_of_an_all_cnn_is_a_unit_without_a_direct_term():
    small = {"data.name": "digits", "data.resize": 16, "model.width": 0.1}
    trained = make_random_model(resnets.load_config("cifar_all_cnn", small))
    flow = resnets.gradient_flow(trained, images=(IMAGES, LABELS), bn_statistics="running")
    compute_grads = jax.grad(
        lambda v: compute_loss(trained.model.apply(v, trained.preprocess(IMAGES)))
    )
    norms = [
        optax.tree.norm(g)
        for g in jax.jit(compute_grads)(trained.variables)["params"]["stem"].values()
    ]
    np.testing.assert_allclose(get_column(flow, "weight_gradient_norm"), norms, rtol=1e-3)
    assert list(get_column(flow, "stage")) == [1, 1, 1, 2, 2, 2, 3, 3]
    assert not get_column(flow, "direct_norm").any()
    assert flow.figures()["gradients"].render("png")


def test_at_1001_layers_the_direct_term_scales_by_lambda_per_unit(tmp_path, cli):
    flags = make_tiny_flags(model__depth=1001, model__shortcut="scaled")
    sweep = "--vary=model.shortcut_scale=0.5,1,1.5"
    assert cli("gradflow", *flags, sweep, "--images=4", f"--out={tmp_path}")[0] == 0
    first = json.loads((tmp_path / "gradflow.json").read_text())
    for scale, flow in zip((0.5, 1.0, 1.5), (first, *first["others"]), strict=True):
        assert flow["label"] == f"shortcut_scale {scale}"
        assert (get_column(flow, "gradient_norm") > 0).all()
        for stage in 1, 2, 3:
            direct = get_column(flow, "direct_norm", stage)[1:]
            np.testing.assert_allclose(direct[:-1] / direct[1:], np.full(109, scale), rtol=1e-12)
    assert first["units"][0]["direct_norm"] < 1e-90
    assert {file.name for file in tmp_path.glob("[!.]*")} == {
        "gradflow.json",
        "gradients.png",
        "signal.png",
    }


def measure_scaled_network(unit_count=4, paths=False, **settings):
    trained = make_random_model(make_config((unit_count,), model__shortcut="scaled", **settings))
    return resnets.gradient_flow(trained, images=(IMAGES, LABELS), paths=paths)


def test_path_norms_are_exact_down_to_float64s_limit_and_null_below_it():
    small, smaller = (
        measure_scaled_network(paths=True, model__branch_scale=scale)["path_norms"]
        for scale in (1e-30, 1e-120)
    )
    np.testing.assert_allclose(smaller[:3], small[:3] * 1e-90 ** np.arange(3), rtol=1e-9)
    assert min(small) > 0
    assert smaller[3:] == [None, None]


@pytest.mark.parametrize(("scale_name", "length"), [("shortcut_scale", 4), ("branch_scale", 0)])
def test_a_length_without_a_path_is_exactly_zero(scale_name, length):
    flow = measure_scaled_network(paths=True, **{f"model__{scale_name}": 0})
    expected = flow["units"][0]["gradient_norm"] * np.eye(5)[length]
    np.testing.assert_allclose(flow["path_norms"], expected, rtol=1e-12)
    assert f"paths through {length} of 4 branches carry" in flow.table()


def test_a_small_residual_term_is_not_lost_to_rounding():
    small, smaller = (measure_scaled_network(model__branch_scale=s) for s in (1e-10, 1e-25))
    expected = 1e-15 * get_column(small, "residual_norm", 1)
    np.testing.assert_allclose(get_column(smaller, "residual_norm", 1), expected, rtol=1e-2)


def test_float64_underflow_is_null_and_overflow_raises(capsys):
    flow = measure_scaled_network(40, model__shortcut_scale=1e-9)
    direct = get_column(flow, "direct_norm")
    assert np.isnan(direct[0])
    assert np.nanmin(direct) > 0
    assert "direct_norm is too small for float64" in capsys.readouterr().err
    with pytest.raises(ResnetsError, match="overflows even float64 at unit 17"):
        measure_scaled_network(40, model__shortcut_scale=1e9)


def make_run_config(**settings):
    # ELU's slope is continuous. A ReLU's input near 0 may have another sign in float64.
    training = {"train__steps": 120, "train__log_every": 25, "train__keep_steps": (50,)}
    return make_config((1, 5), model__unit="basic", model__activation="elu", **training | settings)


@pytest.fixture(scope="module")
def seeds_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seeds")
    for seed in 3, 4:
        resnets.train(make_run_config(seed=seed), directory / f"seed{seed}")
    return directory


@pytest.fixture
def run(seeds_directory):
    return seeds_directory / "seed3"


class TwoConvolutions(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        x = unit.act(unit.norm(unit.conv(x, unit.features, 3, stride=unit.stride)))
        return unit.conv(x, unit.features, 3)


def test_removing_a_unit_equals_zeroing_its_branch(run):
    trained = resnets.load(run)
    flow = resnets.gradient_flow(run, remove_units=True)
    test = resnets.load_data(trained.config).test
    expected = []
    units = [(1, "first", ...), (2, "first", ...), *((2, "rest", index) for index in range(4))]
    for stage, part, index in units:
        variables = jax.tree.map(np.array, trained.variables)
        variables["params"][f"stage{stage}"][part]["conv2"]["kernel"][index] = 0
        logits = dataclasses.replace(trained, variables=variables)(test.images)
        expected.append(100 * np.mean(np.argmax(np.array(logits), 1) != test.labels))
    expected[1] = np.nan  # It changes the shape.
    np.testing.assert_allclose(get_column(flow, "test_error_without"), expected, rtol=1e-5)
    assert flow["test_error"] == trained.history[-1]["test_error"]
    assert len(set(expected)) > 4
    assert set(flow.figures()) == {"gradients", "signal", "removal"}

    custom = make_random_model(make_run_config(seed=3, model__branch=TwoConvolutions()))
    custom = dataclasses.replace(custom, variables=trained.variables, normalizer=trained.normalizer)
    custom_flow = resnets.gradient_flow(custom, remove_units=True)
    for name in flow["units"][0]:
        np.testing.assert_allclose(get_column(custom_flow, name), get_column(flow, name), rtol=1e-5)


def test_seeds_are_pooled_at_each_step(seeds_directory, tmp_path, cli):
    status, out, _ = cli(
        "gradflow", seeds_directory, "--step=0, 50", "--paths", "--format=svg", f"--out={tmp_path}"
    )
    assert status == 0
    assert "16 images, batch BN statistics" in out
    assert "step 50 (median of 2 seeds)" in out
    flow = json.loads((tmp_path / "gradflow.json").read_text())
    networks = {(n["seed"], n["step"]): n for n in (flow, *flow["others"])}
    assert networks[4, 50]["label"] == "seed 4, step 50"
    assert (
        networks[4, 50]["units"]
        == resnets.gradient_flow(seeds_directory / "seed4", step=50)["units"]
    )
    for step, pooled in zip((0, 50), flow["pooled"], strict=True):
        assert (pooled["label"], pooled["seeds"]) == (f"step {step}", [3, 4])
        for get_values in lambda n: n["path_norms"], lambda n: get_column(n, "direct_norm"):
            by_seed = [get_values(networks[seed, step]) for seed in (3, 4)]
            assert not np.allclose(*by_seed)
            np.testing.assert_allclose(get_values(pooled), np.mean(by_seed, 0))
    names = {"gradients.svg", "signal.svg", "paths.svg", "gradflow.json"}
    assert {file.name for file in tmp_path.glob("[!.]*")} == names

    # No figure of the earlier command may contradict the new gradflow.json.
    before = (tmp_path / "gradients.svg").read_bytes()
    resnets.gradient_flow(seeds_directory / "seed3", tmp_path, format="pdf")
    names = names - {"paths.svg"} | {"gradients.pdf", "signal.pdf"}
    assert {file.name for file in tmp_path.glob("[!.]*")} == names
    assert (tmp_path / "gradients.svg").read_bytes() != before
    assert (tmp_path / "gradients.pdf").read_bytes().startswith(b"%PDF")


def test_only_other_seeds_of_one_experiment_share_a_row(seeds_directory):
    first, second = (resnets.load(seeds_directory / f"seed{seed}") for seed in (3, 4))
    sources = {
        "both": [first, second],
        "twice": [first, first],
        "edited": [first, second.replace()],
    }
    flow = resnets.gradient_flow(sources, images=16, paths=True)
    assert [(row["label"], row["seeds"]) for row in flow["pooled"]] == [("both", [3, 4])]
    assert len({network["row"] for network in flow.networks}) == 5
    for figure in flow.figures().values():
        colours = [handle.get_color() for handle in figure.legends[0].legend_handles]
        assert len(set(colours)) == 5
        assert all([line.get_color() for line in axes.lines[:5]] == colours for axes in figure.axes)
        assert figure.get_figwidth() == 5.5


def test_a_figure_in_a_run_directory_is_not_overwritten(run):
    with pytest.raises(ResnetsError, match="is a run directory, where gradients.png"):
        resnets.gradient_flow(run, run)


@draw_run_figures()
def test_recorded_gradients_match_and_do_not_change_the_result(seeds_directory, tmp_path):
    config = make_run_config(seed=3, train__record_gradients=True)
    run = resnets.train(config, tmp_path)["workdir"]
    trained = resnets.load(run)
    records = {row["step"]: row["gradients"] for row in trained.history if "gradients" in row}
    assert list(records) == [0, 50, 100, 120]
    flow = resnets.gradient_flow(run)
    for name, norms in records[120].items():
        np.testing.assert_allclose(norms, get_column(flow, name), rtol=2e-3)
    assert (trained.workdir / "gradients.png").exists()
    assert_trees_close(load_last_checkpoint(seeds_directory / "seed3"), load_last_checkpoint(run))


def test_a_config_is_measured_at_the_initial_weights_of_training(run):
    flow = resnets.gradient_flow({"$_a": make_run_config(seed=3), "_b$": run}, step=0)
    np.testing.assert_allclose(*(get_column(n, "gradient_norm") for n in flow.networks), rtol=1e-4)
    (legend,) = flow.figures()["gradients"].legends
    assert [(t.get_text(), t.get_parse_math()) for t in legend.texts] == [("$_a", 0), ("_b$", 0)]


def test_labels_show_every_difference_and_user_files_are_preserved(tmp_path, monkeypatch):
    configs = [
        make_config((1,)),
        make_config((1,), model__shortcut="none", train__learning_rate=0.02),
    ]
    (tmp_path / "removal.png").write_text("user content")
    monkeypatch.setattr("resnets.plotting.Figure.render", lambda *_: 1 / 0)
    flow = resnets.gradient_flow(configs, tmp_path)
    assert [network["label"] for network in flow.networks] == [
        "shortcut identity, learning_rate 0.1",
        "shortcut none, learning_rate 0.02",
    ]
    assert json.loads((tmp_path / "gradflow.json").read_text()) == flow
    assert (tmp_path / "removal.png").read_text() == "user content"

    flow = resnets.gradient_flow(dict(zip("ab", configs, strict=True)))
    expected = "Differences: shortcut identity vs none; learning_rate 0.1 vs 0.02"
    assert expected in flow.table()
    assert expected in flow.figures()["gradients"].get_suptitle()

    (tmp_path / "signal.png").write_text("user content")
    with pytest.raises(ResnetsError, match="signal.png exists"):
        resnets.gradient_flow(configs, tmp_path)


def test_vary_accepts_spaces_and_tuples(cli, tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(
        resnets, "gradient_flow", lambda sources, *_, **__: configs.extend(sources) or Mock()
    )
    sweeps = "--vary", "model.shortcut = identity, none", "--vary=model.stages=(1, 2), (3,)"
    assert cli("gradflow", "--config=quickstart", *sweeps, f"--out={tmp_path}")[0] == 0
    assert [(config.model.shortcut, config.model.stages) for config in configs] == list(
        itertools.product(["identity", "none"], [(1, 2), (3,)])
    )


@pytest.mark.parametrize(
    "use_model",
    [
        lambda trained, _: resnets.gradient_flow(trained, images=(IMAGES, LABELS)),
        lambda trained, _: resnets.saliency(trained, IMAGES[0]),
        lambda trained, directory: resnets.export(trained, "safetensors", directory),
    ],
    ids=["gradient_flow", "saliency", "export"],
)
def test_a_part_that_changed_after_loading_is_rejected(use_model, tmp_path):
    slopes = [0.5]
    trained = make_random_model(make_config((1,), model__activation=lambda x: slopes[0] * x))
    settings = identity.serialize_settings(trained.config, "model.")
    trained = dataclasses.replace(trained, model_settings=settings)
    slopes[0] = 0.25
    with pytest.raises(ResnetsError, match="has changed since the run was loaded"):
        use_model(trained, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a run directory or --config"),
        ("nowhere", "nowhere is not a run directory"),
        ("--config=quickstart --remove-units", "needs a trained run"),
        ("--config=quickstart --images=0", "from 1 to 1,437"),
        ("--config=quickstart --step=5", "step=5 requires a run directory"),
        ("resnet20 --step=64,000", "expected integers such as 0,1000,64000"),
        ("--config=quickstart --vary=model.depth", "expected NAME=A,B"),
        ("--config=quickstart --vary=model.gate_bias=0,1", "would have no effect"),
        ("--config=quickstart --vary=model.dept=8", "Did you mean model.depth"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, cli, tmp_path):
    status, _, err = cli("gradflow", *arguments.split(), f"--out={tmp_path}")
    assert status
    assert message in err
