"""From a stack's hidden states to what the model returns."""

from tzoo.blocks.heads.base import Head, HeadSizes, Predicts, Readout
from tzoo.blocks.heads.classifier import Classifier, ClassReadout
from tzoo.blocks.heads.language_model import LanguageModel

__all__ = [
    "ClassReadout",
    "Classifier",
    "Head",
    "HeadSizes",
    "LanguageModel",
    "Predicts",
    "Readout",
]
