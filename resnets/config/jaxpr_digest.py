"""Hashes what a jaxpr computes, and not how it was written.

Each value's hash is that of its primitive, its parameters and its operands' hashes. So variable
names, source locations, dead code and the order of independent statements have no effect, and
neither do the boundaries of `jit` and `remat`.
"""

import dataclasses
import enum
import hashlib
import json
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, subjaxprs

# A custom derivative is inlined like any call: trace the gradient to include its rule.
_CALLS = {"jit", "closed_call", "remat", "remat2", "custom_jvp_call", "custom_vjp_call"}
_CALLBACKS = {"pure_callback", "io_callback"}
_NO_OPS = {"name", "copy", "optimization_barrier", "sharding_constraint"}
_IGNORED_PARAMETERS = {"name", "sharding", "out_sharding", "weak_type", "unroll", "linear"}
# A parameter that a JAX release adds is omitted at the value that gives the earlier behaviour.
# That is None, except for these.
_NEUTRAL_VALUES = {"num_streams": 1}


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def hash_jaxpr(jaxpr: Jaxpr) -> str:
    inputs = [hash_json([index, _encode_type(var.aval)]) for index, var in enumerate(jaxpr.invars)]
    effects: list[str] = []
    return hash_json([_hash_outputs(jaxpr, inputs, effects), effects])


def has_host_callback(jaxpr: Jaxpr) -> bool:
    """Returns whether `jaxpr` runs Python code, which its hash cannot cover."""
    has_callback = any(eqn.primitive.name in _CALLBACKS for eqn in jaxpr.eqns)
    return has_callback or any(map(has_host_callback, subjaxprs(jaxpr)))


def _hash_outputs(jaxpr: Jaxpr, inputs: list[str], effects: list[str]) -> list[str]:
    constants = [hash_json(_encode_array(value)) for value in jaxpr.consts]
    hashes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def get_hash(atom: Any) -> str:
        if isinstance(atom, Literal):
            return hash_json(_encode_array(np.asarray(atom.val, cast(Any, atom.aval).dtype)))
        return hashes[atom]

    for eqn in jaxpr.eqns:
        outputs = _hash_equation(eqn, list(map(get_hash, eqn.invars)), effects)
        hashes.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(get_hash, jaxpr.outvars))


def _hash_equation(eqn: Any, operands: list[str], effects: list[str]) -> list[str]:
    name = eqn.primitive.name
    if name in _CALLS:
        body = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
        return _hash_outputs(body, operands, effects)
    if name in _NO_OPS:
        return operands
    if name == "convert_element_type" and eqn.invars[0].aval.dtype == eqn.params["new_dtype"]:
        return operands
    encoded = {
        k: _encode_parameter(v) for k, v in eqn.params.items() if k not in _IGNORED_PARAMETERS
    }
    parameters = {key: value for key, value in encoded.items() if value != _NEUTRAL_VALUES.get(key)}
    digest = hash_json([name, parameters, operands, len(effects) if eqn.effects else None])
    if eqn.effects and not name.startswith("debug"):
        effects.append(digest)  # A write to a reference has no output that depends on it.
    return [f"{digest}.{index}" for index in range(len(eqn.outvars))]


def _encode_parameter(value: Any) -> Any:
    if isinstance(value, Jaxpr):
        return hash_jaxpr(value)
    # The fields of a random number generator's description change between releases.
    if isinstance(value, enum.Enum) or type(value).__name__ == "PRNGImpl":
        return value.name
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.ndarray | jax.Array):
        return _encode_array(value)
    if isinstance(value, tuple | list):
        return list(map(_encode_parameter, value))
    if isinstance(value, Mapping):
        return {str(key): _encode_parameter(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value))
        return [_encode_parameter(getattr(value, f)) for f in fields if f != "debug_info"]
    return None  # Its repr may contain a memory address or a path.


def _encode_type(value: Any) -> list[Any]:
    return [str(value.dtype), value.shape]


def _encode_array(value: Any) -> list[Any]:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return [*_encode_type(value), hashlib.sha256(np.asarray(value).tobytes()).hexdigest()]
