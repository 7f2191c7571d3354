"""Reads the text files that users supply, as editors and spreadsheets save them."""

import csv
import json
import re
from pathlib import Path

from resnets.errors import DataError

_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_INDEXED_ROW = re.compile(r'"?(\d{1,9})"? *[,;:\t]\s*(.+)')


def read_text(path: Path) -> str:
    """Returns the content of a UTF-8, UTF-16 or UTF-32 file, without its byte-order mark."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not {error.encoding.upper()} text: byte {error.start:,} is invalid. "
            "Save it with the encoding UTF-8."
        ) from None


def read_lines(path: Path) -> list[str]:
    """Returns a one-column list, without blank lines, empty cells or a spreadsheet's quoting.

    If the lines begin with the indices 0 to n - 1, as in "2,cat", those give the order.
    """
    lines = [line.rstrip(",; \t").strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if _unquote_cell(line)]
    rows = [match for line in lines if (match := _INDEXED_ROW.fullmatch(_unquote_cell(line)))]
    if sorted(int(row[1]) for row in rows) == list(range(len(lines))):
        lines = [row[2] for row in sorted(rows, key=lambda row: int(row[1]))]
    # Some of ImageNet's names have commas, so only an equal count in every line indicates a table.
    for delimiter in ",;\t":
        counts = {len(next(csv.reader([line], delimiter=delimiter))) for line in lines}
        if len(counts) == 1 and counts != {1}:
            raise DataError(
                f"{path} has several columns, as in {lines[0]!r}. Keep one name on each line, "
                f"in double quotes if {delimiter!r} is part of it."
            )
    return list(map(_unquote_cell, lines))


def _unquote_cell(cell: str) -> str:
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"').strip() if match else cell
