"""A user-defined part is identified by what it computes."""

import json

import jax
import optax
import pytest

import resnets
from resnets.config import identity, parts
from resnets.config.resolver import resolve
from tests.support import make_tiny_config

HEADER = "import jax, jax.numpy as jnp, numpy as np, optax, resnets\nfrom flax import linen as nn\n"
SHORTCUT = '''
TABLE = np.arange(2000.0)
class Inner(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * 0.25 * self.param("gain", nn.initializers.ones, ())
class Part(resnets.Shortcut):
    """A docstring."""
    rate: float = 0.5
    @nn.compact
    def __call__(self, skip, branch, unit):
        local = nn.remat(Inner)(name="inner")(branch) * jnp.asarray(TABLE)[unit.index]
        if unit.training:
            return skip + local * jax.random.bernoulli(unit.key, self.rate)
        return skip - local
part = Part()
'''
ACTIVATION = """
@jax.custom_vjp
def forward(x):
    return jnp.tanh(x)
forward.defvjp(lambda x: (forward(x), None), lambda _, g: (2 * g,))
@jax.custom_jvp
def step(x):
    return jnp.sign(x)
step.defjvps(lambda tangent, y, x: 3 * tangent)
class Part(resnets.Activation):
    @nn.compact
    def __call__(self, x):
        return jax.jit(forward)(x) + step(x) * self.param("a", nn.initializers.ones, ())
    def constrain(self, params):
        return {"a": params["a"].clip(-70)}
part = Part()
"""
OPTIMIZER = """
def part(schedule):
    late_drop = optax.scale_by_schedule(lambda step: jnp.where(step > 5000, 0.1, 1))
    return optax.chain(optax.scale_by_rss(0.3), late_drop, optax.scale_by_learning_rate(schedule))
"""
CALLBACK = """
@jax.custom_jvp
def part(x):
    return jax.pure_callback(lambda a: np.sin(a), jax.ShapeDtypeStruct(x.shape, x.dtype), x)
part.defjvps(lambda tangent, y, x: tangent)
"""


def make_part(source):
    namespace = {"__name__": "__main__"}
    exec(HEADER + source, namespace)
    return namespace["part"]


def record_source(source):
    return identity.serialize_value(make_part(source))


def serialize_config(**overrides):
    return identity.serialize_settings(resolve(make_tiny_config(**overrides)))


def is_same_record(first, second):
    stored, requested = json.loads(json.dumps({"part": first})), {"part": second}
    same_hash = identity.compute_short_hash(stored) == identity.compute_short_hash(requested)
    assert same_hash == (not identity.list_differences(stored, requested))
    return same_hash


@pytest.mark.parametrize(
    ("source", "edits"),
    [
        (
            SHORTCUT,
            [
                ("0.25", "0.2500001"),
                ("ones", "zeros"),
                ('"gain"', '"scale"'),
                ("np.arange(2000.0)", "np.where(np.arange(2000) == 1000, 0, np.arange(2000.0))"),
                ("[unit.index]", "[unit.index + 1]"),
                ("self.rate)", "self.rate / 2)"),
                ("skip - local", "skip + local"),
            ],
        ),
        (ACTIVATION, [("2 * g", "4 * g"), ("3 * tangent", "tangent"), ("-70", "-80")]),
        (OPTIMIZER, [("5000", "6000"), ("0.3", "0.4"), ("rate(schedule)", "rate(0.1)")]),
        (CALLBACK, [("np.sin", "np.cos")]),
    ],
    ids=["shortcut", "activation", "optimizer", "callback"],
)
def test_an_edit_of_the_computation_is_another_part(source, edits):
    original = record_source(source)
    assert is_same_record(original, record_source(source))
    for old, new in edits:
        assert not is_same_record(original, record_source(source.replace(old, new))), old


def test_an_edit_of_the_text_alone_is_the_same_part():
    edited = SHORTCUT.replace("A docstring", "Another").replace("local", "y").replace("Part", "P")
    edited = edited.replace("        if unit", "        unused = jnp.exp(skip)\n        if unit")
    assert is_same_record(record_source(SHORTCUT), record_source(edited))


def test_the_callers_jax_options_do_not_affect_the_record():
    expected = record_source(SHORTCUT)
    with jax.enable_x64(True), jax.default_matmul_precision("bfloat16"), jax.disable_jit():
        assert record_source(SHORTCUT) == expected


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("model.activation", "part = lambda x: x * (FACTOR if x.shape[-1] == 4 else 1)"),
        ("model.activation", "part = lambda x: FACTOR * x.reshape(64, -1).reshape(x.shape)"),
        (
            "model.shortcut",
            "class Part(resnets.Shortcut):\n  def __call__(self, skip, branch, unit):\n"
            "    return skip + branch * (FACTOR if unit.count == 3 else 1)\npart = Part()",
        ),
        (
            "train.optimizer",
            "part = lambda s: optax.masked(optax.scale(FACTOR), "
            "lambda params: {name: name == 'head' for name in params})",
        ),
    ],
    ids=["channels", "batch size", "unit count", "parameter names"],
)
def test_behaviour_specific_to_this_network_affects_the_record(name, source):
    first, second = (
        serialize_config(model__depth=8, **{name: make_part(f"FACTOR = {n}\n{source}")})[name]
        for n in (2, 3)
    )
    assert not is_same_record(first, second)


def test_one_part_in_two_networks_compares_equal():
    first, second = (
        serialize_config(model__activation=jax.nn.tanh, model__width=width) for width in (0.25, 0.5)
    )
    assert identity.list_differences(first, second) == ["model.width: stored 0.25, requested 0.5"]


def test_another_trace_matches_by_its_values_only_under_other_libraries():
    stored = record_source("part = lambda x: x * jax.nn.sigmoid(x)")
    reimplemented = record_source("part = lambda x: x / (1 + jnp.exp(-x))")
    edited = record_source("part = lambda x: x / (1 + jnp.exp(-1.02 * x))")
    assert not parts.is_same_part(stored, reimplemented)
    stored["libraries"] = "jax 0.11.0, flax 0.12.0, optax 0.2.0"
    assert parts.is_same_part(stored, reimplemented)
    assert not parts.is_same_part(stored, edited)


def test_stored_records_still_match():
    """If this fails, a change has made stored runs with user-defined parts unopenable."""
    for part, digest, sample in [
        (
            make_part(SHORTCUT),
            "b3e8145e26d35326",
            "1.236 0.022222 0.51742 0.51742 0.8404 0.025827 13.183 13.183 0 0 0.78947 "
            "-0.030142 0.17319 -0.007955 ",
        ),
        (
            make_part(ACTIVATION),
            "75df5b8e52006bb2",
            "0.78509 0.71193 0.87149 -0.0034163 0.74098 0.74098 0.87634 -0.0030957 120.02 "
            "120.02 3.9471 -0.060485 ",
        ),
        (
            optax.sgd,
            "be86dc572b9c9bfd",
            "5.9676 5.9676 0.068853 0.013298 0.045973 0.028358 0.083226 0.063503",
        ),
    ]:
        record = identity.serialize_value(part)
        stored = record | {"digest": digest, "libraries": "jax 0.12.2, flax 0.12.13, optax 0.2.9"}
        assert parts.is_same_part(stored | {"sample": sample}, record)
        assert parts.is_same_part(
            stored | {"sample": sample, "digest": "0", "libraries": ""}, record
        )
    assert (
        identity.serialize_value(resnets.Ordering(before=("bn",)))["digest"] == "50aac05425d3d769"
    )


def test_a_part_that_sows_metrics_keeps_its_digest_from_release_0_5_0():
    record = record_source("""
class Part(resnets.Shortcut):
    def __call__(self, skip, branch, unit):
        self.sow("metrics", "power", jnp.mean(branch**2))
        return skip + branch
part = Part()
""")
    assert record["digest"] == "9ec9c6307d1255db"
