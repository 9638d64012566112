"""The same awkward texts through `transformers`, through tzoo, and through tzoo's export."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import tzoo
from tests.hub.checkpoints import load_or_skip, with_tokenizer
from tzoo.decoding.texts import complete, stream
from tzoo.hub.tokenizer_export import standalone

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AWKWARD = [
    'She left the capital (Paris) to join "Microsoft" in New York, and it isn\'t big.',
    "  the  cat\tsat\n\nin   2019 \u00a0and  42 ",
    "a dog 🙂👍🏽 ran",
    "未来 is 人工智能的未来",
    "Cafe\u0301 São Zoë ﬁn\u200b ǅ",
]
LONG = "hello world , the cat sat in paris . " * 90 + "a dog ran to new york"
TAGS = {0: "O", 1: "B-LOC", 2: "I-LOC", 3: "B-PER"}
TINY = {
    "BertForSequenceClassification": {"tokenizer": {"truncation_side": "left", "added": ["[E1]"]}},
    "BertForTokenClassification": {"id2label": TAGS, "max_position_embeddings": 90},
    "DistilBertForSequenceClassification": {"id2label": {0: "score"}},
    "AlbertForMaskedLM": {"max_position_embeddings": 90},
    "RobertaForMaskedLM": {"max_position_embeddings": 90},
    "XLMRobertaForSequenceClassification": {},
    "LongformerForSequenceClassification": {},
    "GPT2LMHeadModel": {"max_position_embeddings": 120},
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {},
    "T5ForConditionalGeneration": {},
    "Qwen2ForCausalLM": {},
    "Qwen3ForSequenceClassification": {"pad_token_id": 2},
    "Gemma3ForCausalLM": {},
    "Olmo2ForCausalLM": {},
    "GPTNeoXForCausalLM": {"max_position_embeddings": 120},
    "Mamba2ForCausalLM": {},
    "ModernBertForMaskedLM": {},
    "BartForConditionalGeneration": {},
    "BartForSequenceClassification": {},
}
PUBLISHED = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "dslim/bert-base-NER",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
    "EleutherAI/pythia-70m",
    "answerdotai/ModernBERT-base",
]


@pytest.mark.parametrize(
    "name", [*TINY, *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED)]
)
@torch.no_grad()
@pytest.mark.recent_transformers
def test_a_checkpoint_and_its_export_behave_as_in_transformers(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in TINY:
        settings = TINY[name]
        limit = {"model_max_length": 31} if "Sequence" in name else {}
        tokenizer = settings.get("tokenizer", {}) | limit
        name = with_tokenizer(name, tmp_path / "in", **settings | {"tokenizer": tokenizer})
    ours = load_or_skip(name)
    tzoo.save(ours, "saved")
    ours = tzoo.load("saved")
    tzoo.export(ours, "exported")
    head = ours.options.head.entry().name
    compare = {"classifier": labels, "token_classifier": entities}.get(head)
    compare = compare or (writing if ours.options.causal else masks)
    for source in (name, "exported"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        named = transformers.AutoConfig.from_pretrained(source).architectures[0]
        theirs = getattr(transformers, named).from_pretrained(source, dtype=torch.float32)
        tokens(ours.tokenizer, tokenizer)
        compare(ours, theirs, tokenizer, f"hf:{source}")
    for weights in tmp_path.glob("*/model.safetensors"):
        weights.unlink()


def special_texts(tokenizer, without=()):
    special = [token.content for token in tokenizer.added_tokens_decoder.values()]
    chosen = [it for it in dict.fromkeys([*special[:5], *special[-2:]]) if it not in without]
    return [f"the {it} cat{it}sat {it}" for it in chosen]


def tokens(ours, theirs):
    texts = [*AWKWARD, "", " ", LONG, *special_texts(theirs)]
    for text in texts:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids, text
        assert ours.encode_many([text])[0].tolist() == theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, AWKWARD[1]) == theirs(text, AWKWARD[1]).input_ids, text
        for skip in (True, False):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip), text


def labels(ours, theirs, tokenizer, source):
    pipeline = transformers.pipeline("text-classification", theirs, tokenizer=tokenizer)
    # RoBERTa gives no position to a padding token, even where the text spells it.
    texts = [*AWKWARD, LONG, *special_texts(tokenizer, [tokenizer.pad_token])]
    texts += [""] * bool(ours.tokenizer.frame())  # `transformers` takes no row without a token
    pairs = [tuple(AWKWARD[:2]), (LONG, "a cat"), ("a cat", LONG), (LONG, LONG + " and a cat")]
    found = tzoo.predict(ours, [*texts, *pairs])
    given = [*texts, *({"text": a, "text_pair": b} for a, b in pairs)]
    expected = [pipeline([each], top_k=None, truncation=True)[0] for each in given]
    for result, scores in zip(found, expected, strict=True):
        shares = result.get("probabilities") or {scores[0]["label"]: result["probability"]}
        assert shares == pytest.approx({it["label"]: it["score"] for it in scores}, abs=1e-4)
    assert found[texts.index(LONG)]["truncated"]

    alone = tokenizers.Tokenizer.from_str(standalone(ours, ours.tokenizer))
    for batch, columns in ((texts, [texts]), (pairs, map(list, zip(*pairs, strict=True)))):
        wanted = tokenizer(*columns, truncation=True, padding=True).input_ids
        assert [each.ids for each in alone.encode_batch(batch)] == wanted

    if ours.labels:
        # A table's cells are stripped, and one of them may not be empty.
        texts = [text.strip() for text in texts if text]
        best = [pipeline(text, truncation=True)[0] for text in texts]
        rows = [{"text": text, "label": it["label"]} for text, it in zip(texts, best, strict=True)]
        scores = tzoo.evaluate(source, {"data.test": table(rows)})
        loss = -torch.tensor([it["score"] for it in best]).log().mean().item()
        assert scores["test/accuracy"] == 1
        assert scores["test/loss"] == pytest.approx(loss, abs=1e-4)


def entities(ours, theirs, tokenizer, source):
    pipeline = transformers.pipeline(
        "ner", theirs, tokenizer=tokenizer, aggregation_strategy="first"
    )
    # The pipeline takes a piece whose accents were dropped for the rest of the word before it.
    texts = [*AWKWARD[:4], "Angela Merkel's [SEP] Berlin-based team"]
    for text, result in zip(texts, tzoo.predict(ours, texts), strict=True):
        found, expected = result["entities"], pipeline(text)
        places = [(it["label"], it["start"], it["end"]) for it in found]
        assert places == [(it["entity_group"], it["start"], it["end"]) for it in expected], text
        shares = [it["probability"] for it in found]
        assert shares == pytest.approx([it["score"] for it in expected], abs=1e-4)
    empty, long = tzoo.predict(ours, ["", LONG])
    assert empty["entities"] == [] and [it["word"] for it in long["words"]] == LONG.split()


def masks(ours, theirs, tokenizer, source):
    pipeline = transformers.pipeline("fill-mask", theirs, tokenizer=tokenizer, top_k=3)
    mask = tokenizer.mask_token
    texts = [*AWKWARD[1:], f"a{tokenizer.sep_token} cat", ""]
    texts = [f"{text} {mask}." for text in texts] + [f"the{mask}sat"]
    for text, result in zip(texts, tzoo.predict(ours, texts, top_k=3), strict=True):
        shares = {it["id"]: it["probability"] for it in result["masks"][0]}
        expected = pipeline(text)
        assert shares == pytest.approx({it["token"]: it["score"] for it in expected}, abs=1e-4)


def writing(ours, theirs, tokenizer, source):
    answers = theirs.config.is_encoder_decoder
    texts, length = [*AWKWARD, *special_texts(tokenizer)[-2:]], {"max_new_tokens": 6}
    texts = [f"translate English to German: {text}" if answers else text for text in texts]
    hidden = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    hidden -= {ours.tokenizer.unknown_id}
    written, expected = complete(ours, texts, **length), []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
        output = theirs.generate(**inputs, **length)[0].tolist()
        assert tzoo.generate(ours, inputs.input_ids, **length)[0].tolist() == output
        lead = [] if answers else inputs.input_ids[0].tolist()
        whole, before = (
            tokenizer.decode([i for i in it if i not in hidden]) for it in (output, lead)
        )
        # Random bytes after a prompt's own can spoil its last character.
        expected.append(whole.removeprefix(before) if whole.startswith(before) else None)
    assert [text for text, it in zip(written, expected, strict=True) if it is not None] == [
        it for it in expected if it is not None
    ]
    for text, whole in [it for it in zip(texts, written, strict=True) if "\ufffd" not in it[1]][:2]:
        assert "".join(stream(ours, text, **length)) == whole

    if answers:
        pairs = zip(texts, expected, strict=True)
        rows = [{"text": a, "label": b} for a, b in pairs if a == a.strip() and b.strip()]
        ask = {"task": {"type": "seq2seq", "metrics": ["exact_match"], "generation": length}}
        assert tzoo.evaluate(source, ask | {"data.test": table(rows)})["test/exact_match"] == 1
    else:
        text = "".join(texts[1:3] + texts[-1:])
        Path("test.txt").write_text(text, "utf-8")
        ids = tokenizer(text, return_tensors="pt").input_ids
        loss = tzoo.evaluate(source, {"data.test": "test.txt"})["test/loss"]
        assert loss == pytest.approx(theirs(ids, labels=ids).loss.item(), rel=1e-4)


def table(rows):
    Path("test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "test.jsonl"
