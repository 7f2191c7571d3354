"""The commands that apply a trained run to images."""

from argparse import Namespace

import resnets
from resnets.commands.registry import (
    EMA_ARGUMENT,
    RUN_ARGUMENTS,
    Output,
    format_errors,
    make_argument,
    register_command,
    select_options,
)
from resnets.config.schema import Settings
from resnets.console import escape_unprintable
from resnets.errors import ConfigError
from resnets.runs.figure_formats import FIGURE_FORMATS

_SPLITS = "test", "validation", "train"


@register_command(
    "evaluate",
    *RUN_ARGUMENTS,
    EMA_ARGUMENT,
    make_argument("--split", "default: test, and validation if there is one", choices=_SPLITS),
    make_argument("--out", "a directory for the predictions and the mistakes", metavar="DIR"),
    make_argument("--format", "of the figures in --out; default: png", choices=FIGURE_FORMATS),
)
def run_evaluate(args: Namespace, overrides: Settings) -> Output:
    """Scores a run on a split of its data, and reports its mistakes."""
    if args.format and args.out is None:
        raise ConfigError(f"--format={args.format} applies to the figures of --out=DIR. Add --out.")
    options = select_options(args, "split", "out", "format", "ema")
    result = resnets.evaluate(args.run, overrides, args.config, args.step, **options)
    text = f"{result['model']} at step {result['step']:,}: {format_errors(result, _SPLITS)}."
    return result, text if args.out is None else f"{text}\nPredictions and mistakes: {args.out}"


@register_command(
    "predict",
    *RUN_ARGUMENTS,
    EMA_ARGUMENT,
    make_argument("images", "image files, or directories of them", metavar="IMAGE", nargs="+"),
    make_argument("--top", "the number of classes to list; default: 5", type=int, default=5),
)
def run_predict(args: Namespace, overrides: Settings) -> Output:
    """Classifies image files with a run."""
    options = select_options(args, "config", "step", "ema")
    rows = resnets.predict(args.run, args.images, args.top, overrides, **options)
    lines = []
    for row in rows:
        lines += [row["file"], *(f"{c['probability']:8.1%}  {c['name']}" for c in row["classes"])]
    return rows, "\n".join(map(escape_unprintable, lines))
