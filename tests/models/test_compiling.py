import pytest
import torch
from torch._dynamo.utils import counters

import tzoo
from tzoo.blocks import skipping


@pytest.mark.parametrize("family", ["encoder", "decoder", "seq2seq"])
def test_new_lengths_and_batch_sizes_soon_stop_compiling(family, monkeypatch):
    monkeypatch.setattr(skipping, "_WORTH_SKIPPING", 1)
    monkeypatch.setattr(skipping, "_COPY_COST", 0)
    sizes = {"dim": 16, "depth": 2, "heads": 2, "vocab_size": 11}
    model = tzoo.build(family, **sizes, head="lm", dropout=0.1).train()
    model.compile_blocks()

    def graphs_after(lengths):
        for length in lengths:
            ids = torch.randint(11, (2 + length % 3, length))
            mask = torch.arange(length) < length - torch.arange(len(ids))[:, None]
            more = {"decoder_input_ids": ids} if family == "seq2seq" else {}
            scored = mask & (torch.arange(length) % 2 == 0)
            model(ids, mask, **more, targets=ids.where(scored, -100)).backward()
        return counters["stats"]["unique_graphs"]

    torch.compiler.reset()
    with torch.compiler.set_stance("default", force_backend="eager"):
        before, warm = graphs_after([]), graphs_after(range(7, 11))
        assert before < warm == graphs_after(range(11, 30))


def test_a_whole_model_can_be_compiled_around_the_tiled_kernel():
    window = {"type": "sliding_window", "window": 8}
    model = tzoo.build("decoder", vocab_size=11, dim=16, depth=1, attention=window, kernel="tiled")
    ids = torch.randint(11, (2, 40))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager")(ids), model(ids))
