"""Writes the report in every format."""

import logging

from tzoo.comparison.report import charts, document, ownership
from tzoo.comparison.report.figures import render
from tzoo.comparison.report.formats import listed
from tzoo.comparison.report.latex import latex
from tzoo.comparison.report.markdown import markdown
from tzoo.comparison.report.ownership import FILES
from tzoo.comparison.report.page import page
from tzoo.comparison.results import Results
from tzoo.core.storage import replacing, write_json

log = logging.getLogger("tzoo")


def write_report(results: Results) -> None:
    folder, drawn = results.folder, charts.of(results)
    pictures = render(drawn.all, results.names, ownership.BLANK_STAMP)
    warnings = []
    if kept := ownership.write_figures(folder, pictures):
        warnings.append(
            f"Not replaced, because edited or not written by tzoo: {listed(kept)}. "
            "Move what you want to keep, and run 'tzoo report' for this report's own figures."
        )
        log.warning("%s: %s", folder, warnings[0])
    texts = {
        "html": page(results, drawn, warnings),
        "markdown": markdown(results),
        "latex": latex(results),
        "csv": document.spreadsheet(results),
    }
    for kind, text in texts.items():
        with replacing(folder / FILES[kind]) as draft:
            draft.write_text(text, encoding="utf-8", newline="")
    write_json(folder / FILES["json"], document.whole(results), document.FORMAT)
