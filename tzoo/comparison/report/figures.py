"""The charts as PDF and SVG, at the width of a paper's column and readable in grey."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from tzoo.comparison.report import fonts
from tzoo.comparison.report.axes import Axis, Chart, Forest
from tzoo.comparison.report.formats import code_point, one_line

# Lengths are in points. 234 is 3.25 inches, a column of ICML or CVPR.
WIDTH = 234
PLOT_HEIGHT = 125
FONT_SIZE = 8
LINE_HEIGHT = 1.25 * FONT_SIZE
LEGEND_SPACING = 0.35
LEGEND_HANDLE = 2.5
"""Both in units of the font size, as matplotlib takes them."""

# The page's colours. In grey, each variant still has a marker and a dash of its own.
COLOURS = (
    *("#4b5565", "#1f6fd0", "#d9680f", "#11906b", "#b8409b"),
    *("#7a5bd6", "#a08400", "#0e93ad", "#cf3d4f", "#8a5a3c"),
)
MARKERS = "os^DvPX*<>h"
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)))
TONES = {"better": "#14794a", "worse": "#bf362b", "equivalent": "#2563b8"}

STYLE = {
    "font.size": FONT_SIZE,
    "font.serif": [fonts.MAIN, "Times New Roman", "Times"],  # for an SVG's viewer
    "pdf.fonttype": 42,  # TrueType: many publishers refuse matplotlib's default, Type 3
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "tzoo",  # the same results give the same bytes
    "text.parse_math": False,  # a $ in a variant's name is a dollar sign
    "axes.linewidth": 0.5,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.9",
    "grid.linewidth": 0.4,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.7,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.5,
    "ytick.major.width": 0.5,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
}


def render(charts: Sequence[Chart | Forest], names: list[str], creator: str) -> dict[str, bytes]:
    """Each chart's two files by name. `names` are the variants'; `creator` goes in the metadata."""
    labels = [it.label for chart in charts if isinstance(chart, Forest) for it in chart.intervals]
    titles = [chart.x.title for chart in charts]
    titles += [chart.y.title for chart in charts if isinstance(chart, Chart)]
    svgs, pdfs = {}, {}
    with (
        fonts.for_text(one_line(" ".join([*names, *labels, *titles]))) as (families, lacking),
        # The user's own settings of matplotlib are set aside, and restored.
        matplotlib.style.context(["default", STYLE | {"font.family": [*families, "serif"]}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # An SVG's viewer may have more fonts. A PDF can only spell out what no font here has.
        spelling = {ord(character): code_point(character) for character in lacking}
        for chart in charts:
            figure = _draw(chart, names, {})
            svgs[f"{chart.name}.svg"] = _save(figure, "svg", {"Creator": creator, "Date": None})
            figure = _draw(chart, names, spelling) if spelling else figure
            metadata = {"Creator": creator, "CreationDate": None}
            pdfs[f"{chart.name}.pdf"] = _save(figure, "pdf", metadata)
    return pdfs | fonts.embedded(svgs) if charts else {}


def _save(figure: Figure, kind: str, metadata: dict[str, Any]) -> bytes:
    figure.savefig(stream := io.BytesIO(), format=kind, metadata=metadata)
    return stream.getvalue()


def _draw(chart: Chart | Forest, names: list[str], spelling: dict[int, str]) -> Figure:
    def lettered(text: str, width: float) -> str:
        return _wrap(one_line(text).translate(spelling), width)

    if isinstance(chart, Forest):
        labels = [lettered(interval.label, 0.4 * WIDTH) for interval in chart.intervals]
        figure = _draw_forest(chart, labels, lettered(chart.x.title, 0.53 * WIDTH))
    else:
        room = WIDTH - (LEGEND_HANDLE + 2) * FONT_SIZE
        legend = {variant: lettered(names[variant], room) for variant in chart.variants}
        titles = lettered(chart.x.title, 0.8 * WIDTH), lettered(chart.y.title, PLOT_HEIGHT)
        figure = _draw_chart(chart, legend, *titles)
    for text in figure.findobj(Text):
        text.set_linespacing(1.15)  # the font's own leaves room for tall formulas
    return figure


def _draw_chart(chart: Chart, legend: dict[int, str], x_title: str, y_title: str) -> Figure:
    entry = _width(legend.values()) + (LEGEND_HANDLE + 1.5) * FONT_SIZE
    columns = max(1, min(len(legend), int(WIDTH // entry)))
    rows = -(-len(legend) // columns)
    tallest = sorted(map(_height, legend.values()), reverse=True)[:rows]
    below = sum(tallest) + rows * LEGEND_SPACING * FONT_SIZE + 4
    left = _height(y_title) + _width(chart.y.ticks.values()) + 10
    figure, axes = _axes(left, below + _height(x_title) + 17, PLOT_HEIGHT, chart.x, x_title)
    axes.set_ylim(chart.y.start, chart.y.end)
    axes.set_yticks(list(chart.y.ticks), chart.y.ticks.values())
    axes.set_ylabel(y_title, labelpad=3)
    axes.grid(axis="y")
    if chart.guide:
        axes.plot(*chart.guide, color="0.5", linewidth=0.6, linestyle=(0, (3, 2)))
    for line in chart.lines:
        look, alpha = _look(line.variant), 0.16 if len(chart.lines) <= 5 else 0.07
        axes.fill(*line.band, color=look["color"], alpha=alpha, linewidth=0)
        # About five markers a line, staggered so that lines which coincide show both of theirs.
        every = max(1, len(line.x) // 5)
        axes.plot(line.x, line.mean, markevery=(line.variant % every, every), **look)
    keys = {variant: Line2D([], [], **_look(variant)) for variant in legend}
    for mark in chart.marks if not chart.lines else []:
        face = "auto" if mark.filled else "white"
        axes.plot(mark.x, mark.y, markersize=5, markerfacecolor=face, **_look(mark.variant))
        keys[mark.variant].set(linestyle="none", markersize=5, markerfacecolor=face)
    if chart.guide and not chart.lines:
        end = chart.guide[0][-1], chart.guide[1][-1]
        below_line: dict[str, Any] = {
            "xytext": (0, -4),
            "textcoords": "offset points",
            "ha": "right",
            "va": "top",
        }
        axes.annotate("Pareto front", end, color="0.4", fontsize=FONT_SIZE - 2, **below_line)
    figure.legend(
        list(keys.values()),
        list(legend.values()),
        loc="upper center",
        bbox_to_anchor=(0.5, below / figure.bbox.height),
        ncols=columns,
        frameon=False,
        borderpad=0,
        borderaxespad=0,
        columnspacing=1 if chart.lines else 2,
        handlelength=LEGEND_HANDLE if chart.lines else 1,
        handletextpad=0.5,
        labelspacing=LEGEND_SPACING,
    )
    return figure


def _draw_forest(forest: Forest, labels: list[str], title: str) -> Figure:
    heights = [_height(label) + 6 for label in labels]
    middles = [sum(heights[:index]) + height / 2 for index, height in enumerate(heights)]
    figure, axes = _axes(_width(labels) + 6, _height(title) + 27, sum(heights), forest.x, title)
    axes.set_ylim(sum(heights), 0)
    axes.set_yticks(middles, labels)
    axes.tick_params(axis="y", length=0, pad=4)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    if forest.margin:
        axes.axvspan(-forest.margin, forest.margin, color="0.5", alpha=0.15, linewidth=0)
    axes.axvline(0, color="black", linewidth=0.5)
    for y, interval in zip(middles, forest.intervals, strict=True):
        if not (difference := interval.difference):
            continue
        tone = TONES.get(interval.verdict or "", "0.25")
        if difference.low is not None and difference.high is not None:
            axes.plot([difference.low, difference.high], [y, y], color=tone, linewidth=1.3)
        seeds = list(interval.by_seed.values())
        axes.plot(seeds, [y] * len(seeds), "|", color=tone, markersize=6, markeredgewidth=0.4)
        face = tone if interval.verdict in TONES else "white"
        axes.plot(difference.mean, y, "o", color=tone, markerfacecolor=face, markersize=4.5)
    sides = ("worse", "better") if forest.higher_is_better else ("better", "worse")
    box = axes.get_position()
    for x, side, text in ((box.x0, "left", f"← {sides[0]}"), (box.x1, "right", f"{sides[1]} →")):
        figure.text(x, 3 / figure.bbox.height, text, ha=side, color="0.3")
    return figure


def _axes(left: float, bottom: float, height: float, x: Axis, title: str) -> tuple[Figure, Axes]:
    """Places the axes by hand, since matplotlib's layout engines draw each figure twice more."""
    whole, width = bottom + height + 5, WIDTH - left - 11
    figure = Figure(figsize=(WIDTH / 72, whole / 72), dpi=72)
    axes = figure.add_axes((left / WIDTH, bottom / whole, width / WIDTH, height / whole))
    if x.logarithmic:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xlim(x.start, x.end)
    ticks = list(x.ticks)
    if len(ticks) * (_width(x.ticks.values()) + 4) > width:  # every other one, zero among them
        ticks = ticks[(ticks.index(0) if 0 in ticks else 0) % 2 :: 2]
    axes.set_xticks(ticks, [x.ticks[tick] for tick in ticks])
    axes.set_xlabel(title, labelpad=3)
    return figure, axes


def _look(variant: int) -> dict[str, Any]:
    return {
        "color": COLOURS[variant % len(COLOURS)],
        "marker": MARKERS[variant % len(MARKERS)],
        "linestyle": DASHES[variant % len(DASHES)],
    }


def _wrap(text: str, width: float) -> str:
    """Wraps instead of truncating, since two names may differ only at their ends."""
    wrapped = text
    while (taken := _width([wrapped])) > width:
        longest = max(map(len, wrapped.splitlines()))
        wrapped = textwrap.fill(text, int(longest * width / taken))
    return wrapped


def _width(texts: Iterable[str]) -> float:
    font = FontProperties(size=FONT_SIZE)
    lines = (line for text in texts for line in text.splitlines())
    measure = text_to_path.get_text_width_height_descent
    return max((measure(line, font, ismath=False)[0] for line in lines), default=0)


def _height(text: str) -> float:
    return LINE_HEIGHT * (text.count("\n") + 1)
