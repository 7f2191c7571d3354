"""Reads and writes metrics.jsonl, and mirrors it as TensorBoard events."""

import contextlib
import re
import time
from collections.abc import Container
from pathlib import Path
from typing import Any

from resnets import console
from resnets.data.file_access import sync_to_disk, write_atomically
from resnets.errors import ConfigError
from resnets.runs import json_io

Row = dict[str, Any]
_EVENTS_SUFFIX = ".resnets"
_RESERVED_NAMES = re.compile(  # Those of a row and of result.json.
    r"steps?|epoch|learning_rate|activations|gradients|checksum|parameters|workdir|official_data"
    r"|(ema_)?(train|validation|test)_(loss|error|top5_error|examples|objective)"
)


def check_scalar_name(source: str, name: Any, used_names: Container[str] = ()) -> None:
    """Refuses a name under which the user's `source` would overwrite another logged value."""
    if not isinstance(name, str) or not name.isprintable():
        raise ConfigError(f"{source} must name a scalar with printable text, not {name!r}.")
    if name in used_names or _RESERVED_NAMES.fullmatch(name):
        raise ConfigError(f"{source} cannot log {name!r}, as another value has that name.")


def read_rows(run_directory: Path) -> list[Row]:
    """Skips damaged lines, with a warning unless it is a last line that a crash truncated."""
    path, rows = run_directory / "metrics.jsonl", []
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            rows.append(json_io.loads(line))
        except ValueError:
            if line.endswith(b"\n"):
                console.log_warning(f"Line {number} of {path} is damaged, so the curves omit it.")
    return [row for row in rows if "step" in row]


class MetricWriter:
    """Appends rows. It first drops those after `up_to_step`, which a resumed run logs again."""

    def __init__(self, run_directory: Path, up_to_step: int) -> None:
        # This import is slow. SummaryWriter would block forever if its thread met a full disk.
        from tensorboardX.event_file_writer import EventsWriter

        self._path = run_directory / "metrics.jsonl"
        rows = read_rows(run_directory) if up_to_step else []  # A restart logs step 0 again.
        self.rows = [row for row in rows if row["step"] <= up_to_step]
        write_atomically(self._path, "".join(map(json_io.dumps, self.rows)).encode())
        for stale_file in run_directory.glob(f"events.out.tfevents.*{_EVENTS_SUFFIX}"):
            stale_file.unlink()
        self._events = EventsWriter(str(run_directory.absolute() / "events"), _EVENTS_SUFFIX)
        for row in self.rows:
            self._write_event(row)

    def append(self, row: Row) -> None:
        with self._path.open("a") as file:
            file.write(json_io.dumps(row))
        self.rows.append(row)
        self._write_event(row)
        self._events.flush()

    def flush(self) -> None:
        sync_to_disk(self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `append` has already raised it.
            self._events.close()

    def _write_event(self, row: Row) -> None:
        from tensorboardX.proto import event_pb2

        event = event_pb2.Event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if isinstance(value, float):
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write_event(event)
