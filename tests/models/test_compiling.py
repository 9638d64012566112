"""What compiles as one graph, and how often. Graphs are traced, but no code is generated."""

import copy
import logging
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.parallel import DistributedDataParallel

import tzoo
from tzoo.blocks import skipping
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.ops import compiling
from tzoo.training.adaptation import Lora, adapt, recompute_blocks

SIZES = {"dim": 16, "depth": 2, "heads": 2}
SMALL = {
    "sliding_window": {"window": 4},
    "longformer": {"window": 4, "global_projections": True},
    "bigbird": {"block_size": 2, "global_blocks": 1, "random_blocks": 2},
    "neighbourhood": {"size": 2},
    "shifted_window": {"size": 2},
    "prefix": {"length": 3},
    "segment_memory": {"segment": 4, "memory": 4},
    "top_k": {"k": 3},
    "moe": {"experts": 3},
}
FAMILIES = {
    "decoder": {"vocab_size": 11},
    "encoder": {"vocab_size": 11, "head": "lm"},
    "vit": {"image_size": 8, "patch_size": 2, "num_classes": 3},
}
CANNOT = {"lsh"}  # docs/architecture.md says why


def covering_models():
    """Few models, which together have every registered block."""
    kinds = "attention", "position", "feedforward", "block", "modifier", "projection", "norm"
    left = [(kind, name) for kind in kinds for name in registry.entries(kind) if name not in CANNOT]

    def added(options, kind, name):
        key, part = kind + "s" * (kind == "modifier"), {"type": name, **SMALL.get(name, {})}
        try:
            return key not in options and choose("model", options | {key: part}) and {key: part}
        except tzoo.TzooError:
            return None

    while left:
        starts = ({"type": family, **SIZES, **own} for family, own in FAMILIES.items())
        options, names = next(it for it in starts if added(it, *left[0])), []
        for block in list(left):
            if more := added(options, *block):
                options |= more
                names.append(left.pop(left.index(block))[1])
        yield pytest.param(options, id="-".join(names))


each_model = pytest.mark.parametrize("options", list(covering_models()))


@pytest.fixture(autouse=True)
def traced_only():
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance("default", force_backend="eager"):
        yield


def as_one_graph(function):
    """A forced backend would ignore `fullgraph`."""
    whole = torch.compile(function, backend="eager", fullgraph=True)
    return torch.compiler.set_stance("default")(lambda *given, **more: whole(*given, **more))


def inputs(family, length, rows=2, padded=True, packed=True):
    if family == "vit":
        return {"pixel_values": torch.randn(rows, 3, 8, 8), "targets": torch.randint(3, (rows,))}
    ids, column, row = torch.randint(11, (rows, length)), torch.arange(length), torch.arange(rows)
    real = (column < length - 1 - row[:, None]) | (not padded)
    text = {"input_ids": ids} | ({"attention_mask": real} if padded else {})
    text |= {"segment_ids": 1 + (column > 2 + row[:, None])} if packed else {}
    if family == "seq2seq":
        text |= {f"decoder_{name}": value for name, value in text.items()}
    return text | {"targets": ids.where(real & (column % 2 == 0), -100)}


def gradients(model, call):
    aux_losses = []
    loss = call(aux_losses=aux_losses) + sum(it.share(it.totals) for it in aux_losses)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return loss, torch.autograd.grad(loss, trained, materialize_grads=True)


@each_model
def test_a_whole_model_is_one_graph_with_padding_and_packing(options):
    model, given = tzoo.build(options).train(), inputs(options["type"], 11)
    whole = as_one_graph(model)
    found = gradients(model, lambda **more: whole(**given, **more))
    expected = gradients(model, lambda **more: model(**given, **more))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert counters["stats"]["unique_graphs"] == 1


def test_a_dense_model_is_one_graph_at_any_length_and_with_dropout():
    model = tzoo.build("decoder", vocab_size=11, dim=8, heads=1, depth=1, dropout=0.1).train()
    assert as_one_graph(model)(**inputs("decoder", 1100, rows=1)).isfinite()


def test_the_planned_loop_is_one_graph():
    options = {"attention": ["dense", {"type": "sliding_window", "window": 4}], "position": "alibi"}
    model = tzoo.build("decoder", vocab_size=11, **SIZES, **options).train()
    given = inputs("decoder", 11) | {"targets": None}
    expected = model(**given)
    model.compile_blocks()
    model.stack.run = as_one_graph(model.stack.run)
    torch.testing.assert_close(model(**given), expected)
    assert counters["stats"]["unique_graphs"] == 1


def test_ddp_does_not_cut_a_layers_graph(tmp_path, monkeypatch):
    def compile_graph(graph, examples, **_):
        graphs.append(graph)
        return graph

    # The last map of the layer fills DDP's first bucket, of 1 MB.
    model, graphs = tzoo.build("decoder", vocab_size=11, dim=256, heads=2, depth=1).train(), []
    model.compile_blocks()
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", staticmethod(compile_graph))
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        with torch.compiler.set_stance("default"):
            DistributedDataParallel(model)(torch.randint(11, (2, 5)))
    finally:
        dist.destroy_process_group()
    assert len(graphs) == 1


@pytest.mark.slow
def test_experts_with_lora_are_one_graph():
    model = tzoo.build("decoder", vocab_size=11, dim=8, heads=1, depth=1, feedforward="moe")
    model, given = adapt(model, None, Lora()).train(), inputs("decoder", 7)
    expected = gradients(model, partial(model, **given))
    found = gradients(model, partial(as_one_graph(model), **given))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def assert_compiling_stops(options):
    """Batches of new lengths and sizes, on both sides of a chunk of 64, need no new graph."""
    model, family = tzoo.build(options).train(), options["type"]
    model.compile_blocks()

    def graphs_after(*lengths):
        for length in lengths:
            given = inputs(family, length, rows=2 + length % 3)
            model(**given, aux_losses=[]).backward()
        return counters["stats"]["unique_graphs"]

    warm = graphs_after(12, 13, 14, 70, 71, 140)
    assert 0 < warm == graphs_after(15, 23, 37, 61, 85, 101, 150, 203)
    assert not counters["graph_break"]


def test_layers_are_one_graph_each_and_soon_stop_compiling():
    assert_compiling_stops({"type": "seq2seq", "vocab_size": 11, **SIZES, "dropout": 0.1})


@pytest.mark.slow
@each_model
def test_so_are_the_layers_of_every_block(options):
    assert_compiling_stops(options)


@pytest.mark.slow
def test_skipping_unread_tokens_adds_no_graph_for_each_batch(monkeypatch):
    monkeypatch.setattr(skipping, "_WORTH_SKIPPING", 1)
    monkeypatch.setattr(skipping, "_COPY_COST", 0)
    assert_compiling_stops({"type": "encoder", **SIZES, **FAMILIES["encoder"], "depth": 1})


@pytest.mark.parametrize(
    "options",
    [{"kernel": "tiled"}, pytest.param({"attention": "lsh"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_what_cannot_be_traced_runs_between_graphs(options):
    model = tzoo.build("decoder", vocab_size=11, dim=16, depth=1, **options).train()
    given = inputs("decoder", 11)
    expected = model(**given)
    model.compile_blocks()
    torch.testing.assert_close(model(**given), expected)


@pytest.mark.slow
def test_a_compiled_layer_runs_again_alike_under_checkpointing():
    options = {"attention": ["top_k", "dense"], "modifiers": "softcap", "position": "relative"}
    model = tzoo.build("decoder", vocab_size=11, **SIZES, **options).train()
    plain, given = copy.deepcopy(model), inputs("decoder", 9, padded=False, packed=False)
    recompute_blocks(model)
    model.compile_blocks()
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        found = gradients(model, lambda **more: model(**given, **more))
    torch.testing.assert_close(found, gradients(plain, lambda **more: plain(**given, **more)))


def test_a_failure_to_compile_is_an_error_or_one_notice(caplog):
    def broken(graph, examples):
        raise RuntimeError("no compiler\nat all")

    model, given = tzoo.build("decoder", vocab_size=11, **SIZES).train(), inputs("decoder", 11)
    expected = model(**given)
    compiling.notice.cache_clear()
    with torch.compiler.set_stance("default", force_backend=broken):
        model.compile_blocks()
        with pytest.raises(Exception, match="no compiler"):
            model(**given)
        model.compile_blocks(fallback=True)
        with caplog.at_level(logging.WARNING, "tzoo"):
            torch.testing.assert_close([model(**given), model(**given)], [expected] * 2)
    [notice] = [it.getMessage() for it in caplog.records if it.name == "tzoo"]
    assert "layers could not be compiled" in notice
    assert notice.endswith("RuntimeError: no compiler.")


@pytest.mark.parametrize("stage", ["backward", "loss"])
def test_a_failure_in_the_backward_graph_or_the_loss_falls_back_too(stage):
    def compile_graph(which, graph, examples):
        is_loss = any("logsumexp" in str(node.target) for node in graph.graph.nodes)
        if stage == ("loss" if is_loss else which):
            raise RuntimeError("out of shared memory")
        return make_boxed_func(graph)

    backend = aot_autograd(
        fw_compiler=partial(compile_graph, "forward"),
        bw_compiler=partial(compile_graph, "backward"),
    )
    model = tzoo.build("decoder", vocab_size=11, dim=8, heads=1, depth=1, feedforward="none")
    call = partial(model.train(), **inputs("decoder", 5, padded=False, packed=False))
    expected = gradients(model, call)
    model.compile_blocks(fallback=True)
    with torch.compiler.set_stance("default", force_backend=backend):
        torch.testing.assert_close(gradients(model, call), expected)
    assert model.compiler.failed
