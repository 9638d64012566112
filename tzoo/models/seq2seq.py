"""Encoder-decoder models."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Self, Unpack

import torch
from pydantic import Field, ValidationError
from torch import Tensor

from tzoo.blocks.cache import Cache, Memory
from tzoo.blocks.context import AuxLoss
from tzoo.blocks.embeddings import TokenEmbedding
from tzoo.blocks.heads import Head
from tzoo.blocks.limits import Count
from tzoo.blocks.options import StackOptions
from tzoo.core.documents import merge
from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Choice, Part, as_written, first_fault
from tzoo.models.base import Interface, Model, ReadOut
from tzoo.models.text import TextFamily, locate


class Seq2Seq(TextFamily):
    """Writes one sequence while reading another (Vaswani et al., 2017)."""

    interface: ClassVar[Interface] = "seq2seq"
    causal: ClassVar[bool] = True

    head: Annotated[Head, Choice("head", "lm")] = as_written("lm")
    """What the model returns. A task sets it."""
    target_vocab_size: Count | None = None
    """Gives the decoder a vocabulary of its own. If unset, both sides share one embedding."""
    target_embedding_norm: bool = False
    """The decoder has a norm of its own on the shared embedding, as in BART."""
    decoder_reads_source: bool = False
    """Without a target, as in a classifier, the decoder reads the source one place late (BART)."""
    encoder: dict[str, Any] = Field(default_factory=dict)
    """Options of the stack, such as `depth` or `attention`, that differ in the encoder."""
    decoder: dict[str, Any] = Field(default_factory=dict)
    """Options of the stack that differ in the decoder."""
    _stacks: tuple[StackOptions, ...]

    @property
    def stacks(self) -> tuple[StackOptions, ...]:
        return self._stacks

    def check_stacks(self) -> None:
        if self.target_embedding_norm and self.target_vocab_size:
            message = "the decoder has its own embedding already. Set embedding_norm instead"
            raise OptionError("target_embedding_norm", message)
        self._stacks = ()
        for side in ("encoder", "decoder"):
            changed = {key.split(".")[0] for key in getattr(self, side)}
            if "dim" in changed:
                raise OptionError(f"{side}.dim", "both stacks have one width; set it on the model")
            try:
                stack = StackOptions.model_validate(self._document(side))
                stack.refuse_conflicts(
                    causal=side == "decoder", grid=False, cross=side == "decoder"
                )
            except ValidationError as error:
                path, message = first_fault(error, self._document(side))
                raise OptionError(".".join([side, *map(str, path)]), message) from None
            except OptionError as error:
                key = f"{side}.{error.key}" if error.key in changed else error.key
                raise OptionError(key, str(error)) from None
            self._stacks += (stack,)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        result = super().changed(changes)
        for key in merge({}, changes).keys() & result.encoder.keys() & result.decoder.keys():
            if result.model_dump()[key] != self.model_dump()[key] and result.stacks == self.stacks:
                raise TzooError(
                    f"{key}: both stacks have their own. Set encoder.{key} or decoder.{key}."
                )
        return result

    def parts(self) -> Iterator[Part]:
        yield from super().parts()
        for stack in self.stacks:
            yield from stack.parts()

    def assemble(self) -> "Seq2SeqModel":
        return Seq2SeqModel(self)

    def _document(self, side: str) -> dict[str, Any]:
        shared = self.model_dump(mode="json", include=set(StackOptions.model_fields))
        return merge(shared, getattr(self, side))


class Seq2SeqModel(Model):
    options: Seq2Seq

    def __init__(self, options: Seq2Seq) -> None:
        super().__init__(options)
        encoder, decoder = options.stacks
        own = options.target_vocab_size
        self.embedding = options.build_embedding(options.vocab_size)
        self.encoder = options.build_stack(encoder, causal=False)
        self.target_embedding = options.build_embedding(own) if own else None
        self.target_norm = None
        if options.target_embedding_norm:
            self.target_norm = options.norm.build(options.embedding_width, options.bias)
        self.decoder = options.build_stack(decoder, causal=True, cross=True)
        self.head = options.build_head(own or options.vocab_size)

    @property
    def decoder_embedding(self) -> TokenEmbedding:
        return self.target_embedding or self.embedding

    def output_table(self) -> Tensor:
        return self.decoder_embedding.table.weight

    def encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        aux_losses: list[AuxLoss] | None = None,
    ) -> Memory:
        stack = self.encoder
        tokens = locate(stack, input_ids, attention_mask, segment_ids, global_attention_mask)
        x = self.embedding(input_ids, tokens, stack.position, self.options.scales_embeddings(stack))
        return Memory(stack(x, tokens, aux_losses=aux_losses), tokens)

    def forward(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        *,
        decoder_attention_mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        decoder_segment_ids: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        prefix_lengths: Tensor | int | None = None,
        cache: Cache | None = None,
        aux_losses: list[AuxLoss] | None = None,
        **read_out: Unpack[ReadOut],
    ) -> Tensor:
        """A cache keeps the encoded source, so later calls may leave `input_ids` as None."""
        if (
            decoder_input_ids is None
            and input_ids is not None
            and self.options.decoder_reads_source
        ):
            first = locate(self.encoder, input_ids, attention_mask, segment_ids).position[:, 0] == 0
            late = torch.cat([input_ids[:, :1], input_ids[:, :-1]], 1)
            decoder_input_ids = late.masked_fill(first, self.special.start or 0)
            decoder_attention_mask, decoder_segment_ids = attention_mask, segment_ids
        if decoder_input_ids is None:
            raise TzooError("pass decoder_input_ids: the start token, then the target so far.")
        if (segment_ids is None) != (decoder_segment_ids is None):
            raise TzooError("packed pairs need both segment_ids and decoder_segment_ids.")
        memory = cache.memory if cache else None
        if memory is None:
            if input_ids is None:
                raise TzooError("pass input_ids: no source has been encoded yet.")
            marks = attention_mask, segment_ids, global_attention_mask
            memory = self.encode(input_ids, *marks, aux_losses)
        if cache:
            cache.memory = memory
        stack, ids = self.decoder, decoder_input_ids
        tokens = locate(
            stack, ids, decoder_attention_mask, decoder_segment_ids, None, prefix_lengths, cache
        )
        scaled = self.options.scales_embeddings(stack)
        x = self.decoder_embedding(ids, tokens, stack.position, scaled, norm=self.target_norm)
        run_stack = partial(stack, x, tokens, cache, memory, aux_losses)
        return self.read_out(run_stack, tokens, **read_out)
