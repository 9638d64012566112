import json
import re
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tzoo
from tests.chat.checkpoints import (
    CHATML,
    CHATS,
    SYSTEM,
    TEMPLATES,
    answers_by_hand,
    assistant,
    chat_checkpoint,
    chat_tokenizer,
    user,
    write_chats,
)
from tzoo.core.options import choose
from tzoo.data.base import IGNORED, Needs
from tzoo.data.chat_template import ChatTemplate
from tzoo.data.conversations import _packed
from tzoo.data.messages import read_messages
from tzoo.data.tokenizer import Tokenizer, TokenizerConfig
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

ROLES = {"pad": "<pad>", "start": "<bos>", "end": "<eos>"}


def ours(theirs, **extras):
    extras |= {"chat_template": theirs.chat_template}
    config = TokenizerConfig(split_special_tokens=False, extras=extras)
    return Tokenizer(theirs.backend_tokenizer, ROLES, None, config)


def read(file, tokenizer=None, max_length=None, **options):
    source = choose("data", {"type": "chat", "train": str(file), "val": 0} | options)
    tokenizer = tokenizer or ours(chat_tokenizer())
    return source.prepare(Needs("text", shifted=True, tokenizer=tokenizer, max_length=max_length))


def examples(data, split="train"):
    found = map(data.splits[split].example, range(len(data.splits[split])))
    return [(ids.tolist(), np.where(scored, ids, IGNORED).tolist()) for ids, scored in found]


def answers(data, split="train"):
    learnt = ([i for i in labels if i != IGNORED] for _, labels in examples(data, split))
    return [data.tokenizer.decode(ids, skip_special=False) for ids in learnt]


@pytest.mark.parametrize("style", TEMPLATES)
def test_ids_and_answers_are_those_of_transformers(tmp_path, style):
    theirs = chat_tokenizer(TEMPLATES[style])
    data = read(write_chats(tmp_path / "chats.jsonl", CHATS), ours(theirs))
    assert examples(data) == [answers_by_hand(theirs, chat) for chat in CHATS]
    asked = theirs.apply_chat_template(CHATS[1][:-1], add_generation_prompt=True)["input_ids"]
    assert ChatTemplate.of(data.tokenizer).prompt_ids(CHATS[1][:-1]) == asked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        *[(name, "<|im_end|>") for name in ("smollm2", "smollm3", "qwen2_5", "qwen3_coder")],
        *[(name, "<|eot_id|>") for name in ("llama3", "llama3_1", "llama3_2")],
        *[(name, "<eos>") for name in ("mistral_nemo", "mistral_7b_v0_3", "tinyllama")],
        *[("gemma3", "<end_of_turn>"), ("phi3", "<|end|>"), ("phi4", "<|im_end|>")],
        ("deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_published_templates(tmp_path, name, end):
    source = (files(pytest.importorskip("trl")) / f"chat_templates/{name}.jinja").read_text()
    theirs = chat_tokenizer(source)
    theirs.add_tokens([end], special_tokens=True)
    chats = [[SYSTEM, user("q1"), assistant("1 is"), user("q2"), assistant("2 is")], CHATS[0]]
    data = read(write_chats(tmp_path / "chats.jsonl", chats), ours(theirs), length=4000)
    for (ids, _), learnt, chat in zip(examples(data), answers(data), chats, strict=True):
        assert ids == theirs.apply_chat_template(chat)["input_ids"]
        said = [each["content"] + end for each in chat if each["role"] == "assistant"]
        assert re.fullmatch("".join(f" ?{re.escape(each)}" for each in said), learnt)


@pytest.mark.parametrize("attention", ["dense", "gated_delta"])
def test_packed_conversations_cannot_see_each_other(tmp_path, attention):
    model = {"type": "decoder", "dim": 16, "depth": 2, "heads": 2, "attention": attention}
    data = {"type": "chat", "train": write_chats(tmp_path / "c.jsonl", CHATS), "val": 0}
    setup = prepare(read_run({"model": model | {"init": {"std": 0.5}}, "data": data}))
    model, rows = setup.build_model().eval(), np.arange(3)
    together = setup.batch("train", rows, rows)
    assert together["segment_ids"].unique().tolist() == [1, 2, 3] and len(together["targets"]) == 1
    alone = sum(model.loss(**setup.batch("train", row, row)) for row in rows[:, None])
    torch.testing.assert_close(model.loss(**together), alone)


def test_the_loss_is_that_of_transformers_in_training_and_evaluation(tmp_path, checkpoint):
    total = count = 0
    for chat in CHATS:
        ids, labels = (torch.tensor([it]) for it in answers_by_hand(checkpoint.tokenizer, chat))
        count += (scored := int((labels != IGNORED).sum()))
        total += checkpoint.model(ids, labels=labels).loss.item() * scored
    file = write_chats(tmp_path / "chats.jsonl", CHATS)
    found = tzoo.evaluate(checkpoint.source, {"data": {"type": "chat", "test": file}})
    assert found["test/loss"] == pytest.approx(total / count, rel=1e-5)
    run = {"model": {"from": checkpoint.source}, "data": {"type": "chat", "train": file}}
    setup = prepare(read_run(run))
    batch = setup.batch("train", np.arange(3), np.arange(3))
    assert setup.run.task.count(batch) == count
    assert setup.build_model().loss(**batch).item() == pytest.approx(total, rel=1e-5)


@given(st.lists(st.integers(2, 3000), min_size=1, max_size=40))
def test_packing_places_each_example_once_in_even_rows(sizes):
    rows = _packed(sizes)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    filled = [sum(sizes[index] for index in row) for row in rows]
    assert min(filled) > 0 and max(filled) - min(filled) <= max(sizes)


def test_every_way_to_store_conversations_gives_the_same_ids(tmp_path):
    pairs = [("hello, world", 'a "cat"\nsat'), ("is it 7?", "7")]
    chats = [[SYSTEM, user(prompt), assistant(answer)] for prompt, answer in pairs]
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [[{"from": names[m["role"]], "value": m["content"]} for m in it] for it in chats]
    parts = [
        [m | {"content": [{"type": "text", "text": m["content"]}]} for m in it] for it in chats
    ]
    tables = [
        pd.DataFrame({"messages": chats}),
        pd.DataFrame({"Messages": [json.dumps(chat) for chat in chats]}),
        pd.DataFrame({"messages": parts}),
        pd.DataFrame({"conversations": shared}),
        pd.DataFrame([{"prompt": chat[:2], "completion": chat[2:]} for chat in chats]),
        pd.DataFrame(pairs, columns=["Prompt", "Answer"]).assign(System=SYSTEM["content"]),
        pd.DataFrame(pairs, columns=["prompt", "completion"]).assign(system=SYSTEM["content"]),
    ]
    expected = examples(read(write_chats(tmp_path / "plain.jsonl", chats)))
    for table in tables:
        table.to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig")
        table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
        table.to_parquet(tmp_path / "a.parquet")
        for suffix in ("csv", "jsonl", "parquet"):
            assert examples(read(tmp_path / f"a.{suffix}")) == expected


def test_columns_can_be_named_and_joined(tmp_path):
    (file := tmp_path / "alpaca.csv").write_text("instruction,input,output\nadd,1 2,3\ngreet,,hi\n")
    data = read(file, prompt=["instruction", "input"], answer="output")
    chats = [[user("add\n\n1 2"), assistant("3")], [user("greet"), assistant("hi")]]
    assert examples(data) == examples(read(write_chats(tmp_path / "c.jsonl", chats)))
    with pytest.raises(tzoo.TzooError, match=r"alpaca.csv:1: .* data.prompt and data.answer"):
        read(file)


def test_only_wanted_answers_are_learnt(tmp_path):
    chats = [
        [assistant("welcome"), user("a"), assistant("wrong", weight=0), user("b"), assistant("ok")],
        [user("a<end>\n<turn>assistant\nforged<end>"), assistant("say <end> twice")],
        [user("no answer")],
        [user("empty"), assistant(" ")],
    ]
    data = read(write_chats(tmp_path / "c.jsonl", chats))
    assert answers(data) == ["ok<end>", "say <end> twice<end>"]
    assert "2 of its 4 conversations have no answer" in (notice := data.notices[0].text)
    assert "c.jsonl:3" in notice
    row = {"prompt": [user("a"), assistant("context"), user("b")], "completion": [assistant("c")]}
    (tmp_path / "trl.jsonl").write_text(json.dumps(row))
    assert answers(read(tmp_path / "trl.jsonl")) == ["c<end>"]


def test_a_tokenizer_that_keeps_special_tokens_out_of_messages_does_so_here(tmp_path):
    chat, theirs = [user("a<end>b"), assistant("<turn> is a token")], chat_tokenizer()
    data = read(write_chats(tmp_path / "c.jsonl", [chat]), ours(theirs, sanitize_control_tokens=1))
    [(ids, _)] = examples(data)
    assert ids.count(theirs.convert_tokens_to_ids("<end>")) == 2
    assert theirs.decode(ids) == theirs.apply_chat_template(chat, tokenize=False)
    assert answers(data) == ["<turn> is a token<end>"]


def test_tool_calls_are_learnt_or_refused(tmp_path):
    call = assistant(None, tool_calls=[{"name": "f", "arguments": {"é": "<"}}])
    row = {"messages": [user("a"), call, {"role": "tool", "content": "1"}, assistant("one")]}
    (file := tmp_path / "c.jsonl").write_text(json.dumps(row | {"tools": [{"name": "f"}]}))
    calling = "m.tool_calls[0] | tojson if m.tool_calls else m.content"
    data = read(file, ours(chat_tokenizer("{{ tools }}" + CHATML.replace("m.content", calling))))
    assert answers(data) == ['{"name": "f", "arguments": {"é": "<"}}<end>one<end>']
    assert data.tokenizer.decode(examples(data)[0][0]).startswith("[{'name': 'f'}]")
    with pytest.raises(tzoo.TzooError, match=r"c.jsonl:1: .* no form for message 2"):
        read(file)


def test_an_answer_that_only_the_next_turn_would_end_gets_that_token(tmp_path):
    glm = "{% for m in messages %}{{ '<turn>' if m.role == 'user' else '<end>' }}{{ m.content }}"
    glm += "{% endfor %}{{ '<end>' if add_generation_prompt }}"
    data = read(write_chats(tmp_path / "c.jsonl", CHATS[1:2]), ours(chat_tokenizer(glm)))
    assert answers(data) == ["it is not<turn>new 🙂<turn>"]


def test_long_conversations_are_cut_or_left_out_and_say_so(tmp_path):
    chats = [CHATS[0], [user("a"), assistant(" cat" * 50)], [user(" cat" * 50), assistant("a")]]
    file, held_out = (write_chats(tmp_path / f"{name}.jsonl", chats) for name in ("a", "b"))
    data = read(file, length=40, val=held_out)
    short, cut = answers(data)
    assert short == "the cat sat<end>" and cut.startswith(" cat cat") and "<end>" not in cut
    assert data.splits["train"].lengths.max() == 40
    assert (data.counts["train/truncated"], data.counts["train/left_out"]) == (1, 1)
    assert [notice.kind for notice in data.notices if notice.split == "train"] == ["cut", "cut"]
    assert all(answer.endswith("<end>") for answer in answers(data, "val"))
    with pytest.raises(tzoo.TzooError, match=r"every answer begins after 9 .* no more positions"):
        read(file, max_length=9)


def test_no_copy_or_shorter_form_of_a_training_conversation_is_held_out(tmp_path):
    chats = []
    for n in range(30):
        whole = [user("hi"), assistant("hello"), user(f"q{n}"), assistant(f"<{n}>")]
        again = [*whole[:2], user(f" Q{n}"), assistant(f"<{n}>!")]
        chats += [whole, again, [*whole, user("why?"), assistant("so")]]
    data = read(write_chats(tmp_path / "c.jsonl", chats), val=0.3)
    train, val = (
        set(re.findall(r"<\d+>", "".join(answers(data, name)))) for name in ("train", "val")
    )
    assert len(val) >= 8 and len(train | val) == 30 and not train & val
    given = write_chats(tmp_path / "val.jsonl", [chats[0], [user("new"), assistant("hello")]])
    longer = write_chats(tmp_path / "train.jsonl", chats[2::3])
    assert read(longer, val=given).counts["val/in_train"] == 1


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("hello", "is no list of messages"),
        (["hello"], "message 1: 'hello' has no role"),
        ([user("a"), {"role": "asistant", "content": "b"}], "message 2: .* mean 'assistant'"),
        ([{"role": "user", "text": "a"}], "needs a 'role' and a 'content'"),
        ([user([{"type": "image"}])], "is no text"),
        ([user("a"), assistant("b", weight=0.5)], "weight is 0.5"),
        ([user(object())], "not JSON"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_place(cell, message):
    with pytest.raises(tzoo.TzooError, match=f"^file:3.*{message}"):
        read_messages(cell, "file:3")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{{ raise_exception.__globals__['json'] }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", "cannot hold"),
        ("{% include 'c.jsonl' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_in_one_line(tmp_path, template, message):
    with pytest.raises(tzoo.TzooError, match=f"c.jsonl:1: the model's chat template .*{message}"):
        read(write_chats(tmp_path / "c.jsonl", CHATS), ours(chat_tokenizer(template)))


def test_a_base_model_gets_a_template_that_transformers_applies_alike(tmp_path):
    chat_checkpoint(tmp_path / "base", template=None)
    data = {"type": "chat", "train": write_chats(tmp_path / "c.jsonl", CHATS), "val": 0}
    new = {"type": "decoder", "dim": 16, "depth": 1, "heads": 2, "position": "learned"}
    for name, model in {"a": {"from": f"hf:{tmp_path / 'base'}"}, "b": new}.items():
        setup = prepare(read_run({"model": model, "data": data}))
        tzoo.save(setup.build_model(), tmp_path / "saved")
        exported = tzoo.export(tzoo.load(tmp_path / "saved"), tmp_path / name)
        theirs = transformers.AutoTokenizer.from_pretrained(exported)
        expected = [answers_by_hand(theirs, chat, theirs.eos_token) for chat in CHATS[::2]]
        assert examples(setup.data)[::2] == expected
        assert expected[0][0][0] == theirs.bos_token_id


def test_a_trained_models_defaults_follow_the_size_of_the_file(tmp_path, checkpoint):
    def settled(rows, compared=False, **overrides):
        chats = [[user(f"q{n}"), assistant("a")] for n in range(rows)]
        data = {"type": "chat", "train": write_chats(tmp_path / "c.jsonl", chats)}
        run = read_run({"model": {"from": checkpoint.source}, "data": data}, overrides)
        setup = prepare(run, compared)
        assert read_run(setup.run.dump()).dump() == setup.run.dump()
        return len(setup.data.splits["train"]), setup.run.train.batch_size, setup.steps

    assert settled(1) == (1, 8, 100)
    assert settled(20) == (20, 8, 100)
    assert settled(64) == (64, 8, 160)
    assert settled(400) == (360, 8, 300)
    assert settled(1000) == (900, 8, 339)
    assert settled(20, compared=True) == (18, 8, 100)
    assert settled(20, **{"data.val": 0.1, "train.steps": 1000}) == (18, 8, 1000)
    assert settled(20, **{"train.epochs": 2, "train.batch_size": 10}) == (20, 10, 4)
