"""Memory limits, and the errors for work that exceeds them."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from resnets.errors import ResnetsError

SMALLER_BATCH = "Try more speed.micro_batches, speed.remat=units, or a smaller train.batch_size."
PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller list, which is empty in cgroup v2: the limit, the usage, and memory.stat's prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def read_cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yields the limit and the free bytes of each cgroup of this process."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controllers]
        for ancestor in Path(group), *Path(group).parents:
            directory = CGROUP_ROOT / controllers / ancestor.relative_to("/")
            try:
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
            except (OSError, ValueError):  # Not mounted in a container, or "max" for no limit.
                continue
            stat = directory / "memory.stat"  # The page cache counts as used, but is reclaimable.
            pattern = rf"^{prefix}(?:in)?active_file (\d+)"
            cache = re.findall(pattern, stat.read_text(), re.MULTILINE) if stat.exists() else []
            yield limit, limit - usage + sum(map(int, cache))


def get_capacity(device: Any) -> int:
    """Returns bytes, regardless of what else is running, so that settings may follow from it."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [psutil.virtual_memory().total, *(limit for limit, _ in read_cgroup_limits())]
    return min(limits) // jax.local_device_count(device.platform)


def require_memory(bytes_per_device: int, subject: str, remedy: str) -> None:
    """Checks a CPU only, as Linux overcommits memory and then kills the process."""
    if jax.default_backend() != "cpu":
        return
    required = bytes_per_device * jax.local_device_count()
    free, scope = psutil.virtual_memory().available + psutil.swap_memory().free, ""
    for limit, cgroup_free in read_cgroup_limits():
        if cgroup_free < free:
            free, scope = cgroup_free, f" under the container's limit of {limit / 1e9:,.1f} GB"
    if required > free:
        raise ResnetsError(
            f"{subject} needs {required / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is "
            f"free{scope}. {remedy}"
        )


def require_memory_for_state(shapes: Any) -> None:
    """Allows for a network's arrays, and for as many again while they are initialised."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    require_memory(2 * size, "This network", "Use a smaller model.depth or model.width.")


def get_scratch_bytes(program: jax.stages.Compiled) -> int:
    analysis = program.memory_analysis()
    return analysis.temp_size_in_bytes if analysis else 0


@contextlib.contextmanager
def translate_oom_errors(remedy: str = SMALLER_BATCH) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        cause = str(error).splitlines()[0][:200]
        raise ResnetsError(f"The device ran out of memory ({cause}). {remedy}") from None
