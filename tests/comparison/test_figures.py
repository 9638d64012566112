import base64
import io
import re
import shutil
import subprocess
import warnings
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from fontTools.ttLib import TTFont

from tzoo.comparison.report import figures, ownership
from tzoo.comparison.report.axes import Axis, Chart, Forest, Interval, Line
from tzoo.comparison.statistics import Estimate

NAMES = [
    "$x^2$ or $\\bad",
    "_hidden",
    "<b>&amp;",
    "naïve α окно",
    "滑动窗口",
    "a\x01b\nc",
    "\U0010fffd",
]
LONG = "window (position=rotary feedforward=swiglu norm=rms) " + "x" * 90


def charts(names):
    x = np.arange(1.0, 11)
    lines = [Line(i, x, np.stack([i + 1 / x, i + 2 / x])) for i in range(len(names))]
    intervals = [Interval(name, Estimate(1, -1, 3), {0: 1.0}, "better") for name in names]
    across = Axis.over(f"less that of {names[-1]}", [-1, 10])
    chart = Chart("curves", across, Axis.over("loss", [0, len(names) + 2]), lines)
    return [chart, Forest("differences", across, intervals, 0.5, False)]


def render(names):
    return figures.render(charts(names), names, ownership.BLANK_STAMP)


@pytest.fixture(scope="module")
def drawn():
    with warnings.catch_warnings(action="error"):
        return render(NAMES)


@pytest.mark.parametrize("name", ["curves", "differences"])
def test_an_svg_keeps_users_names_as_text(drawn, name):
    texts = set(ElementTree.fromstring(drawn[f"{name}.svg"]).itertext())
    assert texts >= {*NAMES[:5], "a b c"}
    font = base64.b64decode(re.search(rb"base64,([^)]+)", drawn[f"{name}.svg"])[1])
    assert set(map(ord, "naïve α окно 0.5")) <= set(TTFont(io.BytesIO(font)).getBestCmap())


def test_a_pdf_is_a_column_wide_with_its_fonts_embedded(drawn):
    pdf = drawn["curves.pdf"]
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == 3.25 * 72
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler")
def test_a_pdf_can_be_searched_and_spells_out_what_no_font_has(drawn, tmp_path):
    ownership.write_figures(tmp_path, drawn)
    command = ["pdftotext", tmp_path / "figures/curves.pdf", "-"]
    read = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not read.stderr
    assert all(name in read.stdout for name in [*NAMES[:4], "[U+10FFFD]"])


@pytest.mark.parametrize("names", [["a", LONG], [f"window (size={2**n})" for n in range(30)]])
def test_all_lettering_lies_on_the_page(names, monkeypatch):
    def check(figure, kind, metadata):
        figure.draw_without_rendering()
        whole, page = figure.get_tightbbox(), figure.bbox_inches.padded(0.01)
        assert page.contains(*whole.min) and page.contains(*whole.max)
        for legend in figure.legends:
            assert legend.get_window_extent().y1 <= figure.axes[0].get_tightbbox().y0
        return b""

    monkeypatch.setattr(figures, "_save", check)
    assert len(render(names)) == 4


def test_no_two_variants_look_alike_in_grey():
    looks = [figures._look(variant) for variant in range(40)]
    assert len({(look["marker"], look["linestyle"]) for look in looks}) == 40


def test_the_users_settings_of_matplotlib_neither_count_nor_change(drawn):
    with matplotlib.rc_context({"text.usetex": True, "pdf.fonttype": 3, "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        assert render(NAMES) == drawn
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_only_figures_that_the_report_wrote_are_replaced_removed_or_shelved(tmp_path):
    def contents(version, *names):
        return {name: f"{ownership.BLANK_STAMP} {version}".encode() for name in names}

    place = tmp_path / "figures"
    place.mkdir()
    (place / "taken.pdf").write_text("mine")
    (tmp_path / "report.pdf").write_text("mine")
    names = "same.pdf", "gone.pdf", "edited.svg", "taken.pdf"
    assert ownership.write_figures(tmp_path, contents(1, *names)) == ["figures/taken.pdf"]
    shutil.copy(place / "same.pdf", place / "copy.pdf")
    (place / "edited.svg").write_bytes((place / "edited.svg").read_bytes() + b" retouched")
    users = {name: (place / name).read_bytes() for name in ("taken.pdf", "copy.pdf", "edited.svg")}

    kept = ownership.write_figures(tmp_path, contents(2, "same.pdf", "edited.svg"))
    assert kept == ["figures/edited.svg"]
    assert (place / "same.pdf").read_text().endswith(" 2")
    (tmp_path / "report.md").write_text("the report's")
    ownership.archive_report(tmp_path, shelf := tmp_path / "earlier/1")
    assert {path.name: path.read_bytes() for path in place.iterdir()} == users
    assert {path.name for path in shelf.rglob("*.*")} == {"report.md", "same.pdf"}
    assert (tmp_path / "report.pdf").exists()


def test_a_file_named_figures_stays(tmp_path):
    (tmp_path / "figures").write_text("mine")
    assert ownership.write_figures(tmp_path, {"a.pdf": b""}) == ["figures"]
    assert (tmp_path / "figures").read_text() == "mine"
