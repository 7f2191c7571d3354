"""The commands that prepare, describe and train a config."""

from argparse import Namespace
from pathlib import Path

import resnets
from resnets.commands.registry import (
    CONFIG_ARGUMENT,
    WORKDIR_ARGUMENT,
    Output,
    format_errors,
    make_argument,
    register_command,
    resolve_config,
    select_options,
)
from resnets.config.resolver import resolve
from resnets.config.schema import Settings


@register_command(
    "train",
    CONFIG_ARGUMENT,
    WORKDIR_ARGUMENT,
    make_argument("--distributed", "join a SLURM job or a TPU slice", action="store_true"),
    make_argument("--coordinator", "process 0's address, to join manually", metavar="HOST:PORT"),
    make_argument("--processes", "the number of processes that join manually", type=int),
    make_argument("--process", "this process's index, from 0", type=int),
)
def run_train(args: Namespace, overrides: Settings) -> Output:
    """Trains a config, or resumes its run. This is the default command."""
    config = resnets.load_config(args.config, overrides)
    resolve(config)  # Reports an error before JAX is imported. `train` needs the unresolved one.
    if args.distributed or select_options(args, "coordinator", "processes", "process"):
        from resnets.training import distributed

        distributed.initialize(args.coordinator, args.processes, args.process)
    result = resnets.train(config, args.workdir)
    text = f"After {result['steps']:,} steps: {format_errors(result)}."
    curves = Path(result["workdir"], "curves.png")
    return result, f"{text}\nCurves: {curves}" if curves.exists() else text


@register_command("prepare", CONFIG_ARGUMENT)
def run_prepare(args: Namespace, overrides: Settings) -> Output:
    """Downloads and prepares a config's data."""
    config = resolve_config(args.config, overrides)
    name, dataset = config.data.name, resnets.load_data(config)
    text = f"{dataset.describe()}\n{name} is ready in {dataset.directory}"
    return {"data": name, "folder": str(dataset.directory)}, text


@register_command("summary", CONFIG_ARGUMENT)
def run_summary(args: Namespace, overrides: Settings) -> Output:
    """Counts a config's layers, parameters and multiply-adds."""
    config = resolve_config(args.config, overrides, count_steps=False)
    from resnets.models.costs import format_costs

    result = resnets.summary(config)
    return result, format_costs(result)
