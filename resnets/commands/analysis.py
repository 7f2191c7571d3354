"""The commands that look inside a network."""

import re
from argparse import Namespace

import resnets
from resnets.commands.registry import (
    RUN_ARGUMENTS,
    Output,
    make_argument,
    register_command,
    resolve_config,
    select_options,
)
from resnets.config import validation
from resnets.config.schema import Settings
from resnets.errors import ConfigError
from resnets.runs.figure_formats import FIGURE_FORMATS

_VALUE_SEPARATOR = re.compile(r",(?![^(\[]*[)\]])")  # Not a comma inside a tuple such as (3, 4).


@register_command(
    "gradflow",
    make_argument("runs", "run directories, or directories of runs", metavar="RUN", nargs="*"),
    make_argument("--config", "a config to measure, or RUN's parts; repeatable", action="append"),
    make_argument("--vary", "values of a setting to compare", metavar="NAME=A,B", action="append"),
    make_argument("--out", "the directory for gradflow.json and the figures", required=True),
    make_argument("--images", "the number of images; default: 16", type=int),
    make_argument("--bn-statistics", "default: batch", choices=["batch", "running"]),
    make_argument("--paths", "also split the gradient by path length", action="store_true"),
    make_argument("--remove-units", "also evaluate without each unit", action="store_true"),
    make_argument("--step", "checkpoints, such as 0,1000; default: the latest", action="append"),
    make_argument("--format", "the figures' file format; default: png", choices=FIGURE_FORMATS),
)
def run_gradflow(args: Namespace, overrides: Settings) -> Output:
    """Measures gradients and activations by depth, in runs or at a config's initialisation."""
    if args.runs and args.vary:
        raise ConfigError("--vary applies to configs, and not to runs.")
    if not (args.runs or args.config):
        raise ConfigError("gradflow needs a run directory or --config.")
    options = select_options(args, "images", "bn_statistics", "paths", "remove_units", "format")
    if args.step:
        options["step"] = _parse_steps(",".join(args.step))
    if args.runs:
        sources, options = args.runs, options | {"overrides": overrides, "config": args.config}
    else:
        variants = _expand_sweeps(args.vary or [], overrides)
        sources = [resolve_config(name, variant) for name in args.config for variant in variants]
    result = resnets.gradient_flow(sources, args.out, **options)
    return result, f"{result.table()}\nFigures and gradflow.json: {args.out}"


def _parse_steps(text: str) -> list[int]:
    steps = [step.strip() for step in text.split(",")]
    if not all(re.fullmatch("0|[1-9][0-9]*", step) for step in steps):
        raise ConfigError(f"--step is {text!r}; expected integers such as 0,1000,64000.")
    return list(map(int, steps))


def _expand_sweeps(sweeps: list[str], overrides: Settings) -> list[Settings]:
    choices = {}
    for sweep in sweeps:
        name, _, values = map(str.strip, sweep.partition("="))
        texts = [text.strip() for text in _VALUE_SEPARATOR.split(values)]
        if not all(texts):
            raise ConfigError(f"--vary is {sweep!r}; expected NAME=A,B, such as model.depth=20,56.")
        if name in overrides or name in choices:
            raise ConfigError(f"{name} is given twice: --vary already sets it.")
        choices[name] = [validation.parse_value(name, text) for text in texts]
    return [overrides | variant for variant in resnets.grid(choices)]


@register_command(
    "saliency",
    *RUN_ARGUMENTS,
    make_argument("image", "a file, or test:N for the run's Nth test image", metavar="IMAGE"),
    make_argument("--out", "the .png, .pdf or .svg file to write", required=True),
    make_argument("--class", "a class name or index; default: the predicted class", dest="label"),
    make_argument("--layer", "a layer, such as stage2/unit3/conv1, or conv2_1 in an All-CNN"),
    make_argument("--channel", "a channel of that layer; default: the most active", type=int),
)
def run_saliency(args: Namespace, overrides: Settings) -> Output:
    """Plots what a class or a channel responds to in an image."""
    options = select_options(args, "label", "layer", "channel", "config", "step")
    result = resnets.saliency(args.run, args.image, args.out, overrides=overrides, **options)
    return {"target": result.target, "file": args.out}, f"{result.target}: {args.out}"
