"""From token ids to the vectors that enter a stack."""

from typing import ClassVar

from torch import Tensor, nn

from tzoo.blocks.dropout import Dropout
from tzoo.blocks.linear import Linear
from tzoo.blocks.options import StackOptions
from tzoo.blocks.positions.base import PositionEncoder
from tzoo.core.errors import TzooError
from tzoo.ops.tokens import Tokens, out_of_range

_NO_TYPES = "this model has no token types. Build it with token_types=2."


class TokenEmbedding(nn.Module):
    """With a `width` below the stack's, the table is factorized as in ALBERT."""

    roles: ClassVar[dict[str, str]] = {"*": "embedding"}
    tables = ("table",)

    def __init__(
        self,
        stack: StackOptions,
        vocab_size: int,
        width: int,
        token_types: int,
        normalized: bool,
        projected: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        self.table = nn.Embedding(vocab_size, width)
        self.scale = stack.parametrization.embedding_scale(width)
        self.types = nn.Embedding(token_types, width) if token_types else None
        self.norm = stack.norm.build(width, stack.bias) if normalized else None
        self.dropout = Dropout(dropout)
        self.projection = Linear(width, stack.dim, stack.bias) if projected else None

    def forward(
        self,
        ids: Tensor,
        tokens: Tokens,
        position: PositionEncoder,
        scaled: bool,
        types: Tensor | None = None,
        norm: nn.Module | None = None,
    ) -> Tensor:
        """`norm` stands in for its own, where two stacks share the table but not the norm."""
        x = _look_up(self.table, ids, "token id", "vocab_size")
        if types is not None and types.shape != ids.shape:
            raise TzooError(f"token_type_ids needs the ids' shape, {tuple(ids.shape)}.")
        if scaled:
            x = x * self.scale
        if self.types and types is None:
            x = x + self.types.weight[0]
        elif self.types and types is not None:
            x = x + _look_up(self.types, types, "token type", "token_types")
        elif types is not None and out_of_range(types, 1, _NO_TYPES) is not None:
            raise TzooError(_NO_TYPES)
        x = position(x, tokens)
        norm = norm or self.norm
        x = self.dropout(norm(x) if norm else x)
        return self.projection(x).to(x.dtype) if self.projection else x


def _look_up(table: nn.Embedding, ids: Tensor, what: str, option: str) -> Tensor:
    # Checked first: on a GPU, an index out of range ends the process without naming a cause.
    extreme = out_of_range(ids, table.num_embeddings, f"a {what} is outside the model's {option}")
    if extreme is not None:
        raise TzooError(
            f"{what} {extreme} is outside this model's {option} of {table.num_embeddings}. "
            "Use the tokenizer that the model was built for."
        )
    return table(ids)
