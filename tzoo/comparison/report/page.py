"""report.html: one file, with no script and nothing to fetch."""

from markupsafe import Markup, escape

from tzoo.comparison.report import document, findings, tables
from tzoo.comparison.report.charts import Charts
from tzoo.comparison.report.formats import Scale
from tzoo.comparison.results import Results
from tzoo.core.documents import to_yaml
from tzoo.core.pages import templates_of


def page(results: Results, charts: Charts, warnings: list[str]) -> str:
    templates = templates_of(__package__)
    templates.filters["yaml"] = to_yaml
    names = {row.name for row in results.rows}

    def mark(text: str) -> str:
        return f"<strong>{escape(text)}</strong>" if text in names else escape(text)

    finished = [trial.outcome for row in results.rows for trial in row.finished]
    return templates.get_template("page.html").render(
        results=results,
        plan=results.plan,
        rows=results.rows,
        seeds=document.seeds(results),
        scale=Scale.of(results),
        conclusion=Markup(findings.conclusion(results, mark)),
        method=findings.method(results),
        cautions=findings.cautions(results) + warnings,
        conditions=findings.conditions(results),
        table=tables.main_table(results),
        noise=tables.noise_table(results),
        ranking=tables.ranking_table(results),
        pair_cells=tables.pair_cells(results),
        pairs=tables.pairs_table(results),
        effects=tables.effects_table(results),
        lengths=tables.lengths_table(results),
        tuning=tables.tuning_table(results),
        failures=tables.failures_table(results),
        charts=charts,
        versions=dict.fromkeys(
            ", ".join(f"{name} {version}" for name, version in outcome.result["versions"].items())
            for outcome in finished
        ),
        hardware=dict.fromkeys(findings.hardware(o.result) for o in finished),
    )
