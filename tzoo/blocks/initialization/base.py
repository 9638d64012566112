from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from tzoo.blocks.initialization.authored import set_by_author
from tzoo.blocks.parametrization import Parametrization
from tzoo.blocks.roles import output_layers, roles
from tzoo.blocks.seeding import seeded
from tzoo.core.options import Part

_STANDARD = Parametrization()


class Init(Part, ABC):
    kind: ClassVar[str] = "init"

    @abstractmethod
    def matrix(self, weight: Tensor, branches: int | None) -> None:
        """Fills a linear map. If it ends a residual branch, `branches` is its stack's count."""

    def table(self, weight: Tensor) -> None:
        """Fills an embedding table."""
        weight.normal_(std=weight.shape[1] ** -0.5)

    @torch.no_grad()
    def apply(
        self,
        model: nn.Module,
        depths: Mapping[str, int],
        parametrization: Parametrization = _STANDARD,
    ) -> None:
        """Fills linear maps and tables, each from the seed and its name.

        `depths` gives the layers of each stack, by its path. A weight keeps the values that it has
        if its role is `other`, if its author has set them, or if it is of another kind of module.
        """
        draw, last = parametrization.draw, output_layers(model)
        for name, role in roles(model).items():
            path, _, own = name.rpartition(".")
            module, weight = model.get_submodule(path), model.get_parameter(name)
            if role == "other" or set_by_author(weight) or weight.is_meta:
                continue
            # Without its wrapper's name, a plain module with the built-in names gets their values.
            with seeded(name.replace(".module.", ".")):
                if isinstance(module, nn.MultiheadAttention):  # it holds its maps as bare matrices
                    draw(self.matrix, weight, None, True)
                elif own != "weight":
                    continue
                elif isinstance(module, nn.Embedding):
                    draw(lambda table, _: self.table(table), weight, None, False)
                    if module.padding_idx is not None:
                        weight[module.padding_idx] = 0
                elif isinstance(module, nn.Linear):
                    around = (n for stack, n in depths.items() if name.startswith(f"{stack}."))
                    ends_branch = getattr(module, "ends_branch", False)
                    branches = 2 * next(around, 1) if ends_branch else None
                    draw(self.matrix, weight, branches, module not in last)
                    if module.bias is not None and not set_by_author(module.bias):
                        module.bias.zero_()
