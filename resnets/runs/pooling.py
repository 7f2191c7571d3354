"""Pools the runs that differ only in their seed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from resnets import console
from resnets.config import identity, parts
from resnets.config.schema import Settings
from resnets.runs.run_directory import RunRecord
from resnets.runs.run_status import FINAL_STATES, Status


@dataclass(frozen=True)
class Run:
    seed: int
    path: Path
    status: Status
    record: RunRecord | None = None  # It is None until the run starts.
    duplicates: tuple[Path, ...] = ()  # Other runs of this experiment and seed, which are ignored.


def has_legacy_part(record: RunRecord) -> bool:
    """Returns whether release 0.4.0 recorded a part, which then matches by name and arguments."""
    return any(map(parts.has_source_digest, record.settings.values()))


def pool_seeds(runs: Iterable[Run]) -> list[list[Run]]:
    """Of two runs with one seed, such as a directory and its copy, the first finished is kept."""
    pools: list[dict[int, Run]] = []
    # Parts have no exact key, so only the experiments that agree in all else are compared.
    similar: dict[str, list[tuple[Settings, dict[int, Run]]]] = defaultdict(list)
    for run in runs:
        assert run.record
        experiment = run.record.seedless_identity
        plain_values = sorted((n, v) for n, v in experiment.items() if not isinstance(v, dict))
        # Release 0.4.0's records of parts match newer ones only approximately.
        candidates = similar[repr((plain_values, has_legacy_part(run.record)))]
        matches = (p for key, p in candidates if not identity.list_differences(key, experiment))
        if (by_seed := next(matches, None)) is None:
            pools.append(by_seed := {})
            candidates.append((experiment, by_seed))
        if (first := by_seed.setdefault(run.seed, run)) is not run:
            kept, ignored = (first, run) if first.status.state in FINAL_STATES else (run, first)
            by_seed[run.seed] = replace(kept, duplicates=(*first.duplicates, ignored.path))
            console.log_warning(
                f"{ignored.path} repeats the seed of {kept.path}, which counts once. It is skipped."
            )
    return [[by_seed[seed] for seed in sorted(by_seed)] for by_seed in pools]


def select_plotted_runs(runs: list[Run]) -> list[Run]:
    """Returns the runs that are done, or all that have started if none is."""
    started = [run for run in runs if run.record]
    return [run for run in started if run.status.state == "done"] or started
