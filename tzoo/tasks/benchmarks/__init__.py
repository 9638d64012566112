"""Downstream scores from lm-evaluation-harness, which is imported only when one is asked for."""
