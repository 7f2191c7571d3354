"""Lists the runs of a study, and estimates their duration on this device."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from resnets import build
from resnets.config.schema import Config, flatten, unflatten
from resnets.config.settings.data import get_in_memory_shape
from resnets.config.study import Study
from resnets.console import format_duration
from resnets.data.examples import Examples
from resnets.data.preprocessing import Normalizer
from resnets.models.costs import count_costs
from resnets.models.network import Network
from resnets.runs.run_status import FINAL_STATES
from resnets.runs.table_formats import format_columns
from resnets.studies import gpu_workers
from resnets.studies.planner import make_plan
from resnets.studies.study_directory import Job
from resnets.training import devices, memory
from resnets.training.assembly import make_trainer

_TIMING_SECONDS = 1.5
_MAX_CPU_MULTIPLY_ADDS = 35 * 10**9  # It limits a timed step on a CPU to about one second.


class Estimate(dict[str, Any]):
    """A dictionary of a study's "runs", and the "hours" that unfinished ones need on "device"."""

    def table(self) -> str:
        """Returns the runs and the total duration as text for a terminal."""
        runs = self["runs"]
        columns = {
            "run": [run["name"] for run in runs],
            "steps": [f"{run['steps']:,}" for run in runs],
            "state": [run["state"] for run in runs],
            "needs": [format_duration(run["seconds"]) if run["seconds"] else "" for run in runs],
        }
        pending_count = sum(state not in FINAL_STATES for state in columns["state"])
        return (
            f"{format_columns(columns)}\n{pending_count} of {len(runs)} runs are left. On "
            f"{self['device']}, they need about {format_duration(3600 * self['hours'])}."
        )


def estimate_study(
    source: Study | str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    seeds: int | None = None,
    budget: float = 1.0,
    overrides: Mapping[str, Any] | None = None,
    rows: Sequence[str] | None = None,
) -> Estimate:
    """Estimates the duration of `resnets.study` with the same arguments, and writes no run.

    The cheapest network of each kind is timed on noise, and the others scale by multiply-adds.

    Returns:
        An `Estimate`. Each of its "runs" has a "name", "steps", "state" and "seconds".

    Example:
        >>> hours = resnets.estimate_study("reduced", budget=0.1)["hours"]
    """
    plan = make_plan(source, workdir, seeds, budget, overrides, rows, dry_run=True)
    devices.use_compilation_cache()
    # Jobs that differ only in their evaluation share one run.
    runs: dict[object, tuple[Job, str]] = {}
    for job in plan.list_jobs():
        runs.setdefault((job.key, job.seed), (job, plan.directory.read_job_status(job).state))
    states = list(runs.values())
    searching_rows = list(filter(plan.directory.is_searching, plan.selected_rows))
    for seed in range(plan.manifest.seeds):
        states += [(row.make_job(row.candidates[0], seed), "waiting") for row in searching_rows]
    configs = {j.key: plan.experiments[j.key] for j, state in states if state not in FINAL_STATES}
    # On several GPUs, each trains other runs if the images are in memory.
    gpus = gpu_workers.list_gpus() if all(map(get_in_memory_shape, configs.values())) else []
    worker_count = max(1, min(len(gpus), sum(state not in FINAL_STATES for _, state in states)))
    with jax.default_device(gpus[0] if worker_count > 1 else jax.default_device.value):
        seconds = _estimate_seconds(configs)
    records = [
        {
            "name": job.label,
            "steps": plan.experiments[job.key].train.steps,
            "state": state,
            "seconds": 0 if state in FINAL_STATES else seconds[job.key],
        }
        for job, state in states
    ]
    hours = sum(record["seconds"] for record in records) / 3600 / worker_count
    return Estimate(runs=records, hours=hours, device=devices.describe_devices())


@memory.translate_oom_errors()
def _estimate_seconds(configs: dict[str, Config]) -> dict[str, float]:
    networks = {key: Network(build.make_network_spec(config)) for key, config in configs.items()}
    costs = {key: count_costs(network)["multiply_adds"] for key, network in networks.items()}
    timings, seconds = {}, {}
    for key in sorted(costs, key=costs.__getitem__):
        config = configs[key]
        model, shape = config.model, build.get_test_image_shape(config)
        kind = model.family, model.unit, type(model.branch), repr(model.norm), shape
        if kind not in timings:
            timings[kind] = _measure_speed(config, costs[key])
        startup, rate = timings[kind]
        seconds[key] = startup + rate * costs[key] * config.train.batch_size * config.train.steps
    return seconds


def _measure_speed(config: Config, multiply_adds: int) -> tuple[float, float]:
    """Returns the startup seconds, and the seconds per multiply-add of an image's forward pass."""
    start, batch_size = time.perf_counter(), config.train.batch_size
    mesh = devices.make_mesh(batch_size)
    devices.check_batch_size(batch_size, config.speed.micro_batches, mesh)
    if jax.default_backend() == "cpu":
        multiple = mesh.size * (config.model.bn_groups or config.speed.micro_batches)
        max_count = max(1, _MAX_CPU_MULTIPLY_ADDS // (multiply_adds * multiple))
        batch_size = min(batch_size, multiple * max_count)
    overrides = {"train.batch_size": batch_size, "train.learning_rate": 0.0}
    overrides |= {"train.schedule": "cosine", "train.warmup_steps": 0}  # A user's ignores the rate.
    config, size = unflatten(flatten(config) | overrides), config.data.size
    shape = (size, size, 3) if size else build.get_test_image_shape(config)
    # Blank images have no variance, so each BN would multiply the gradient until it overflowed.
    pixels = np.random.default_rng(0).integers(256, size=(batch_size, *shape), dtype=np.uint8)
    noise = Examples(pixels, np.zeros(batch_size, np.int32))
    precision = config.train.precision or devices.get_native_precision()
    trainer = make_trainer(config, noise, Normalizer(128.0, 64.0), precision, mesh)
    state, metrics = trainer.advance(*trainer.initialize(), 1)
    startup, start = time.perf_counter() - start, time.perf_counter()
    while time.perf_counter() < start + _TIMING_SECONDS:
        state, metrics = trainer.advance(state, metrics, 2 * int(state.step) + 1)
    image_count = (int(state.step) - 1) * batch_size
    return startup, (time.perf_counter() - start) / (image_count * multiply_adds)
