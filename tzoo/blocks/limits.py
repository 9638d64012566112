"""Sizes with upper limits. These lie far above any published model, and catch slips at once."""

from typing import Annotated

from pydantic import Field

MAX_DEPTH = 1024

Depth = Annotated[int, Field(ge=1, le=MAX_DEPTH)]
Heads = Annotated[int, Field(gt=0, le=4096)]
Width = Annotated[int, Field(gt=0, le=2**17)]
InnerWidth = Annotated[int, Field(gt=0, le=2**20)]
ImageSide = Annotated[int, Field(gt=0, le=2**14)]
Count = Annotated[int, Field(gt=0, le=2**24)]
"""A count of tokens, positions or classes."""
CountOrZero = Annotated[int, Field(ge=0, le=2**24)]
Few = Annotated[int, Field(gt=0, le=64)]
"""A count of things that Python loops over, such as rounds of hashing."""
