"""Trains a study's runs, one at a time in each worker. Several workers may share a directory."""

import os
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from resnets import console
from resnets.config import identity
from resnets.config.study import Study
from resnets.data.streamed import StreamedExamples
from resnets.errors import DivergedError, ResnetsError, RunError
from resnets.runs import json_io, locks
from resnets.runs.file_io import translate_write_errors, write_atomically
from resnets.runs.pooling import has_legacy_part
from resnets.runs.run_directory import RunDirectory
from resnets.runs.run_status import CRASH_FILE, FINAL_STATES, WORKER_LOCK_FILE, get_scores_path
from resnets.studies import gpu_workers
from resnets.studies.planner import Plan, make_plan
from resnets.studies.reporting import Report, report
from resnets.studies.study_directory import Job, PlannedRow
from resnets.training.evaluate_run import evaluate
from resnets.training.run_checks import warn_of_missing_outputs
from resnets.training.run_lookup import update_part_records
from resnets.training.signals import exit_on_sigterm
from resnets.training.train import train

_POLL_INTERVAL_SECONDS = 2
_NO_RESULT = b"The worker exited without a result, for example on SIGKILL or out of memory."


def study(
    source: Study | str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    seeds: int | None = None,
    budget: float = 1.0,
    overrides: Mapping[str, Any] | None = None,
    rows: Sequence[str] | None = None,
) -> Report:
    """Trains the unfinished runs of a study, and writes its report.

    On a machine with several GPUs, each GPU trains other runs if the data set fits in memory.

    Args:
        source: A `Study`, the path of a study file, or the name of a shipped study.
        workdir: The study directory. The default is runs/<name>-<hash>.
        seeds: The number of seeds for each row. The default is the study's.
        budget: The factor, above 0 and at most 1, by which every schedule is scaled.
        overrides: Settings, by dotted name, that apply to every row.
        rows: If given, only rows whose names contain one of these strings are trained.

    Returns:
        The study's `Report`. If a run crashes, `ResnetsError` is raised after the other runs.

    Example:
        >>> rows = resnets.grid({"model.shortcut": ["identity", "none"]})
        >>> report = resnets.study(resnets.Study("quickstart", rows), seeds=1, budget=0.05)
    """
    if jax.process_count() > 1:
        raise ResnetsError("A study's workers are independent. Do not use jax.distributed.")
    plan = make_plan(source, workdir, seeds, budget, overrides, rows)
    plan.directory.write_manifest(plan.manifest)
    _refresh_stored_runs(plan)
    crashes: dict[str, str] = {}  # The cause for each job's label. One command never retries a job.
    with exit_on_sigterm():
        if gpus := _choose_gpus(plan):
            replan = partial(make_plan, source, plan.directory.path, seeds, budget, overrides, rows)
            worker = partial(_run_worker, replan, plan.selected_rows, console.command_line)
            with jax.default_device(gpus[0]):
                with gpu_workers.run_workers(worker, gpus[1:], plan.directory.path):
                    _run_jobs(plan, crashes)
                _run_jobs(plan, crashes)  # Those that another worker did not finish.
        else:
            _run_jobs(plan, crashes)
    with plan.directory.make_lock():
        result = report(plan.directory.path)
        try:
            result.write(plan.directory.path)
        except ResnetsError as error:
            console.log_warning(f"The report's files were not written: {error}")
    if crashes:
        console.log_info(result.table())
        label, cause = next(iter(crashes.items()))
        raise RunError(
            f"{len(crashes)} of the runs crashed, and the same command retries them. "
            f"The first was {label}: {cause}"
        )
    return result


def _refresh_stored_runs(plan: Plan) -> None:
    # `train` is not called for finished runs, so its checks of stored runs are repeated here.
    for key in dict.fromkeys(key for row in plan.selected_rows for key in row.keys):
        config, records = plan.experiments[key], plan.directory.read_records(f"*-{key}/seed*")
        for path in (path for path, record in records.items() if has_legacy_part(record)):
            with translate_write_errors(path):
                update_part_records(RunDirectory(path), identity.serialize_settings(config))
        if finished := [run for run in map(RunDirectory, records) if run.result.exists()]:
            warn_of_missing_outputs(config, finished[0], config.train.steps)
    # The images at the `data.dir` of a row's `evaluate` may have changed since they were scored.
    for job in plan.list_jobs():
        data_directory = job.evaluate.get("data.dir")
        if data_directory and Path(data_directory).expanduser().exists():
            with translate_write_errors(path := plan.directory.find_run_path(job)):
                get_scores_path(path, job.evaluate).unlink(missing_ok=True)


def _choose_gpus(plan: Plan) -> list[Any]:
    """Returns the GPUs that each train other runs, or none if each run uses every device.

    A step on small images is bound by kernel launches, to which a second GPU adds all-reduces.
    """
    if len(gpus := gpu_workers.list_gpus()) < 2:
        return []
    states = ((job, plan.directory.read_job_status(job).state) for job in plan.list_jobs())
    configs = [plan.make_config(job) for job, state in states if state not in FINAL_STATES]
    if any(isinstance(plan.load_dataset(config).train, StreamedExamples) for config in configs):
        return []
    searching_count = sum(map(plan.directory.is_searching, plan.selected_rows))
    return gpus[: len(configs) + searching_count * plan.manifest.seeds]


def _run_worker(
    replan: Callable[[], Plan], expected_rows: list[PlannedRow], command_line: list[str] | None
) -> None:
    """Plans again, as the parts that a config file defines cannot be pickled."""
    console.command_line = command_line  # Each run stores it.
    plan = replan()
    if [row.keys for row in plan.selected_rows] != [row.keys for row in expected_rows]:
        raise RunError("The study's files or data have changed since the command started.")
    with exit_on_sigterm():
        _run_jobs(plan, {})


def _run_jobs(plan: Plan, crashes: dict[str, str]) -> None:
    while _run_pending_jobs(plan, crashes):
        pass


def _run_pending_jobs(plan: Plan, crashes: dict[str, str]) -> bool:
    """Makes one pass over the jobs, and returns whether another pass may find more."""

    def get_state(job: Job) -> str:
        return plan.directory.read_job_status(job).state

    jobs = plan.list_jobs()
    pending = [j for j in jobs if j.label not in crashes and get_state(j) not in FINAL_STATES]
    for number, job in enumerate(pending, start=1):
        if get_state(job) in (*FINAL_STATES, "running"):
            continue
        path = plan.directory.find_run_path(job)
        lock_path = path / WORKER_LOCK_FILE
        with translate_write_errors(path), locks.try_lock(lock_path) as acquired:
            if acquired and get_state(job) not in FINAL_STATES:
                console.log_info(f"\nRun {number} of {len(pending)}: {job.label}")
                if cause := _run_job(plan, job, path):
                    console.log_warning(f"{job.label} crashed: {cause}")
                    crashes[job.label] = cause
    # A trial that another worker is running will add jobs when it finishes.
    if any(get_state(job) == "running" for row in plan.selected_rows for job in row.trials):
        time.sleep(_POLL_INTERVAL_SECONDS)
        return True
    return plan.list_jobs() != jobs


def _run_job(plan: Plan, job: Job, path: Path) -> str | None:
    """Returns the cause if the job crashes."""
    config, crash_file = plan.make_config(job), path / CRASH_FILE
    write_atomically(crash_file, _NO_RESULT)  # A killed process could not write it afterwards.
    try:
        train(config, path, dataset=plan.load_dataset(config))
        if job.evaluate:
            json_io.write(get_scores_path(path, job.evaluate), evaluate(path, job.evaluate, config))
    except DivergedError:
        console.log_info("The run diverged, which counts as a result.")
    except Exception as error:
        cause = str(error) if isinstance(error, ResnetsError) else repr(error)
        details = f"{cause}\n\n{traceback.format_exc()}"
        write_atomically(crash_file, details.encode("utf-8", "replace"))
        return cause
    except BaseException:  # An interrupt is not a crash.
        crash_file.unlink()
        raise
    crash_file.unlink()
    return None
