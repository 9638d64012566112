"""Compiles whole layers to machine code for three generations of cards, with none present."""

import json
import subprocess
import sys

import pytest

from tests.simulated import CARDS, process
from tzoo.core.shipped import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(process.lacking()), reason="needs CUDA")]

# The most that a block of threads may use, from NVIDIA's table of compute capabilities.
SHARED_MEMORY = {"T4": 64 * 1024, "A100": 163 * 1024, "H100": 227 * 1024}
NARROW = {"dim": 128, "heads": 2, "kv_heads": 1, "feedforward": "none", "attention_dropout": 0.1}
WIDE = {"dim": 256, "heads": 2, "feedforward": "none", "modifiers": ["softcap", "sinks"]}
# Options, lengths, and how many calls of FlexAttention there are if flash attention takes none.
LAYERS = [
    (NARROW | {"position": "relative"}, [2048, 1900], 2),
    (WIDE | {"attention": "bigbird"}, [2048], 1),
    (NARROW | {"attention": "sliding_window", "modifiers": "sinks"}, [2048, 1900], 0),
]


def compile_for(card, cases, folder):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.simulated.compiler", card, str(SHARED_MEMORY[card])],
        input=json.dumps(cases),
        env=process.environment(folder),
        cwd=ROOT,
        text=True,
        capture_output=True,
    )
    assert finished.returncode == 0, finished.stderr[-5000:]
    return [json.loads(line) for line in finished.stdout.splitlines()]


@pytest.mark.parametrize("card", SHARED_MEMORY)
def test_layers_compile_both_ways_within_shared_memory(card, tmp_path):
    has_flash = CARDS[card].capability >= (8, 0)
    layers, dtype = (LAYERS, "bfloat16") if has_flash else (LAYERS[:2], "float16")
    cases = [{"dtype": dtype, "options": it, "lengths": lengths} for it, lengths, _ in layers]
    for (*_, calls), found in zip(layers, compile_for(card, cases, tmp_path), strict=True):
        of_flex = [shared for name, shared in found["kernels"] if name.startswith("triton_tem")]
        print(f"{card}: {len(found['kernels'])} kernels; shared memory of flex: {of_flex}")
        assert found["attention"] == ["flex" if calls else "varlen"]
        assert len(of_flex) == 2 * calls < len(found["kernels"])
        assert max(shared for _, shared in found["kernels"]) <= SHARED_MEMORY[card]


def test_the_trial_of_flex_shows_that_a_t4_cannot_hold_wide_float32_heads(tmp_path):
    [found] = compile_for("T4", [{"dtype": "float32", "width": 128}], tmp_path)
    assert max(shared for _, shared in found["kernels"]) > SHARED_MEMORY["T4"]


def test_grouped_experts_compile_for_an_h100(tmp_path):
    case = {"dtype": "bfloat16", "options": NARROW | {"feedforward": "moe"}, "lengths": [900, 710]}
    [found] = compile_for("H100", [case], tmp_path)
    assert 0 < max(shared for _, shared in found["kernels"]) <= SHARED_MEMORY["H100"]


def test_the_decoding_step_compiles_as_one_graph(tmp_path):
    decoder = NARROW | {"depth": 1, "feedforward": "moe"}
    [found] = compile_for("H100", [{"dtype": "bfloat16", "decoder": decoder}], tmp_path)
    assert found["graphs"] == 1
    assert 0 < max(shared for _, shared in found["kernels"]) <= SHARED_MEMORY["H100"]


def test_new_lengths_and_documents_soon_need_no_new_graph(tmp_path):
    lengths = [520, 610, 733, 548, 901, 1040, 677, 1290, 1500, 2100, 830, 1024, 1700, 2600]
    case = {"dtype": "bfloat16", "lengths": lengths, "generates_code": False}
    cases = [case | {"options": NARROW | {"position": it}} for it in ("rotary", "relative")]
    cases[1]["options"]["attention_dropout"] = 0
    found = compile_for("H100", cases, tmp_path)
    assert [it["attention"] for it in found] == [["varlen"], ["flex"]]
    assert all(0 < it["graphs"] <= 4 for it in found), found
