from tzoo.ops.attention.dispatch import KERNELS, KernelName

__all__ = ["KERNELS", "KernelName"]
