import json
import random
import re
from dataclasses import replace
from pathlib import Path
from unittest import SkipTest

import pytest
import torch
from typer.testing import CliRunner

import tzoo
from tzoo.analysis.conformance import PROPERTIES, ConformanceError, Report, cases
from tzoo.analysis.conformance.subjects import BLOCK_KINDS
from tzoo.cli.main import app
from tzoo.core import registry
from tzoo.ops.attention.dispatch import KERNELS

ENTRIES = [entry for kind in BLOCK_KINDS for entry in registry.entries(kind).values()]
BLOCKS = [f"{entry.kind}/{entry.name}" for entry in ENTRIES if entry.kind != "model"]
MODELS = [f"model/{name}" for name in registry.entries("model")]


@pytest.fixture
def broken():
    tzoo.add_registry(Path(__file__).with_name("broken") / "registry.yaml")


def failure_of(name, only, **selection):
    with pytest.raises(ConformanceError) as raised:
        tzoo.check(name, only=only, **selection)
    [failure] = raised.value.report.failures
    assert str(failure) in str(raised.value)
    return failure


# tests/models/test_pairs.py checks each block beside each other, on short inputs.
@pytest.mark.parametrize("name", registry.entries("attention"))
def test_each_attention_passes_on_inputs_of_several_tiles(name):
    checks = cases(f"attention/{name}", skip=["compile", "coordinates", "cuda"], length=275)
    # The first two families are a causal one and one that is not. The slow test takes all.
    report = Report([replace(it, subjects=it.subjects[:2]).run() for it in checks])
    assert report.passed, str(report)
    assert {"kernels", "padding", "gradients"} <= {
        each.property for each in report.having("passed")
    }
    assert not report.having("skipped")


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS + MODELS)
def test_each_block_and_preset_passes_every_check_but_compiling(name):
    assert tzoo.check(name, skip=["compile", "cuda"]).having("passed")


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_compiles(name):
    cases(name, only="compile")[0].verify()


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_passes_on_cuda(name):
    assert tzoo.check(name, only="cuda").having("passed")


@pytest.mark.parametrize(
    ("name", "property", "length", "words"),
    [
        ("peeks_ahead", "future", 2, "row 0, token 0"),
        ("chunks_by_length", "future", 5, "moves an earlier output"),
        ("over_the_batch", "future", 2, "in training"),
        ("off_by_one", "reach", 17, "query 16 may see key 0, beyond its reach of 15"),
        ("wrong_spans", "reach", 2, "query 0 may see key 1, outside its spans"),
        ("counts_columns", "padding", 5, "differs from itself alone"),
        ("batch_norm_stem", "padding", 1, "another row moves"),
        ("ignores_documents", "packing", 2, "another document"),
        ("stale_cache", "cache", 3, "row 0, token 2"),
        ("claims_too_much", "subquadratic", 4096, "not linear"),
        ("hides_all_pairs", "subquadratic", 4096, "FLOPs"),
        ("unused", "gradients", 1, "spare gets no gradient"),
        ("silenced", "gradients", 1, "gain is always zero"),
        ("counts_calls", "checkpointing", 1, "in the gradient of"),
        ("unsaved", "saving", 1, "The loaded model differs"),
        ("cancels", "bf16", 1, "In bfloat16, a typical output"),
        ("rounded_angles", "bf16", None, "`angles` is wrong near position 4096"),
        ("raises", "kernels", 5, r"IndexError at .*faults.py:\d+"),
        pytest.param("compiles_otherwise", "compile", 1, "differ", marks=pytest.mark.slow),
    ],
)
def test_a_fault_is_named_with_its_smallest_input(broken, name, property, length, words):
    failure = failure_of(name, property)
    assert (failure.property, failure.length) == (property, length)
    assert re.search(words, failure.message)


@pytest.mark.parametrize("property", ["kernels", "cache"])
def test_a_window_that_is_off_by_one_gives_wrong_numbers_too(broken, property):
    assert failure_of("off_by_one", property, options={"window": 17}).length > 17


def test_a_wide_pattern_is_tried_on_inputs_that_reach_its_edge(broken):
    assert failure_of("off_by_one", "reach", options={"window": 400}).length == 401


def test_the_reported_model_and_input_show_the_fault(broken):
    failure = failure_of("peeks_ahead", "future")
    model, ids = tzoo.build(failure.model), torch.tensor(failure.input["input_ids"])
    assert not torch.allclose(model(ids)[:, :1], model(ids[:, :1]), atol=1e-4)


def test_a_kernel_with_right_outputs_and_wrong_gradients_fails(monkeypatch):
    tiled = KERNELS["tiled"]
    monkeypatch.setitem(KERNELS, "tiled", lambda q, *rest: tiled(2 * q - q.detach(), *rest))
    assert re.search("'tiled' .* in the gradient of", failure_of("dense", "kernels").message)


def test_a_check_that_cannot_run_says_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    report = tzoo.check("rms_norm", only=["compile", "cuda"])
    assert [each.status for each in report.outcomes] == ["skipped", "skipped"]
    assert "C++ compiler" in str(report) and "no CUDA device" in str(report)
    with pytest.raises(SkipTest, match="CUDA"):
        cases("rms_norm", only="cuda")[0].verify()


def test_a_reach_too_wide_to_measure_is_not_called_quadratic():
    report = tzoo.check("sliding_window", options={"window": 9000}, only="subquadratic", length=99)
    assert report.having("skipped")


def test_an_expert_that_is_rarely_chosen_is_not_called_dead():
    assert tzoo.check("moe", options={"experts": 16, "top_k": 1}, only="gradients")


def test_checking_leaves_the_seeds_alone():
    before = torch.get_rng_state(), random.getstate()
    tzoo.check("gated", only="saving")
    assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]


def test_a_block_that_cannot_be_loaded_fails_without_stopping_the_others(broken):
    found = {case.block: case for case in cases(only="future")}
    found["norm/rms_norm"].verify()
    with pytest.raises(ConformanceError, match="cannot load 'faults:Missing'"):
        found["norm/missing"].verify()


@pytest.mark.parametrize(
    ("name", "selection", "message"),
    [
        ("slidng_window", {}, "Did you mean 'sliding_window'"),
        ("adamw", {}, "no block of a model"),
        ("dense", {"only": "cach"}, "Did you mean 'cache'"),
        ("dense", {"only": "cache", "skip": "cache"}, "no property to check"),
        ("lsh", {"options": {"bucket": 2}}, "Did you mean 'buckets'"),
        (None, {"options": {"window": 2}}, "Name it first"),
        ("dense", {"length": 10**6}, "expected 2 to 4096"),
    ],
)
def test_a_wrong_request_is_refused(name, selection, message):
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.check(name, **selection)


def test_the_command_exits_with_1_on_a_failure(broken):
    run = CliRunner().invoke
    assert run(app, ["check", "off_by_one", "--only", "future", "--length", "9"]).exit_code == 0
    arguments = ["check", "off_by_one", "window=3", "--only", "reach"]
    text, as_json = run(app, arguments), run(app, [*arguments, "--json"])
    assert text.exit_code == as_json.exit_code == 1
    assert "FAILED: reach" in text.stdout and "smallest failing input: length 4" in text.stdout
    report = json.loads(as_json.stdout)
    assert not report["passed"] and len(report["outcomes"][0]["input"]["input_ids"][0]) == 4


def test_the_guide_names_every_property():
    guide = (registry.ROOT / "docs" / "extending.md").read_text()
    assert all(f"| `{name}` |" in guide for name in PROPERTIES)
