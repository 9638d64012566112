"""What checking a block finds."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

SHOWN = 160  # characters of each input; `to_json` holds them whole


@dataclass(frozen=True)
class Outcome:
    """The result of checking one property of one block. `skipped` means it cannot run here."""

    block: str
    property: str
    status: Literal["passed", "failed", "skipped", "inapplicable"]
    message: str = ""
    model: dict[str, Any] | None = None
    """The config of the model that failed, in the form that `tzoo.build` takes."""
    length: int | None = None
    """The tokens or patches in a row of the smallest failing input."""
    input: dict[str, Any] | None = None
    """The arguments of that call."""

    def __str__(self) -> str:
        lines = [f"{self.block}: {self.property} {self.status}. {self.message}".strip()]
        if self.model:
            lines.append(f"  model: {json.dumps(self.model)}")
        if self.length:
            lines.append(f"  smallest failing input: length {self.length}")
        for name, value in (self.input or {}).items():
            text = str(value)
            lines.append(f"    {name} = {text[:SHOWN]}{' ...' * (len(text) > SHOWN)}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """The outcomes of a check. It is truthy if nothing failed."""

    outcomes: list[Outcome]

    def having(self, status: str) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    @property
    def failures(self) -> list[Outcome]:
        return self.having("failed")

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "outcomes": [asdict(each) for each in self.outcomes]}

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        skipped = (f"{o.property} was not checked: {o.message}" for o in self.having("skipped"))
        counts = (f"{len(self.having(name))} {name}" for name in ("passed", "failed", "skipped"))
        return "\n".join([*map(str, self.failures), *dict.fromkeys(skipped), ", ".join(counts)])


class ConformanceError(AssertionError):
    """A block lacks a property. Test runners show it as a failed assertion."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
