"""CPU kernels for work on a few rows, where a call of torch costs more than its arithmetic.

Numba compiles them. Importing it takes a moment, so only `available` is imported in advance.
"""

from tzoo.ops.native.threads import available

__all__ = ["available"]
