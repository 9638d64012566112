from tzoo.ops.attention.reach import Reach

__all__ = ["Reach"]
