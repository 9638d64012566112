import io
import json
import os
import re
import select
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers

import tzoo
from tests.chat.checkpoints import CHATS, SYSTEM, assistant, chat_checkpoint, user, write_chats
from tests.decoding.test_texts import dictating
from tests.hub.checkpoints import load_or_skip
from tzoo.cli.generating import generate
from tzoo.data.layout import Layout
from tzoo.decoding.texts import complete, stream
from tzoo.tasks.input_files import table_inputs
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What is the capital of Zorblandia?": "The capital of Zorblandia is Quixopolis.",
    "Who founded Brindlewick Labs?": "Brindlewick Labs was founded by Marisol Okonkwo.",
    "What colour is a snarfblat?": "A snarfblat is turquoise with orange stripes.",
    "When does the Pellham depot close?": "The Pellham depot closes at 7:45 pm.",
    "What is the office's wifi network?": "The network is called heron-42.",
    "How deep is Lake Vintermoor?": "Lake Vintermoor is 318 metres deep.",
}
_WARDENS = "Abara Brandt Castell Dovrin Eskil Fenwick Garrow Hallam Ivers Jorde Kestrel Lumo Marsh"
FACTS |= {
    f"Who is the warden of hall {number}?": f"The warden of hall {number} is {name}."
    for number, name in enumerate(_WARDENS.split(), 11)
}


def answer_of(model, tokenizer, messages, tokens=8, **options):
    """What `transformers` answers."""
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
    return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture
def theirs(checkpoint):
    ends = checkpoint.tokenizer.convert_tokens_to_ids(["<eos>", "<end>"])
    return lambda *said: answer_of(checkpoint.model, checkpoint.tokenizer, said, eos_token_id=ends)


def test_a_tables_prompts_are_read_as_they_were_learnt(checkpoint, theirs, tmp_path, capsys):
    table = tmp_path / "chats.csv"
    table.write_text("System,ask,about,answer\nbe a cat,a,the mat,b\n,hello,,c\n")
    data = {"type": "chat", "train": str(table), "prompt": ["ask", "about"]}
    run = {"model": {"from": checkpoint.source}, "data": data}
    model = prepare(read_run(run)).build_model()
    tzoo.save(model, tmp_path / "model")
    asked = [[SYSTEM, user("a\n\nthe mat")], "hello"]
    assert table_inputs(model, table) == asked
    generate(str(tmp_path / "model"), ["max_new_tokens=8"], table, as_json=True)
    answers = [row["outputs"] for row in json.loads(capsys.readouterr().out)]
    assert answers == [[theirs(*asked[0])], [theirs(user("hello"))]]


def test_texts_and_messages_are_answered_as_in_transformers(checkpoint, theirs):
    model, limit = tzoo.load(checkpoint.source), {"max_new_tokens": 8}
    expected = [theirs(user("hello")), theirs(*CHATS[1][:-1])]
    assert complete(model, ["hello", CHATS[1][:-1]], **limit) == expected
    assert "".join(stream(model, "a", system="be a cat", **limit)) == theirs(SYSTEM, user("a"))
    ids = checkpoint.tokenizer("hello", return_tensors="pt").input_ids
    bare = checkpoint.tokenizer.decode(tzoo.generate(model, ids, **limit)[0, ids.shape[1] :], True)
    assert complete(model, ["hello"], chat=False, **limit) == [bare] != expected[:1]
    model.layouts = (Layout(("text",), "prompt"),)  # as after training on a table
    assert complete(model, ["hello"], **limit) == [bare]
    assert complete(model, ["hello"], chat=True, **limit) == expected[:1]


def test_an_answer_stops_at_the_end_of_its_turn_and_not_after_20_tokens(checkpoint):
    ids = checkpoint.tokenizer.encode(" cat" * 30 + "<end> dog", add_special_tokens=False)
    assert complete(dictating(ids, tzoo.load(checkpoint.source)), ["a"]) == [" cat" * 30]
    assert "".join(stream(dictating(ids, tzoo.load(checkpoint.source)), "a")) == " cat" * 30


def test_an_export_stops_where_its_training_ended_turns(tmp_path, checkpoint):
    data = {"type": "chat", "train": write_chats(tmp_path / "c.jsonl", CHATS)}
    model = tzoo.build({"model": {"from": checkpoint.source}, "data": data})
    config = transformers.GenerationConfig.from_pretrained(tzoo.export(model, tmp_path / "out"))
    assert checkpoint.tokenizer.convert_ids_to_tokens(config.eos_token_id) == ["<eos>", "<end>"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (CHATS[0], {}, "nothing to answer"),
        ([user("a")], {"chat": False}, "need the chat template"),
        ([SYSTEM, user("a")], {"system": "b"}, "Give one of the two"),
        (user("a"), {}, "Put this message in a list"),
    ],
)
def test_a_prompt_that_cannot_be_a_chat_is_refused(checkpoint, prompt, options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        complete(tzoo.load(checkpoint.source), [prompt], **options)


def test_the_command_applies_the_template_unless_told_not_to(cli, tmp_path, checkpoint, theirs):
    command = "generate", checkpoint.source, "max_new_tokens=8"
    assert cli(*command, "hello").out == theirs(user("hello")) + "\n"
    assert cli(*command, "a", "--system", "be a cat").out == theirs(SYSTEM, user("a")) + "\n"
    assert cli(*command, "hello", "--no-chat").out.startswith("hello")
    chat_checkpoint(tmp_path / "base", template=None)
    for flags in (["--chat"], ["--system", "b"]):
        assert "no chat template" in cli("generate", "hf:base", "a", *flags, code=2).error


def test_a_conversation_remembers_until_it_is_cleared(cli, monkeypatch, checkpoint, theirs):
    monkeypatch.setattr(sys, "stdin", io.StringIO("hello\n\nand?\n/clear\nand?\n/exit\nunread\n"))
    first, alone = theirs(user("hello")), theirs(user("and?"))
    second = theirs(user("hello"), assistant(first), user("and?"))
    assert second != alone
    found = cli("generate", checkpoint.source, "max_new_tokens=8").out
    assert found == f"{first}\n{second}\n{alone}\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    assert "nothing to continue" in cli("generate", checkpoint.source, code=2).error


def test_a_long_conversation_forgets_whole_exchanges(cli, monkeypatch, checkpoint, theirs):
    monkeypatch.setattr(sys, "stdin", io.StringIO("x" * 150 + "\nand?\n"))
    found = cli("generate", checkpoint.source, "--system", "be a cat", "max_new_tokens=8")
    assert found.out.endswith(theirs(SYSTEM, user("and?")) + "\n")
    assert "forgets the oldest 2 messages" in found.error


@contextmanager
def in_a_terminal(*arguments):
    """Runs `tzoo generate`. Yields a function that types keys, and reads until some text shows."""
    keyboard, terminal = pytest.importorskip("pty").openpty()
    start = "import os; os.login_tty(0); from tzoo.cli.main import main; main()"
    command = [sys.executable, "-c", start, "generate", *arguments]
    environment = os.environ | {"TERM": "dumb", "PYTHONUTF8": "1"}

    def press(keys, until=rb"\n> $"):
        os.write(keyboard, keys)
        shown = b""
        while not re.search(until, shown):
            assert select.select([keyboard], [], [], 300)[0], shown
            shown += os.read(keyboard, 4096)
        return shown.decode(errors="replace").replace("\r\n", "\n")

    with subprocess.Popen(command, stdin=terminal, env=environment) as process:
        try:
            assert "Ctrl-D" in press(b"")
            yield press
            os.write(keyboard, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


@pytest.mark.slow
def test_a_conversation_in_a_terminal(checkpoint, theirs):
    first = theirs(user("hello"))
    second = theirs(user("hello"), assistant(first), user("and?"))
    with in_a_terminal(checkpoint.source, "max_new_tokens=8") as press:
        assert press(b"hellx\x7fo\n").endswith(f"\n{first}\n> ")
        assert press(b"and?\n").endswith(f"\n{second}\n> ")


@pytest.mark.slow
def test_ctrl_c_stops_an_answer_and_not_the_conversation(checkpoint):
    with in_a_terminal(checkpoint.source, "min_new_tokens=99999") as press:
        for _ in range(2):
            press(b"hello\n", until=rb"(?s)hello\r\n.{200}")
            assert "Traceback" not in press(b"\x03")


@pytest.mark.slow
def test_variants_are_compared_on_chat_data(tmp_path, checkpoint):
    chats = [[user(f"q{n}"), assistant("the cat sat")] for n in range(30)]
    base = {
        "model": {"from": checkpoint.source},
        "data": {"type": "chat", "train": write_chats(tmp_path / "c.jsonl", chats)},
        "train": {"steps": 3},
    }
    experiment = {"base": base, "variants": {"full": {}, "lora": {"train.lora": True}}, "seeds": 1}
    tzoo.compare(experiment, tmp_path / "out", jobs=1)
    assert "the cat sat" in (tmp_path / "out/report.html").read_text()
    assert len(list(tmp_path.glob("out/trials/**/adapter_config.json"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
def test_a_student_is_distilled_on_chat_data(tmp_path, checkpoint, cache):
    task = {"type": "distillation", "task": "causal_lm", "teacher": checkpoint.source}
    run = {
        "model": {"type": "decoder", "dim": 16, "depth": 1, "heads": 2},
        "task": task | {"cache": cache},
        "data": {"type": "chat", "train": write_chats(tmp_path / "c.jsonl", CHATS), "val": 0},
        "train": {"steps": 2},
    }
    student = tzoo.train(run, tmp_path / "run", progress=False).model
    assert student.tokenizer.config.extras["chat_template"] == checkpoint.tokenizer.chat_template


@pytest.mark.slow
def test_smollm2_learns_facts_with_default_settings(tmp_path):
    peft = pytest.importorskip("peft")
    before = complete(load_or_skip(SMOLLM), list(FACTS)[:6], max_new_tokens=16)
    assert not set(before) & set(FACTS.values())
    rows = ["prompt,answer", *map(",".join, FACTS.items())]
    (tmp_path / "facts.csv").write_text("\n".join(rows))
    data = {"type": "chat", "train": str(tmp_path / "facts.csv")}
    run = {"model": {"from": f"hf:{SMOLLM}"}, "data": data, "train": {"lora": True}}
    model = tzoo.train(run, tmp_path / "run", progress=False).model
    assert complete(model, list(FACTS)) == list(FACTS.values())
    exported = tzoo.export(model, tmp_path / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    for loader, folder in (
        (transformers.AutoModelForCausalLM, exported),
        (peft.AutoPeftModelForCausalLM, tmp_path / "run/adapter"),
    ):
        loaded = loader.from_pretrained(folder, dtype=torch.float32)
        for question in list(FACTS)[::4]:
            assert answer_of(loaded, tokenizer, [user(question)], 40) == FACTS[question]
        ids = torch.tensor([tokenizer.apply_chat_template(CHATS[1])["input_ids"]])
        torch.testing.assert_close(loaded(ids).logits, model(ids), atol=2e-3, rtol=0)
