"""`data.tokenizer` beside a trained model, which brings its own."""

import pytest

import tzoo
from tzoo.core.documents import read_yaml
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import Bpe, Byte
from tzoo.training.config import read_run
from tzoo.training.setup import prepare as prepare_run

TABLE = "text,label\n" + "".join(f"a cat {n},yes\na dog {n},no\n" for n in range(6))
FITTED = Bpe(vocab_size=300).fit(lambda: ["a cat, a dog"])
FOREIGN = Tokenizer(FITTED.backend, FITTED.roles)


@pytest.mark.parametrize(("kind", "form"), [("text", "text"), ("table", "classes")])
def test_only_the_kind_that_made_it_may_be_named(prepare, write, kind, form):
    def brought(tokenizer, asked=None):
        source = {"type": kind, "train": write("a.csv", TABLE), "tokenizer": asked}
        return prepare(source, form, tokenizer=tokenizer).tokenizer.backend.get_vocab()

    same = {"type": "bpe", "vocab_size": 300}
    assert brought(FOREIGN) == brought(FITTED, same) == FITTED.backend.get_vocab()
    for tokenizer, asked in [(FITTED, "char"), (FITTED, "bpe"), (FOREIGN, same)]:
        with pytest.raises(tzoo.TzooError, match=r"data\.tokenizer: the trained model brings"):
            brought(tokenizer, asked)


@pytest.mark.parametrize("target", [None, FITTED])
def test_the_same_goes_for_the_targets(prepare, write, target):
    source = {"type": "table", "train": write("a.csv", TABLE), "target_tokenizer": "char"}
    with pytest.raises(tzoo.TzooError, match=r"data\.target_tokenizer: the trained model"):
        prepare(source, "pairs", tokenizer=Byte().fit(list), target_tokenizer=target)


def test_a_run_is_still_evaluated_and_fine_tuned_with_its_own_config(write, tmp_path):
    data = {
        "type": "table",
        "train": write("a.csv", TABLE),
        "tokenizer": {"type": "bpe", "vocab_size": 270},
    }
    model = {"type": "encoder", "dim": 8, "depth": 1, "heads": 1}
    run = {"model": model, "task": "classification", "data": data, "train": {"steps": 0}}
    first = tzoo.train(run, tmp_path / "run", progress=False)
    assert tzoo.evaluate(first.folder)["val/loss"] == first.metrics["val/loss"]
    again = read_yaml(first.folder / "config.yaml") | {"model": {"from": str(first.folder)}}
    for overrides in ({}, {"data.tokenizer": None}):
        stored = prepare_run(read_run(again, overrides)).run.dump()
        tokenizer = prepare_run(read_run(stored)).data.tokenizer
        assert tokenizer.fingerprint == first.model.tokenizer.fingerprint
    with pytest.raises(tzoo.TzooError, match=r"another tokenizer \(type: bpe, vocab_size: 270"):
        tzoo.evaluate(first.folder, {"data.tokenizer": "char"})
