"""Training on several processes. Only the first, the leader, writes to the run directory."""

import contextlib
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnets import console
from resnets.errors import ConfigError, ResnetsError, RunError

STALL_TIMEOUT_VARIABLE, DEFAULT_STALL_TIMEOUT_SECONDS = "RESNETS_STALL_TIMEOUT", 300


def initialize(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """With no arguments, JAX finds them in SLURM's or a Cloud TPU's environment."""
    if coordinator is None and processes is None and process is None:
        options = _get_slurm_options()
    elif coordinator and processes and process is not None and 0 <= process < processes:
        options = {"cluster_detection_method": "deactivate"}
        # A host often resolves its name to loopback, so only an address narrows the listening.
        if re.fullmatch(r"(localhost|[\d.]+):\d+", coordinator):
            options["coordinator_bind_address"] = coordinator
    else:
        raise ConfigError(
            "Give --coordinator=HOST:PORT, --processes=N and --process=0…N−1 together."
        )
    # That service would swallow a SIGTERM that comes before the first step.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, processes, process, **options)
    except (ValueError, RuntimeError) as error:
        if isinstance(error, ValueError) and not options:
            raise ConfigError(
                f"--distributed found no cluster ({error}) Start the command with srun or on a "
                "Cloud TPU slice, or give --coordinator, --processes and --process instead."
            ) from None
        raise ResnetsError(f"Cannot join the other processes: {error}") from None
    console.quiet = jax.process_index() > 0


def _get_slurm_options() -> dict[str, Any]:
    """Returns the keywords of `jax.distributed.initialize` for a task of srun, or else none."""
    environment = os.environ
    if "SLURM_STEP_NODELIST" not in environment or "OMPI_COMM_WORLD_RANK" in environment:
        return {}
    options: dict[str, Any] = {"cluster_detection_method": "slurm"}
    # JAX gives a node's task n its GPU n. That fails if SLURM binds each task to one GPU, and
    # leaves GPUs idle if a node has one task.
    gpus = environment.get("CUDA_VISIBLE_DEVICES")
    if gpus and "JAX_LOCAL_DEVICE_IDS" not in environment:
        gpu_count = len(gpus.split(","))
        if gpu_count == 1 or environment["SLURM_NTASKS"] == environment["SLURM_STEP_NUM_NODES"]:
            options["local_device_ids"] = list(range(gpu_count))
    return options


@contextlib.contextmanager
def translate_collective_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() == 1 or not re.search("gloo|nccl|UNAVAILABLE", str(error), re.I):
            raise
        raise RunError(
            f"Lost contact with another process ({str(error).splitlines()[0][:200]}). "
            "The same command resumes from the last checkpoint."
        ) from None


def _get_stall_timeout() -> float:
    text = os.environ.get(STALL_TIMEOUT_VARIABLE) or str(DEFAULT_STALL_TIMEOUT_SECONDS)
    if not re.fullmatch(r"[1-9][0-9]{0,6}", text):
        raise ConfigError(f"{STALL_TIMEOUT_VARIABLE} must be 1 to 9999999 seconds, not {text!r}.")
    return float(text)


@contextlib.contextmanager
def exit_on_stall(
    activity: str, expected_seconds: float, may_compile: bool = False
) -> Iterator[None]:
    """Ends one of several processes if the block takes far longer than `expected_seconds`.

    It exits from a timer thread, as a thread that is blocked in a collective cannot raise.
    """
    timeout = _get_stall_timeout() * (6 if may_compile else 1) + 10 * expected_seconds
    if jax.process_count() == 1:
        yield
        return

    def exit_with_error() -> None:
        message = (
            f"error: {activity} stalled for {timeout:,.0f} s in process {jax.process_index()}. "
            "The same command resumes from the last checkpoint. To wait longer, raise "
            f"{STALL_TIMEOUT_VARIABLE} (seconds).\n"
        )
        console.write_text(message, sys.stderr)
        os._exit(1)

    timer = threading.Timer(timeout, exit_with_error)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def run_on_leader[T](function: Callable[[], T]) -> T:
    """Runs on the leader alone. Every process waits, then gets its result or raises its error."""
    if jax.process_count() == 1:
        return function()
    message = b""
    if jax.process_index() == 0:
        try:
            message = pickle.dumps(function())
        except ResnetsError as error:
            message = pickle.dumps(error)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    # Rounded up, as each new length compiles a new broadcast.
    padded = np.frombuffer(message.ljust(1 << size.bit_length(), b"\0"), np.uint8)
    result = pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded), "u1").tobytes())
    if isinstance(result, ResnetsError):
        raise result
    return result


def all_reduce_max(*numbers: float) -> list[float]:
    """Returns each maximum over all processes, whose clocks must not lead them to differ."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(0).tolist()


def replicate[T](tree: T, mesh: Mesh) -> T:
    """Copies arrays that are the same in every process onto every device."""
    sharding = NamedSharding(mesh, PartitionSpec())

    def copy(leaf: Any) -> Any:
        if getattr(leaf, "sharding", None) == sharding:
            return leaf
        return jax.make_array_from_process_local_data(sharding, np.array(leaf))

    return jax.tree.map(copy, tree)


def get_local_rows(sharding: NamedSharding, batch_size: int) -> np.ndarray:
    """Returns the rows of a batch that are on this process's devices."""
    slices = sharding.addressable_devices_indices_map((batch_size,)).values()
    return np.unique([np.arange(batch_size)[rows] for rows in slices])
