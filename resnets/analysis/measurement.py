"""Measures one network on one batch, by a forward and a backward pass, one unit at a time.

It computes in float64, because scaled shortcuts silently overflow and underflow float32. Compiling
takes most of the time, so both passes share one program a segment, and NumPy reduces its outputs.
"""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from jax import Array

from resnets import console
from resnets.config import identity
from resnets.errors import ResnetsError
from resnets.models import flow
from resnets.models.flow import PathTerm, Pullback
from resnets.models.segments import Segment, split_segments
from resnets.models.shortcuts import Scaled
from resnets.models.spec import NetworkSpec
from resnets.models.variables import Tree
from resnets.ops import reference
from resnets.training import memory
from resnets.training.jit_cache import jit_for_settings
from resnets.training.trained_model import TrainedModel
from resnets.training.trainer import make_seed_keys

type Batch = tuple[np.ndarray, np.ndarray]
_NORMS = "gradient_norm", "direct_norm", "residual_norm", "weight_gradient_norm"
_SCALE_SETTINGS = "model.shortcut_scale", "model.branch_scale"
_MAX_STREAM_RMS, _MIN_NORM = 1e148, 1e-280  # BN squares its input, and float64 ends at 1e308.
_MIN_BYTES_TO_OPTIMIZE = 1e9  # Below this, XLA's optimisation takes longer than the computation.


class _TapeEntry(NamedTuple):
    linearize: Callable[[], tuple[Array, Pullback, dict[str, list[Array]]]]
    readings: dict[str, Any]


def measure_network(
    trained: TrainedModel, batch: Batch, training: bool, paths: bool
) -> dict[str, Any]:
    """Returns "loss", "units" and, with `paths`, "path_norms" and "path_shares"."""
    network, (pixels, labels) = trained.model.description, batch
    # A TPU's float64 has only float32's range.
    device = jax.local_devices(backend="cpu" if jax.default_backend() == "tpu" else None)[0]
    sizes = _list_stream_sizes(network)
    _check_memory(network.title, sizes, len(labels), paths, memory.get_capacity(device))
    byte_count = 8 * len(labels) * sum(sizes)
    inputs = jax.device_get((trained.variables, trained.preprocess(pixels)))
    variables, images = jax.tree.map(lambda a: a.astype(np.float64), inputs)
    key = jax.device_put(make_seed_keys(trained.config.seed)[1], device)
    compiler = _SegmentCompiler(trained, training, byte_count)
    with jax.enable_x64():
        images = jax.device_put(images, device)
        loss, gradient, tape = _run_forward(compiler, variables, images, labels, key)
        units = [entry.readings for entry in tape]
        path_readings = _run_backward(tape, gradient, paths, byte_count)
    _replace_underflows(units)
    units = [{name: _replace_non_finite(value) for name, value in u.items()} for u in units]
    return {"loss": _replace_non_finite(float(loss)), "units": units, **path_readings}


class _SegmentCompiler:
    """Compiles a function of (segment, context, ...) once for all seeds, steps and scales."""

    def __init__(self, trained: TrainedModel, training: bool, byte_count: int) -> None:
        self.context = flow.make_flow_context(trained.model, training)
        self._settings = trained.model_settings or identity.serialize_settings(
            trained.config, "model."
        )
        self._options = _get_compiler_options(byte_count)
        self._scales: tuple[float, ...] = ()
        if type(shortcut := self.context.network.shortcut) is Scaled:
            self._scales = shortcut.shortcut_scale, shortcut.branch_scale
            self._settings = self._settings | dict.fromkeys(_SCALE_SETTINGS)

    def compile(self, function: Callable[..., Any], segment: Segment) -> Callable[..., Any]:
        context = self.context

        @functools.wraps(function)
        def call(scales: tuple[float, ...], *arguments: Any) -> Any:
            network = (
                replace(context.network, shortcut=Scaled(*scales)) if scales else context.network
            )
            return function(segment, replace(context, network=network), *arguments)

        # The settings identify the modules in `segment` and `context`, which may be unhashable.
        cache_key = repr(segment), context.network.unit_count, context.train, bool(self._options)
        program = jit_for_settings(call, self._settings, cache_key, compiler_options=self._options)
        return functools.partial(program, self._scales)


def _run_forward(
    compiler: _SegmentCompiler, variables: Tree, images: Array, labels: np.ndarray, key: Array
) -> tuple[Array, Array, list[_TapeEntry]]:
    """Returns the loss, its gradient at the last unit's output, and an entry for each unit."""
    stem, *segments, head = split_segments(network := compiler.context.network)
    x = compiler.compile(flow.run_segment, stem)(stem.select_variables(variables), images, key)
    tape: list[_TapeEntry] = []
    for segment in segments:
        program = compiler.compile(flow.linearize_unit, segment)
        stack = segment.select_variables(variables)
        for offset in range(segment.length):
            linearize = functools.partial(program, segment.unit(stack, offset), x, len(tape), key)
            x, _, tensors = linearize()
            readings = {
                "unit": len(tape) + 1,
                "stage": segment.stage,
                **_measure_signal(x, tensors),
            }
            tape.append(_TapeEntry(linearize, readings))
            if not tape[-1].readings["stream_rms"] < _MAX_STREAM_RMS:
                raise ResnetsError(
                    f"The signal in {network.title} overflows even float64 at unit {len(tape):,}. "
                    "Use fewer layers, or scale factors closer to 1."
                )
    differentiate = compiler.compile(jax.value_and_grad(flow.compute_loss, 3), head)
    loss, gradient = differentiate(head.select_variables(variables), x, labels, key)
    return loss, gradient, tape


def _run_backward(
    tape: list[_TapeEntry], gradient: Array, paths: bool, byte_count: int
) -> dict[str, Any]:
    """Empties `tape`, adds the gradients to its readings, and returns those of the paths."""
    unit_count = len(tape)
    options = _get_compiler_options(byte_count)
    backpropagate = jax.jit(flow.backpropagate_terms, compiler_options=options)
    options = _get_compiler_options(byte_count * unit_count // 2)
    backpropagate_path = jax.jit(flow.backpropagate_path_term, compiler_options=options)
    direct, residual = gradient, _make_zero_term(gradient).values
    terms = {0: PathTerm(gradient, jax.device_put(np.float64(0), gradient.sharding))}
    total = unit_count * (unit_count + 1) // 2
    bar: Any = console.make_progress_bar(total=total, unit=" passes") if paths else nullcontext()
    with bar:
        while tape:
            linearize, readings = tape.pop()
            output, pullback, _ = linearize()
            direct, residual, weights = backpropagate(pullback, direct, residual)
            readings |= _measure_gradients(*jax.device_get((direct, residual, weights)))
            if paths:
                zero, carry = _make_zero_term(output), _make_zero_term(direct)
                for k in range(min(terms, default=0), max(terms, default=0) + 2):
                    terms[k], carry = backpropagate_path(pullback, terms.get(k, zero), carry)
                # Without shortcuts, or with branches at zero, all the lengths but one are absent.
                terms = {k: term for k, term in terms.items() if float(term.log_scale) != -math.inf}
                bar.update(unit_count - len(tape))
    if not paths:
        return {}
    return _measure_paths(terms, np.add(*jax.device_get((direct, residual))), unit_count)


def _make_zero_term(like: Array) -> PathTerm:
    return PathTerm(*jax.device_put((np.zeros(like.shape), np.float64(-math.inf)), like.sharding))


def _get_compiler_options(byte_count: int) -> dict[str, Any] | None:
    return reference.get_run_once_options() if byte_count < _MIN_BYTES_TO_OPTIMIZE else None


def _measure_signal(y: Array, tensors: dict[str, list[Array]]) -> dict[str, float]:
    output, tensors = jax.device_get((y, tensors))
    (branch,) = tensors.get("branch", [output])
    dead = [a.reshape(-1, a.shape[-1]) == 0 for a in tensors.get("activation", [])]
    return {
        "stream_rms": _compute_norm(output) / output.size**0.5,
        "branch_rms": _compute_norm(branch) / branch.size**0.5,
        "dead_share": _compute_mean(dead),
        "dead_channel_share": _compute_mean([mask.all(0) for mask in dead]),
        "gate_mean": _compute_mean(tensors.get("gate", [])),
    }


@np.errstate(all="ignore")  # A zero term has no cosine.
def _measure_gradients(direct: Any, residual: Any, weights: Any) -> dict[str, float]:
    norms = [_compute_norm(x) for x in (direct + residual, direct, residual, weights)]
    cosine = float(np.sum(direct / norms[1] * (residual / norms[2])))
    return dict(zip(_NORMS, norms, strict=True), cosine=cosine)


@np.errstate(all="ignore")
def _measure_paths(terms: dict[int, PathTerm], gradient: Any, unit_count: int) -> dict[str, Any]:
    """A length's share is its term's component along the gradient, so the shares sum to 1."""
    norms: list[float | None] = [0.0] * (unit_count + 1)
    shares, gradient_norm = norms.copy(), _compute_norm(gradient)
    for length, term in terms.items():
        norm = float(np.exp(float(term.log_scale)))
        cosine = np.sum(np.asarray(term.values) * (gradient / gradient_norm))
        norms[length] = norm if _MIN_NORM <= norm < math.inf else None
        shares[length] = _replace_non_finite(float(norm * cosine / gradient_norm))
    return {"path_norms": norms, "path_shares": shares}


def _compute_norm(x: Any) -> float:
    """BLAS's nrm2, which SciPy uses for vectors, has float64's full range. NumPy's norm squares."""
    return float(scipy.linalg.norm(x.ravel(), check_finite=False))


def _compute_mean(arrays: list[Any]) -> float:
    return float(sum(a.sum() for a in arrays) / sum(a.size for a in arrays)) if arrays else math.nan


def _replace_non_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _list_stream_sizes(network: NetworkSpec) -> list[int]:
    """Returns the size of one image's output of the stem and of each unit."""
    *blocks, _ = network.shapes()
    return [math.prod(shape) for block, _, shape in blocks for _ in range(block.stacked or 1)]


def _check_memory(
    title: str, sizes: list[int], image_count: int, paths: bool, capacity: int
) -> None:
    """Allows for one unit's scratch, the earlier units' inputs, and a term for each path length."""
    term_counts = np.arange(len(sizes), 0, -1) if paths else 0
    bytes_per_image = 8 * (max(np.cumsum(sizes) + term_counts * np.array(sizes)) + 20 * max(sizes))
    if image_count > (max_count := int(0.8 * capacity / bytes_per_image)):
        raise ResnetsError(
            f"{title} needs about {image_count * bytes_per_image / 1e9:.0f} GB for "
            f"{image_count:,} images, of {capacity / 1e9:.0f} GB. Use at most {max_count:,} images."
        )


def _replace_underflows(units: list[dict[str, Any]]) -> None:
    for name in _NORMS:
        if last := max((u["unit"] for u in units if 0 < u[name] < _MIN_NORM), default=0):
            console.log_warning(f"{name} is too small for float64, and null, up to unit {last:,}.")
            for unit in units[:last]:
                unit[name] = unit["cosine"] = None
