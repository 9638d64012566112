"""BERT-style models."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Unpack

from pydantic import NonNegativeInt
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.blocks.hops import ExtraHop, Graph
from tzoo.core.errors import OptionError, TzooError
from tzoo.models.base import Interface, Model, ReadOut
from tzoo.models.text import TextFamily, locate
from tzoo.ops.tokens import Tokens


class Encoder(TextFamily):
    """Reads a text in both directions (Devlin et al., 2019)."""

    interface: ClassVar[Interface] = "encoder"

    cls_token: bool = False
    """The first token is global under every pattern, even where the head does not read it."""
    hops: NonNegativeInt = 0
    """In this many last layers, a passage's first token also attends to its neighbours' first."""
    graph: Graph = "given"
    """A passage's neighbours: those that `edges` gives, `none`, or all others if `full`."""

    @property
    def has_cls(self) -> bool:
        return self.head.reads_first_token or self.cls_token or self.hops > 0

    def check_stacks(self) -> None:
        super().check_stacks()
        if self.hops > self.depth:
            raise OptionError("hops", f"cannot exceed the depth of {self.depth}")
        first = self.depth - self.hops
        if 0 < first < self.depth and self.block_of(first - 1) == self.block_of(first):
            raise OptionError("hops", "would split layers that share weights. Take whole groups")
        if self.graph != "given" and not self.hops:
            raise OptionError("graph", "has no effect without extra-hop layers. Set hops")

    def assemble(self) -> "EncoderModel":
        return EncoderModel(self)


class EncoderModel(Model):
    options: Encoder

    def __init__(self, options: Encoder) -> None:
        super().__init__(options)
        self.embedding = options.build_embedding(options.vocab_size)
        self.stack = options.build_stack(options, causal=False)
        for block in self.stack.blocks[options.block_of(options.depth - options.hops) :]:
            ExtraHop(options, options.graph).join(block.get_submodule("attention"))
        self.head = options.build_head(options.vocab_size)

    def output_table(self) -> Tensor:
        return self.embedding.table.weight

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        segment_ids: Tensor | None = None,
        edges: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        aux_losses: list[AuxLoss] | None = None,
        **read_out: Unpack[ReadOut],
    ) -> Tensor:
        """`edges[row, i, j]` lets the i-th of the passages in `segment_ids` read the j-th."""
        stack = self.stack
        tokens = locate(stack, input_ids, attention_mask, segment_ids, global_attention_mask)
        if self.options.has_cls:
            tokens = tokens.with_cls()
        if edges is not None:
            tokens = self._linked(tokens, edges, len(input_ids))
        scaled = self.options.scales_embeddings(stack)
        x = self.embedding(input_ids, tokens, stack.position, scaled, token_type_ids)
        run_stack = partial(stack, x, tokens, aux_losses=aux_losses)
        return self.read_out(run_stack, tokens, **read_out)

    def _linked(self, tokens: Tokens, edges: Tensor, rows: int) -> Tokens:
        if not self.options.hops:
            raise TzooError("edges have no effect on this model. Build it with hops=2, say.")
        passages = int(tokens.host.segment.max())
        if (
            edges.ndim != 3
            or len(edges) != rows
            or not passages <= edges.shape[1] == edges.shape[2]
        ):
            raise TzooError(
                f"edges has shape {tuple(edges.shape)}; expected {(rows, passages, passages)}, "
                "with a row and a column for each passage that segment_ids numbers."
            )
        return replace(tokens, edges=edges.bool())
