"""Traces a user-defined part, and digests its computation and constants."""

import contextlib
import itertools
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np
import optax
from jax.extend.core import Jaxpr, jaxpr_as_fun

from resnets.config import part_programs, training_programs
from resnets.config.jaxpr_digest import has_host_callback, hash_jaxpr, hash_json
from resnets.config.part_programs import Program
from resnets.config.settings import SETTINGS
from resnets.errors import ConfigError
from resnets.models.signatures import describe_signature
from resnets.models.spec import NetworkSpec
from resnets.ops import reference

LIBRARIES = f"jax {jax.__version__}, flax {flax.__version__}, optax {optax.__version__}"

# JAX caches the trace of a jitted helper by its arguments, and so misses a change to a global
# that it reads. The value of this context is part of every cache key.
trace_cache_key = jax.make_user_context()
_trace_numbers = itertools.count()
_latest_digests: dict[tuple[str, str], str] = {}
_samples: dict[str, str] = {}
_REFERENCE_BATCH = (8, 8, 8, 3), 10  # The images' shape, and the class count.
_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    Path(jax.__file__).parents[1],
    Path(flax.__file__).parents[1],
    Path(__file__).parents[1],
)
_LIBRARY_PREFIXES = ("<frozen", *(f"{directory}{os.sep}" for directory in _LIBRARY_DIRECTORIES))
_SAMPLE_INDICES = np.arange(6, dtype=np.int32)


def trace_on_reference(setting: str, part: Any, label: str) -> dict[str, str]:
    """Returns the "digest" and "sample" on fixed shapes, or {} if `part` needs other shapes."""
    if make_program := training_programs.PROGRAM_FACTORIES.get(setting):
        programs = [make_program(part, *_REFERENCE_BATCH)]
    else:
        programs = part_programs.make_reference_programs(setting, part)
    for program in programs:
        try:
            with _isolate_trace():
                jaxpr, digest = _trace_program(program)
                if has_host_callback(jaxpr):
                    sample = _compute_sample(jaxpr)
                    digest = hash_json([digest, sample])
                else:
                    sample = _samples[digest] = _samples.get(digest) or _compute_sample(jaxpr)
        except Exception:  # `trace_in_network` reports the errors that matter.
            continue
        if _latest_digests.setdefault((setting, label), digest) != digest:
            _latest_digests[setting, label] = digest
            jax.clear_caches()  # Any jit with the model as a static argument has the old trace.
        return {"digest": digest, "sample": sample}
    return {}


def trace_in_network(
    setting: str, part: Any, network: NetworkSpec, batch_size: int
) -> dict[str, str]:
    """Returns a digest of `part` at its sites in `network`, and one of those sites' shapes."""
    try:
        with _isolate_trace():
            programs = list(_make_network_programs(setting, part, network, batch_size))
            digests = [_trace_program(program)[1] for program in programs]
            if setting == "model.branch":  # Its names may clash with those of its unit's layers.
                part_programs.compute_branch_shapes(network)
    except ConfigError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        if isinstance(error, flax.errors.AssignSubModuleError):  # Its text may name a stand-in.
            cause = "a method that creates layers, as unit.conv does, needs @nn.compact"
        expected = describe_signature(setting) or SETTINGS[setting].kind.expected
        raise ConfigError(
            f"{setting} failed{_locate_error(error)}: {cause}. It must be {expected}."
        ) from error
    shapes = [[leaf.shape for leaf in jax.tree.leaves(program.inputs)] for program in programs]
    return {
        "network": hash_json([shapes, network.unit_count]),
        "network_digest": hash_json(digests),
    }


def _make_network_programs(
    setting: str, part: Any, network: NetworkSpec, batch_size: int
) -> Iterable[Program]:
    if make_program := training_programs.PROGRAM_FACTORIES.get(setting):
        *_, (_, _, logits_shape) = network.shapes()
        return [make_program(part, (batch_size, *network.input_shape), logits_shape[-1])]
    return part_programs.make_network_programs(setting, part, network, batch_size)


def _locate_error(error: Exception) -> str:
    """Formats the traceback's innermost location outside this package and installed libraries."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_generated = (frame.filename, frame.name) == ("<string>", "__init__")  # By `dataclass`.
        if not is_generated and not frame.filename.startswith(_LIBRARY_PREFIXES):
            return f" at {frame.filename}, line {frame.lineno}"
    return ""


@contextlib.contextmanager
def _isolate_trace() -> Iterator[None]:
    """Isolates a trace from JAX's caches, and from the caller's options and transformations."""
    with (
        jax.core.eval_context(),
        trace_cache_key(next(_trace_numbers)),
        jax.enable_x64(False),
        jax.default_matmul_precision("highest"),
        jax.disable_jit(False),
        jax.debug_nans(False),
    ):
        yield


def _trace_program(program: Program) -> tuple[Jaxpr, str]:
    index = jax.ShapeDtypeStruct((), np.int32)
    jaxpr, outputs = jax.make_jaxpr(program.function, return_shape=True)(index, program.inputs)
    # The names of a part's variables are keys in its checkpoints.
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(outputs)]
    return jaxpr, hash_json([hash_jaxpr(jaxpr), paths])


def _compute_sample(jaxpr: Jaxpr) -> str:
    """Returns weighted means of each output's magnitudes and values, on fixed inputs."""
    generator = np.random.RandomState(0)  # NumPy guarantees this stream in every release.
    avals: list[Any] = [var.aval for var in jaxpr.invars[1:]]
    inputs = [2 * generator.randn(*aval.shape).astype(np.float32) for aval in avals]
    run = jax.jit(jaxpr_as_fun(jaxpr), compiler_options=reference.get_run_once_options())
    means = []
    for outputs in zip(*(run(index, *inputs) for index in _SAMPLE_INDICES), strict=True):
        if jax.dtypes.issubdtype(outputs[0].dtype, jax.dtypes.prng_key):
            continue
        values = np.nan_to_num(np.array(outputs).astype(np.float64).ravel(), posinf=0, neginf=0)
        weights = generator.rand(values.size) / max(values.size, 1)
        means += [weights @ np.abs(values), weights @ values]
    return " ".join(f"{mean:.5g}" for mean in means)
