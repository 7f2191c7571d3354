"""Reports a directory of runs as a table and a figure."""

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resnets.config.study import select_rows
from resnets.errors import ConfigError, RunError
from resnets.runs import table_formats
from resnets.runs.figure_formats import FIGURE_FORMATS, check_figure_format
from resnets.runs.file_io import check_outputs, is_recorded_output, write_result_files
from resnets.runs.listing import FoundRuns, find_runs, tabulate_settings
from resnets.runs.pooling import select_plotted_runs
from resnets.studies import notes, sweep
from resnets.studies.aggregation import Group, collect_groups
from resnets.studies.columns import make_columns, make_records
from resnets.studies.metric import Metric
from resnets.studies.study_directory import Manifest, StudyDirectory
from resnets.studies.summaries import Summary, get_shared_settings, summarize_group

if TYPE_CHECKING:
    from resnets.plotting import Figure

_CAVEAT = "The values are not comparable with published figures."


class Report(dict[str, Any]):
    """A dictionary of "title", "metric", "notes", "rows", "workdir", "skipped" and "comparable"."""

    file_stem = "report"
    plotted_runs: dict[str, list[Path]]  # By the row's name.

    def table(self) -> str:
        """Returns the table and its notes as text for a terminal."""
        return table_formats.format_text(self["title"], self._make_columns(), self["notes"])

    def markdown(self) -> str:
        """Returns the table and its notes as GitHub-flavoured Markdown."""
        return table_formats.format_markdown(self["title"], self._make_columns(), self["notes"])

    def latex(self) -> str:
        """Returns a booktabs `table`, which shrinks to the line width if graphicx is loaded."""
        columns = {n: c for n, c in self._make_columns().items() if n not in ("by seed", "time")}
        table_notes = list(self["notes"])
        # A long heading would shrink the whole table.
        if heading := next((n for n in columns if n.startswith("difference from ")), None):
            columns = {"difference" if n == heading else n: c for n, c in columns.items()}
            table_notes.append(f"The baseline is {heading.removeprefix('difference from ')}.")
        return table_formats.format_latex(self["title"], columns, table_notes)

    def csv(self) -> str:
        """Returns the rows as CSV, without rounding, and with a column for each setting."""
        records = make_records(self["rows"], self["metric"], self["comparable"])
        return table_formats.format_csv(records)

    def figure(self) -> "Figure":
        """Returns a Matplotlib figure of each row's training loss and metric, step by step."""
        from resnets.studies.figures import plot_comparison  # Matplotlib is slow to import.

        title = self["title"] if self["comparable"] else f"{self['title']}\n{_CAVEAT}"
        return plot_comparison(self["rows"], self.plotted_runs, Metric(self["metric"]), title)

    def write(self, output_directory: str | os.PathLike[str], format: str = "png") -> None:
        """Writes the .md, .csv, .tex and figure, or raises if one would overwrite a user's file."""
        check_figure_format(format)
        directory, stem = Path(output_directory).expanduser(), self.file_stem
        texts = {"md": self.markdown(), "csv": self.csv(), "tex": self.latex()}
        texts = {f"{stem}.{suffix}": text for suffix, text in texts.items()}
        # An earlier figure in another format is redrawn, as it would contradict the new table.
        formats = {
            name: suffix
            for suffix in FIGURE_FORMATS
            if is_recorded_output(directory / (name := f"{stem}.{suffix}")) or suffix == format
        }

        def render_figures() -> dict[str, bytes]:
            figure = self.figure()
            return {name: figure.render(suffix) for name, suffix in formats.items()}

        check_outputs(directory, [*texts, *formats])
        write_result_files(directory, texts, render_figures, formats)

    def _make_columns(self) -> table_formats.Columns:
        return make_columns(self["rows"], Metric(self["metric"]))

    def __repr__(self) -> str:
        return f"<report of {len(self['rows'])} rows: {self['title']}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.table())}</pre>"


class SweepReport(Report):
    """A report with the setting "x". Its tables are pivots, and a row has "x" and "series"."""

    file_stem = "sweep"

    def figure(self) -> "Figure":
        """Returns a Matplotlib figure of the metric against x, with the spread over seeds."""
        from resnets.studies.figures import plot_sweep  # Matplotlib is slow to import.

        caveats = [note for note in self["notes"] if note.startswith(sweep.OTHER_DIFFERENCES)]
        if not self["comparable"]:
            caveats.append(_CAVEAT)
        return plot_sweep(self["rows"], self["x"], Metric(self["metric"]), caveats)

    def _make_columns(self) -> table_formats.Columns:
        return sweep.make_pivot(self["rows"], self["x"], Metric(self["metric"]))


def report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    x: str | None = None,
    group: str | Sequence[str] = (),
    metric: str = "test_error",
    rows: str | Sequence[str] | None = None,
    format: str = "png",
) -> Report:
    """Summarizes a study, finished or not, or any directory that has runs below it.

    Args:
        folder: The directory to search for runs.
        out: If given, the directory in which report.md, .csv, .tex and the figure are written.
            With `x`, the files are named sweep.*.
        x: A setting's dotted name. The table becomes a pivot with one line for each of its
            values, and the figure shows the metric against it.
        group: With `x`, the setting or settings that define the pivot's columns and the series.
        metric: The score to summarize, which is any number in the runs' result.json.
        rows: If given, only rows whose names contain one of these strings are reported.
        format: The figure's file format: "png", "pdf" or "svg".

    Returns:
        A `Report`, whose "rows" has one dictionary of statistics for each experiment.

    Example:
        >>> text = resnets.report("results/reduced").table()
        >>> sweep = resnets.report("results/reduced", x="model.depth", group="model.shortcut")
    """
    check_figure_format(format)
    group = [group] if isinstance(group, str) else list(dict.fromkeys(group or ()))
    if group and (x is None or x in group):
        raise ConfigError(f"group={group[0]} needs another setting as x (--x=SETTING).")
    swept_traits = [] if x is None else list(map(sweep.get_trait_name, [x, *group]))
    directory, reported = StudyDirectory(folder), Metric(metric)
    found, manifest = find_runs(directory.path), directory.read_manifest()
    if not (groups := collect_groups(directory, manifest, found.records)):
        raise RunError(f"{directory.path} contains no study and no runs.")
    reported.check_recorded(run for g in groups for run in g.runs)
    by_name, selected = {g.name: g for g in groups}, select_rows([g.name for g in groups], rows)
    groups = [g for g in groups if g.name in selected]
    summaries, result = _summarize_groups(groups, by_name, reported, manifest), Report()
    if x is None:
        table_notes = [*notes.describe_columns(summaries, reported)]
        row_notes = [*notes.describe_rows(groups, summaries, is_study=bool(manifest))]
    else:
        result = SweepReport(x=x, group=group)
        summaries, row_notes = sweep.arrange_rows(
            groups, summaries, swept_traits[0], swept_traits[1:]
        )
        table_notes = [sweep.describe_cells(summaries, reported)]
    if departures := "; ".join(notes.list_departures(manifest, groups)):
        table_notes.insert(0, f"These numbers are not comparable with the paper's: {departures}.")
    omitted = _find_omitted_runs(groups, found, reported)
    table_notes += notes.describe_omissions(omitted, directory.path)
    row_notes += notes.describe_shared_parents(groups)
    result.update(
        title=(manifest.title or manifest.name) if manifest else directory.path.resolve().name,
        metric=metric,
        comparable=not departures,
        notes=[*table_notes, *notes.describe_searches_and_crashes(groups), *row_notes],
        rows=summaries,
        skipped=list(dict.fromkeys(str(path) for paths in omitted.values() for path in paths)),
        workdir=str(directory.path),
    )
    # A row that is scored again logged other errors than the reported ones.
    result.plotted_runs = {
        g.name: [run.path.absolute() for run in select_plotted_runs(g.runs)]
        for g in groups
        if not g.evaluate
    }
    if out is not None:
        result.write(out, format)
    return result


def _summarize_groups(
    groups: list[Group], by_name: dict[str, Group], metric: Metric, manifest: Manifest | None
) -> list[Summary]:
    per_epoch, summaries = bool(manifest and manifest.per_epoch), []
    all_settings = tabulate_settings(list(map(get_shared_settings, groups)))
    for group, settings in zip(groups, all_settings, strict=True):
        baseline = by_name.get(group.baseline or "") if group.baseline != group.name else None
        summary = summarize_group(group, baseline, metric, per_epoch)
        summaries.append(summary | {"settings": settings})
    return summaries


def _find_omitted_runs(
    groups: list[Group], found: FoundRuns, metric: Metric
) -> dict[str, list[Path]]:
    runs = [run for group in groups for run in group.runs]
    damaged = [run.path for run in runs if run.status.state == "damaged"]
    done = [run for run in runs if run.status.state == "done"]
    return {
        "as damaged or foreign": [*found.skipped, *damaged],
        "as repeats of a seed": [path for run in runs for path in run.duplicates],
        f"with no finite {metric.name}": [r.path for r in done if metric.get_value(r) is None],
    }
