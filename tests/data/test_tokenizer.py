import copy
import pickle
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.data.frame import Frame
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import Bpe, Char

TEXT = "Héllo [PAD] [MASK] [END] wörld, 你好 🙂\n\tagain\r\n"
FITTED = {
    name: choose("tokenizer", name).fit(lambda: [TEXT] * 3, ["<extra_id_0>"])
    for name in registry.entries("tokenizer")
}
each_type = pytest.mark.parametrize("tokenizer", FITTED.values(), ids=FITTED)


@each_type
def test_text_that_spells_special_tokens_stays_text(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    copies = [Tokenizer.load(tmp_path), pickle.loads(pickle.dumps(tokenizer))]
    for same in [tokenizer, copy.deepcopy(tokenizer), *copies]:
        ids = same.encode(TEXT)
        assert not same.special_ids & set(ids)
        assert same.decode(ids) == TEXT
        assert same.fingerprint == tokenizer.fingerprint


def test_a_unigram_vocabulary_does_not_read_special_tokens_from_text():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((c, -5.0) for c in "▁a</s>")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["<unk>", "</s>"])
    tokenizer = Tokenizer(backend, {"end": "</s>", "unknown": "<unk>"})
    assert tokenizer.decode(tokenizer.encode("a</s> a")) == "a</s> a"


@each_type
@given(texts=st.lists(st.text() | st.just(TEXT), max_size=4))
def test_encoding_many_equals_the_library_one_by_one(tokenizer, texts):
    ids, lengths = tokenizer.encode_many(texts)
    expected = [tokenizer.backend.encode(text).ids for text in texts]
    assert lengths.tolist() == [len(each) for each in expected]
    assert ids.tolist() == [token for each in expected for token in each]


@pytest.mark.parametrize("name", ["byte", "bpe"])
@given(text=st.text())
def test_byte_level_tokenizers_spell_any_text(name, text):
    assert FITTED[name].decode(FITTED[name].encode(text)) == text


@each_type
def test_token_bytes_add_up_to_the_text(tokenizer):
    ids = tokenizer.reframed("cls", "sep").encode(TEXT)
    assert tokenizer.token_bytes[ids].sum() == len(TEXT.encode())


@each_type
def test_a_frame_is_what_encoding_adds(tokenizer):
    framed, start, end = tokenizer.reframed("cls", "sep"), tokenizer.start_id, tokenizer.end_id
    first, second = tokenizer.encode("Hé"), tokenizer.encode("你")
    assert framed.encode("Hé", "你") == [start, *first, end, *second, end]
    assert framed.frame(paired=True) == Frame((start,), (end,), (end,), 1)
    assert tokenizer.frame() == Frame()


@each_type
def test_each_word_starts_at_its_first_piece(tokenizer):
    words = ["Héllo", "你好", "wörld,"]
    ids, firsts = tokenizer.reframed("cls", "sep").encode_words(words)
    ends = [*firsts[1:], len(ids)]
    assert [tokenizer.decode(ids[a:b]).strip() for a, b in zip(firsts, ends, strict=True)] == words


@given(
    sizes=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    length=st.integers(5, 20),
    side=st.sampled_from(["left", "right"]),
)
def test_two_texts_are_cut_as_the_library_cuts_them(sizes, length, side):
    tokenizer = FITTED["byte"].reframed("cls", "sep")
    texts = ["abcdefghi"[:size] for size in sizes]
    backend = tokenizer.new_backend()
    backend.enable_truncation(length, direction=side)
    frame = replace(tokenizer.frame(paired=True), cuts_start=side == "left")
    whole = [tokenizer.encode(text, framed=False) for text in texts]
    first, second = map(frame.kept, whole, frame.shares(*sizes, length))
    assert [*frame.before, *first, *frame.between, *second, *frame.after] == backend.encode(
        *texts
    ).ids


def test_an_unseen_character_is_unknown():
    tokenizer = Char().fit(lambda: ["ab"])
    assert tokenizer.unknown_in("az b未z") == ["z", " ", "未"]
    assert tokenizer.encode("az") == [tokenizer.id_of("a"), tokenizer.unknown_id]


def test_bpe_samples_the_whole_of_a_long_text():
    texts = ["early early"] * 500 + ["late late"] * 500
    tokenizer = Bpe(sample=200).fit(lambda: texts)
    assert [len(tokenizer.encode(word)) for word in (" early", " late")] == [1, 1]


def test_a_vocabulary_too_small_for_its_special_tokens_is_refused():
    with pytest.raises(TzooError, match=r"vocab_size.*361"):
        Bpe(vocab_size=300).fit(lambda: [TEXT], [f"<{i}>" for i in range(100)])


def test_a_damaged_file_is_named(tmp_path):
    FITTED["char"].save(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(TzooError, match=r"tokenizer\.json"):
        Tokenizer.load(tmp_path)
