"""What an inspection finds in a model, for one input."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tzoo.analysis.inspection.inputs import InspectedInput
from tzoo.analysis.inspection.maps import Maps
from tzoo.models.base import Family

if TYPE_CHECKING:
    from tzoo.analysis.inspection.ablation import Ablation


@dataclass
class Observations:
    source: str
    options: Family
    shown: InspectedInput
    maps: list[Maps]
    rollout: Tensor | None
    """For an image: (rows, columns) of patches."""
    prediction: dict[str, Any] | None
    ablation: "Ablation | None"

    @property
    def heads(self) -> list[dict[str, Any]]:
        """A row for each head: its `entropy`, mean `distance`, and `change` if it was ablated."""
        changes = self.ablation.changes if self.ablation else {}
        return [
            {
                "layer": (name := maps.name_of(layer)),
                "head": head,
                "entropy": maps.entropy[index, head].item(),
                "distance": None if maps.distance is None else maps.distance[index, head].item(),
                "change": changes[name][head] if name in changes else None,
            }
            for maps in self.maps
            for index, layer in enumerate(maps.layers)
            for head in range(maps.weights.shape[1])
        ]
