"""Finds the configs, studies and trained runs that ship with the package, by name."""

import os
from pathlib import Path

from resnets.errors import ConfigError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
STUDIES = CONFIGS / "studies"
PRETRAINED = _PACKAGE / "pretrained"


def list_shipped_names(directory: Path = CONFIGS) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.py"))


def format_shipped_names(directory: Path) -> str:
    return f"Shipped {directory.name}: {', '.join(list_shipped_names(directory))}"


def locate_file(source: str | os.PathLike[str], directory: Path = CONFIGS) -> Path:
    """Returns the path of `source`, which is a shipped file's name or a path."""
    names = list_shipped_names(directory)
    path = directory / f"{source}.py" if source in names else Path(source).expanduser()
    if not path.is_file():
        kind = "study" if directory == STUDIES else "config"
        raise ConfigError(f"There is no {kind} file {source}. {format_shipped_names(directory)}.")
    return path


def is_config_source(source: str | os.PathLike[str]) -> bool:
    """Returns whether `source` refers to a config rather than to a run directory."""
    path = Path(source).expanduser()
    return path.is_file() or (source in list_shipped_names() and not path.is_dir())


def find_run_source(source: str | os.PathLike[str]) -> Path | None:
    """Returns the run directory if a config's `source` is a run, or a run's config.json."""
    if source in list_shipped_names():
        return None
    path = Path(locate_run(source)).expanduser()
    return path if path.is_dir() else path.parent if path.name == "config.json" else None


def locate_run(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Returns the shipped run named `source`, unless the user has a path of that name."""
    if isinstance(source, str) and not os.path.exists(source):
        return {path.name: path for path in PRETRAINED.glob("*/")}.get(source, source)
    return source


def is_shipped_run(path: str) -> bool:
    return Path(path).parent == PRETRAINED
