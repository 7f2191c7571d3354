"""The command line: `python -m resnets.main`, or `resnets`."""

import argparse
import contextlib
import io
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from resnets import console
from resnets.commands import COMMANDS
from resnets.config import documentation, validation
from resnets.config.settings import Settings
from resnets.config.shipped import CONFIGS, STUDIES, format_shipped_names
from resnets.errors import ConfigError, ResnetsError
from resnets.runs.file_io import to_json

_OVERRIDE_PREFIX = "--config."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See --help.")


def _make_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns the top-level parser, and each command's parser by name."""
    parser = _Parser(
        prog="resnets",
        description="A laboratory for residual networks. Each command accepts --help.",
        epilog=f"{textwrap.fill(format_shipped_names(CONFIGS))}\n\n{documentation.format_help()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(title="commands", metavar="[COMMAND]")
    for name, command in COMMANDS.items():
        shipped = format_shipped_names(STUDIES if name == "study" else CONFIGS)
        subparser = subparsers.add_parser(
            name,
            help=command.run.__doc__,
            description=command.run.__doc__,
            epilog=f"{shipped}. --config.NAME=VALUE overrides a setting from `resnets --help`.",
            allow_abbrev=False,
        )
        for flag, keywords in command.arguments:
            subparser.add_argument(flag, **keywords)
    return parser, subparsers.choices


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], Settings]:
    """Separates each `--config.NAME=VALUE` or `--config.NAME VALUE` from the other arguments."""
    remaining, others, overrides = list(argv), [], {}
    while remaining:
        if not (argument := remaining.pop(0)).startswith(_OVERRIDE_PREFIX):
            others.append(argument)
            continue
        name, equals, text = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not equals:
            is_boolean = validation.get_value_type(name).type is bool
            if remaining and (not is_boolean or remaining[0].lower() in validation.BOOLEANS):
                text = remaining.pop(0)
            elif is_boolean:
                text = "true"
        overrides[name] = validation.parse_value(name, text)
    return others, overrides


def _pop_command(argv: list[str]) -> str | None:
    """Removes the first positional argument. Unlike argparse, this lets options precede it."""
    arguments = [argument for command in COMMANDS.values() for argument in command.arguments]
    switches = {flag for flag, keywords in arguments if keywords.get("action") == "store_true"}
    for index, (previous, argument) in enumerate(zip(["", *argv], argv, strict=False)):
        is_value = previous.startswith("--") and "=" not in previous
        if not argument.startswith("-") and (not is_value or previous in {*switches, "--help"}):
            return argv.pop(index)
    return None


def _run_command(argv: Sequence[str]) -> None:
    argv, overrides = _split_overrides(argv)
    parser, command_parsers = _make_parsers()
    if (name := _pop_command(argv)) is None:
        if {"-h", "--help"} & set(argv):
            parser.parse_args(["--help"])  # Exits.
        name = "train"
    if name not in COMMANDS:
        raise ConfigError(f"Unknown command {name!r}; expected one of {', '.join(COMMANDS)}.")
    args = command_parsers[name].parse_intermixed_args(argv)
    if name not in ("train", "study"):
        # JAX would reserve 75% of a GPU, which fails beside a running job.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    progress_stream = sys.stderr if args.json else sys.stdout
    with contextlib.redirect_stdout(progress_stream), console.deduplicate_warnings():
        result, text = COMMANDS[name].run(args, overrides)
    console.log_info(to_json(result, indent=2).rstrip() if args.json else text)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # The stream was closed at startup, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale has "×".
    console.command_line = ["resnets", *(sys.argv[1:] if argv is None else argv)]
    try:
        _run_command(console.command_line[1:])
    except ResnetsError as error:
        console.write_text(f"error: {error}\n", sys.stderr)
        status = 2 if isinstance(error, ConfigError) else 1
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            os._exit(status)  # A normal exit would wait minutes for the other processes.
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        console.command_line = None
        console.write_text("", sys.stdout)  # Flushes --help.
    return 128 + signal.SIGPIPE if console.output_closed else 0


if __name__ == "__main__":
    sys.exit(main())
