import json
import sys

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tzoo
from tests.hub.checkpoints import with_tokenizer
from tzoo.cli.main import main
from tzoo.data.tokenizer import Tokenizer, TokenizerConfig
from tzoo.data.tokenizer_types import Byte, Char
from tzoo.decoding.answers import answers, check
from tzoo.decoding.options import Generation
from tzoo.decoding.texts import complete, stream
from tzoo.models.metadata import Origin, SpecialIds


def build(family, tokenizer, **options):
    sizes = {"dim": 16, "depth": 1, "heads": 2, "init": {"std": 0.4}}
    model = tzoo.build(family, vocab_size=tokenizer.vocab_size, **sizes | options)
    model.tokenizer, model.special = tokenizer, SpecialIds(tokenizer.pad_id, tokenizer.start_id)
    return model


def letters(family, **options):
    return build(family, Char().fit(lambda: ["abcdefgh =\n"]), **options)


def dictating(ids, model=None):
    """A model, by default over bytes, that writes `ids`, whatever it reads."""
    model, script = model or build("decoder", Byte().fit(lambda: [""])), iter(ids)
    model.register_forward_hook(
        lambda _, __, logits: torch.nn.functional.one_hot(
            torch.tensor([[next(script)]]), logits.shape[-1]
        ).float()
    )
    return model


def test_a_stream_of_bytes_breaks_no_character():
    text = "人工智能 🙂👍🏽 é"
    ids = Byte().fit(lambda: [""]).encode(text)
    assert list(stream(dictating(ids), "未来", max_new_tokens=len(ids))) == list(text)


def test_a_stream_runs_no_further_than_it_is_read_and_leaves_gradients_on():
    pieces = stream(dictating(Byte().fit(lambda: [""]).encode("ab")), "x", max_new_tokens=100)
    assert [next(pieces), next(pieces)] == ["a", "b"]
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
@pytest.mark.parametrize("options", [{"temperature": 2, "seed": 0}, {"num_beams": 2}])
def test_batches_keep_their_order_and_equal_the_streams(family, options):
    model, texts = letters(family), ["ab", "cdefgh", "h", "bad egg"]
    results = complete(model, texts, batch_size=3, **options)
    assert results == ["".join(stream(model, text, **options)) for text in texts]
    assert len(set(results)) > 1


def test_special_tokens_are_text_unless_asked_for():
    model, read = letters("decoder"), []
    model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0].tolist()))
    mark = model.tokenizer.roles["end"]
    complete(model, [mark], max_new_tokens=1)
    complete(model, [mark], max_new_tokens=1, special_tokens=True)
    assert len(read[0]) == len(mark) and read[1] == [model.tokenizer.end_id]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tzoo", "generate", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        return ended.value.code, output.out + output.err

    return run


def test_the_command_prints_the_prompt_and_what_follows(command, tmp_path):
    tzoo.save(model := letters("decoder"), tmp_path)
    (expected,) = complete(model, ["a=b"], max_new_tokens=9, top_k=3, seed=1)
    arguments = tmp_path, "a=b", "max_new_tokens=9", "top_k=3", "seed=1"
    assert command(*arguments) == (0, f"a=b{expected}\n")
    assert command(tmp_path, *arguments[2:], "a=b") == (0, f"a=b{expected}\n")
    assert json.loads(command(*arguments, "--json")[1]) == [
        {"input": "a=b", "outputs": [expected], "cut_off": [False]}
    ]


def test_the_command_answers_each_line_of_a_file_with_one_line(command, tmp_path):
    tzoo.save(model := letters("seq2seq"), tmp_path / "model")
    (tmp_path / "lines.txt").write_bytes(b"\xef\xbb\xbfab\r\n\r\ncdefg\r\nh")
    options = {"temperature": 3, "seed": 0}
    written = complete(model, ["ab", "cdefg", "h"], **options)
    assert any("\n" in text for text in written)
    first, *rest = (" ".join(text.splitlines()) for text in written)
    arguments = "--file", tmp_path / "lines.txt", "--batch-size", 2, "temperature=3", "seed=0"
    assert command(tmp_path / "model", *arguments) == (0, "\n".join([first, "", *rest, ""]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "nothing to continue"),
        (("temperature=0.8",), "'temperature=0.8' is taken as an option"),
        (("max_tokens=5", "model.attention=dense"), "nothing to continue"),
        (("two", "words"), "'words' is no override"),
        (("ab", "topk=3"), "Did you mean 'top_k'"),
        (("ab", "--dtype", "int8"), "dtype"),
        (("ab", "model.dtype=bfloat16"), "Write --dtype bfloat16"),
        (("ab", "model=gpt2"), "name the option to change"),
        (("ab", "--device", "abacus"), "--device abacus"),
        (("a\udcff",), "not valid text"),
    ],
)
def test_the_command_refuses_with_one_message(command, tmp_path, arguments, message):
    tzoo.save(letters("decoder"), tmp_path)
    code, output = command(tmp_path, *arguments)
    assert code == 2 and message in output


def test_a_mask_that_is_no_tensor_is_refused():
    with pytest.raises(tzoo.TzooError, match="attention_mask must be a tensor, not a list"):
        tzoo.generate(letters("decoder"), torch.tensor([[5, 6]]), attention_mask=[[1, 1]])


@pytest.mark.parametrize(
    "options", [{"seed": 0}, {}, {"num_return_sequences": 2}, {"num_beams": 2}]
)
def test_draws_do_not_depend_on_the_batch_size(options):
    model, results = letters("decoder"), []
    for size in (1, 2, 5):
        torch.manual_seed(0)
        results.append(complete(model, ["a", "a", "bc", "a", "a"], size, temperature=3, **options))
    assert results[0] == results[1] == results[2]
    assert len(set(results[0])) == len(results[0])


@given(
    st.lists(st.sampled_from([" ", ".", "'", "n", "t", "s", "re", "a"]), min_size=1).map("".join)
)
def test_a_stream_cleans_up_spaces_as_the_whole_text_does(text):
    plain = Byte().fit(lambda: [""])
    config = TokenizerConfig(clean_up_tokenization_spaces=True)
    tokenizer = Tokenizer(plain.backend, plain.roles, config=config)
    model = dictating(ids := tokenizer.encode(text), build("decoder", tokenizer))
    assert "".join(stream(model, "x", max_new_tokens=len(ids))) == tokenizer.decode(ids)


def test_unknown_tokens_are_shown_in_the_result_and_named_in_the_prompt(tmp_path):
    model = tzoo.load(f"hf:{with_tokenizer('T5ForConditionalGeneration', tmp_path)}")
    model = dictating(model.tokenizer.encode("a {cat}"), model)
    with pytest.warns(UserWarning, match="result 0 .* holds '{', '🙂'"):
        assert complete(model, ["{ a 🙂"]) == ["a <unk>cat<unk>"]


def test_an_answer_may_be_as_long_as_in_training_and_a_cut_one_is_said(command, tmp_path):
    model = letters("seq2seq")
    model.special = SpecialIds(
        *(model.tokenizer.id_of(f"[{it}]") for it in ("PAD", "START", "END"))
    )
    model.longest_target, model.generation = 25, {"suppress_tokens": [0, 1, 2, 3, 4]}
    with pytest.warns(tzoo.CutOff, match="cut off result 0"):
        assert len(complete(model, ["a"])[0]) == 50
    ids = torch.tensor([model.tokenizer.encode("a")])
    found = [answers(model, ids, None, Generation(), format)[0] for format in (1, 2)]
    assert [(len(it.text), it.cut_off) for it in found] == [(22, True), (50, True)]
    tzoo.save(model, tmp_path)
    code, output = command(tmp_path, "a", "max_new_tokens=3")
    assert code == 0 and "tzoo: the length limit cut off result 0" in output
    assert "cut off" not in command(tmp_path, "a", "suppress_tokens=[]", "forced_bos_token_id=2")[1]


def test_scoring_takes_the_models_settings_but_for_those_that_are_set():
    model = letters("seq2seq")
    ids = torch.tensor([model.tokenizer.encode("=ab")])
    plain = answers(model, ids, None, Generation())
    model.generation = {"do_sample": True, "top_k": 9, "no_repeat_ngram_size": 1, "max_length": 9}
    (own,) = answers(model, ids, None, Generation(**Generation().dump()))
    assert [own.text] == complete(model, ["=ab"], do_sample=False) != [plain[0].text]
    assert answers(model, ids, None, Generation(max_new_tokens=26).as_format_1()) == plain
    model.generation["suppress_tokens"] = [99]
    with pytest.raises(tzoo.TzooError, match="suppress_tokens: 99 is outside"):
        check(model.to("meta"), Generation())


@pytest.mark.parametrize("position", ["learned", "rotary"])
@pytest.mark.parametrize(("origin", "size"), [(None, 20), (Origin("gpt2", {}), 7)])
def test_the_command_reads_a_prompt_past_the_length_of_training(
    command, tmp_path, position, origin, size
):
    model, prompt = letters("decoder", position=position, max_length=32), ("abcdefgh" * 3)[:size]
    model.trained_length, model.origin = 8, origin
    tzoo.save(model, tmp_path)
    (expected,) = complete(model, [prompt], max_new_tokens=12)
    code, output = command(tmp_path, prompt, "max_new_tokens=12")
    assert (code, output.partition("tzoo: ")[0]) == (0, f"{prompt}{expected}\n")
    assert ("was trained on 8 at a time" in output) == (origin is None)


def test_the_command_says_when_a_prompt_is_dropped(command, tmp_path):
    model = letters("decoder", position="learned", max_length=32)
    model.trained_length = 8
    tzoo.save(model, tmp_path)
    output = command(tmp_path, "a" * 40, "max_new_tokens=1")[1]
    assert "outgrew the context of 32 tokens" in output and "allow no more" in output
    assert "trained on no longer" in command(tmp_path, "ab", "max_new_tokens=8")[1]
    assert "Raise context" in command(tmp_path, "ab", "max_new_tokens=8", "context=4")[1]
    assert "tzoo:" not in command(tmp_path, "ab", "max_new_tokens=7")[1]


def test_the_command_answers_the_rows_of_a_table(command, tmp_path):
    tzoo.save(model := letters("seq2seq"), tmp_path / "model")
    (file := tmp_path / "new.csv").write_text('id,text,other\n1,ab,"c"\n2,"cd",h\n')
    for flags, prompts in (
        ((), ["ab", "cd"]),
        (("--column", "other", "--prefix", "a="), ["a= c", "a= h"]),
    ):
        found = json.loads(command(tmp_path / "model", "--file", file, "--json", *flags)[1])
        assert [each["outputs"][0] for each in found] == complete(model, prompts)
        assert [each["input"] for each in found] == prompts
    assert complete(model, pd.read_csv(file)) == complete(model, ["ab", "cd"])
