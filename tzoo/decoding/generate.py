"""From token ids to more token ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.decoding import beams, sampling
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import Prompts
from tzoo.decoding.scores import Processor
from tzoo.decoding.truncation import Completion, losses, warn
from tzoo.models.base import Model
from tzoo.ops.prepacked import PackedWeights


def generate(
    model: Model,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    logits_processor: Sequence[Processor] | None = None,
    **options: Any,
) -> Tensor:
    """Each prompt, or seq2seq's start token, then its new tokens, then padding.

    The `num_return_sequences` results of a prompt are neighbouring rows. `options` are those of
    `Generation`.
    """
    settings = Generation.over(model.generation, options)
    prompts = Prompts.of(model, input_ids, attention_mask, settings)
    written = write(model, prompts, settings, logits_processor)
    copies = settings.num_return_sequences
    results = {
        place: Completion.of("", prompts, place // copies, new, settings)
        for place, new in enumerate(written)
    }
    warn(losses(model, results, settings, options))
    width = max(map(len, written))
    new = prompts.tensor([row + [prompts.pad] * (width - len(row)) for row in written])
    return torch.cat([prompts.given.repeat_interleave(copies, 0), new], 1)


def write(
    model: Model, prompts: Prompts, options: Generation, processors: Sequence[Processor] | None
) -> list[list[int]]:
    """The new tokens of each result."""
    processors = processors or ()
    if not (isinstance(processors, Sequence) and all(map(callable, processors))):
        raise TzooError("logits_processor: expected a list of functions of (input_ids, scores).")
    with Decoding(model).running():
        if options.beams > 1:
            return beams.search(model, prompts, options, processors)
        written: list[list[int]] = [[] for _ in prompts.limits * options.num_return_sequences]
        for step in sampling.steps(model, prompts, options, processors):
            for place, token in step.items():
                written[place].append(token)
        return written


class Decoding:
    """Runs a model for inference. A stream enters `running` once for each of its steps."""

    def __init__(self, model: Model) -> None:
        self.training = [module for module in model.modules() if module.training]
        # A sharded model's layers are on the meta device between calls, and must not be kept.
        streams = any(weight.is_meta for weight in model.parameters())
        self.packed = nullcontext if streams else PackedWeights().applied

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns dropout and gradients off, and leaves each module in the mode that it had."""
        try:
            for module in self.training:
                module.training = False
            with torch.inference_mode(), self.packed():
                yield
        finally:
            for module in self.training:
                module.training = True
