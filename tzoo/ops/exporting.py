"""Tells an export from a compilation."""

import torch


def is_exporting() -> bool:
    """Under `torch.compile`, torch 2.11's own function is true too. Exports do not use Dynamo."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
