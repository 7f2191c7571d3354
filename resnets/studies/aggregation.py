"""Groups the runs under a directory into rows. Runs are pooled only if only their seeds differ."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from resnets.config import naming
from resnets.config.schema import Settings
from resnets.runs.pooling import Run, pool_seeds
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.run_status import Status, read_status
from resnets.runs.traits import get_traits
from resnets.studies.study_directory import Manifest, PlannedRow, StudyDirectory

type Records = dict[Path, RunRecord]


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]
    baseline: str | None = None
    published: float | str | None = None
    evaluate: Settings = field(default_factory=dict)  # The overrides under which runs are scored.
    trials: dict[str, Status] = field(default_factory=dict)  # By the candidate's label.
    chosen: str | None = None

    @property
    def record(self) -> RunRecord | None:
        return next((run.record for run in self.runs if run.record), None)

    @cached_property
    def traits(self) -> Settings | None:
        scoring = {f"scored with {name}": value for name, value in self.evaluate.items()}
        return get_traits(self.record) | scoring | {"seed": None} if self.record else None


def collect_groups(
    directory: StudyDirectory, manifest: Manifest | None, records: Records
) -> list[Group]:
    """Returns the study's rows, followed by the trained runs that belong to no row."""
    # Imported weights have no data fingerprint.
    records = {path: record for path, record in records.items() if record.data_fingerprint}
    groups, assigned_paths, by_parent = [], set(), defaultdict[Path, Records](dict)
    for path, record in records.items():
        by_parent[path.parent][path] = record
    if manifest:
        for row in manifest.rows:
            groups += _group_row(directory, row, manifest.seeds, by_parent)
            assigned_paths |= set(map(directory.find_run_path, row.trials))
    assigned_paths |= {p for g in groups for run in g.runs for p in (run.path, *run.duplicates)}
    others = _pool_records({p: r for p, r in records.items() if p not in assigned_paths}, {})
    names = _make_labels([group.runs for group in groups] + others)[len(groups) :] if others else []
    baselines: dict[str | None, str] = {}  # Errors are compared only within one data set.
    for name, runs in sorted(zip(names, others, strict=True), key=lambda row: _get_sort_key(*row)):
        baseline = baselines.setdefault(records[runs[0].path].data_fingerprint, name)
        groups.append(
            Group(f"in no row: {name}", runs) if manifest else Group(name, runs, baseline)
        )
    return groups


def _get_sort_key(label: str, runs: list[Run]) -> list[list[str | float]]:
    """Orders by path without a default directory's hash, then by label. Numbers compare as such."""
    path = re.sub(r"-[0-9a-f]{8}(?=/|$)", "", runs[0].path.as_posix())
    pieces = (re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", text) for text in (path, label))
    return [[float(p) if index % 2 else p for index, p in enumerate(split)] for split in pieces]


def _group_row(
    directory: StudyDirectory, row: PlannedRow, seed_count: int, by_parent: dict[Path, Records]
) -> list[Group]:
    statuses = map(directory.read_job_status, row.trials)
    trials = {c.label: status for c, status in zip(row.candidates, statuses, strict=False)}
    group = Group(row.name, [], row.baseline, row.published, row.evaluate, trials)
    if not (winner := directory.select_candidate(row)):
        pending_seeds = range(seed_count if directory.is_searching(row) else 0)
        return [replace(group, runs=[Run(n, Path(), Status("waiting")) for n in pending_seeds])]
    group = replace(group, chosen=winner.label or None)
    parent = directory.find_run_path(row.make_job(winner, 0)).parent
    # The seeds of one row can still differ in the data found at a path, or in their precision.
    first, *others = _pool_records(started := by_parent[parent], row.evaluate) or [[]]
    names = _make_labels([first, *others])[1:] if others else []
    for seed in set(range(seed_count)) - {run.seed for run in first}:
        if (path := parent / f"seed{seed}") not in started:
            status = read_status(path, row.evaluate)
            # A score whose settings cannot be read may be that of any experiment.
            is_damaged = status.scores or RunDirectory(path).has_record()
            first.append(Run(seed, path, Status("damaged") if is_damaged else status))
    return [replace(group, runs=sorted(first, key=lambda run: run.seed))] + [
        replace(group, name=f"{row.name} ({name})", runs=runs)
        for name, runs in zip(names, others, strict=True)
    ]


def _pool_records(records: Records, evaluate: Settings) -> list[list[Run]]:
    return pool_seeds(
        Run(record.settings["seed"], path, read_status(path, evaluate), record)
        for path, record in records.items()
    )


def _make_labels(pools: list[list[Run]]) -> list[str]:
    """The label is empty for a pool in which no run has started."""
    all_traits = [Group("", runs).traits for runs in pools]
    distinct = {repr(traits): traits for traits in all_traits if traits}
    labels = dict(zip(distinct, naming.make_labels(list(distinct.values())), strict=True))
    return [labels.get(repr(traits), "") for traits in all_traits]
