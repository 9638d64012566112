"""The bias that balances experts is state that no optimizer holds."""

import pytest
import torch

from tests.training.runs import assert_same_run, tiny, train, train_until, weights


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_it_resumes_exactly_and_is_saved_in_float32(data, tmp_path, precision):
    experts = {"type": "moe", "balance": 0, "bias_rate": 0.001}
    model = {"model__feedforward": experts, "model__attention": ["gated_delta", "mamba2"]}
    run = tiny(data, **model, precision=precision, optimizer="muon", ema=0.9)
    train(run, tmp_path / "whole")
    train_until(3, run, tmp_path / "resumed")
    train(run, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    bias = weights(tmp_path / "whole")["stack.blocks.0.feedforward.selection_bias"]
    assert bias.any() and bias.dtype == torch.float32
