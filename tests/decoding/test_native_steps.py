"""Steps on the native kernels give the scores of the general step, with any block."""

import pytest
import torch

import tzoo
from tests.decoding.test_generate import build
from tests.decoding.test_speculation import guess_with_mistakes, written
from tests.decoding.test_static import blocks
from tzoo.decoding import static
from tzoo.ops import native

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(not native.available(), reason="torch has no GNU OpenMP here"),
]
PLAIN = {"prompt_lookup_num_tokens": 0}


@pytest.fixture
def recordings(monkeypatch):
    """Sends the smallest model to the kernels, and lists the steps that are recorded so."""
    seen, lowering = [], static._lowering
    monkeypatch.setattr(static, "WEIGHTS_FOR_KERNELS", 0)
    monkeypatch.setattr(static, "_BYTES_PER_LAYER", 0)
    monkeypatch.setattr(static, "RESERVED", 12)  # so that the buffers grow on the way
    monkeypatch.setattr(static, "_lowering", lambda: seen.append(1) or lowering())
    return seen


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
@pytest.mark.parametrize("options", [*blocks()])
def test_any_block_scores_as_in_the_general_step(family, options, recordings):
    model = build(family, **options)
    tokens, scores = written(model, **PLAIN, cache_implementation="dynamic")
    found, found_scores = written(model, **PLAIN)
    assert recordings or "moe" in str(options) or "segment_memory" in str(options)
    assert found == tokens
    tolerance = 1e-3 if "quantization" in options else 1e-4
    assert (found_scores - scores).abs().max() <= tolerance * scores.abs().max()


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"position": "alibi"}], ids=str)
def test_bfloat16_is_as_near_to_float32_as_in_the_general_step(options, recordings):
    model = build(kv_heads=1, feedforward="gated", **options)
    forced = {"sequence_bias": [[[5], 50.0]], **PLAIN}  # so that all three write the same text
    exact = written(model, **forced, cache_implementation="dynamic")[1]
    model.to(torch.bfloat16)
    general = written(model, **forced, cache_implementation="dynamic")[1]
    found = written(model, **forced)[1]
    assert recordings
    assert (found - exact).abs().mean() < 1.5 * (general - exact).abs().mean()


def test_passes_over_guesses_alternate_with_native_steps(recordings, monkeypatch):
    model = build()
    tokens, scores = written(model, **PLAIN, cache_implementation="dynamic", max_new_tokens=60)
    guess_with_mistakes(monkeypatch, tokens)
    sizes, read = set(), static.StaticStep.read
    monkeypatch.setattr(static.StaticStep, "read", lambda s, x: sizes.add(x.numel()) or read(s, x))
    found, found_scores = written(model, max_new_tokens=60)
    assert recordings
    assert min(sizes) == 1 < max(sizes)
    assert found == tokens
    torch.testing.assert_close(found_scores, scores, atol=1e-3, rtol=1e-4)


def test_weights_that_move_during_a_text_are_followed(recordings):
    model = build()

    def share(ids, scores):
        if ids.shape[1] == 5:
            model.share_memory()
        return scores

    prompt, options = torch.tensor([[3, 4, 5]]), {"max_new_tokens": 12, **PLAIN}
    expected = tzoo.generate(model, prompt, **options)
    recordings.clear()
    assert torch.equal(tzoo.generate(model, prompt, logits_processor=[share], **options), expected)
    assert len(recordings) == 2


def test_a_compiled_model_is_recorded_as_it_is_written(recordings):
    model, graphs = build(), []
    expected = written(model, **PLAIN)[0]
    model.compile(backend=lambda graph, _: graphs.append(str(graph.graph)) or graph)
    assert written(model, **PLAIN)[0] == expected
    assert graphs
    assert not any("index_copy_" in graph for graph in graphs)
