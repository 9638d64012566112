"""report.md: the conclusion and the tables, with the user's text escaped."""

import re

from tzoo.comparison.report import findings, tables
from tzoo.comparison.report.formats import one_line
from tzoo.comparison.results import Results


def markdown(results: Results) -> str:
    blocks = [
        f"# {_escape(results.title)}",
        _escape(findings.conclusion(results)),
        _escape(findings.method(results)),
        *(f"> {_escape(caution)}" for caution in findings.cautions(results)),
    ]
    last = [tables.pairs_table(results), tables.fairness_table(results)]
    for table in [tables.main_table(results), *tables.further_tables(results), *last]:
        rule = ["--:" if column in table.figures else "---" for column in range(len(table.header))]
        rows = (
            f"| {' | '.join(map(_escape, line))} |" for line in [table.header, rule, *table.texts()]
        )
        if table.rows:
            blocks += [f"## {table.title}", _escape(table.note), "\n".join(rows)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
