import csv
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

from tzoo import TzooError
from tzoo.cli import comparing
from tzoo.comparison import runner
from tzoo.comparison.plan import Plan, Request
from tzoo.comparison.report import charts, tables
from tzoo.comparison.report.axes import Axis
from tzoo.comparison.report.formats import Scale, count
from tzoo.comparison.statistics import Estimate, Noise
from tzoo.comparison.trials import Outcome, read_influences, write_influences

LUCK = np.array([2.0, 2.3, 1.8])
NOISE = np.array([0.002, -0.001, -0.001])
AWKWARD = [
    "<b>",
    "=1+1",
    "a|b_c & 100% \\d {{x}}",
    "滑动窗口",
    "</style><script>1</script>",
    "x" * 90,
]


def losses(**shifts):
    shifted = {name: (LUCK + shift + NOISE).tolist() for name, shift in shifts.items()}
    return {"base": LUCK.tolist(), **shifted}


def awkward(variants):
    random = np.random.default_rng(0)
    names = [*AWKWARD, *(f"window (size={2**n})" for n in range(variants))][:variants]
    scores = LUCK / 9 + random.normal(2, 0.1, (variants, 1)) + random.normal(0, 0.01, (variants, 3))
    return dict(zip(names, scores.tolist(), strict=True))


def rewritten(found, change):
    """The report, after `change(row, trial, result)` has edited each trial's result."""
    for row in found.results.rows:
        for trial in row.finished:
            change(row, trial, trial.outcome.result)
            trial.outcome.write(found.folder / trial.folder)
    return runner.report(found.folder)


def texts_of(found, capsys):
    comparing._print_comparison(found, as_json=False)
    files = [found.paths[kind].read_text() for kind in ("html", "markdown", "latex", "json")]
    return [text.replace("\\%", "%") for text in (*files, repr(found), capsys.readouterr().out)]


def test_pairing_finds_differences_far_smaller_than_the_luck_of_a_seed(invented):
    found = invented(losses(low=-0.05, high=0.05, near=0.0), margin=0.02)
    assert [it["verdict"] for it in found.variants] == [None, "better", "worse", "equivalent"]
    # A folder's first look spends four fifths of the error rate.
    expected = stats.ttest_rel(LUCK - 0.05 + NOISE, LUCK).confidence_interval(1 - 0.04 / 3)
    low = found.variants[1]
    assert (low["difference_low"], low["difference_high"]) == pytest.approx(tuple(expected))
    assert found.conclusion == (
        "Against base on validation loss, low is better by 0.0500; high is worse by 0.0500; "
        "near is equivalent."
    )


def test_an_inconclusive_verdict_says_how_many_seeds_it_needs(invented, capsys):
    found = invented(losses(close=0.002))
    variant = found.variants[1]
    assert variant["verdict"] == "inconclusive"
    assert variant["note"] == f"needs about {variant['seeds_needed']} seeds"
    for text in texts_of(found, capsys):
        assert "if the difference is as large as it looks" in text


def test_every_format_says_what_the_brackets_are_and_which_rules_changed(invented, capsys):
    folder = invented(losses(low=-0.05, high=0.05)).folder
    found = runner.report(folder, {"baseline": "low", "confidence": 0.5})
    for text in texts_of(found, capsys):
        assert "50% intervals" in text and "corrected for 2 comparisons" in text
        assert "another baseline and confidence" in text and "up to 50% of experiments" in text


def test_rounding_keeps_three_digits_and_a_difference_stays_in_its_metrics_range(invented):
    first = invented({"a": [0.609, 0.609], "b": [0.552, 0.752]})
    for trial in (trial for row in first.results.rows for trial in row.trials):
        stored = read_influences(folder := first.folder / trial.folder)
        write_influences(folder, {k: replace(it, bounds=(0, 1)) for k, it in stored.items()})
    found = runner.report(first.folder)
    a, b = tables.quality_table(found.results).rows
    assert (a[1].text, b[1].text, str(b[2])) == ("0.609", "0.652", "+0.043 [−1.000, +1.000]")
    assert list(found.pairs[["difference_low", "difference_high"]].iloc[0]) == [-1, 1]


def test_a_bound_near_zero_keeps_its_sign():
    assert Scale(3).interval(Estimate(-0.004, -0.008, -0.00031), "+") == "[−0.008, −0.0003]"
    assert Scale(3).interval(Estimate(0, 0, 0), "+") == "[+0.000, +0.000]"


def test_a_finished_auto_comparison_that_is_judged_anew_is_not_running(invented):
    wild = [2.1, 2.2, 1.9, 1.9, 2.1]
    scores = {"base": [*LUCK, 2, 2], "high": [*(LUCK + 0.1 + NOISE), "pending", "pending"]}
    first = invented(scores | {"wild": wild})
    plan = first.results.plan
    replace(plan, request=Request(plan.seeds, 3, plan.asked.stages)).write(first.folder)
    found = runner.report(first.folder, {"baseline": "high"})
    assert [it["stopped"] for it in found.variants] == ["verdict", None, "rejudged"]
    assert [(it["seeds"], it["shared_seeds"]) for it in found.variants[::2]] == [(5, 3)] * 2
    assert found.paths["markdown"].read_text().count("(on 3 shared seeds)") == 2
    Outcome().write(first.folder / first.results.rows[2].trials[4].folder)
    assert runner.report(first.folder, {"baseline": "high"}).variants[2]["stopped"] == "pending"


def test_learning_curves_show_a_metric_that_all_variants_logged(invented):
    found = invented(losses(short=0.1))

    def log(text):
        for trial in found.results.rows[1].trials:
            (found.folder / trial.folder / "metrics.csv").write_text(text)

    log("tokens,seconds,val/loss\n1,1,3\n2,2,2.5\n3,3,2\n")
    assert charts.learning_curves(found.results)[0].variants == [0, 1]
    log("")
    assert "short</bdi> has no comparable" in runner.report(found.folder).paths["html"].read_text()


def test_trivial_scores_get_one_notice_that_says_whose_they_are(invented):
    def add(row, trial, result):
        text = f"The model gives one answer, '{row.name[0] * (trial.seed + 1)}'."
        notices = [{"kind": "trivial", "split": "val", "text": text}]
        result["notices"] = notices * (row.name == "base" or trial.seed < 2)

    (caution,) = rewritten(invented(losses(dull=0.1)), add).cautions
    assert caution.startswith("trivial (base on 3 of 3 seeds and dull on 2 of 3 seeds, val data)")
    assert caution.endswith("For example, base, seed 0: The model gives one answer, 'b'.")


def test_one_seed_gives_no_verdict(invented):
    found = invented({"a": [2.0], "b": [1.0]})
    assert [it["verdict"] for it in found.variants] == [None, None]
    assert found.conclusion.startswith("One seed gives no verdict; b has the lowest")


@pytest.mark.parametrize("status", ["failed", "diverged", "pending"])
def test_a_missing_seed_is_shown_everywhere_and_withholds_the_verdict(invented, status):
    found = invented(losses() | {"shaky": [1.0, status, 0.8]})
    assert (found.variants[1]["verdict"], found.variants[1]["seeds"]) == (None, 2)
    assert [failure["state"] for failure in found.failures] == [status]
    for path in found.paths.values():
        assert f"1 of 3 {status}" in path.read_text()


def test_a_comparison_with_no_finished_trial_still_has_a_report(invented, drawing):
    found = invented({"a": ["failed"] * 2, "b": ["diverged"] * 2})
    assert "no verdict" in found.conclusion
    assert "a went wrong" in found.paths["html"].read_text()


def test_different_tokenizers_are_judged_by_bits_per_byte(invented):
    found = invented(losses(bpe=-1.0), scoring={"bpe": {"tokenizer": "another"}})
    assert found.variants[1]["metric"] == "val/bits_per_byte"
    assert found.variants[1]["difference"] == pytest.approx(-0.5)
    assert "The tokenizers differ" in found.paths["markdown"].read_text()


@pytest.mark.parametrize("differing", ["val", "task"])
def test_scores_that_are_not_comparable_are_not_ranked(invented, differing):
    found = invented(losses(other=-1.0), scoring={"other": {differing: "another"}})
    assert (found.variants[1]["verdict"], found.variants[1]["difference"]) == (None, None)
    assert found.conclusion.startswith("The variants cannot be ranked")
    assert not charts.cost_charts(found.results)


def test_the_report_says_what_was_equal(invented):
    found = invented(losses(wide=0.1), threads={"wide": 2})
    equal = {
        it["what"]: it["equal"] for it in json.loads(found.paths["json"].read_text())["fairness"]
    }
    assert {what for what in equal if not equal[what]} == {
        *("parameters", "training FLOPs", "training time", "hardware")
    }
    drawn = [*charts.learning_curves(found.results), *charts.cost_charts(found.results)]
    assert not [chart for chart in drawn if re.search("time|seconds", chart.x.title)]


def test_main_effects_recover_what_each_factor_adds(invented):
    a, b = {"x": 0.0, "y": 0.3}, {"p": 0.0, "q": -0.1, "r": 0.2}
    levels = {i + j: {"a": i, "b": j} for i in a for j in b}
    found = invented({i + j: (LUCK + a[i] + b[j]).tolist() for i in a for j in b}, levels=levels)
    effects = {(it.factor, it.level): it.difference.mean for it in found.results.effects}
    assert effects == pytest.approx({("a", "y"): 0.3, ("b", "q"): -0.1, ("b", "r"): 0.2})


def test_a_report_can_be_judged_anew(invented):
    folder = invented(losses(other=0.05)).folder
    assert runner.report(folder, {"margin": 0.1}).variants[1]["verdict"] == "equivalent"
    folder = invented(losses(other=0.05), margin=0.1).folder
    assert runner.report(folder, {"metric": "bits_per_byte"}).variants[1]["verdict"] == "worse"
    with pytest.raises(TzooError, match="no option named 'seeds'"):
        runner.report(folder, {"seeds": 4})
    with pytest.raises(TzooError, match="holds no plan"):
        runner.report(folder / "trials")


def test_another_baseline_turns_the_differences_round_and_is_declared(invented):
    first = invented(losses(low=-0.05, high=0.05))
    assert not first.cautions
    found = runner.report(first.folder, {"baseline": "low"})
    differences = found.dataframe.set_index("name")["difference"]
    assert dict(differences.dropna()) == pytest.approx({"base": 0.05, "high": 0.1})
    assert "Difference from <bdi>low</bdi>" in found.paths["html"].read_text()
    assert "go by the verdicts of all pairs" in found.paths["markdown"].read_text()
    assert "another metric" in runner.report(first.folder, {"metric": "bits_per_byte"}).cautions[0]


def test_the_ranking_has_every_pair_both_ways_round(invented):
    scores = losses(low=-0.05, high=0.05) | {"wild": np.add(LUCK, [0.1, -0.1, 0.03]).tolist()}
    found = invented(scores)
    assert [
        [row[i] for i in (0, 1, 3, 4)] for row in tables.ranking_table(found.results).texts()
    ] == [
        ["1", "low", "2, 4", "3"],
        ["2", "base", "4", "3"],
        ["3", "wild", "–", "1, 2, 4"],
        ["4", "high", "–", "3"],
    ]
    assert list(found.dataframe["rank"]) == [2, 1, 4, 3]
    means = {name: np.mean(each) for name, each in scores.items()}
    for pair in found.pairs.itertuples():
        assert pair.difference == pytest.approx(means[pair.first] - means[pair.second])
    cells = tables.pair_cells(found.results)
    assert len(cells) == 2 * len(found.pairs) == 12
    there, back = cells["low", "base"], cells["base", "low"]
    assert (there.style, back.style) == ("better", "worse")
    assert re.findall(r"[\d.]+", there.interval) == re.findall(r"[\d.]+", back.interval)[::-1]


@pytest.mark.parametrize(
    ("fields", "cells"),
    [
        (
            {"noise": Noise(0.3, 0.1), "seeds_needed": 7, "stopped": "limit"},
            ["seeds", "about 7 seeds in all", "reached the limit"],
        ),
        (
            {
                "noise": Noise(0.1, 0.3),
                "seeds_needed": None,
                "sample_needed": 4.2,
                "stopped": "sample",
            },
            [
                "held-out data",
                "about 4.2 times the held-out data",
                "too little held-out data",
            ],
        ),
    ],
)
def test_the_report_says_which_noise_dominates_and_what_would_settle_it(
    invented, monkeypatch, fields, cells
):
    results = invented(losses(close=0.002)).results
    monkeypatch.setattr(Plan, "adaptive", True)
    vars(results.rows[1]).update(fields)
    assert tables.noise_table(results).texts()[0][3:] == cells


def test_notices_stand_beside_the_scores_once_in_every_format(invented, capsys):
    first = invented(losses(short=0.1, dull=0.2))
    overlap = {"kind": "overlap", "split": "val", "text": "12 of 60 examples are in training too."}
    cut = {"kind": "cut", "split": "train", "text": "3 texts were cut to 64 tokens."}

    def add(row, trial, result):
        dull = {
            "kind": "trivial",
            "split": "val",
            "text": f"Its loss of 2.{trial.seed} is poor (2).",
        }
        own = {"short": [cut], "dull": [dull] * (trial.seed < 2)}.get(row.name, [])
        own.append(dull | {"split": "test"})  # of a score that the report does not show
        result |= {"notices": [overlap, *own], "baselines": {"val/loss": 3.25}}

    found = rewritten(first, add)
    assert found.cautions == [
        "overlap (every variant, val data): 12 of 60 examples are in training too.",
        "cut (short, train data): 3 texts were cut to 64 tokens.",
        "trivial (dull on 2 of 3 seeds, val data): Its loss of 2.0 to 2.1 is poor (2).",
    ]
    rows = tables.main_table(found.results).rows
    assert [row[1].note for row in rows[:3]] == ["overlap", "overlap, cut", "overlap, trivial"]
    comparing._print_comparison(found, as_json=False)
    texts = [found.paths[kind].read_text() for kind in ("html", "markdown", "latex")]
    for text in [*texts, repr(found), capsys.readouterr().out]:
        assert [text.count(caution) for caution in found.cautions] == [1, 1, 1]
        assert "trivial baseline" in text and "3.25" in text
    lines = list(csv.DictReader(found.paths["csv"].read_text().splitlines()))
    assert [cut["text"] in line["notices"] for line in lines] == [False, True, False]
    assert {line["trivial_baseline"] for line in lines} == {"3.25"}
    assert cut | {"variants": ["short"]} in json.loads(found.paths["json"].read_text())["notices"]


def test_flops_per_token_are_those_of_training(invented):
    found = rewritten(invented(losses(wide=0.1)), lambda *it: it[2]["metrics"].pop("train/tokens"))
    table = tables.cost_table(found.results)
    assert [row[table.header.index("training FLOPs/token")] for row in table.texts()] == [
        "1M",
        "8M",
    ]


def test_charts_put_the_figures_where_their_axes_say(invented):
    results = invented(losses(better=-0.2, worse=0.3)).results
    drawn = {chart.name: chart for chart in charts.of(results).all}
    for unit in ("tokens", "flops"):
        chart = drawn[f"curves-{unit}"]
        for line, row in zip(chart.lines, results.rows, strict=True):
            x, y = map(float, chart.points(line.x, line.mean).split()[-1].split(","))
            assert x / 100 * chart.x.end == pytest.approx(row.costs[unit], rel=1e-3)
            height = chart.y.start + (1 - y / 100) * (chart.y.end - chart.y.start)
            assert height == pytest.approx(row.score.mean, abs=1e-3)
    assert [mark.filled for mark in drawn["cost-parameters"].marks] == [True, True, False]


def test_positions_with_few_tokens_are_pooled_by_their_counts(invented):
    curve = {
        "position": [1, 2, 3, 8, 20],
        "loss": [9, 5, 3, 2, 1],
        "count": [200, 200, 200, 5000, 9],
    }
    found = rewritten(invented(losses()), lambda *it: it[2].update(by_position={"val": curve}))
    ((line,),) = (chart.lines for chart in charts.of(found.results).positions)
    assert list(line.x) == pytest.approx([2, (8 * 5000 + 20 * 9) / 5009])
    assert list(line.mean) == pytest.approx([17 / 3, (2 * 5000 + 9) / 5009])
    assert len(found.positions) == 3 * 5
    assert "band spans the seeds" in found.paths["html"].read_text().partition('"positions"')[2]


def test_a_real_comparison_has_its_figures_and_dataframes(base, launched, tmp_path, drawing):
    base["train"] |= {"steps": 4, "eval_every": 1}
    variants = {"one": {}, "two": {"stages": [{"model.depth": 2}, {"model.depth": 2}]}}
    experiment = {"base": base, "variants": variants, "seeds": 2, "eval_lengths": [16, 32]}
    (tmp_path / "out").mkdir()
    written = runner.compare(experiment, tmp_path / "out", progress=False)
    names = "differences curves-tokens curves-flops curves-time lengths positions positions-32"
    assert set(written.figures) >= {f"{n}.{kind}" for n in names.split() for kind in ("pdf", "svg")}

    before = {path: path.stat().st_mtime_ns for path in written.paths.values()}
    found = runner.report(written.folder, {"baseline": "two"}, write=False)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    trials = found.trials.set_index(["variant", "seed"]).sort_index()
    means = trials.groupby("variant")["val/loss"].mean()
    assert dict(means) == pytest.approx(dict(found.dataframe.set_index("name")["mean"]))
    assert found.curves.groupby("variant").size().to_dict() == {"one": 2 * 4, "two": 2 * 8}
    ends = found.curves.groupby(["variant", "seed"]).last()
    for column in ("tokens", "flops", "val/loss"):
        assert list(ends[column]) == pytest.approx(list(trials[column]))
    for length, metric in ((16, "val/loss"), (32, "val/loss@32")):
        bins = found.positions.query(f"length == {length} and variant == 'two' and seed == 1")
        assert length / 2 < bins["position"].max() <= length
        loss = np.average(bins["loss"], weights=bins["count"])
        assert loss == pytest.approx(trials.loc[("two", 1), metric], rel=1e-5)


def test_dataframes_keep_their_columns_when_nothing_has_finished(invented):
    found = invented({"a": ["pending"] * 2, "b": ["failed"] * 2})
    assert list(found.trials["status"]) == ["pending", "pending", "failed", "failed"]
    for frame in (found.curves, found.positions, found.tuning):
        assert frame.empty and {"variant", "seed"} <= set(frame)


def test_a_log_may_end_in_half_a_line_but_a_damaged_one_is_named(invented):
    found = invented(losses())
    log = found.folder / found.trials["folder"][0] / "metrics.csv"
    log.write_text(log.read_text() + "1100000,1")
    assert len(found.curves) == 30
    log.write_text("tokens,seconds\nmany,few\n")
    with pytest.raises(TzooError, match=r"metrics\.csv: damaged"):
        runner.report(found.folder)


def test_a_users_own_figure_stays_and_is_named(invented, drawing, caplog):
    found = invented({"a": [2.0, 2.1], "b": [1.0, 1.2]})
    found.figures["differences.pdf"].write_text("mine")
    again = runner.report(found.folder)
    assert (found.folder / "figures/differences.pdf").read_text() == "mine"
    assert "figures/differences.pdf" in again.paths["html"].read_text()
    assert "figures/differences.pdf" in caplog.text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("preamble", ["", r"\twocolumn"])
def test_the_latex_compiles_whatever_the_names(invented, tmp_path, preamble):
    names = [
        *AWKWARD,
        "[1]*",
        "naïve Łódź ß",
        "β=0.9 µ≤½",
        "окно 🙂",
        'a--b "c" !`',
        "\\end{table*}~^#",
    ]
    scores = dict(zip(names, awkward(len(names)).values(), strict=True))
    found = invented(scores | {"shaky\n": [1.0, "failed", 1.1]})
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{preamble} "
        rf"Text \input{{{found.folder.name}/results.tex}}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=90, check=False)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert ran.returncode == 0, log[-2000:]
    assert not re.findall(r"Overfull \\hbox.*|Missing character.*", log)


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (999, "999"), (999_600, "1M"), (1234, "1.23k"), (2.5e21, "2500E")]
)
def test_counts_are_rounded_before_their_prefix_is_chosen(value, text):
    assert count(value) == text


def test_an_axis_takes_rounding_errors_for_no_difference():
    axis = Axis.over("accuracy", [0.3, 0.1 + 0.2])
    assert axis.at(0.3) == axis.at(0.1 + 0.2) == 50
    assert "0.30" in axis.ticks.values()


def test_users_names_stay_text_in_every_format(invented):
    paths = invented(awkward(len(AWKWARD)), title="<i>").paths
    tags, texts, links = set(), set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        handle_data = staticmethod(texts.add)

    Reader().feed(paths["html"].read_text())
    assert not tags & {"b", "script", "link"}
    assert texts >= {*AWKWARD, "<i>"}
    assert all(link.startswith("data:") for link in links)
    rows = list(csv.DictReader(paths["csv"].read_text().splitlines()))
    assert [row["name"] for row in rows] == [re.sub("^=", "'=", name) for name in AWKWARD]
    assert "<" not in paths["markdown"].read_text()
    assert r"| a\|b\_c &amp; 100% \\d {{x}} |" in paths["markdown"].read_text()
    assert r"a\textbar{}b\_c \& 100\% \textbackslash{}d \{\{x\}\} &" in paths["latex"].read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_fits_wide_and_narrow_screens(invented, tmp_path):
    frames = ""
    for variants in (2, 30):
        shutil.copy(invented(awkward(variants)).paths["html"], tmp_path / f"{variants}.html")
        frames += "".join(f"<iframe src={variants}.html width={n}></iframe>" for n in (360, 1280))
    (tmp_path / "frames.html").write_text(
        f"""{frames}<script>onload = () => document.title = Array.from(frames, (frame) => {{
            const page = frame.document.documentElement;
            const table = frame.document.querySelector("#results .scroll");
            return page.scrollWidth - page.clientWidth + table.scrollWidth - table.clientWidth;
        }})</script>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "frames.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=90).stdout
    assert "<title>0,0,0,0</title>" in shown
