"""GPT-style models."""

from functools import partial
from typing import Annotated, ClassVar, Unpack

from torch import Tensor

from tzoo.blocks.cache import Cache
from tzoo.blocks.context import AuxLoss
from tzoo.blocks.heads import Head
from tzoo.core.options import Choice, as_written
from tzoo.models.base import Interface, Model, ReadOut
from tzoo.models.text import TextFamily, locate


class Decoder(TextFamily):
    """Predicts each token from those before it (Radford et al., 2019)."""

    interface: ClassVar[Interface] = "decoder"
    causal: ClassVar[bool] = True

    head: Annotated[Head, Choice("head", "lm")] = as_written("lm")
    """What the model returns. A task sets it."""

    def assemble(self) -> "DecoderModel":
        return DecoderModel(self)


class DecoderModel(Model):
    options: Decoder

    def __init__(self, options: Decoder) -> None:
        super().__init__(options)
        self.embedding = options.build_embedding(options.vocab_size)
        self.stack = options.build_stack(options, causal=True)
        self.head = options.build_head(options.vocab_size)

    def output_table(self) -> Tensor:
        return self.embedding.table.weight

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        token_type_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        prefix_lengths: Tensor | int | None = None,
        cache: Cache | None = None,
        aux_losses: list[AuxLoss] | None = None,
        **read_out: Unpack[ReadOut],
    ) -> Tensor:
        """`last_only=True` gives the logits of the last column alone, as decoding needs."""
        stack = self.stack
        tokens = locate(
            stack,
            input_ids,
            attention_mask,
            segment_ids,
            global_attention_mask,
            prefix_lengths,
            cache,
        )
        scaled = self.options.scales_embeddings(stack)
        x = self.embedding(input_ids, tokens, stack.position, scaled, token_type_ids)
        run_stack = partial(stack, x, tokens, cache, aux_losses=aux_losses)
        return self.read_out(run_stack, tokens, **read_out)
