import pickle
import threading
from collections.abc import Callable
from functools import partial

import pytest
import torch
from torch import nn

import tzoo
from tzoo.analysis.reference.entries import describe_entry
from tzoo.blocks.norms import RmsNorm
from tzoo.blocks.plain_parts import unread_positions
from tzoo.core import handover, registry
from tzoo.core.options import choose


class Spy(nn.Module):
    """Keeps its arguments."""

    def __init__(
        self,
        d_model,
        num_heads,
        dropout,
        is_causal=False,
        layer_idx=None,
        bias=False,
        hidden_size: "int | None" = None,
        build="a",
        rate: int = 0.25,
        sizes=(1, 2),
        activation: Callable = torch.relu,
    ):
        super().__init__()
        self.given = {name: value for name, value in locals().items() if "self" not in name}

    def forward(self, x):
        return x


def built(attention, **options):
    return tzoo.build("decoder", vocab_size=9, dim=8, depth=2, attention=attention, **options)


def test_the_model_fills_its_sizes_and_the_other_arguments_are_options():
    tzoo.register("attention", "spy", Spy)
    model = built({"type": "spy", "hidden_size": 3, "build": "b", "rate": 0.5}, dropout=0.1)
    given = model.stack.blocks[1].attention.module.given
    wanted = {"d_model": 8, "num_heads": 4, "dropout": 0.1, "is_causal": True, "layer_idx": 1}
    wanted |= {"bias": False, "hidden_size": 3, "build": "b", "rate": 0.5, "sizes": (1, 2)}
    assert given.items() >= (wanted | {"activation": torch.relu}).items()
    page = describe_entry(registry.entries("attention")["spy"])
    assert page["summary"] == "Keeps its arguments."
    assert [it["name"] for it in page["options"]] == [
        "bias",
        "hidden_size",
        "build",
        "rate",
        "sizes",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"hiden_size": 1}, "Did you mean 'hidden_size'"), ({"hidden_size": "x"}, "valid integer")],
)
def test_its_options_are_checked(options, message):
    tzoo.register("attention", "spy", Spy)
    with pytest.raises(tzoo.TzooError, match=message):
        built({"type": "spy", **options})


@pytest.mark.parametrize(
    "target", [nn.GRU, partial(nn.LSTM, num_layers=2), lambda dim: nn.RNN(dim, dim)]
)
def test_torchs_own_layers_save_by_name_and_pickle(target, tmp_path):
    tzoo.register("attention", "own", target)
    tzoo.register("norm", "torchs", nn.RMSNorm)
    model, ids = built("own", norm="torchs").eval(), torch.randint(9, (2, 5))
    tzoo.save(model, tmp_path / "model")
    for copy in (tzoo.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(copy(ids), model(ids))
    torch.testing.assert_close(model(ids[:1, :3]), model(ids)[:1, :3])


def test_a_registry_file_takes_a_plain_module(tmp_path):
    (tmp_path / "mine.yaml").write_text("attention: {gru: {target: 'torch.nn:GRU'}}")
    tzoo.add_registry(tmp_path / "mine.yaml")
    assert built({"type": "gru", "num_layers": 3}).stack.blocks[0].attention.module.num_layers == 3


def test_running_a_cell_again_replaces_the_entry_and_older_models_still_save(tmp_path):
    def cell(default):
        class Own(RmsNorm):
            eps: float = default

        tzoo.register("norm", "own", Own)

    cell(0.1)
    older = built("dense", norm="own")
    cell(0.2)
    assert choose("norm", "own").eps == 0.2
    tzoo.save(older, tmp_path / "model")
    assert tzoo.load(tmp_path / "model").options.norm.eps == 0.1


def test_positions_that_a_plain_attention_misses_are_named():
    tzoo.register("attention", "spy", Spy)
    tzoo.register("attention", "gru", nn.GRU)

    def said(attention, position):
        options = {"type": "decoder", "attention": attention, "position": position}
        return unread_positions(choose("model", options))

    assert "'spy' is a plain module, which alibi" in said(["dense", "spy"], ["rotary", "alibi"])
    assert said("spy", "rotary")
    assert not any([said("spy", "learned"), said("spy", "none"), said("gru", "rotary")])


def test_a_mapping_makes_a_preset():
    tzoo.register("attention", "near", {"type": "sliding_window", "window": 3})
    assert choose("attention", "near").window == 3


def needs_a_function(dim, activation: Callable):
    return nn.Identity()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("atention", "a", Spy), "Did you mean 'attention'"),
        (("attention", "dense", Spy), "'dense' is taken"),
        (("attention", "a b", Spy), "one word"),
        (("attention", "a", nn.GRU(2, 2)), "not an instance"),
        (("attention", "a", RmsNorm), r"must subclass .*\.Mixer"),
        (("modifier", "a", Spy), r"must subclass .*\.Modifier\.$"),
        (("attention", "a", needs_a_function), "cannot give the argument 'activation'"),
        (("attention", "a", {"type": "dnse"}), "Did you mean 'dense'"),
    ],
)
def test_what_cannot_serve_is_refused_and_not_kept(arguments, message):
    before = registry.added
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.register(*arguments)
    assert registry.added is before


def test_a_class_that_cannot_be_copied_stops_only_the_runs_that_use_it():
    lock = threading.Lock()
    tzoo.register("attention", "locked", lambda dim: lock and nn.GRU(dim, dim))
    tzoo.register("attention", "gru", nn.GRU)
    handover.unpack(handover.pack(), load=True)
    built("gru")
    with pytest.raises(tzoo.TzooError, match=r"'locked'.*cannot be copied to a worker"):
        built("locked")
