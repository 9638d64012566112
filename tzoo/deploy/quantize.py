"""An int8 copy of a model."""

import copy
import json
from pathlib import Path
from typing import Any

from torch import nn

from tzoo.core.errors import TzooError
from tzoo.core.outputs import Output
from tzoo.models.base import Model
from tzoo.models.quantization import to_int8
from tzoo.models.storage import CONFIG, SAVED_MODEL


def _int8_files(folder: Path) -> list[str]:
    """The files that may be overwritten. A float model's may not, as int8 cannot restore it."""
    quantized = json.loads((folder / CONFIG).read_bytes())["model"]["quantization"]
    return list(SAVED_MODEL.written(folder)) if quantized else []


INT8_MODEL = Output("an int8 model", _int8_files, is_folder=True)


def quantize(model: Model) -> Model:
    """A copy in eval mode. `model` stays as it is, and shares no weight with it."""
    if model.options.quantization:
        raise TzooError("this model is in int8 already. Quantize the float model instead.")
    if any(hasattr(module, "lora") for module in model.modules()):
        raise TzooError("this model has LoRA attached. Save it, which merges that, and load it.")
    # The copy shares the float matrices until they are quantized, which saves their memory.
    matrices = {id(weight): weight for weight in model.parameters() if weight.ndim > 1}
    small = to_int8(copy.deepcopy(model, matrices | _shared(model)))
    for module in small.modules():
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) in matrices:
                setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    small.options = model.options.changed({"quantization": "int8"})
    return small.eval()


def _shared(model: Model) -> dict[int, Any]:
    """What never changes need not be copied."""
    return {id(it): it for it in (model.tokenizer, model.target_tokenizer) if it}
