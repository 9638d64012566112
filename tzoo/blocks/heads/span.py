from dataclasses import replace
from typing import ClassVar

from tzoo.blocks.heads.base import HeadSizes, Predicts, Readout
from tzoo.blocks.heads.classifier import ClassReadout, TokenClassifier


class Span(TokenClassifier):
    """Two logits at each token: that an answer starts there, and that it ends there."""

    predicts: ClassVar[Predicts] = "spans"

    def build(self, sizes: HeadSizes) -> Readout:
        return ClassReadout(self, replace(sizes, num_classes=2), None)
