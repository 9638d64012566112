"""From a stack's hidden states to what the model returns."""

from tzoo.blocks.heads.base import Head, HeadSizes, NoHead, Predicts, Readout
from tzoo.blocks.heads.classifier import Classifier, ClassReadout, TokenClassifier
from tzoo.blocks.heads.language_model import LanguageModel, VocabularyReadout

__all__ = [
    "ClassReadout",
    "Classifier",
    "Head",
    "HeadSizes",
    "LanguageModel",
    "NoHead",
    "Predicts",
    "Readout",
    "TokenClassifier",
    "VocabularyReadout",
]
