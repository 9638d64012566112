from torch import nn

from tzoo.blocks.modifiers import Modifier


class ValueResidual(Modifier):
    """Each layer averages its values with those of the first (Zhou et al., 2024)."""

    points = ("qkv",)

    def build(self, stack, point):
        return WithFirstValues()


class WithFirstValues(nn.Module):
    def forward(self, q, k, v, context):
        if "first_values" not in context.state:
            context.pass_on("first_values", v)
            return q, k, v
        return q, k, (v + context.state["first_values"]) / 2
