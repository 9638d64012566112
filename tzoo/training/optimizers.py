"""Update rules."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import nn

from tzoo.blocks.parametrization.base import Update
from tzoo.blocks.roles import Role, output_layers, roles
from tzoo.core.errors import OptionError
from tzoo.core.options import Part, Probability, as_written
from tzoo.training.layer_decay import decayed_groups

if TYPE_CHECKING:
    from tzoo.models.base import Model

# The peak rates for a model that is trained from scratch.
_ADAMW_LR, _SGD_LR, _MUON_LR, _ADAMW_BESIDE_MUON_LR = 1e-3, 0.1, 0.02, 3e-3
# Whether weight decay shrinks the weights or joins the gradient. bf16-true must know.
_DECOUPLED, _COUPLED = {"decoupled": True}, {"decoupled": False}


class Optimizer(Part, ABC):
    kind: ClassVar[str] = "optimizer"
    follows_parametrization: ClassVar[bool] = False
    """Its `build` passes its groups through `scaled_groups`. Otherwise muP refuses it."""
    lr: PositiveFloat | None
    _by_shape: bool = False

    def settled(self, adamw_lr: float | None = None) -> Self:
        """A copy with every unset rate filled in. A rate that is set stays.

        `adamw_lr` is a rate that would suit AdamW on this model, or None for a new model.
        """
        return self if self.lr else self.model_copy(update={"lr": self.default_lr(adamw_lr)})

    def default_lr(self, adamw_lr: float | None) -> float:
        """The rate to use where none is set. Override it to let `lr` follow the model."""
        return adamw_lr or _ADAMW_LR

    def roles(self, model: "Model") -> dict[nn.Parameter, Role]:
        """The trainable parameters, each with the role that decides how it is updated."""
        named = _roles_by_shape(model) if self._by_shape else roles(model)
        return {p: named[name] for name, p in model.named_parameters() if p.requires_grad}

    def as_format_1(self) -> Self:
        """A copy that groups parameters as release 0.1 did, so that its states still fit."""
        copy = self.model_copy()
        copy._by_shape = True
        return copy

    @abstractmethod
    def build(self, model: "Model") -> torch.optim.Optimizer:
        """The optimizer of the model's trainable parameters."""

    def state_size(self, model: "Model") -> int:
        """How many numbers it will hold, for refusing a model that cannot fit."""
        return 2 * _size(trainable(model))


class _ByLayer(Optimizer):
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer's rate is this share of that of the layer above, and the head's is `lr`."""


class AdamW(_ByLayer):
    follows_parametrization: ClassVar[bool] = True

    lr: PositiveFloat | None = None
    """The peak learning rate; by default 0.001, or what suits a trained model."""
    betas: tuple[Probability, Probability] = (0.9, 0.99)
    """The decay of the running mean and of the running square."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to matrices, not to biases and norms."""

    def build(self, model: "Model") -> torch.optim.Optimizer:
        groups = decay_groups(self.roles(model), self.weight_decay)
        lr = self.lr or self.default_lr(None)
        shared = {"lr": lr, "eps": self.eps, **_DECOUPLED}
        groups = scaled_groups([group | shared for group in groups], model)
        groups = decayed_groups(groups, model, self.layer_decay)
        real = not any(map(torch.is_complex, trainable(model)))  # as the fused kernel needs
        return torch.optim.AdamW(groups, lr, self.betas, self.eps, fused=real)


class Sgd(_ByLayer):
    lr: PositiveFloat | None = None
    """The peak learning rate; by default 0.1, or 100 times AdamW's for a trained model."""
    momentum: Probability = 0.9
    """The decay of the running gradient."""
    weight_decay: NonNegativeFloat = 0.0
    """Applies to matrices, not to biases and norms."""

    def build(self, model: "Model") -> torch.optim.Optimizer:
        groups = decay_groups(self.roles(model), self.weight_decay)
        lr = self.lr or self.default_lr(None)
        groups = [group | {"lr": lr, **_COUPLED} for group in groups]
        return torch.optim.SGD(decayed_groups(groups, model, self.layer_decay), lr, self.momentum)

    def default_lr(self, adamw_lr: float | None) -> float:
        return _rescaled(_SGD_LR, adamw_lr, _ADAMW_LR)

    def state_size(self, model: "Model") -> int:
        return _size(trainable(model)) if self.momentum else 0


class Muon(_ByLayer):
    follows_parametrization: ClassVar[bool] = True

    lr: PositiveFloat | None = None
    """The peak learning rate of the blocks' matrices; by default 0.02, less for a trained model."""
    momentum: Probability = 0.95
    """The decay of their running gradient, which is used with Nesterov's look-ahead."""
    weight_decay: NonNegativeFloat = 0.0
    """The decay of the blocks' matrices."""
    iterations: PositiveInt = 5
    """Newton-Schulz iterations for each update."""
    adamw: AdamW = as_written({})
    """For embeddings, heads, norms and biases; from scratch its rate is 0.003 by default."""

    @model_validator(mode="after")
    def _has_one_layer_decay(self) -> Self:
        if self.adamw.layer_decay != 1:
            raise OptionError("adamw.layer_decay", "Muon's own `layer_decay` covers it. Set that")
        return self

    def settled(self, adamw_lr: float | None = None) -> Self:
        adamw = self.adamw.settled(adamw_lr or _ADAMW_BESIDE_MUON_LR)
        return super().settled(adamw_lr).model_copy(update={"adamw": adamw})

    def default_lr(self, adamw_lr: float | None) -> float:
        return _rescaled(_MUON_LR, adamw_lr, _ADAMW_BESIDE_MUON_LR)

    def build(self, model: "Model") -> torch.optim.Optimizer:
        from tzoo.training.muon import MuonWithAdamW

        settled, found = self.settled(), self.roles(model)
        sections = _sections(model, found)
        rest = {parameter: role for parameter, role in found.items() if role != "hidden"}
        adamw = settled.adamw.model_dump(exclude={"weight_decay", "layer_decay"})
        groups = [group | adamw for group in decay_groups(rest, self.adamw.weight_decay)]
        hidden = {"params": [*sections], **settled.model_dump(exclude={"adamw", "layer_decay"})}
        by_layer = partial(decayed_groups, model=model, decay=self.layer_decay)
        orthogonal = [
            group | {"sections": [sections[parameter] for parameter in group["params"]]}
            for group in by_layer(scaled_groups([hidden], model, "muon"))
        ]
        groups = orthogonal + by_layer(scaled_groups(groups, model))
        return MuonWithAdamW([group | _DECOUPLED for group in groups])

    def state_size(self, model: "Model") -> int:
        return super().state_size(model) - _size(_sections(model, self.roles(model)))


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def decay_groups(roles: Mapping[nn.Parameter, Role], decay: float) -> list[dict[str, Any]]:
    """Embeddings and hidden and output matrices decay; biases and the gains of norms do not."""
    groups = [
        {"params": [p for p, role in roles.items() if role != "other"], "weight_decay": decay},
        {"params": [p for p, role in roles.items() if role == "other"], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def scaled_groups(
    groups: Iterable[dict[str, Any]], model: "Model", update: Update = "adam"
) -> list[dict[str, Any]]:
    """Splits groups, which name their `lr`, by the rates that the model's parametrization wants.

    Decoupled decay takes the same share of a weight at any rate, and `eps` follows the gradients.
    """
    factors, options = _rate_factors(model, update), model.options
    gradients = options.parametrization.gradient_scale(options.dim, options.depth)
    scaled = []
    for group in groups:
        alike = defaultdict(list)
        for parameter in group["params"]:
            alike[factors.get(parameter, 1.0)].append(parameter)
        # The first group's rate is the one that is logged, so an unscaled one goes first.
        for factor in sorted(alike, key=lambda factor: abs(math.log(factor))):
            scales = {"lr": factor, "weight_decay": 1 / factor, "eps": gradients}
            changes = {key: group[key] * scale for key, scale in scales.items() if key in group}
            scaled.append(group | changes | {"params": alike[factor]})
    return scaled


def _rate_factors(model: "Model", update: Update) -> dict[nn.Parameter, float]:
    factor, last = model.options.parametrization.rate_factor, output_layers(model)
    found = {}
    for name, role in roles(model).items():
        path, _, own = name.rpartition(".")
        module, weight = model.get_submodule(path), model.get_parameter(name)
        if weight.ndim > 1 and "bias" not in own and module not in last:
            found[weight] = factor(module, weight, role, update)
    return found


def _sections(model: "Model", roles: Mapping[nn.Parameter, Role]) -> dict[nn.Parameter, list[int]]:
    """The hidden matrices, each with the rows of the maps that it fuses."""
    return {
        parameter: list(getattr(module, "sections", None) or [parameter.shape[-2]])
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
        if roles.get(parameter) == "hidden"
    }


def _roles_by_shape(model: "Model") -> dict[str, Role]:
    """Every matrix decays, and those inside the blocks are Muon's."""
    inside = {parameter for block in model.blocks() for parameter in block.parameters()}

    def role(name: str, parameter: nn.Parameter) -> Role:
        hidden = parameter in inside and "bias" not in name.rpartition(".")[2]
        return "other" if parameter.ndim <= 1 else "hidden" if hidden else "embedding"

    return {name: role(name, parameter) for name, parameter in model.named_parameters()}


def _rescaled(lr: float, adamw_lr: float | None, usual_adamw_lr: float) -> float:
    """`lr`, lowered in the proportion that AdamW's rate is, to two digits."""
    return float(f"{lr * adamw_lr / usual_adamw_lr:.2g}") if adamw_lr else lr


def _size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
