"""The facts about tokens that patterns, positions and modifiers read. Kernels read them too."""

from tzoo.ops.tokens import Tokens, readable

__all__ = ["Tokens", "readable"]
