"""Runs a case in a separate process, under limits, and prints it as a row."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.case import COMPILED, Case

ROOT = Path(__file__).resolve().parents[1]
HEADING = f"depth  {'':58}{'ms/step':>9}{'images/s':>10}{'ratio':>8}  start-up s  peak GB"
_PROBE = """
import jax
from resnets.training import devices
print(jax.default_backend(), devices.get_native_precision(), jax.devices()[0].device_kind)
"""

Measured = dict[str, Any] | str  # The worker's figures, or why there are none.


def print_environment() -> tuple[str, str]:
    """Prints the hardware and versions, and gives the platform and its native precision."""
    # A separate process, so that this one holds no GPU memory.
    probe = subprocess.check_output([sys.executable, "-c", _PROBE], text=True, cwd=ROOT)
    platform, precision, device = probe.strip().split(maxsplit=2)
    installed = filter(importlib.util.find_spec, ("jax", "flax", "torch"))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed)
    print(f"{device}, {os.cpu_count()} cores; {versions}")
    print("ratio: a step's time over that of resnets; start-up: imports to the first step\n")
    return platform, precision


def get_resident_bytes(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_info().rss
    return total


class Worker:
    """A case's process. Every cache starts cold, unless the case's environment names one."""

    def __init__(self, case: Case, exit_stack: contextlib.ExitStack) -> None:
        directory = exit_stack.enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": directory,
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "XDG_CACHE_HOME": directory,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            # One GPU for all: the peers use no more.
            "CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            **case.environment,
        }
        command = [sys.executable, "-m", "benchmarks.worker", json.dumps(dataclasses.asdict(case))]
        self.output, self.errors = Path(directory, "stdout"), Path(directory, "stderr")
        with self.output.open("w") as stdout, self.errors.open("w") as stderr:
            streams = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr}
            self.process = psutil.Popen(
                command, **streams, env=environment, cwd=ROOT, process_group=0
            )
        exit_stack.callback(self.kill)

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def is_compiling(self) -> bool:
        return self.process.poll() is None and COMPILED not in self.output.read_text()

    def measure(self, seconds: float, memory: float) -> Measured:
        deadline = time.monotonic() + seconds
        self.process.stdin.close()
        while self.process.poll() is None and not self.output.read_text().endswith("}\n"):
            if time.monotonic() > deadline:
                return f"over the limit of {seconds:.0f} s"
            if get_resident_bytes(self.process) > memory:
                return f"over the limit of {memory / 1e9:.1f} GB"
            time.sleep(0.1)
        if self.output.read_text().endswith("}\n"):
            return json.loads(self.output.read_text().splitlines()[-1])
        lines = [line for line in self.errors.read_text().splitlines() if "Error" in line]
        return f"failed: {(lines or [f'exit status {self.process.returncode}'])[-1][:300]}"


def measure(case: Case, seconds: float, memory: float | None = None) -> Measured:
    if seconds <= 0:
        return "not measured: out of time"
    with contextlib.ExitStack() as exit_stack:
        memory = memory or 0.8 * psutil.virtual_memory().available
        return Worker(case, exit_stack).measure(seconds, memory)


def measure_all(cases: list[Case], compile_seconds: float, seconds: float) -> Iterator[Measured]:
    """Compiles all cases at once, then times each alone."""
    deadline = time.monotonic() + compile_seconds
    with contextlib.ExitStack() as exit_stack:
        workers = [Worker(case, exit_stack) for case in cases]
        while any(worker.is_compiling() for worker in workers) and time.monotonic() < deadline:
            time.sleep(0.5)
        late = [worker for worker in workers if worker.is_compiling()]
        for worker in late:
            worker.kill()
        for worker in workers:
            if worker in late:
                yield f"not compiled within {compile_seconds:.0f} s"
            else:
                yield worker.measure(seconds, psutil.virtual_memory().total)
            worker.kill()


def format_row(case: Case, measured: Measured, product: Measured) -> str:
    label = f"{case.depth:>5}  {case.label:58}"
    if isinstance(measured, str):
        return f"{label}{measured}"
    ratio = ""
    if isinstance(product, dict):
        is_product = case.implementation.startswith("resnets")
        if is_product and not case.settings and abs(measured["loss"] / product["loss"] - 1) > 0.01:
            return f"{label}WRONG: a loss of {measured['loss']:.4f}, not {product['loss']:.4f}"
        if measured["parameters"] != product["parameters"]:
            return f"{label}not the same model: {measured['parameters']:,} parameters"
        ratio = f"{measured['seconds'] / product['seconds']:.2f}"
    return (
        f"{label}{measured['seconds'] * 1e3:>9,.2f}{case.batch / measured['seconds']:>10,.0f}"
        f"{ratio:>8}{measured['start_up']:>12.1f}{measured['peak_bytes'] / 1e9:>9.2f}"
    )
