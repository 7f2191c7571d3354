"""Runs a function in one new process for each of several GPUs."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import jax

from resnets import console
from resnets.data.parallel_map import start_module
from resnets.errors import ResnetsError
from resnets.runs.file_io import translate_write_errors
from resnets.training import devices


def list_gpus() -> list[Any]:
    return [device for device in devices.list_devices() if device.platform == "gpu"]


def get_visible_name(gpu: Any) -> str:
    """Returns the value of CUDA_VISIBLE_DEVICES that selects `gpu` alone."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[gpu.local_hardware_id].strip() if names else str(gpu.local_hardware_id)


@contextlib.contextmanager
def run_workers(
    function: Callable[[], None], gpus: Sequence[Any], log_directory: Path
) -> Iterator[None]:
    """Waits for the workers at the end of the block. After an exception it first stops them.

    A worker that fails only causes a warning, so the caller must do whatever work is left.
    """
    try:
        request = cloudpickle.dumps((jax.default_backend(), function))
    except (TypeError, pickle.PicklingError) as error:
        console.log_warning(f"Only one GPU is used, as the study cannot be pickled: {error}")
        request, gpus = b"", []
    workers: dict[Path, Any] = {}
    try:
        for gpu in gpus:
            log_path = log_directory / f"gpu{gpu.local_hardware_id}.log"
            with translate_write_errors(log_path), log_path.open("ab") as log_file:
                workers[log_path] = start_module(
                    __name__,
                    {"CUDA_VISIBLE_DEVICES": get_visible_name(gpu)},
                    stdin=subprocess.PIPE,
                    stdout=log_file,
                    stderr=log_file,
                    process_group=0,  # Ctrl-C reaches this process alone, which stops the others.
                )
            console.log_info(f"GPU {gpu.local_hardware_id} trains other runs. Its log: {log_path}")
        for worker in workers.values():
            with contextlib.suppress(BrokenPipeError):
                worker.stdin.write(request)
                worker.stdin.flush()
        yield
        for log_path, worker in workers.items():
            if worker.poll() is None:
                console.log_info(f"Waiting for the worker that logs to {log_path}")
            if status := worker.wait():
                console.log_warning(f"A worker exited with status {status}. See {log_path}.")
    finally:
        for worker in workers.values():
            with contextlib.suppress(BrokenPipeError):
                worker.stdin.close()
        for worker in workers.values():
            worker.wait()


def _stop_at_end_of_input() -> None:
    """The input also ends if the parent gets SIGKILL. On SIGTERM, a run saves and exits."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve_request() -> None:
    expected_backend, function = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    if jax.default_backend() != expected_backend:
        raise ResnetsError(f"JAX has the backend {jax.default_backend()}, not {expected_backend}.")
    function()


if __name__ == "__main__":
    try:
        _serve_request()
    except ResnetsError as error:
        sys.exit(f"error: {error}")
