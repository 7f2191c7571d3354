"""Lets runs that differ only in their seed share traced and compiled code."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from resnets.config import identity
from resnets.config.part_tracing import trace_cache_key
from resnets.config.schema import Settings


@functools.lru_cache(maxsize=32)
def _get_programs(settings_hash: str) -> dict[Hashable, Any]:
    return {}


def jit_for_settings(
    function: Callable, settings: Settings, cache_key: Hashable, **options: Any
) -> Any:
    """Returns `jax.jit(function)`, which may depend on `cache_key`, and on any of the serialized
    `settings` but the seed, paths and logging."""
    part_records = {name: value for name, value in settings.items() if isinstance(value, dict)}
    parts_hash = identity.compute_hash(part_records) if part_records else None

    @functools.wraps(function)
    def trace_with_current_parts(*arguments: Any, **keywords: Any) -> Any:
        with trace_cache_key(parts_hash):  # A jitted helper of a part may have a stale trace.
            return function(*arguments, **keywords)

    speed = {name: value for name, value in settings.items() if name.startswith("speed.")}
    experiment = identity.build_identity(settings | {"seed": None}, None, None)
    programs = _get_programs(identity.compute_hash(experiment | speed))
    jitted = jax.jit(trace_with_current_parts, **options)
    return programs.setdefault((function.__qualname__, cache_key), jitted)
