"""Keeps text in a CSV file from running as a formula."""

import re
from typing import Any

_HARMLESS = re.compile(r"[-+]+|[-+][\d.,]+([eE][-+]?\d+)?")  # labels such as `+` and `-1`


def inert(cell: Any) -> Any:
    """The cell, with an apostrophe before a text that a spreadsheet would run."""
    text = cell.strip() if isinstance(cell, str) else ""
    is_formula = text.startswith(("=", "+", "-", "@")) and not _HARMLESS.fullmatch(text)
    return f"'{cell}" if is_formula else cell
