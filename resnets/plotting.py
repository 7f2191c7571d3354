"""The figure class, style, colours, legends and axis scales that all plots use.

Figures are drawn at their printed size: `WIDTH` inches wide, with text of 6 to 8 points.
"""

import colorsys
import contextlib
import io
import itertools
import math
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from resnets.console import escape_unprintable

# Importing Matplotlib raises if MPLBACKEND names a missing backend, as one inherited from a
# notebook may. Our figures need none, so every module imports this one before Matplotlib.
if "matplotlib" not in sys.modules and (_backend := os.environ.pop("MPLBACKEND", None)):
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = _backend
    with contextlib.suppress(ValueError):
        matplotlib.rcParams["backend"] = _backend

from matplotlib import figure, font_manager, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

WIDTH = 5.5  # In inches: the text width of NeurIPS and ICLR.
_LINE_LENGTH, _LINE_HEIGHT = 82, 0.135  # Of a title or legend, in characters and in inches.
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize"), 8),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "text.usetex": False,
    "svg.fonttype": "path",
    "svg.hashsalt": "resnets",
    "savefig.dpi": 200,
}
# Without a date, the same figure is always the same file.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}

# The first seven are Okabe and Ito's colour-blind-safe palette. The others contrast with them.
_PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#7B2FBE", "#8C564B", "#8DB600", "#999999", "#E6007E"),
    *("#00CED1", "#1A1A80", "#A00000", "#2F5F00", "#FF9E80"),
)


def apply_style[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function that draws a figure. Matplotlib's global settings stay unchanged."""
    return rc_context(_STYLE)(function)


class Figure(figure.Figure):
    """A figure that a notebook displays, and that does not use pyplot's global state.

    `height` is that of the panels. The title and the legend are wrapped, and add their own.
    """

    def __init__(self, width: float, height: float, title: str) -> None:
        super().__init__(figsize=(width, height), layout="constrained")
        if title:
            lines = [wrap_text(line, _LINE_LENGTH) for line in title.split("\n")]
            self.suptitle(title := "\n".join(lines), fontsize=8, parse_math=False)
            self._add_lines(title.count("\n") + 1)

    def add_legend_below(
        self, handles: Sequence[Artist], labels: Sequence[str], part: figure.SubFigure | None = None
    ) -> None:
        """Adds a legend of users' `labels` below the figure, or below a `part` of it."""
        labels = [wrap_text(" ".join(label.split("\n")), _LINE_LENGTH) for label in labels]
        column_count = max(1, min(len(labels), 96 // (9 + max(map(len, labels)))))
        column_count = math.ceil(len(labels) / math.ceil(len(labels) / column_count))  # Even rows.
        add_text_legend(
            part or self, handles, labels, loc="outside lower center", ncols=column_count
        )
        line_count = sum(label.count("\n") + 1 for label in labels)
        self._add_lines(1.1 * math.ceil(line_count / column_count))

    def _add_lines(self, line_count: float) -> None:
        self.set_figheight(self.get_figheight() + line_count * _LINE_HEIGHT)

    @apply_style
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        texts = self.findobj(Text)
        if families := _find_fallback_fonts("".join(text.get_text() for text in texts)):
            for text in texts:
                text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
        # Type 42 is TrueType, which publishers require. It cannot hold PostScript outlines.
        with rc_context({"pdf.fonttype": 42 if all(map(_is_truetype, families)) else 3}):
            super().savefig(*args, **kwargs)

    def render(self, format: str) -> bytes:
        """Returns the content of a "png", "pdf" or "svg" file."""
        self.savefig(buffer := io.BytesIO(), format=format, metadata=_METADATA.get(format))
        return buffer.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.render("png"), {"width": round(130 * self.get_figwidth())}


def _load_font(family: str | None) -> FT2Font:
    properties = font_manager.FontProperties(family=[family] if family else None)
    return font_manager.get_font(font_manager.findfont(properties))


def _is_truetype(family: str) -> bool:
    table = _load_font(family).get_sfnt_table("maxp")
    return table is not None and table["version"][0] == 1  # It is 0.5 for PostScript outlines.


def _find_fallback_fonts(text: str) -> list[str]:
    """Returns installed font families for the characters that the default font lacks."""

    def find_missing(characters: set[str], family: str | None) -> set[str]:
        font = _load_font(family)
        return {character for character in characters if not font.get_char_index(ord(character))}

    if not (missing := find_missing(set(text) - {"\n"}, None)):
        return []
    manager, families = font_manager.fontManager, []
    # Matplotlib's cached list omits the fonts that were installed after it.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with contextlib.suppress(OSError, RuntimeError):  # Bitmap fonts, for example.
            manager.addfont(path)
    names = {font.name for font in manager.ttflist if (font.style, font.weight) == ("normal", 400)}
    for name in sorted(names, key=lambda n: (not _is_truetype(n), "Serif" in n or "Mono" in n, n)):
        # A "last resort" font has a box for every character.
        if not name.lstrip(".").startswith("Last") and find_missing(missing, name) != missing:
            families.append(name)
            missing = find_missing(missing, name)
    return families


def wrap_text(text: str, line_length: int) -> str:
    """Returns a user's `text` in lines, with escapes for its control characters."""
    return textwrap.fill(escape_unprintable(text), line_length, break_on_hyphens=False)


def escape_text(text: str) -> str:
    """Returns a user's `text` for a tick, an axis or a panel, where "$" would start mathtext."""
    return "\n".join(map(escape_unprintable, text.split("\n"))).replace("$", r"\$")


def add_text_legend(
    parent: figure.FigureBase | Axes,
    handles: Sequence[Artist],
    labels: Sequence[str],
    **options: Any,
) -> None:
    legend = parent.legend(handles, ["."] * len(labels), frameon=False, **options)
    # Labels are set afterwards, so that Matplotlib interprets neither "$" nor a leading "_".
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def get_colour(index: int) -> str:
    """Returns a distinct colour per `index`. After the palette, hues step by the golden angle."""
    if index < len(_PALETTE):
        return _PALETTE[index]
    channels = colorsys.hsv_to_rgb(index * 0.6180339887 % 1, 0.85, (0.55, 0.7, 0.85)[index % 3])
    return "#" + "".join(f"{round(255 * channel):02X}" for channel in channels)


def set_log_scale(axes: Axes) -> None:
    """Makes the y axis logarithmic, with ticks between the powers of ten if its range is short."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high < 300 * low:
        is_narrow = high < 6 * low
        locator = MaxNLocator(5, steps=(1, 2, 5)) if is_narrow else LogLocator(subs=(1, 2, 5))
        axes.yaxis.set_major_locator(locator)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())


def find_stage_boundaries(stages: Sequence[int]) -> list[float]:
    """Returns the x positions between stages, given the stage of each unit. Units count from 1."""
    return [n + 1.5 for n, (left, right) in enumerate(itertools.pairwise(stages)) if left != right]
