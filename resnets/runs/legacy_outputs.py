"""Recognises the reports and figures of release 0.4.0, which kept no record of its output files."""

import re
from pathlib import Path

from PIL import Image

_NOTE = (
    r"(These numbers are not|Errors are on the test set|A difference is of|A diverged run|PELU's"
    r"|.* by validation error|.* crashed:).*\n"
)
# The whole file must match, which excludes a user's document that includes a report's table.
_TEXT_PATTERNS = {
    "report.md": rf"# .*\n\n\| row \|.*\n(\|.*\|\n)+(?>\n{_NOTE})+",
    "report.tex": (
        r"\\begin\{table\}\\centering\\footnotesize\n\\caption.*\n\\providecommand.*\n"
        r"\\begin\{tabular\}.*\n(\\hline\n|.* \\\\\n)+\\end\{tabular\}\}\n"
        rf"(?>\\par {_NOTE})+\\end\{{table\}}\n"
    ),
    "report.csv": r"name,published,median,mean,std,top5_median,pelu_mean,.*,runs,note\n(.*\n)+",
    "gradflow.json": r'\{\n "label": .*\n "model": .*\n "data": (?s:.*)\n "others": (?s:.*)',
}
_FIGURE_DPI = 110
_FIGURE_SIZES = {
    "report.png": r"(704|1408)x\d+",
    "gradients.png": "1100x73[67]",
    "signal.png": r"1100x\d+",
    "removal.png": r"1100x\d+",
}
_SALIENCY_SIZE = "990x330"  # A saliency figure may have any file name.


def is_legacy_output(path: Path) -> bool:
    if not path.is_file():
        return False
    if pattern := _TEXT_PATTERNS.get(path.name):
        return bool(re.fullmatch(pattern, path.read_text("utf-8", "replace")))
    try:
        with Image.open(path, formats=["PNG"]) as image:
            size, metadata = "{}x{}".format(*image.size), image.info
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return (
        metadata.get("Software", "").startswith("Matplotlib")
        and round(metadata.get("dpi", (0,))[0]) == _FIGURE_DPI
        and bool(re.fullmatch(_FIGURE_SIZES.get(path.name, _SALIENCY_SIZE), size))
    )
