"""The commands that work on many runs."""

from argparse import Namespace
from pathlib import Path

import resnets
from resnets.commands.registry import (
    WORKDIR_ARGUMENT,
    Output,
    make_argument,
    register_command,
    select_options,
)
from resnets.config.schema import Settings
from resnets.errors import ConfigError
from resnets.runs.figure_formats import FIGURE_FORMATS


@register_command(
    "study",
    make_argument("name", "a study file, or a shipped study's name", metavar="NAME"),
    WORKDIR_ARGUMENT,
    make_argument("--seeds", "the number of seeds, from seed 0; default: the study's", type=int),
    make_argument("--budget", "the fraction of each schedule to run; default: 1", type=float),
    make_argument("--rows", "run only the rows whose names contain this text", action="append"),
    make_argument("--dry-run", "list the runs and estimate their duration", action="store_true"),
)
def run_study(args: Namespace, overrides: Settings) -> Output:
    """Runs every row of a table on several seeds."""
    run = resnets.estimate_study if args.dry_run else resnets.study
    options = select_options(args, "seeds", "budget", "rows")
    result = run(args.name, args.workdir, overrides=overrides, **options)
    return result, result.table()


@register_command(
    "report",
    make_argument("directory", "a study directory, or any directory of runs", metavar="DIR"),
    make_argument("--out", "the directory for the tables and the figure; default: DIR"),
    make_argument("--x", "plot the metric against this setting, and pivot", metavar="SETTING"),
    make_argument(
        "--group", "with --x, one series for each value", metavar="SETTING", action="append"
    ),
    make_argument("--metric", "a number in result.json; default: test_error", metavar="NAME"),
    make_argument("--rows", "report only the rows whose names contain this text", action="append"),
    make_argument("--format", "the figure's format", choices=FIGURE_FORMATS, default="png"),
)
def run_report(args: Namespace, overrides: Settings) -> Output:
    """Writes the table and the figure of a study, or of any directory of runs."""
    _reject_overrides(overrides)
    out, options = args.out or args.directory, select_options(args, "x", "metric", "rows", "format")
    group = [name.strip() for names in args.group or () for name in names.split(",")]
    result = resnets.report(args.directory, out, group=group, **options)
    files = Path(out, f"{result.file_stem}.{{md,csv,tex,{args.format}}}")
    return result, f"{result.table()}\nTables and figure: {files}"


@register_command(
    "list",
    make_argument("directory", "default: runs", metavar="DIR", nargs="?", default="runs"),
    make_argument("--csv", "print every score and setting, as CSV", action="store_true"),
    make_argument("--steps", "print a CSV line for each logged step", action="store_true"),
)
def run_list(args: Namespace, overrides: Settings) -> Output:
    """Lists the runs below a directory, with the settings in which they differ."""
    from resnets.runs import listing, listing_table, table_formats  # Other commands start sooner.

    _reject_overrides(overrides)
    runs = listing.load_runs(args.directory, steps=args.steps)
    if args.json:
        return runs, ""
    if args.csv or args.steps:
        return runs, table_formats.format_csv(runs).removesuffix("\n")
    return runs, listing_table.format_listing(runs) if runs else f"{args.directory} has no runs."


def _reject_overrides(overrides: Settings) -> None:
    if overrides:
        raise ConfigError(f"Runs are shown as they are, so {next(iter(overrides))} is fixed.")
