"""Stores JSON objects with a checksum, as a flipped bit can turn one number into another."""

import json
from pathlib import Path
from typing import Any

from resnets import console
from resnets.config.stored_config import compute_checksum, parse_checked_json
from resnets.data.file_access import write_atomically
from resnets.runs.file_io import to_json

loads = parse_checked_json


def dumps(values: dict[str, Any], indent: int | None = None) -> str:
    json_values = json.loads(to_json(values))
    return to_json(json_values | {"checksum": compute_checksum(json_values)}, indent)


def write(path: Path, values: dict[str, Any]) -> None:
    write_atomically(path, dumps(values, indent=2).encode())


def read(path: Path, remedy: str = "Running the same command writes it again.") -> Any:
    """Returns None if the file is absent or damaged. If it is damaged, a warning gives `remedy`."""
    try:
        return loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        console.log_warning(f"{path} is damaged or was edited ({error}). {remedy}")
        return None
