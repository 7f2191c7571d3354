"""The file formats of figures. Importing this module does not import Matplotlib."""

from resnets.errors import ConfigError

FIGURE_FORMATS = ("png", "pdf", "svg")


def check_figure_format(format: str) -> None:
    if format not in FIGURE_FORMATS:
        raise ConfigError(f"format is {format!r}; expected one of {', '.join(FIGURE_FORMATS)}.")
