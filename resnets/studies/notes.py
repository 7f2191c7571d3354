"""The notes under a report's table."""

from collections.abc import Iterator
from pathlib import Path

from resnets.config import identity
from resnets.runs.traits import format_total_steps, shorten_run_path
from resnets.studies.aggregation import Group
from resnets.studies.columns import format_number
from resnets.studies.metric import Metric
from resnets.studies.study_directory import Manifest, get_validation_error
from resnets.studies.summaries import Summary

_MAX_NOTED_PATHS = 5


def list_departures(manifest: Manifest | None, groups: list[Group]) -> Iterator[str]:
    """Yields each reason why the numbers are not comparable with the paper's."""
    if manifest:
        if manifest.budget < 1:
            yield f"schedules are cut to {manifest.budget:g} of their length"
        for name, value in manifest.overrides.items():
            yield f"{name} is {identity.format_setting_value(value)}"
    if any(run.status.scores.get("official_data") is False for g in groups for run in g.runs):
        yield "the data is not the official set"


def describe_omissions(omitted: dict[str, list[Path]], root: Path) -> Iterator[str]:
    """`omitted` has the directories that enter no number, by the reason."""
    for reason, paths in omitted.items():
        if names := [str(path.relative_to(root)) for path in dict.fromkeys(paths)]:
            if (excess := len(names) - _MAX_NOTED_PATHS) > 1:
                names[_MAX_NOTED_PATHS:] = [f"and {excess} more"]
            yield f"Left out, {reason}: {', '.join(names)}."


def describe_columns(rows: list[Summary], metric: Metric) -> Iterator[str]:
    reported = {name for row in rows for name, value in row.items() if value is not None}
    if metric.is_default:
        yield "Errors are on the test set at the last step, in percent. Loss and time are medians."
    else:
        yield f"The values are of {metric.label} at the last step. Loss and time are medians."
    if "difference" in reported:
        interval = ", with Welch's 95% interval" if "interval" in reported else ""
        yield f"A difference is of means{interval}."
    if any(run["state"] == "diverged" for row in rows for run in row["runs"]):
        rank = "ranks last in the median" if metric.is_minimized else "is left out of the median"
        yield f"A diverged run {rank}. It is left out of the mean."
    if "pelu_min" in reported:
        yield "PELU's mean is of the last five epochs. Its min is chosen on the test set."


def describe_searches_and_crashes(groups: list[Group]) -> Iterator[str]:
    for group in groups:
        if group.chosen:
            trials = "; ".join(
                f"{label}: {format_number(status.scores.get('validation_error')) or status.state}"
                for label, status in group.trials.items()
            )
            errors = list(map(get_validation_error, group.trials.values()))
            reason = "as the first of a tie in" if errors.count(min(errors)) > 1 else "by"
            yield f"{group.name} uses {group.chosen}, {reason} validation error ({trials})."
        statuses = {f"seed {run.seed}": run.status for run in group.runs} | group.trials
        for label, status in statuses.items():
            if status.state == "crashed":
                yield f"{group.name}, {label} crashed: {status.cause.partition('\n')[0][:200]}"


def describe_rows(groups: list[Group], rows: list[Summary], is_study: bool) -> Iterator[str]:
    for group, row in zip(groups, rows, strict=True):
        if is_study and row["differs_in"]:
            yield f"Row {group.name!r} differs from {row['baseline']!r} in {row['differs_in']}."
        if (record := group.record) and record.parent:
            verb = "resumes" if record.resumed_step else "starts"
            parent = shorten_run_path(row["parent"])
            others = " and its other seeds" if len(set(_list_parent_digests(group))) > 1 else ""
            yield (
                f"Row {group.name!r} {verb} from {parent}{others} at step "
                f"{record.parent['step']}, and has {format_total_steps(record)} steps in total."
            )


def describe_shared_parents(groups: list[Group]) -> Iterator[str]:
    for group in groups:
        digests = _list_parent_digests(group)
        if group.record and group.record.resumed_step and len(set(digests)) < len(digests):
            yield (
                f"Seeds of row {group.name!r} resume from the same checkpoint, so their spread "
                f"omits the variance of the first {group.record.resumed_step} steps."
            )


def _list_parent_digests(group: Group) -> list[str]:
    return [run.record.parent["digest"] for run in group.runs if run.record and run.record.parent]
