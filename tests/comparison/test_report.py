import csv
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

from tzoo import TzooError
from tzoo.comparison import runner
from tzoo.comparison.report import charts
from tzoo.comparison.report.formats import count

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


def test_pairing_finds_differences_far_smaller_than_the_luck_of_a_seed(invented):
    found = invented(losses(low=-0.05, high=0.05, near=0.0), margin=0.02)
    assert [it["verdict"] for it in found.variants] == [None, "better", "worse", "equivalent"]
    expected = stats.ttest_rel(LUCK - 0.05 + NOISE, LUCK).confidence_interval(1 - 0.05 / 3)
    low = found.variants[1]
    assert (low["difference_low"], low["difference_high"]) == pytest.approx(tuple(expected))
    assert found.conclusion == (
        "Against base on validation loss, low is better by 0.0500; high is worse by 0.0500; "
        "near is equivalent."
    )


def test_an_inconclusive_verdict_says_how_many_seeds_it_needs(invented):
    variant = invented(losses(close=0.002)).variants[1]
    assert variant["verdict"] == "inconclusive"
    assert variant["note"] == f"needs about {variant['seeds_needed']} seeds"


def test_one_seed_gives_no_verdict(invented):
    found = invented({"a": [2.0], "b": [1.0]})
    assert [(it["verdict"], it["low"]) for it in found.variants] == [(None, None)] * 2
    assert found.conclusion.startswith("One seed gives no verdict; b has the lowest")


@pytest.mark.parametrize("status", ["failed", "diverged", "pending"])
def test_a_missing_seed_is_shown_everywhere_and_withholds_the_verdict(invented, status):
    found = invented(losses() | {"shaky": [1.0, status, 0.8]})
    assert (found.variants[1]["verdict"], found.variants[1]["seeds"]) == (None, 2)
    assert [failure["state"] for failure in found.failures] == [status]
    for path in found.paths.values():
        assert f"1 of 3 {status}" in path.read_text()


def test_a_comparison_with_no_finished_trial_still_has_a_report(invented):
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


def test_charts_put_the_figures_where_their_axes_say(invented):
    results = invented(losses(better=-0.2, worse=0.3)).results
    chart = charts.learning_curves(results)[0]
    for (_, line, _), row in zip(chart.lines, results.rows, strict=True):
        x, y = map(float, line.split()[-1].split(","))
        assert x == 100
        height = chart.y.start + (1 - y / 100) * (chart.y.end - chart.y.start)
        assert height == pytest.approx(row.score.mean, abs=1e-3)
    by_size = next(it for it in charts.cost_charts(results) if it.x.title == "parameters")
    assert [on_front for *_, on_front in by_size.marks] == [True, True, False]


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (999, "999"), (999_600, "1M"), (1234, "1.23k"), (2.5e21, "2500E")]
)
def test_counts_are_rounded_before_their_prefix_is_chosen(value, text):
    assert count(value) == text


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
            const table = frame.document.getElementById("results");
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
