"""A family from outside the package trains, saves and decodes as the built-in ones do."""

import pytest
import torch

import tzoo

SOURCE = """
from functools import partial

from tzoo.models.base import Model
from tzoo.models.text import TextFamily, locate


class Nameless(TextFamily):
    causal = True

    def assemble(self):
        return TwoEmbeddings(self)


class Doubled(Nameless):
    interface = "decoder"


class TwoEmbeddings(Model):
    def __init__(self, options):
        super().__init__(options)
        self.embedding = options.build_embedding(options.vocab_size)
        self.second = options.build_embedding(options.vocab_size)
        self.stack = options.build_stack(options, causal=True)
        self.head = options.build_head(options.vocab_size)

    def output_table(self):
        return self.embedding.table.weight

    def forward(
        self, input_ids, attention_mask=None, segment_ids=None, cache=None, aux_losses=None, **rest
    ):
        tokens = locate(self.stack, input_ids, attention_mask, segment_ids, cache=cache)
        one = self.embedding(input_ids, tokens, self.stack.position, scaled=False)
        other = self.second(input_ids, tokens, self.stack.position, scaled=False)
        run = partial(self.stack, one + other.tanh(), tokens, cache, aux_losses=aux_losses)
        return self.read_out(run, tokens, **rest)
"""


@pytest.fixture(autouse=True)
def registered(tmp_path):
    (tmp_path / "doubled.py").write_text(SOURCE)
    entries = "model:\n  doubled: {target: doubled:Doubled}\n  nameless: {target: doubled:Nameless}"
    (tmp_path / "registry.yaml").write_text(entries)
    tzoo.add_registry(tmp_path / "registry.yaml")


def test_it_learns_a_text_and_writes_it(tmp_path):
    (tmp_path / "text").write_text("abcdefg" * 200)
    run = {
        "model": {"type": "doubled", "dim": 16, "depth": 1, "heads": 2},
        "task": "causal_lm",
        "data": {"type": "text", "train": tmp_path / "text", "tokenizer": "char", "length": 16},
        "train": {"steps": 60, "batch_size": 8, "optimizer": {"lr": 0.02}},
    }
    tzoo.train(run, tmp_path / "run")
    model = tzoo.load(tmp_path / "run")
    written = tzoo.generate(model, torch.tensor([model.tokenizer.encode("ab")]), max_new_tokens=5)
    assert model.tokenizer.decode(written[0].tolist()).endswith("cdefg")


def test_it_must_say_which_call_it_takes():
    with pytest.raises(tzoo.TzooError, match="must set `interface`"):
        tzoo.build("nameless", vocab_size=5)
