"""A zoo of Transformer parts: compose them, train them, and learn which is better."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tzoo.core.errors import CutOff, TzooError
from tzoo.core.registry import add_registry

if TYPE_CHECKING:
    from tzoo.api import (
        ablate,
        build,
        build_lightning,
        check,
        compare,
        evaluate,
        export,
        generate,
        inspect,
        intervene,
        load,
        predict,
        predict_file,
        quantize,
        record,
        report,
        save,
        scaling_law,
        train,
    )
    from tzoo.core.registering import register

__all__ = [
    "CutOff",
    "TzooError",
    "ablate",
    "add_registry",
    "build",
    "build_lightning",
    "check",
    "compare",
    "evaluate",
    "export",
    "generate",
    "inspect",
    "intervene",
    "load",
    "predict",
    "predict_file",
    "quantize",
    "record",
    "register",
    "report",
    "save",
    "scaling_law",
    "train",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `import tzoo` does not wait for torch.
    if name in __all__:
        module = "tzoo.core.registering" if name == "register" else "tzoo.api"
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'tzoo' has no attribute {name!r}")
