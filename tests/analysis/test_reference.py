import pytest
from hypothesis import given
from hypothesis import strategies as st

from tzoo.analysis.reference.entries import describe_entry, inline
from tzoo.core import registry
from tzoo.core.documents import parse_overrides
from tzoo.core.options import choose


def options_of(name):
    return {option["name"]: option for option in describe_entry(registry.find(name)[0])["options"]}


@pytest.mark.parametrize("kind", registry.kinds())
def test_every_option_is_documented(kind):
    pages = [describe_entry(entry) for entry in registry.entries(kind).values()]
    assert not [(p["name"], o["name"]) for p in pages for o in p["options"] if not o["doc"]]


def test_a_preset_shows_its_own_values():
    assert describe_entry(registry.find("gpt2")[0])["preset_of"] == "decoder"
    assert (options_of("gpt2")["dim"]["default"], options_of("decoder")["dim"]["default"]) == (
        768,
        256,
    )


def test_types_are_given_in_words_with_their_bounds():
    options = options_of("task/seq2seq")
    assert options["label_smoothing"]["type"] == "number >= 0, < 1"
    assert options["metrics"]["type"] == "metric or list"
    assert options["generation.early_stopping"]["type"] == "true | false | never"
    assert options_of("mix")["sets"]["required"]


def test_a_group_of_options_shows_the_defaults_that_its_owner_gives_it():
    for name in ("cifar10", "mnist", "images"):
        given = {"type": name, "augment": {}} | ({"train": "photos"} if name == "images" else {})
        for key, value in choose("data", given).augment.dump().items():
            assert options_of(name)[f"augment.{key}"]["default"] == value
    assert options_of("muon")["adamw.lr"]["default"] == choose("optimizer", "muon").adamw.lr


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.floats(-1e9, 1e9)
        | st.sampled_from(["a b", "null", "1", "x"]),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["k", "a, b: c"]), inner),
    )
)
def test_inline_values_read_back_as_they_were(value):
    assert parse_overrides([f"key={inline(value)}"]) == {"key": value}
