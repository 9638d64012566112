"""What `tzoo.compare` and `tzoo.report` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pandas import DataFrame

from tzoo.comparison.report import document, examples, findings, frames, ownership, tables
from tzoo.comparison.report.markdown import markdown
from tzoo.comparison.results import Results


@dataclass(frozen=True, repr=False)
class Comparison:
    """A comparison's results. Printing it shows the table and the conclusion."""

    results: Results

    @property
    def folder(self) -> Path:
        return self.results.folder

    @property
    def paths(self) -> dict[str, Path]:
        """The report's files: `html`, `markdown`, `latex`, `csv` and `json`."""
        return {kind: self.folder / name for kind, name in ownership.FILES.items()}

    @property
    def figures(self) -> dict[str, Path]:
        """The report's figures by their files' names, such as `curves-flops.pdf`."""
        return {path.name: path for path in ownership.written_figures(self.folder)}

    @property
    def conclusion(self) -> str:
        return findings.conclusion(self.results)

    @property
    def cautions(self) -> list[str]:
        """What a reader must know beside the scores, the trials' notices included."""
        return findings.cautions(self.results)

    @property
    def variants(self) -> list[dict[str, Any]]:
        """As in results.json: each one's figures, verdict and trials."""
        return document.whole(self.results)["variants"]

    @property
    def failures(self) -> list[dict[str, str]]:
        """Each trial that did not finish, with the reason and its log."""
        table = tables.failures_table(self.results)
        return [dict(zip(table.header, row, strict=True)) for row in table.texts()]

    @property
    def dataframe(self) -> DataFrame:
        """One row of unrounded figures for each variant, at each scale."""
        return DataFrame(document.variants(self.results))

    @property
    def pairs(self) -> DataFrame:
        """One row for each two variants: the `first`'s score less the `second`'s."""
        return frames.at_each_scale(frames.pairs, self.results)

    def disagreements(
        self, first: str, second: str | None = None, scale: str | None = None
    ) -> DataFrame:
        """One row for each held-out example that two variants answer differently, firmest first.

        A variant's answer is that of most of its seeds. `second` is the baseline by default, and
        `scale` a ladder's last.
        """
        return examples.frame(self.results, first, second, scale)

    @property
    def trials(self) -> DataFrame:
        """One row for each variant and seed, with its status, metrics and costs."""
        return frames.at_each_scale(frames.trials, self.results)

    @property
    def tuning(self) -> DataFrame:
        """One row for each trial of `tune`, with the values that it tried."""
        return frames.at_each_scale(frames.tuning, self.results)

    @property
    def curves(self) -> DataFrame:
        """One row for each step of each trial, with the tokens, FLOPs and seconds spent so far."""
        return frames.at_each_scale(frames.curves, self.results)

    @property
    def positions(self) -> DataFrame:
        """A language model's loss by position, for each trial and each of `eval_lengths`."""
        return frames.at_each_scale(frames.positions, self.results)

    @property
    def leads(self) -> DataFrame:
        """In a ladder, one row for each variant but the baseline: its trend and its multiplier."""
        return frames.frame(document.leads(self.results), ["variant", "trend", "multiplier"])

    @property
    def multipliers(self) -> DataFrame:
        """In a ladder, the compute multiplier of each variant at each scale."""
        return frames.frame(document.multipliers(self.results), ["scale", "variant", "multiplier"])

    @property
    def laws(self) -> DataFrame:
        """In a ladder, each variant's scaling law, and how well it predicts the largest rung."""
        return frames.frame(document.laws(self.results), ["variant", "law"])

    @property
    def table(self) -> str:
        """The main table, rounded, as plain text."""
        table = tables.main_table(self.results)
        return DataFrame(table.texts(), columns=table.header).to_string(index=False)

    def __repr__(self) -> str:
        method = findings.method(self.results)
        return "\n\n".join([self.table, self.conclusion, method, *self.cautions])

    def _repr_markdown_(self) -> str:
        return markdown(self.results)
