"""Four ranks train one model without any of them holding it, and end as one device does."""

import ctypes
import gc
import os
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

import tzoo
from tests.training.processes import Child, on_ranks
from tests.training.runs import SIZES, log, scores, tiny, train, weights
from tzoo.analysis.conformance.subjects import BLOCK_KINDS
from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.models import layerwise
from tzoo.ops import shards
from tzoo.training import launch, muon, ranks, sharding
from tzoo.training.config import read_run
from tzoo.training.evaluation import evaluate
from tzoo.training.loaders import MicroBatch
from tzoo.training.scoring import score
from tzoo.training.settings import Train
from tzoo.training.setup import prepare

SGD = {"steps": 3, "optimizer": {"type": "sgd", "lr": 0.02}, "eval_batch_size": 3}
CASES = {
    "plain_modules": {"model__attention": ["authored", "dense"], "model__feedforward": "authored"},
    "generation": {"task": "seq2seq", "keep_best": True, "monitor": "chrf", "eval_every": 3},
    "lora_ema_frozen": {"lora": {"rank": 3}, "ema": 0.9, "freeze": 1},
    "hybrid": {"optimizer": "muon", "model__feedforward": {"type": "moe", "experts": 3}},
    "bf16": {"precision": "bf16-mixed", "model__attention": ["authored", "dense"]},
}


class Authored(nn.Module):
    """Draws values of its own, reads some, has a scalar, and makes its last map first."""

    def __init__(self, dim):
        super().__init__()
        self.last, self.first, self.own = (nn.Linear(dim, dim) for _ in range(3))
        nn.init.orthogonal_(self.own.weight.data)
        self.bare = nn.Parameter(torch.randn(dim, dim) / dim)
        self.gain, self.norm = nn.Parameter(torch.rand(())), nn.LayerNorm(dim)
        self.rate, self.table = torch.rand(1).item(), torch.rand(dim)

    def forward(self, x):
        mixed = self.norm(self.own(self.first(x)).float()) @ self.bare + self.rate * self.table
        return self.gain * self.last(mixed)


class Gathered(Callback):
    """The types in which a layer sees its weights while it trains, and each rank's share."""

    def on_train_start(self, trainer, module):
        *_, layer = module.model.blocks()
        self.types, self.rows = {}, len(shards.local(layer.attention.output.weight))
        layer.attention.register_forward_pre_hook(
            lambda *_: self.types.update({n: p.dtype for n, p in layer.named_parameters()})
        )


def outcome(run, out):
    result = train(run, out, gathered := Gathered())
    curve = torch.tensor([[row["train/loss"], row["train/grad_norm"]] for row in log(out)])
    return (
        weights(out),
        curve,
        scores(result.metrics),
        {"types": gathered.types, "rows": gathered.rows},
    )


def starting_from(data, source, **changes):
    run = tiny(data, **SGD, **changes).dump()
    run["data"] = {key: value for key, value in run["data"].items() if key != "tokenizer"}
    return read_run(run | {"model": {"from": str(source), "qk_norm": True}})


def register():
    for kind in ("attention", "feedforward"):
        tzoo.register(kind, "authored", Authored)


def first_values(data):
    register()
    setup = prepare(tiny(data, **CASES["plain_modules"], lora=True, strategy="fsdp"))
    mesh = sharding.mesh_for(setup, torch.device("cpu"))
    models = [setup.build_model(mesh)]
    for options in (
        {"type": "dual_encoder", "image_size": 8, "feedforward": "authored"},
        {"type": "encoder", "hops": 1, "parametrization": "mup"},
    ):
        torch.manual_seed(0)
        models.append(layerwise.build(choose("model", SIZES | {"vocab_size": 9} | options), mesh))
    return [{name: shards.whole(it) for name, it in each.state_dict().items()} for each in models]


def every_case(data, folder, strategy):
    register()
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "has_fast_bf16", lambda _: False)  # which would magnify any rounding
        for case, changes in CASES.items():
            hybrid = case == "hybrid" and strategy == "fsdp"
            patch.setenv("LOCAL_WORLD_SIZE", str(each := 2 if hybrid else ranks.size()))
            patch.setenv("LOCAL_RANK", str(ranks.rank() % each))
            run = tiny(data, **SGD | changes, strategy="hsdp" if hybrid else strategy)
            found[case] = outcome(run, folder / case)
    checkpoint = folder / "lora_ema_frozen" / "checkpoints" / "step-00000003"
    found["from"] = outcome(starting_from(data, checkpoint, strategy=strategy), folder / "from")
    found["evaluated"] = dict(evaluate(folder / "generation"))
    return found


def muon_steps(strategy):
    """The weights after two steps on given gradients, and the matrices that this rank worked on."""
    torch.manual_seed(0)
    shapes = [(9, 5)] * 8 + [(3, 7)] * 3 + [(5, 4, 6)] * 2 + [(1, 4)]
    values, counted = [torch.randn(3, *shape) for shape in shapes], []
    if strategy in ("fsdp", "hsdp"):
        settings = Train(strategy=strategy)
        mesh = sharding.mesh(settings, torch.device("cpu"), 2)
        values = [[shards.sharded(it, mesh) for it in each] for each in values]
    parameters = [nn.Parameter(each[0]) for each in values]
    sections = [[6, 3] if shape == (9, 5) else [shape[-2]] for shape in shapes]
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "iterations": 5}
    optimizer = muon.MuonWithAdamW([{"params": parameters, "sections": sections, **options}])
    optimizer.share_work()
    with pytest.MonkeyPatch.context() as patch:
        real = muon.orthogonalize
        patch.setattr(muon, "has_fast_bf16", lambda _: False)
        patch.setattr(muon, "orthogonalize", lambda x, n: counted.append(len(x)) or real(x, n))
        for step in (1, 2):
            for parameter, each in zip(parameters, values, strict=True):
                parameter.grad = each[step]
            optimizer.step()
    return [shards.whole(it.detach()) for it in parameters], ranks.gathered(sum(counted))


@contextmanager
def private_memory():
    """Gives a list that ends with the most that the process's own memory grew, in bytes."""

    def now():
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")

    def watch():
        while not done.wait(0.002):
            peak[0] = max(peak[0], now() - start)

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    start, peak, done = now(), [0], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def peaks(data, folder, strategy, source):
    """Each rank's peak, from before the model is built until it is saved and scored."""
    # So that freed tensors go back to the system at once, and are not counted as if they lived.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    ctypes.CDLL(None).mallopt(-3, 65536)
    settings = {"steps": 2, "batch_size": 4, "eval_batch_size": 64, "strategy": strategy}
    settings |= {"optimizer": {"type": "adamw", "eps": 1e-4}, "data__length": 4}
    train(tiny(data, **settings), folder / "warm")
    run = tiny(data, **settings, model__dim=384, model__depth=12)
    if source:
        examples = {key: value for key, value in run.dump()["data"].items() if key != "tokenizer"}
        run = read_run(run.dump() | {"model": {"from": source}, "data": examples})
    with private_memory() as peak:
        train(run, folder / "large")
    return ranks.gathered(peak[0])


def on_four(data, folder):
    launch.join("cpu")
    steps = {strategy: muon_steps(strategy) for strategy in ("ddp", "fsdp", "hsdp")}
    found = {"first": first_values(data), "muon": steps}
    return found | ({"peaks": peaks(data, folder, "fsdp", None)} if sys.platform == "linux" else {})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("four")


@pytest.fixture(scope="module")
def whole(data, folders):
    return Child(every_case, data, folders[0], "ddp").outcome()


@pytest.fixture(scope="module")
def sharded(data, folders):
    return on_ranks(4, every_case, data, folders[1], "fsdp")


@pytest.fixture(scope="module")
def four(data, folders):
    return on_ranks(4, on_four, data, folders[1])


def test_each_rank_draws_the_first_values_of_one_device(data, four):
    torch.testing.assert_close(four["first"], first_values(data), rtol=0, atol=0)


@pytest.mark.parametrize("case", [*CASES, "from"])
@pytest.mark.slow
def test_four_ranks_end_as_one_device(case, whole, sharded):
    close = 2e-2 if case == "bf16" else 1e-4
    torch.testing.assert_close(sharded[case][0], whole[case][0], rtol=0, atol=close / 10)
    torch.testing.assert_close(sharded[case][1], whole[case][1], rtol=close, atol=0)
    assert sharded[case][2] == pytest.approx(whole[case][2], rel=close)


@pytest.mark.slow
def test_a_sharded_model_is_evaluated_as_its_run_scored_it(sharded):
    assert "test/bleu" in sharded["evaluated"]
    assert sharded["evaluated"] == pytest.approx(sharded["generation"][2], rel=1e-6)


@pytest.mark.slow
def test_hsdp_shards_within_a_node(whole, sharded):
    assert [it[3]["rows"] for it in (whole["hybrid"], sharded["hybrid"], sharded["from"])] == [
        12,
        6,
        3,
    ]


@pytest.mark.slow
def test_only_matrices_are_gathered_in_bf16_and_only_under_bf16_mixed(sharded):
    types = sharded["bf16"][3]["types"]
    narrow = {name for name, dtype in types.items() if dtype == torch.bfloat16}
    assert narrow == {name for name in types if name.endswith("weight") and "norm" not in name}
    assert set(sharded["from"][3]["types"].values()) == {torch.float32}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "hsdp"])
def test_ranks_share_muons_work(strategy, four):
    (expected, (alone,)), (found, counts) = muon_steps("ddp"), four["muon"][strategy]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    # More than a quarter, since most of these shapes are too few to deal out evenly.
    assert sum(counts) == alone and max(counts) <= 0.4 * alone


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_needs_two_fifths_of_one_processs_memory(data, folders, four):
    (alone,) = Child(peaks, data, folders[0], "ddp", None).outcome()
    assert_same_in_less_memory(*folders, alone, four["peaks"])


def assert_same_in_less_memory(one, four, alone, shared):
    expected = weights(one / "large")
    state = 4 * sum(it.nbytes for it in expected.values())  # with gradients and AdamW's two means
    print(f"state {state / 1e6:.0f} MB, alone {alone / 1e6:.0f} MB, ranks {shared}")
    assert state / 4 < min(shared) and max(shared) < 0.4 * min(state, alone)
    torch.testing.assert_close(weights(four / "large"), expected, rtol=0, atol=1e-5)


def each_block(data):
    """The names of the blocks that give another loss, gradient or score once they are sharded."""
    launch.join("cpu")
    tried, faults = 0, {}
    for kind in set(BLOCK_KINDS) - {"model"}:
        for name in registry.entries(kind):
            key = "model__modifiers" if kind == "modifier" else f"model__{kind}"
            options = {"type": name} | ({"length": 2} if name == "prefix" else {})
            for task in ("causal_lm", "masked_lm", "images"):
                try:
                    run = tiny(data, task, strategy="fsdp", model__dim=16, **{key: options})
                    setup = prepare(run)
                except TzooError:  # it is for another family
                    continue
                try:
                    found = pass_of(setup, sharding.mesh_for(setup, torch.device("cpu")))
                    torch.testing.assert_close(found, pass_of(setup, None), rtol=0.02, atol=1e-3)
                except Exception as error:
                    faults[name] = repr(error)
                tried += 1
                break
    return tried, faults


def pass_of(setup, mesh):
    model = setup.build_model(mesh)
    fsdp = mesh and sharding.FullySharded(model, mesh, "bf16-mixed")
    batch = setup.batch("train", *setup.batches[0])
    batch = MicroBatch(batch, []).to(torch.device("cpu"), torch.float32).batch
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = setup.run.task.loss(model, batch, []) / setup.run.task.count(batch)
    loss.backward()
    named = model.named_parameters()
    gradients = {name: shards.whole(it.grad) for name, it in named if it.grad is not None}
    with torch.inference_mode():  # as a trainer's `validate` has it on a GPU
        scored = score((fsdp.plain() if fsdp else model), setup, "test")
    return loss, gradients, scored.values


@pytest.mark.slow
def test_every_block_trains_with_bf16_gathers_and_is_scored_as_when_whole(data):
    tried, faults = on_ranks(1, each_block, data)
    assert not faults and tried > 40


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hugging_face_checkpoint_is_read_into_shards(data, tmp_path):
    import transformers
    from tokenizers import Tokenizer, models

    letters = {letter: index for index, letter in enumerate("$ \nabcdefghijklmnopqrstuvwxyz")}
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 12}
    config = transformers.LlamaConfig(vocab_size=len(letters), num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "llama")
    tokenizer = Tokenizer(models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="$").save_pretrained(
        tmp_path / "llama"
    )
    one, four, source = tmp_path / "one", tmp_path / "four", f"hf:{tmp_path / 'llama'}"
    (alone,) = Child(peaks, data, one, "ddp", source).outcome()
    assert_same_in_less_memory(one, four, alone, on_ranks(4, peaks, data, four, "fsdp", source))


def saved_by_own_trainer(run, folder):
    launch.join("cpu")
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    module, datamodule = tzoo.build_lightning(run)
    assert all(weight.is_meta for weight in module.parameters())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    job = {"strategy": ModelParallelStrategy(2, 1), "plugins": TorchElasticEnvironment()}
    Trainer(accelerator="cpu", devices=2, **job, **quiet).fit(module, datamodule)
    tzoo.save(module.model, folder / "model")


@pytest.mark.slow
def test_a_trainer_of_ones_own_builds_and_saves_in_shards(data, tmp_path):
    settings = SGD | {"lora": {"rank": 3}, "eval_batch_size": 13}
    on_ranks(2, saved_by_own_trainer, tiny(data, **settings, strategy="fsdp"), tmp_path / "own")
    expected = weights(train(tiny(data, **settings), tmp_path / "one").folder)
    torch.testing.assert_close(weights(tmp_path / "own"), expected, rtol=0, atol=1e-5)
