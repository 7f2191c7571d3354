"""Reads a run's config.json, and verifies the checksum that each stored JSON object has."""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any

from resnets import console
from resnets.config.schema import flatten
from resnets.config.settings import SETTINGS
from resnets.errors import RunError

FORMAT_VERSION = 1
CONFIG_FILE, BACKUP_FILE = "config.json", "config.backup.json"


def compute_checksum(values: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"


def parse_checked_json(text: bytes) -> dict[str, Any]:
    """Raises ValueError if `text` is damaged. Early releases wrote no checksum, which is valid."""
    values = json.loads(text)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    if "checksum" in values and values.pop("checksum") != compute_checksum(values):
        raise ValueError("its checksum does not match")
    return values


def read_stored_config(run_directory: Path) -> dict[str, Any]:
    """Returns the content of config.json or of its backup, with "settings" by dotted name."""
    config, backup = run_directory / CONFIG_FILE, run_directory / BACKUP_FILE
    if not (config.is_file() or backup.is_file()):
        nested = [*run_directory.glob("*/config.json"), *run_directory.glob("*/*/config.json")]
        hint = f" It holds runs, such as {min(nested).parent}." if nested else ""
        raise RunError(f"{run_directory} is not a run directory: it has no config.json.{hint}")
    try:
        try:
            return _parse_config(config if config.is_file() else backup)
        except ValueError as error:
            if not (config.is_file() and backup.is_file()):
                raise
            console.log_warning(
                f"{config} is damaged or was edited ({error}). Using {BACKUP_FILE}."
            )
            return _parse_config(backup)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{config} is damaged or another program's ({error!r:.200}).") from None


def _parse_config(path: Path) -> dict[str, Any]:
    text, is_newer = path.read_bytes(), False
    # The version is checked first, as a newer format may have other checksums.
    with contextlib.suppress(ValueError, KeyError, TypeError):
        is_newer = json.loads(text)["format_version"] > FORMAT_VERSION
    if not is_newer:
        content = parse_checked_json(text)
        if (settings := flatten(content["settings"])).keys() <= SETTINGS.keys():
            required = {key: content[key] for key in ("data_fingerprint", "precision")}
            return content | required | {"settings": settings}
    raise RunError(f"{path} was written by a newer resnets. Upgrade to open it.")
