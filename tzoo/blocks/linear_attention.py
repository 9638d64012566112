from tzoo.blocks.mixer.linear_attention import Kernelized, LinearAttention

__all__ = ["Kernelized", "LinearAttention"]
