"""Finds the weights to which a module's author gave first values, however they were written."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

M = TypeVar("M", bound=nn.Module)

_FILLED = nn.Linear, nn.Embedding, nn.MultiheadAttention


def with_authors_marked(make: Callable[[], M]) -> M:
    """Calls `make`, and marks each weight whose values are not those that torch drew for it.

    A write through `.data` leaves no trace, so torch's draws are repeated and compared.
    """
    starts: dict[nn.Module, tuple[Tensor, torch.device, torch.dtype]] = {}

    def note(module: nn.Module, name: str, first: nn.Parameter) -> None:
        if isinstance(module, _FILLED) and module not in starts and _has_values(first):
            starts[module] = _random(first.device).get_rng_state(), first.device, first.dtype

    with register_module_parameter_registration_hook(note):
        model = make()
    # By value, since a module may have been copied.
    drawn = {
        _checksum(weight)
        for module, start in starts.items()
        for weight in _drawn_again(module, *start).parameters()
    }
    for module in (it for it in model.modules() if isinstance(it, _FILLED)):
        for weight in module.parameters(recurse=False):
            note_values(weight)
            if (checksum := vars(weight).pop("checksum", None)) is not None:
                vars(weight)["set_by_author"] = checksum not in drawn
    return model


def note_values(weight: Tensor) -> None:
    """Lets `with_authors_marked` judge a weight whose values are about to be moved elsewhere."""
    if _has_values(weight):
        vars(weight)["checksum"] = _checksum(weight)


def set_by_author(weight: Tensor) -> bool:
    return bool(getattr(weight, "set_by_author", False))


def _drawn_again(module: Any, state: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Module:
    like: dict[str, Any] = {"device": device, "dtype": dtype}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        _random(device).set_rng_state(state)
        if isinstance(module, nn.Linear):
            return nn.Linear(module.in_features, module.out_features, **like)
        if isinstance(module, nn.Embedding):
            sizes = module.num_embeddings, module.embedding_dim
            return nn.Embedding(*sizes, module.padding_idx, **like)
        like |= {"kdim": module.kdim, "vdim": module.vdim, "bias": module.in_proj_bias is not None}
        return nn.MultiheadAttention(module.embed_dim, module.num_heads, **like)


def _random(device: torch.device) -> Any:
    return torch.random if device.type == "cpu" else torch.get_device_module(device)


def _has_values(weight: Tensor) -> bool:
    return not (nn.parameter.is_lazy(weight) or weight.is_meta) and weight.numel() > 0


def _checksum(weight: Tensor) -> int:
    return zlib.crc32(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
