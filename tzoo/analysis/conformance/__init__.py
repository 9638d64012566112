"""Checks that a block, ours or a user's, works with every other: `tzoo check`."""

from tzoo.analysis.conformance.leaks import refuse_leaks
from tzoo.analysis.conformance.outcomes import ConformanceError, Outcome, Report
from tzoo.analysis.conformance.runner import PROPERTIES, Case, cases, check

__all__ = [
    "PROPERTIES",
    "Case",
    "ConformanceError",
    "Outcome",
    "Report",
    "cases",
    "check",
    "refuse_leaks",
]
