"""report.html: one file, with no script and nothing to fetch."""

from markupsafe import Markup, escape

from tzoo.comparison.report import document, examples, findings, scaling_tables, tables
from tzoo.comparison.report.charts import Charts
from tzoo.comparison.report.formats import Scale
from tzoo.comparison.results import Results
from tzoo.core.documents import to_yaml
from tzoo.core.pages import templates_of


def page(results: Results, charts: Charts, warnings: list[str]) -> str:
    templates = templates_of(__package__)
    templates.filters["yaml"] = to_yaml
    names = results.names

    def mark(text: str) -> str:
        return f"<strong>{escape(text)}</strong>" if text in names else escape(text)

    def sections(rung: Results, charts: Charts, prefix: str) -> Markup:
        text = templates.get_template("sections.html").render(
            results=rung,
            rows=rung.rows,
            prefix=prefix,
            scale=Scale.of(rung),
            conditions=findings.conditions(rung),
            noise=tables.noise_table(rung),
            ranking=tables.ranking_table(rung),
            pair_cells=tables.pair_cells(rung),
            pairs=tables.pairs_table(rung),
            effects=tables.effects_table(rung),
            lengths=tables.lengths_table(rung),
            benchmarks=tables.benchmarks_table(rung),
            tuning=tables.tuning_table(rung),
            contrasts=examples.contrasts(rung),
            charts=charts,
        )
        return Markup(text)

    rungs = enumerate(zip(results.rungs, charts.rungs, strict=True), 1)
    of_scales = [sections(*rung, f"scale{number}-") for number, rung in rungs]
    finished = [trial.outcome for row in results.rows for trial in row.finished]
    return templates.get_template("page.html").render(
        results=results,
        plan=results.plan,
        rows=results.rows[: len(names)],
        seeds=document.seeds(results),
        scale=Scale.of(results),
        conclusion_of=lambda of: Markup(findings.conclusion(of, mark)),
        method=findings.method(results),
        cautions=findings.cautions(results) + warnings,
        table=tables.main_table(results),
        scaling_tables={name: make(results) for name, make in scaling_tables.MAKERS.items()},
        sections=of_scales or [sections(results, charts, "")],
        failures=tables.failures_table(results),
        charts=charts,
        versions=dict.fromkeys(
            ", ".join(f"{name} {version}" for name, version in outcome.result["versions"].items())
            for outcome in finished
        ),
        hardware=dict.fromkeys(findings.hardware(o.result) for o in finished),
    )
