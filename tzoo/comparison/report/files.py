"""Writes the report in every format. In each, a user's words stay text."""

import csv
import io
import re
from typing import Any

from tzoo.comparison.report import findings, tables
from tzoo.comparison.report.ownership import FILES
from tzoo.comparison.report.page import page
from tzoo.comparison.results import Results
from tzoo.core.storage import replacing, write_json

FORMAT = 1

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # at the start of a row these would extend the `\\`
    | {"±": r"$\pm$", "−": "$-$", "–": "--", "×": r"$\times$"}
)


def write_report(results: Results) -> None:
    texts = {"html": page, "markdown": markdown, "latex": latex, "csv": spreadsheet}
    for kind, render in texts.items():
        with replacing(results.folder / FILES[kind]) as draft:
            draft.write_text(render(results), encoding="utf-8", newline="")
    write_json(results.folder / FILES["json"], tables.document(results), FORMAT)


def markdown(results: Results) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", " ".join(text.split()))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    blocks = [
        f"# {escape(results.title)}",
        escape(findings.conclusion(results)),
        findings.method(results),
        *(f"> {escape(caution)}" for caution in findings.cautions(results)),
    ]
    for table in [*tables.summary_tables(results), tables.fairness_table(results)]:
        lines = [table.header, ["---"] * len(table.header), *table.rows]
        rows = (f"| {' | '.join(map(escape, line))} |" for line in lines)
        blocks += [f"## {table.title}", "\n".join(rows)]
    return "\n\n".join(blocks) + "\n"


def latex(results: Results) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

    table = tables.main_table(results)
    caption = f"{findings.conclusion(results)} {findings.method(results)}".translate(_LATEX)
    lines = [
        "% Needs the packages booktabs and graphicx.",
        r"\begin{table}",
        rf"\caption{{{caption}}}",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{lrrl{'r' * (len(table.header) - 4)}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def spreadsheet(results: Results) -> str:
    def inert(cell: Any) -> Any:
        # A spreadsheet would run such a cell as a formula.
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    lines = [tables.figures(results, row) for row in results.rows]
    columns = list(dict.fromkeys(key for line in lines for key in line))
    stream = io.StringIO()
    cells: list[list[Any]] = [columns, *([line.get(key) for key in columns] for line in lines)]
    csv.writer(stream).writerows([inert(cell) for cell in line] for line in cells)
    return stream.getvalue()
