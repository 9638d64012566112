"""results.tex: tables to `\\input` into a paper, under any engine and any font encoding."""

import re
import unicodedata

from tzoo.comparison.report import findings, scaling_tables, tables
from tzoo.comparison.report.cells import Cell, Table
from tzoo.comparison.report.formats import one_line
from tzoo.comparison.results import Results

LONG_CELL = 32
"""In characters. A longer one wraps."""

PREAMBLE = r"""% Needs the packages booktabs and graphicx.
% \tzoochar sets a character that LaTeX has no command for: as itself if the font has it, and else
% as its code point. If your preamble loads other scripts, add \newcommand{\tzoochar}[2]{#1} there.
\providecommand{\tzoochar}[2]{%
  \ifdefined\Umathchar\iffontchar\font"#2 #1\else[U+#2]\fi\else[U+#2]\fi\allowbreak}
% \tzoofit shrinks a table that is wider than the page, and leaves a narrower one as it is.
\providecommand{\tzoofit}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}"""

_GREEK = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi o pi rho "
_GREEK += "varsigma sigma tau upsilon varphi chi psi omega"
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_MATH = {
    **dict(zip("αβγδεζηθικλμνξοπρςστυφχψω", _GREEK.split(), strict=True)),
    **dict(zip("ΓΔΘΛΞΠΣΥΦΨΩ", _CAPITALS.split(), strict=True)),
    **{"±": "pm", "×": "times", "÷": "div", "·": "cdot", "≤": "leq", "≥": "geq", "≠": "neq"},
    **{"≈": "approx", "∞": "infty", "√": "surd", "→": "rightarrow", "←": "leftarrow", "µ": "mu"},
}
_LETTERS = dict(zip("ßæÆøØłŁœŒıåÅ", "ss ae AE o O l L oe OE i aa AA".split(), strict=True))  # noqa: SIM905
_COMMANDS = (
    {character: f"\\{character}" for character in "&%#_{}"}
    | {"$": r"$\$$"}  # in text it would come from a font that many have only as bitmaps
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # at the start of a row these would extend the `\\`
    | {'"': "{''}"}  # babel gives it a meaning
    | {"-": "-{}", "`": "{`}"}  # -- and !` are ligatures
    | {"−": "$-$", "–": "--", "—": "---", "‘": "`", "’": "'", "“": "``", "”": "''"}
    | {"°": r"$^\circ$", "²": "$^2$", "³": "$^3$", "½": "$1/2$", "…": r"\dots{}"}
    | {character: rf"\{name}{{}}" for character, name in _LETTERS.items()}
    | {character: rf"$\{name}$" for character, name in _MATH.items()}
    | {"ο": "o"}
)
# Combining marks, and the commands that put them on a letter.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)


def latex(results: Results) -> str:
    caption = f"{findings.conclusion(results)} {findings.method(results)}"
    stem = re.sub(r"[^a-z0-9]+", "-", results.folder.resolve().name.lower()).strip("-") or "tzoo"
    main = tables.main_table(results)
    blocks = [PREAMBLE, _float(main, caption, f"{stem}-results", findings.cautions(results))]
    further = {
        **scaling_tables.MAKERS,
        "ranking": tables.ranking_table,
        "effects": tables.effects_table,
        "lengths": tables.lengths_table,
        "benchmarks": tables.benchmarks_table,
    }
    for name, make in further.items():
        if (table := make(results)).rows:
            blocks.append(_float(table, f"{table.title}. {table.note}", f"{stem}-{name}", []))
    return "\n\n".join(blocks) + "\n"


def escape(text: str) -> str:
    words = []
    for word in one_line(text).split(" "):
        # A long name with no space in it may break anywhere.
        joint = r"\allowbreak{}" if len(word) > LONG_CELL else ""
        words.append(joint.join(map(_character, word)))
    return re.sub(r"-\{\}(?!-)", "-", " ".join(words))


def _character(character: str) -> str:
    if character in _COMMANDS or character.isascii():
        return _COMMANDS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        dotless = letter == "i" and unicodedata.combining(marks[0]) == 230  # the mark is above
        return rf"\{_ACCENTS[marks[0]]}{{" + (r"\i" if dotless else letter) + "}"
    return rf"\tzoochar{{{character}}}{{{ord(character):04X}}}"


def _float(table: Table, caption: str, label: str, cautions: list[str]) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    sides = ["r" if column in table.figures else "l" for column in range(len(table.header))]
    body = []
    for row in table.rows:
        body.append(line([_cell(cell) for cell in row]))
        if any(cell.note for cell in row):
            notes = [cell.note and rf"{{\scriptsize {_wrapped(cell.note)}}}" for cell in row]
            body[-1:] = [body[-1] + "[-2pt]", line(notes)]
    lines = [
        r"\begin{table*}[tp]",
        r"\centering",
        rf"\caption[{table.title}]{{{escape(caption)}}}",
        rf"\label{{tab:{label}}}",
        r"\smallskip\small\setlength{\tabcolsep}{4pt}",
        r"\tzoofit{%",
        rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}",
        r"\toprule",
        line([_heading(name, side) for name, side in zip(table.header, sides, strict=True)]),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    if cautions:
        lines += [r"\par\smallskip\raggedright\footnotesize"]
        lines += [rf"{escape(caution)}\par" for caution in cautions]
    return "\n".join([*lines, r"\end{table*}"])


def _heading(name: str, side: str) -> str:
    """On two lines if it has two words: most columns are narrower than their headings."""
    first, _, rest = name.partition(" ")
    lines = rf"{escape(first)}\\{escape(rest)}"
    return (
        rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{lines}\end{{tabular}}" if rest else escape(name)
    )


def _cell(cell: Cell) -> str:
    interval = cell.interval and rf" {{\scriptsize {escape(cell.interval)}}}"
    return _wrapped(cell.text) + interval


def _wrapped(text: str) -> str:
    escaped = escape(text)
    if len(text) + len("[U+0000") * escaped.count(r"\tzoochar") <= LONG_CELL:
        return escaped
    return rf"\parbox[t]{{15em}}{{\raggedright {escaped}\strut}}"
