"""Maps, figures for each head, ablation, and the page in a browser."""

import json
import math
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tzoo
from tests.cli.conftest import cli  # noqa: F401
from tests.training.runs import tiny, write_data
from tzoo import TzooError
from tzoo.analysis.inspection import maps
from tzoo.analysis.inspection.inputs import names_of
from tzoo.data.tokenizer_types import Byte
from tzoo.training.setup import prepare

HOSTILE = "猫坐在垫子上 </script><script>document.title='run'</script><img src=x> {{7*7}} 🙂"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def built(data, task, **changes):
    text = {} if task == "images" else {"data__tokenizer": "byte"}
    return prepare(tiny(data, task, model__init="xavier", **text | changes)).build_model().eval()


@given(st.integers(1, 3), st.integers(1, 6))
def test_the_figures_follow_their_definitions(layers, length):
    weights = torch.randn(layers, 2, length, length).softmax(-1)
    rows = weights[0, 1].tolist()
    entropy = -sum(p * math.log(p) for row in rows for p in row) / length
    distance = sum(p * abs(i - j) for i, row in enumerate(rows) for j, p in enumerate(row)) / length
    places = torch.arange(length).float()[:, None]
    assert maps.entropy(weights[0])[1].item() == pytest.approx(entropy, abs=1e-5)
    assert maps.mean_distance(weights[0], places)[1].item() == pytest.approx(distance, abs=1e-5)
    # Rollout is the Jacobian of a model that averages its attention with its residual stream.

    def mixed(x):
        for layer in weights:
            x = (x + (layer @ x).mean(0)) / 2
        return x

    jacobian = torch.autograd.functional.jacobian(mixed, torch.zeros(length))
    torch.testing.assert_close(maps.rollout(weights), jacobian)


def test_an_image_has_distances_in_pixels_and_rollout_over_its_patches(data):
    model, image = built(data, "images"), next(data.glob("val/no/*.png"))
    second_patch = torch.eye(5)[2]
    with tzoo.intervene(model, {"weights": lambda weights: second_patch.expand_as(weights)}):
        found = tzoo.inspect(model, image)
    assert found.rollout.tolist() == [[0, 0.75], [0, 0]]
    assert found.heads[0]["distance"] == pytest.approx((4 + 0 + 32**0.5 + 4) / 4)
    assert found.heads[0]["entropy"] == 0


def test_rollout_weighs_the_cls_token_and_the_patches_as_the_head_does():
    head = {"type": "classifier", "pooling": "cls_mean"}
    options = tzoo.build("vit", image_size=8, dim=8, depth=1, num_classes=2, head=head).options
    each_to_itself = torch.eye(5)[None, None]
    assert maps.patch_rollout(options, each_to_itself).tolist() == [[1 / 8] * 2] * 2


def test_cross_attention_aligns_what_is_written_with_the_source(data):
    model = built(data, "seq2seq")
    cross, encoder, decoder = tzoo.inspect(model, "cat", target="hi").maps
    assert (cross.queries, cross.keys) == (["h", "i", "[END]"], ["c", "a", "t", "[END]"])
    assert (cross.weights.shape, cross.distance) == ((2, 2, 3, 4), None)
    assert (encoder.queries, decoder.queries) == (cross.keys, ["[START]", "h", "i"])
    written = tzoo.generate(model, torch.tensor([model.tokenizer.encode("cat")]))
    assert tzoo.inspect(model, "cat").shown.target == model.tokenizer.decode(written[0])


def test_a_dual_encoder_shows_the_tower_that_takes_the_input(data):
    sizes = {"dim": 8, "depth": 1, "heads": 2, "image_size": 8, "vocab_size": 261}
    model = tzoo.build("dual_encoder", **sizes)
    model.tokenizer, model.preprocess = Byte().fit(list), built(data, "images").preprocess
    image, text = (tzoo.inspect(model, it) for it in (str(next(data.glob("val/no/*"))), "a" * 300))
    assert (image.heads[0]["layer"], image.rollout.shape) == ("image.stack.0.attention", (2, 2))
    assert (text.heads[0]["layer"], text.rollout) == ("text.stack.0.attention", None)


def test_masks_and_pairs_are_encoded_as_for_prediction(data):
    assert "[MASK]" in tzoo.inspect(built(data, "masked_lm"), "a [MASK]").shown.tokens
    pair = tzoo.inspect(built(data, "classification"), ("a", "b"))
    assert pair.shown.tokens == ["[START]", "a", "[END]", "b", "[END]"]


def test_the_bytes_of_a_character_are_named_by_it():
    tokenizer = Byte().fit(list)
    assert names_of(tokenizer, tokenizer.encode("a猫é")) == [
        "a",
        "猫·1",
        "猫·2",
        "猫·3",
        "é·1",
        "é·2",
    ]


def test_ablation_reports_what_evaluating_without_the_head_gives(data, cli, tmp_path):  # noqa: F811
    model = built(data, "classification")
    tzoo.save(model, "whole")
    model.stack.blocks[1].attention.output.weight.data[:, :6] = 0
    tzoo.save(model, "without")
    held = {"data.test": str(data / "val.jsonl")}
    whole, without = (tzoo.evaluate(name, held)["test/loss"] for name in ("whole", "without"))
    command = "inspect", "whole", "a cat", f"data.test={held['data.test']}", "--ablate"
    found = cli(*command, "--metric", "loss", "--json").json
    assert found["ablation"]["whole"] == pytest.approx(whole)
    assert found["heads"][2]["change"] == pytest.approx(without - whole, abs=1e-6) != 0
    assert "Change in loss without a head" in (tmp_path / "attention.html").read_text()
    assert "on 5 examples" in cli(*command, "--examples", 5).out
    assert "Did you mean 'loss'" in cli(*command, "--metric", "los", code=2).error


@pytest.mark.parametrize(
    ("task", "given", "options", "message"),
    [
        ("causal_lm", " ", {}, "empty"),
        ("causal_lm", "a" * 5000, {}, "more than 4,096 tokens"),
        ("causal_lm", "a\udcff", {}, "not UTF-8"),
        ("causal_lm", "a", {"target": "b"}, "only a seq2seq"),
        ("causal_lm", "a", {"metric": "loss"}, "Ask for ablate"),
        ("causal_lm", "a", {"ablate": True}, "saved model"),
        ("images", "missing.png", {}, "cannot be read as an image"),
    ],
)
def test_bad_input_is_named(data, task, given, options, message):
    with pytest.raises(TzooError, match=message):
        tzoo.inspect(built(data, task), given, **options)


def test_a_page_replaces_only_a_page(data, tmp_path):
    found = tzoo.inspect(built(data, "causal_lm"), "a")
    found.save(found.save(tmp_path / "page.html"))
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(TzooError, match="is not a page"):
        found.save(tmp_path / "notes.html")
    assert (tmp_path / "notes.html").read_text() == "mine"


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def hostile_page(data, tmp_path_factory):
    model = built(data, "seq2seq")
    model.tokenizer.backend.add_tokens(["<img src=x>"])  # one token, to reach the script whole
    model.embedding.table = torch.nn.Embedding(model.tokenizer.vocab_size + 1, 12)
    found = tzoo.inspect(model, HOSTILE, target="<b>猫")
    return found, found.save(tmp_path_factory.mktemp("page") / "page.html")


def test_the_input_stays_text_and_nothing_is_fetched(hostile_page):
    page = Parsed(hostile_page[1].read_text())
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "b", "link")] == ["script"] * 2
    assert HOSTILE in page.texts
    packed = json.loads(next(text for text in page.texts if text.startswith('{"grid"')))
    assert "<img src=x>" in packed["maps"][0]["keys"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_recorded_weights(hostile_page, tmp_path):
    found, path = hostile_page
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}", "--dump-dom"]
    command = ["chromium", *flags, path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page = Parsed(dom)
    assert ("body", {"data-drawn": "true"}) in page.tags
    assert "<title>Attention" in dom and not any(tag in ("img", "b") for tag, _ in page.tags)
    assert {"猫·1", "<img src=x>"} <= set(page.texts)
    cross = found.maps[0]
    first = cross.weights[-1].mean(0)[0]
    share, key = re.search(r"gives ([\d.]+)% to “(.+?)”", "".join(page.texts)).groups()
    assert float(share) == pytest.approx(100 * first.max().item(), rel=0.02, abs=0.06)
    assert key in {cross.keys[index].strip() or "␣" for index in first.topk(3).indices}


def test_a_model_without_maps_and_a_text_without_end_are_refused(data):
    tzoo.register("attention", "gru", torch.nn.GRU)
    with pytest.raises(TzooError, match="no attention maps"):
        tzoo.inspect(built(data, "causal_lm", model__attention="gru"), "a text")
    with pytest.raises(TzooError, match="the most that can be shown"):
        tzoo.inspect(built(data, "causal_lm"), "a" * 10**6)
