"""report.html: one file, with no script and nothing to fetch."""

from markupsafe import Markup, escape

from tzoo.comparison.changes import label
from tzoo.comparison.report import charts, findings, tables
from tzoo.comparison.report.formats import Scale
from tzoo.comparison.results import Results
from tzoo.core.documents import to_yaml
from tzoo.core.pages import templates_of


def page(results: Results) -> str:
    templates = templates_of(__package__)
    templates.filters |= {"yaml": to_yaml, "label": label}
    names = {row.name for row in results.rows}

    def mark(text: str) -> str:
        return f"<strong>{escape(text)}</strong>" if text in names else escape(text)

    differences = [(row.difference, row.differences) for row in results.rows if row.difference]
    effects = [(effect.difference, effect.differences) for effect in results.effects]
    finished = [trial.outcome for row in results.rows for trial in row.finished]
    return templates.get_template("page.html").render(
        results=results,
        plan=results.plan,
        rows=results.rows,
        scale=Scale.of(results),
        conclusion=Markup(findings.conclusion(results, mark)),
        method=findings.method(results),
        cautions=findings.cautions(results),
        conditions=findings.conditions(results),
        table=tables.main_table(results),
        lengths=tables.lengths_table(results),
        tuning=tables.tuning_table(results),
        failures=tables.failures_table(results),
        difference_axis=differences and charts.interval_axis(results, differences),
        effect_axis=effects and charts.interval_axis(results, effects),
        curves=charts.learning_curves(results),
        length_chart=charts.length_chart(results),
        cost_charts=charts.cost_charts(results),
        versions=dict.fromkeys(
            ", ".join(f"{name} {version}" for name, version in outcome.result["versions"].items())
            for outcome in finished
        ),
        hardware=dict.fromkeys(findings.hardware(o.result) for o in finished),
    )
