"""The architectures of `transformers` that the zoo's blocks can be."""

from tzoo.hub.architectures.bart import Bart
from tzoo.hub.architectures.base import Architecture
from tzoo.hub.architectures.bert import Albert, Bert, DistilBert
from tzoo.hub.architectures.clip import Clip
from tzoo.hub.architectures.deepseek import DeepSeekV3
from tzoo.hub.architectures.dinov2 import Dinov2
from tzoo.hub.architectures.gemma import Gemma2, Gemma3
from tzoo.hub.architectures.gpt2 import Gpt2
from tzoo.hub.architectures.gpt_neox import GptNeoX
from tzoo.hub.architectures.gpt_oss import GptOss
from tzoo.hub.architectures.llama import Llama, Mistral, Olmo2
from tzoo.hub.architectures.mamba2 import Mamba2
from tzoo.hub.architectures.modernbert import ModernBert
from tzoo.hub.architectures.qwen import Qwen2, Qwen3
from tzoo.hub.architectures.qwen3_next import Qwen3Next
from tzoo.hub.architectures.roberta import Longformer, Roberta, XlmRoberta
from tzoo.hub.architectures.t5 import T5, T5Encoder
from tzoo.hub.architectures.vit import Vit

ARCHITECTURES: tuple[Architecture, ...] = (
    *(Gpt2(), Llama(), Mistral(), Qwen2(), Qwen3(), Gemma2(), Gemma3(), Olmo2(), GptNeoX()),
    *(Qwen3Next(), DeepSeekV3(), GptOss(), Mamba2()),
    *(T5(), Bart(), Vit(), Dinov2(), Clip()),
    *(Bert(), DistilBert(), Albert(), Roberta(), XlmRoberta(), Longformer(), ModernBert()),
    T5Encoder(),
)
