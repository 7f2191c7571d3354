"""Prints messages, warnings and progress bars."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm.auto import tqdm

# tqdm's default lock is a named semaphore, which Python reports as leaked after SIGTERM.
tqdm.set_lock(threading.RLock())

# A path or a class name must not control the terminal. Only tabs and newlines pass.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

quiet = False  # True in all but one of the processes that train together.
output_closed = False  # True once a write to standard output has failed.
command_line: list[str] | None = None  # The arguments of the command that `main` is running.
_logged_warnings: set[str] | None = None  # It is a set inside `deduplicate_warnings`.


def is_interactive() -> bool:
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return not quiet and (sys.stdout.isatty() or in_notebook)


def escape_unprintable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def write_text(text: str, stream: TextIO) -> None:
    """Discards the text, and all later text, if the stream's pipe or terminal has been closed."""
    global output_closed
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    try:
        tqdm.write(text, file=stream, end="")
        stream.flush()
    except OSError:
        output_closed |= stream is sys.stdout
        with open(os.devnull, "w") as null:  # Otherwise the flush at exit would fail again.
            os.dup2(null.fileno(), stream.fileno())


def log_info(message: str) -> None:
    if not quiet:
        write_text(f"{message}\n", sys.stdout)


def log_warning(message: str) -> None:
    if message not in (_logged_warnings or ()):
        write_text(f"warning: {message}\n", sys.stderr)
    if _logged_warnings is not None:
        _logged_warnings.add(message)


@contextlib.contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Logs each warning once, because a command may read one corrupt file many times."""
    global _logged_warnings
    _logged_warnings = set()
    try:
        yield
    finally:
        _logged_warnings = None


def make_progress_bar(**options: Any) -> tqdm:
    """Returns a progress bar that is visible only in a terminal or a notebook."""
    return tqdm(file=sys.stdout, disable=not is_interactive(), dynamic_ncols=True, **options)


def format_duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"
