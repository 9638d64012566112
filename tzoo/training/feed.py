"""The earlier names of `loaders`."""

from tzoo.training.loaders import EvaluationLoader as EvaluationFeed
from tzoo.training.loaders import MicroBatch

__all__ = ["EvaluationFeed", "MicroBatch"]
