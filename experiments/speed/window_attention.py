"""Causal attention over a window of 256, forward and backward, with 4 heads of 64."""

from functools import partial

import torch
from harness import DEVICE, race

WINDOW, HEADS, WIDTH = 256, 4, 64


def ours(length):
    from tzoo.blocks.patterns.sliding_window import SlidingWindow
    from tzoo.ops.attention.dispatch import KERNELS, choose
    from tzoo.ops.attention.plan import AttentionPlan
    from tzoo.ops.tokens import Tokens

    # A model plans once for all layers and steps of one length.
    plan = AttentionPlan.of(SlidingWindow(window=WINDOW), True, Tokens.run(length, DEVICE), length)

    def attend(q, k, v):
        kernel = KERNELS[choose("auto", q, q, plan, None, 0.0)]
        return kernel(q, k, v, plan, None, WIDTH**-0.5, 0.0)

    return attend


def local_attention(length):
    from local_attention import LocalAttention

    options = {"causal": True, "exact_windowsize": True, "use_rotary_pos_emb": False}
    return LocalAttention(window_size=WINDOW, **options).to(DEVICE)


def contender(make, length, dtype, ticks):
    attend = make(length)
    *inputs, gradient = torch.randn(4, 1, HEADS, length, WIDTH, dtype=dtype, device=DEVICE)
    inputs = [x.requires_grad_() for x in inputs]
    for _ in ticks:
        torch.autograd.grad(attend(*inputs), inputs, gradient)


if __name__ == "__main__":
    for dtype in (torch.float32, torch.bfloat16):
        contenders = {
            "tzoo": partial(contender, ours, 8192, dtype),
            "local-attention": partial(contender, local_attention, 8192, dtype),
        }
        race(f"8,192 tokens in {dtype}", contenders, turns=7)
        lengths = {f"{n:,} tokens": partial(contender, ours, n, dtype) for n in (4096, 32768)}
        short, long = race(f"Growth in {dtype}", lengths).values()
        print(f"8 times the length takes {long.memory / short.memory:.1f} times the memory.\n")
