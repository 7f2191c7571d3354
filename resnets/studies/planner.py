"""Expands a study into its experiments, and checks all of them before any is trained."""

import contextlib
import glob
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnets.config import identity
from resnets.config.network_spec import make_network_spec
from resnets.config.resolver import resolve
from resnets.config.schema import SETTINGS, Config, Settings, flatten, unflatten
from resnets.config.settings.data import count_classes_and_images
from resnets.config.study import (
    LENGTH_SETTINGS,
    Row,
    Study,
    load_study,
    name_overrides,
    select_rows,
    serialize_overrides,
)
from resnets.data.dataset import Dataset
from resnets.errors import ConfigError, ResnetsError
from resnets.runs.run_directory import RunRecord
from resnets.studies.matching import RunMatcher
from resnets.studies.study_directory import Candidate, Job, Manifest, PlannedRow, StudyDirectory
from resnets.training.legacy_pipeline import keep_legacy_pipeline

MAX_SEEDS = 1000
_MIN_LOG_ROWS = 20  # A run that the budget shortens still needs enough points for a curve.


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    experiments: dict[str, Config]  # The resolved config, at seed 0, of each key in the manifest.
    selected_rows: list[PlannedRow]
    directory: StudyDirectory
    load_dataset: Callable[[Config], Dataset]  # It opens each data set once.

    def make_config(self, job: Job) -> Config:
        return unflatten(flatten(self.experiments[job.key]) | {"seed": job.seed})

    def list_jobs(self) -> list[Job]:
        """Returns the trials, then the jobs of each seed in turn, without duplicates."""
        jobs = [job for row in self.selected_rows for job in row.trials]
        winners = [(row, self.directory.select_candidate(row)) for row in self.selected_rows]
        for seed in range(self.manifest.seeds):
            jobs += [row.make_job(winner, seed) for row, winner in winners if winner]
        unique: dict[object, Job] = {}
        for job in jobs:
            unique.setdefault((job.key, job.seed, identity.compute_short_hash(job.evaluate)), job)
        return list(unique.values())


def make_plan(
    source: Study | str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None,
    seeds: int | None,
    budget: float,
    overrides: Mapping[str, Any] | None,
    rows: Sequence[str] | None,
    dry_run: bool = False,
) -> Plan:
    """Reads the data and parent of each row that will train, as they are part of its identity."""
    study = source if isinstance(source, Study) else load_study(source)
    seeds, overrides = study.seeds if seeds is None else seeds, dict(overrides or {})
    if not (isinstance(seeds, int) and 1 <= seeds <= MAX_SEEDS):
        raise ConfigError(f"seeds must be an integer from 1 to {MAX_SEEDS:,}, not {seeds}.")
    if not 0 < budget <= 1:
        raise ConfigError(f"budget must be a fraction above 0 and at most 1, not {budget}.")
    recorded = {
        name: value
        for name, value in serialize_overrides(overrides).items()
        if SETTINGS[name].affects_result or name in ("train.init_from", "train.resume_from")
    }
    _check_not_swept(study, overrides.keys())
    selected = select_rows([row.name for row in study.rows], rows)
    budget = float(budget)
    manifest = Manifest(study.name, study.title, seeds, budget, recorded, study.per_epoch, [])
    directory = StudyDirectory(workdir) if workdir else _find_default_directory(manifest)
    records = directory.read_records("*-*/seed*")
    # Every config is checked before any data is read.
    configs = {
        row.name: [
            _resolve_candidate(study, row, overrides, searched, budget, records.values())
            for searched in row.candidates
        ]
        for row in study.rows
    }
    directory.check_compatible(manifest)
    matcher = RunMatcher(directory, records, configs.keys())
    # Rows with one provisional key are one experiment, even if this command trains only one.
    provisional_keys: defaultdict[str, list[str]] = defaultdict(list)
    requests: defaultdict[str, list[Config]] = defaultdict(list)
    experiments: dict[str, Config] = {}

    def register_config(row: Row, config: Config) -> tuple[str, str]:
        will_train = row.name in selected and not dry_run
        with _prefix_errors(row):
            if will_train:
                make_network_spec(config)  # It raises for an impossible network.
            key, provisional_key = matcher.find_keys(row.name, config, will_train)
        experiments.setdefault(key, config)
        provisional_keys[key].append(provisional_key)
        requests[provisional_key].append(config)
        return key, provisional_key

    for row in study.rows:
        labels, candidates = name_overrides(row.candidates), []
        for label, (trial, config) in zip(labels, configs[row.name], strict=True):
            trial_key = register_config(row, trial)[0] if trial else None
            candidates.append(Candidate(label, trial_key, *register_config(row, config)))
        baseline, evaluate = row.baseline or study.rows[0].name, serialize_overrides(row.evaluate)
        manifest.rows.append(PlannedRow(row.name, row.published, baseline, evaluate, candidates))
    for key, config in experiments.items():
        _merge_outputs(config, [other for k in provisional_keys[key] for other in requests[k]])
    selected_rows = [row for row in manifest.rows if row.name in selected]
    return Plan(manifest, experiments, selected_rows, directory, matcher.load_dataset)


def _check_not_swept(study: Study, overridden: Collection[str]) -> None:
    """Raises if the rows or the seeds differ in one of the `overridden` settings."""
    if "seed" in overridden:
        raise ConfigError("The study sweeps seed, so it cannot be overridden. Use --seeds=N.")
    configs = [
        study.make_config(row, v, row.evaluate) for row in study.rows for v in row.candidates
    ]
    for name in sorted(overridden):
        for alias in LENGTH_SETTINGS if name in LENGTH_SETTINGS else [name]:
            first, *others = (identity.serialize_value(c[alias], alias) for c in configs)
            if not all(identity.is_same_value(first, other) for other in others):
                raise ConfigError(
                    f"The study sweeps {name}, so it cannot be overridden. Write a custom study."
                )


@contextlib.contextmanager
def _prefix_errors(row: Row) -> Iterator[None]:
    try:
        yield
    except ResnetsError as error:
        raise type(error)(f"Row {row.name!r}: {error}") from None


def _resolve_candidate(
    study: Study,
    row: Row,
    overrides: Settings,
    searched: Settings,
    budget: float,
    records: Collection[RunRecord],
) -> tuple[Config | None, Config]:
    """Returns the config of the validation trial, if values are `searched`, and of the runs."""

    def resolve_config(*layers: Settings) -> Config:
        requested = study.make_config(row, overrides, searched, {"seed": 0}, *layers)
        config = resolve(keep_legacy_pipeline(requested, records))
        train = config.train
        train.steps = max(1, round(budget * train.steps))
        train.keep_steps = tuple(max(1, round(budget * step)) for step in train.keep_steps)
        if budget < 1:
            train.log_every = min(train.log_every, math.ceil(train.steps / _MIN_LOG_ROWS))
        if study.per_epoch and not train.eval_every:
            _, image_count = count_classes_and_images(flatten(config))
            train.eval_every = max(1, round(image_count / train.batch_size))
        resolve(unflatten(flatten(config) | dict(row.evaluate)))  # This validates `evaluate`.
        return config

    with _prefix_errors(row):
        return resolve_config({"data.validation": True}) if searched else None, resolve_config()


def _merge_outputs(shared: Config, configs: list[Config]) -> None:
    """Makes the `shared` run write the outputs that any of its rows' `configs` requests."""
    shared.train.record_gradients = any(config.train.record_gradients for config in configs)
    shared.train.keep_steps = tuple(sorted({n for c in configs for n in c.train.keep_steps}))
    shared.train.callbacks = tuple({id(f): f for c in configs for f in c.train.callbacks}.values())
    for name in "log_every", "eval_every":
        shared.train[name] = min(filter(None, (c.train[name] for c in configs)), default=None)


def _find_default_directory(manifest: Manifest) -> StudyDirectory:
    default = Path("runs", f"{manifest.name}-{identity.compute_short_hash(manifest.identity)}")
    # Release 0.4.0 gave a part in the overrides another digest, and so another directory name.
    if not default.exists() and any(isinstance(v, dict) for v in manifest.overrides.values()):
        for file in sorted(default.parent.glob(f"{glob.escape(manifest.name)}-*/study.json")):
            directory = StudyDirectory(file.parent)
            if directory.read_manifest() and not directory.list_conflicts(manifest):
                return directory
    return StudyDirectory(default)
