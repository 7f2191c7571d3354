"""Formats the table of settings for `--help` and for docs/settings.md.

To update that page, run `python -m resnets.config.documentation docs/settings.md`.
"""

import itertools
import re
import sys
import textwrap
from pathlib import Path

from resnets.config.settings import SETTINGS
from resnets.config.settings.definitions import Setting

_MARKER = "<!-- The rest of this page is generated from resnets/config/settings/. -->\n"


def format_help() -> str:
    lines = ["settings, with their defaults:"]
    for name, setting in SETTINGS.items():
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", setting.help)  # Removes links.
        text += f" The value is {setting.kind.expected}."
        if setting.condition:
            text += f" It applies when {setting.condition.description}."
        lines.append(f"  --config.{name}={_format_default(setting)}")
        lines.append(textwrap.indent(textwrap.fill(text, 74), 6 * " "))
    return "\n".join(lines)


def update_page(page: str) -> str:
    """Returns `page` with one Markdown table for each section of the config after its marker."""
    lines = [page[: page.index(_MARKER)] + _MARKER.rstrip()]
    for section, names in itertools.groupby(SETTINGS, lambda name: name.rpartition(".")[0]):
        lines += ["", f"## {section.title() or 'General'}", ""]
        lines += ["| setting | default | description | values | applies when |", 5 * "|---" + "|"]
        lines += [_format_row(name, SETTINGS[name]) for name in names]
    return "\n".join(lines) + "\n"


def _format_row(name: str, setting: Setting) -> str:
    label = f"`{name}`" if setting.affects_result else f"`{name}` †"
    condition = setting.condition.description if setting.condition else ""
    cells = label, f"`{_format_default(setting)}`", setting.help, setting.kind.expected, condition
    return f"| {' | '.join(cells)} |"


def _format_default(setting: Setting) -> str:
    text = str(setting.default).replace(" ", "")
    return text.lower() if isinstance(setting.default, bool) else text


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(update_page(path.read_text("utf-8")), "utf-8")
