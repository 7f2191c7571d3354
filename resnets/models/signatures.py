"""The signature that each kind of user-defined module must have, and errors that name it."""

import inspect
from typing import Any, NoReturn

import jax.numpy as jnp
from flax import linen as nn

from resnets.errors import ConfigError

# By setting: what the value must be, and the positional arguments of its `__call__`.
_SIGNATURES = {
    "model.activation": ("a function or a resnets.Activation", ("x",)),
    "model.norm": ("a Flax module", ("x",)),
    "model.branch": ("a resnets.Branch", ("x", "unit")),
    "model.shortcut": ("a resnets.Shortcut", ("skip", "branch", "unit")),
}
_MODE_ARGUMENTS = {"training": True, "train": True, "use_running_average": False}


def describe_signature(setting: str) -> str | None:
    if setting not in _SIGNATURES:
        return None
    kind, arguments = _SIGNATURES[setting]
    return f"{kind} that maps ({', '.join(arguments)}) to an NHWC array"


def make_mode_arguments(norm: nn.Module, batch_statistics: bool) -> dict[str, bool]:
    """Returns the keyword by which `norm` learns whether to use the batch's statistics, if any."""
    accepted = inspect.signature(norm.__call__).parameters
    return {n: batch_statistics == sense for n, sense in _MODE_ARGUMENTS.items() if n in accepted}


def check_module(setting: str, part: Any) -> None:
    if isinstance(part, type) and issubclass(part, nn.Module):
        raise ConfigError(
            f"{setting} must be an instance, {part.__name__}(), and not the class itself."
        )
    if not (isinstance(part, nn.Module) and callable(part)):
        _raise_mismatch(setting, part, "is not one")
    signature = inspect.signature(part.__call__)
    keywords = make_mode_arguments(part, True) if setting == "model.norm" else {}
    try:
        signature.bind(*_SIGNATURES[setting][1], **keywords)
    except TypeError:
        _raise_mismatch(setting, part, f"takes ({', '.join(signature.parameters)})")


def check_output(setting: str, part: Any, output: Any, shape: tuple[int, ...]) -> Any:
    """Returns `output`, which must be an array of `shape`."""
    actual = getattr(output, "shape", None)
    if actual != shape:
        returned = type(output).__name__ if actual is None else f"shape {actual}"
        advice = f"returned {returned} where {shape} is expected"
        if setting == "model.branch":
            advice += ": the input downsampled by unit.stride, with unit.features channels"
        _raise_mismatch(setting, part, advice)
    if setting in ("model.branch", "model.norm") and not jnp.issubdtype(output.dtype, jnp.floating):
        _raise_mismatch(setting, part, f"returned dtype {output.dtype}, which has no gradient")
    return output


def _raise_mismatch(setting: str, part: Any, cause: str) -> NoReturn:
    part = getattr(part, "function", part)  # The function that an activation wraps.
    raise ConfigError(
        f"{setting} must be {describe_signature(setting)}, but "
        f"{getattr(part, '__name__', type(part).__name__)} {cause}."
    )
