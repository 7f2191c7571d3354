"""Formats a table for a terminal, Markdown, LaTeX and CSV, and escapes the user's text in each."""

import csv
import html
import io
import itertools
import re
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from resnets.config.naming import wrap_label
from resnets.console import escape_unprintable

Columns = dict[str, list[str]]  # The cells under each heading.

_MAX_CELL_WIDTH = 70
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%#_{}"} | {
    "$": r"$\$$",  # In text mode, a minimal TeX has this sign only as a bitmap.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After \\, a bracket or a star would start an option.
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": r"\textendash{}",
}
# pdfLaTeX has these characters only in math mode.
_MATH_NAMES = """
    α alpha β beta γ gamma δ delta ε varepsilon ϵ epsilon ζ zeta η eta θ theta ϑ vartheta ι iota
    κ kappa ϰ kappa λ lambda μ mu ν nu ξ xi π pi ϖ varpi ρ rho ϱ varrho σ sigma ς varsigma τ tau
    υ upsilon φ varphi ϕ phi χ chi ψ psi ω omega Γ Gamma Δ Delta ∆ Delta Θ Theta Λ Lambda Ξ Xi Π Pi
    Σ Sigma Υ Upsilon Φ Phi Ψ Psi Ω Omega ℓ ell ≤ leq ≥ geq ≈ approx ≠ neq ∼ sim ∞ infty √ surd
    ∂ partial ∇ nabla ∝ propto ′ prime ∈ in ∑ sum ∏ prod ⊙ odot ⊕ oplus ⊗ otimes ⋅ cdot ∘ circ
"""
_LATEX_ESCAPES |= {c: f"$\\{name}$" for c, name in itertools.batched(_MATH_NAMES.split(), 2)}
_LATEX_ESCAPES |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))  # They look alike.
_LATEX_ESCAPES |= {c: f"$_{digit}$" for digit, c in enumerate("₀₁₂₃₄₅₆₇₈₉")}
_LATEX_ESCAPES |= {c: f"$^{sign}$" for c, sign in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", strict=True)}


def _tabulate(columns: Columns, style: str, escape: Callable[[str], str], align: str | None) -> str:
    escaped = {escape(heading): list(map(escape, cells)) for heading, cells in columns.items()}
    return tabulate(escaped, "keys", style, disable_numparse=True, stralign=align)


def format_columns(columns: Columns) -> str:
    def wrap_cell(text: str) -> str:
        return "\n  ".join(wrap_label(escape_unprintable(text), _MAX_CELL_WIDTH))

    return _tabulate(columns, "plain", wrap_cell, align="left")


def format_text(title: str, columns: Columns, notes: list[str]) -> str:
    title, *notes = map(escape_unprintable, [title, *notes])
    return "\n".join([title, "", format_columns(columns), "", *notes])


def format_markdown(title: str, columns: Columns, notes: list[str]) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"[\\`*_\[\]|~$#]|(?<=www)\.|:(?=\S)", r"\\\g<0>", escape_unprintable(text))
        return html.escape(text, quote=False)

    # A note must not start with a list marker.
    paragraphs = [re.sub(r"^(\d*)([-+.)])", r"\1\\\2", escape(note.strip())) for note in notes]
    table = _tabulate(columns, "github", escape, align=None)
    return "\n\n".join([f"# {escape(title)}", table, *paragraphs]) + "\n"


def format_latex(title: str, columns: Columns, notes: list[str]) -> str:
    def escape(text: str) -> str:
        text = escape_unprintable(text).translate(translation)
        text = re.sub(r"(?<![^ (])-(?=\d)", "$-$", text)  # A minus sign, and not a hyphen.
        text = re.sub(r"(?<![^ (])'(?=\S)", "`", text)  # An opening quotation mark.
        return re.sub("-(?=-)|[!?](?=`)", r"\g<0>{}", text)  # These would form ligatures.

    translation = str.maketrans(_LATEX_ESCAPES)
    heading, *body = (
        " & ".join(map(escape, cells)) + r" \\"
        for cells in (columns, *zip(*columns.values(), strict=True))
    )
    lines = [
        r"% Use \usepackage{booktabs,graphicx}. Without them, rules are plain and nothing shrinks.",
        r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escape(title)}}}\smallskip",
        "".join(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom")),
        r"\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (len(columns) - 1)}}}",
        *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}\par\smallskip\raggedright",
        *(rf"{escape(note)}\par" for note in notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def format_csv(records: list[dict[str, Any]]) -> str:
    def escape(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        is_formula = value.lstrip().startswith(tuple("=+-@"))  # A spreadsheet would evaluate it.
        return escape_unprintable(f"'{value}" if is_formula else value)

    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    names = list(dict.fromkeys(name for record in records for name in record))
    writer.writerow(map(escape, names))
    writer.writerows([escape(record.get(name)) for name in names] for record in records)
    return buffer.getvalue()
