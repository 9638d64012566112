"""Moved to `tzoo.ops.attention`."""
