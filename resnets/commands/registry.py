"""The table of commands, and the arguments that several of them share."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import resnets
from resnets.config.resolver import resolve
from resnets.config.schema import Config, Settings

type Output = tuple[Any, str]
type Argument = tuple[str, dict[str, Any]]  # The arguments of argparse's `add_argument`.


class Command(NamedTuple):
    run: Callable[[Namespace, Settings], Output]
    arguments: list[Argument]


COMMANDS: dict[str, Command] = {}


def make_argument(flag: str, help: str, **keywords: Any) -> Argument:
    return flag, {"help": help, **keywords}


def register_command(name: str, *arguments: Argument) -> Callable[[Any], None]:
    json = make_argument("--json", "print only the result, as JSON", action="store_true")
    return lambda run: COMMANDS.update({name: Command(run, [*arguments, json])})


CONFIG_ARGUMENT = make_argument(
    "--config", "a config file, a shipped config's name, or a run", required=True
)
WORKDIR_ARGUMENT = make_argument("--workdir", "the output directory; default: runs/<name>-<hash>")
STEP_ARGUMENT = make_argument(
    "--step", "the checkpoint to load, or 0 for the start; default: the latest", type=int
)
EMA_ARGUMENT = make_argument(
    "--ema", "use the average of the weights (train.ema)", action="store_true"
)
RUN_ARGUMENTS = (
    make_argument("run", "a run directory", metavar="RUN"),
    make_argument("--config", "the config that defines the run's user-defined parts"),
    STEP_ARGUMENT,
)


def resolve_config(source: str, overrides: Settings, count_steps: bool = True) -> Config:
    """Resolves the config before JAX is imported, so that an error is reported immediately."""
    return resolve(resnets.load_config(source, overrides), count_steps)


def select_options(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def format_errors(metrics: dict[str, Any], splits: Sequence[str] = ("test", "validation")) -> str:
    phrases = []
    for prefix, split in itertools.product(("", "ema_"), splits):
        if (error := metrics.get(f"{prefix}{split}_error")) is not None:
            phrase = f"{split} error {error:.2f}%"
            if (top5_error := metrics.get(f"{prefix}{split}_top5_error")) is not None:
                phrase += f" (top-5 {top5_error:.2f}%)"
            count = metrics[f"{split}_examples"]
            phrases.append(
                f"{phrase} {'with averaged weights' if prefix else f'on {count:,} images'}"
            )
    return "; ".join(phrases)
