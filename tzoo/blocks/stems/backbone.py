from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import nn

from tzoo.blocks.stems.base import FeatureProjection, Stem
from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import UserPath

_STAGES = {4: 1, 8: 2, 16: 3, 32: 4}  # a ResNet's stride after each of its stages
_restoring = ContextVar("restoring", default=False)


@contextmanager
def restoring(names: Iterable[str]) -> Iterator[None]:
    """Builds for weights of these `names`: if a backbone's are among them, it fetches none."""
    token = _restoring.set(any("stem.features.layer1." in name for name in names))
    try:
        yield
    finally:
        _restoring.reset(token)


class Backbone(Stem):
    """The stages of a torchvision ResNet up to a stride of one patch (Dosovitskiy et al., 2021)."""

    name: Literal[
        "resnet18", "resnet34", "resnet50", "resnet101", "resnext50_32x4d", "wide_resnet50_2"
    ] = "resnet18"
    """The torchvision model."""
    pretrained: bool | UserPath = False
    """Downloads torchvision's ImageNet weights, or reads this file of the ResNet's state dict."""
    norm: Literal["group", "frozen_batch"] | None = None
    """Neither depends on the batch. If unset, `frozen_batch` if pretrained and else `group`."""

    @model_validator(mode="after")
    def _keeps_pretrained_statistics(self) -> Self:
        if self.pretrained and self.norm == "group":
            raise OptionError("norm", "pretrained weights need their statistics; use frozen_batch")
        return self

    def conflict(self, channels: int, patch_size: int) -> str | None:
        if patch_size not in _STAGES:
            return "a ResNet's stages give a patch_size of 4, 8, 16 or 32"
        if self.pretrained and channels not in (1, 3):
            return "pretrained weights read 1 or 3 channels"
        return None

    def build(self, channels: int, patch_size: int, dim: int) -> nn.Module:
        from torchvision.models import get_model
        from torchvision.ops import FrozenBatchNorm2d

        frozen = self.pretrained or self.norm == "frozen_batch"
        norm = FrozenBatchNorm2d if frozen else partial(nn.GroupNorm, 32)
        resnet, stages = get_model(self.name, norm_layer=norm), _STAGES[patch_size]
        if channels != 3:
            resnet.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
        features = nn.Sequential(OrderedDict(list(resnet.named_children())[: 4 + stages]))
        if self.pretrained and not (_restoring.get() or resnet.fc.weight.is_meta):
            self._fill(features, channels)
        return FeatureProjection(features, resnet.fc.in_features >> (4 - stages), dim)

    def _fill(self, features: nn.Module, channels: int) -> None:
        from torchvision.models import get_model_weights

        try:
            if self.pretrained is True:
                published = get_model_weights(self.name)["DEFAULT"]
                weights = published.get_state_dict(check_hash=True, weights_only=True)
            else:
                weights = torch.load(str(self.pretrained), "cpu", weights_only=True)
            kept = {name: weights[name] for name in features.state_dict()}
            if channels == 1:  # grey is the same value in all three colours
                kept["conv1.weight"] = kept["conv1.weight"].sum(1, keepdim=True)
            features.load_state_dict(kept)
        except Exception as error:  # each library on the way has its own kinds
            cause = " ".join(str(error).split())[:200]
            raise TzooError(
                f"stem.pretrained: cannot get the weights of {self.name} ({type(error).__name__}: "
                f"{cause}). Name a file that holds the state dict of torchvision's {self.name}."
            ) from None
