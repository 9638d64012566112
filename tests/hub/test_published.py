"""Real checkpoints, downloaded by name. The slow tests skip any that cannot be had."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

import tzoo
from tests.hub.checkpoints import assert_agree, assert_close, assert_gradients_agree, load_or_skip
from tzoo.data.sentences import model_inputs
from tzoo.decoding.texts import complete, stream
from tzoo.hub import checkpoint

TEXTS = ["Angela Merkel didn't visit São Paulo in 2019, did she?", "A fine film 🙂 未来"]
CHINESE = "人工智能的未来发展"
SEARCH = {"max_length": 100, "num_beams": 5, "no_repeat_ngram_size": 2, "early_stopping": True}
SMALL = "sentence-transformers/all-MiniLM-L6-v2"
SLOW = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
    "allenai/longformer-base-4096",
    "answerdotai/ModernBERT-base",
    "EleutherAI/pythia-70m",
]
REPORTS = [
    "The harbour council voted on Tuesday to reopen the old lighthouse at Grey Point, which has "
    "been dark since a storm cracked its lantern eleven years ago. Repairs will cost about two "
    "million pounds and take eighteen months. Fishermen had asked for the light to return after "
    "three boats ran aground on the reef last winter. Opponents said that satellite navigation has "
    "made it needless, and that the money should go to the school, whose roof leaks. The last "
    "keeper's daughter, now 74, said she hopes to climb the tower on the night it is lit again.",
    "A bakery in Lyon has won the national prize for bread for the third year running. Its owner, "
    "who left a career in banking at forty, credits a slow rise and flour from a single farm.",
]


def both(name):
    ours = load_or_skip(name)
    named = transformers.AutoConfig.from_pretrained(name).architectures[0]
    return ours, getattr(transformers, named).from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def assert_tokens_and_rows_agree(name, ours, theirs):
    rows = [ours.tokenizer.encode(text) for text in TEXTS]
    assert rows == transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
    target = {"decoder_input_ids": torch.tensor([[0, 37, 5]])} if "t5" in name else {}
    batch = ours(**model_inputs(rows, 0), **{key: ids.expand(2, -1) for key, ids in target.items()})
    for output, row in zip(batch, rows, strict=True):
        expected = theirs(torch.tensor([row]), **target)[0][0]
        assert_close(output[: len(expected)], expected)


def hub_is_unreachable(error):
    """A hub that refuses a request or lacks the model has been reached."""
    cause = error.__context__
    if type(cause).__name__ == "ProxyError":  # its HTTP client differs by the hub's version
        return True
    if not isinstance(cause, LocalEntryNotFoundError):
        return False
    answer = getattr(cause.__cause__, "response", None)
    return answer is None or answer.status_code >= 500


def test_a_small_checkpoint_agrees_wherever_the_hub_can_be_reached():
    try:
        ours = tzoo.load(f"hf:{SMALL}")
    except tzoo.TzooError as error:
        if not hub_is_unreachable(error):
            raise
        pytest.skip(f"needs {SMALL}, and the Hugging Face hub cannot be reached")
    assert_tokens_and_rows_agree(SMALL, ours, transformers.AutoModel.from_pretrained(SMALL))


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_tokens_and_each_padded_row_agree(name):
    assert_tokens_and_rows_agree(name, *both(name))


@pytest.mark.slow
def test_vit_agrees_from_image_to_label():
    ours, theirs = both(name := "google/vit-base-patch16-224")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="uint8"))
    inputs = transformers.ViTImageProcessorPil.from_pretrained(name)(image, return_tensors="pt")
    torch.testing.assert_close(ours.preprocess(image), inputs.pixel_values[0])
    assert_agree(ours, theirs, dict(inputs))
    assert ours.labels == tuple(theirs.config.id2label[index] for index in range(1000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("openai-community/gpt2", CHINESE),
        ("openai-community/gpt2", "The lighthouse keeper"),
        ("EleutherAI/pythia-70m", "The lighthouse keeper"),
        ("google-t5/t5-small", CHINESE),
        ("google-t5/t5-small", "translate English to German: The house is small but very old."),
        ("google/flan-t5-small", "Write a sentence about a lighthouse."),
    ],
)
def test_greedy_and_beam_search_write_the_same_tokens(name, text):
    ours, theirs = both(name)
    ids = torch.tensor([ours.tokenizer.encode(text)])
    for options in ({"max_new_tokens": 40}, SEARCH):
        assert (
            tzoo.generate(ours, ids, **options).tolist() == theirs.generate(ids, **options).tolist()
        )
    pieces = list(stream(ours, text, max_new_tokens=30))
    assert ["".join(pieces)] == complete(ours, [text], max_new_tokens=30)
    assert "\ufffd" not in "".join(pieces[:-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        # In float32, these two are so ill-conditioned that rounding alone reaches the tolerance:
        # Pythia's gradients in `transformers` differ by 2% from its own in float64.
        ("answerdotai/ModernBERT-base", torch.float64),
        ("EleutherAI/pythia-70m", torch.float64),
        ("facebook/dinov2-small", torch.float32),
        ("facebook/bart-large-cnn", torch.float32),
    ],
)
def test_outputs_and_gradients_agree(name, dtype, tmp_path):
    ours, theirs = both(name)
    if ours.options.images:  # neither the size of its table nor that of its processor
        inputs = {"pixel_values": torch.randn(1, 3, 98, 154)}
    else:  # longer than ModernBERT's window
        inputs = {"input_ids": torch.tensor([ours.tokenizer.encode(" ".join(REPORTS))])}
    if len(ours.options.stacks) > 1:
        inputs["decoder_input_ids"] = inputs["input_ids"].roll(1)[:, :23]
    assert_agree(ours, theirs, inputs)
    assert_gradients_agree(ours.to(dtype), theirs.to(dtype), inputs, tmp_path)


@pytest.mark.slow
def test_dinov2_agrees_from_the_image_and_after_export(tmp_path):
    ours, theirs = both(name := "facebook/dinov2-small")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="uint8"))
    inputs = transformers.BitImageProcessorPil.from_pretrained(name)(image, return_tensors="pt")
    torch.testing.assert_close(ours.preprocess(image), inputs.pixel_values[0])
    assert_agree(ours, theirs, dict(inputs))
    tzoo.export(ours, tmp_path)
    assert_agree(ours, transformers.AutoModel.from_pretrained(tmp_path), dict(inputs))


@pytest.mark.slow
def test_bart_writes_the_same_summaries_under_its_own_settings():
    ours, theirs = both(name := "facebook/bart-large-cnn")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(REPORTS, padding=True, return_tensors="pt")
    expected = theirs.generate(**batch)
    found = tzoo.generate(ours, batch.input_ids, attention_mask=batch.attention_mask)
    assert found.tolist() == expected.tolist() and found.shape[1] > 56
    assert [ours.tokenizer.encode(it) for it in REPORTS] == tokenizer(REPORTS).input_ids


@pytest.mark.slow
def test_the_two_cranes_of_imagenet_keep_their_own_probabilities():
    ours, theirs = both(name := "google/vit-base-patch16-224")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="uint8"))
    for model in (ours.head.output, theirs.classifier):
        model.bias.data[134] += 20
    processor = transformers.ViTImageProcessorPil.from_pretrained(name)
    pipeline = transformers.pipeline("image-classification", theirs, image_processor=processor)
    (found,), expected = tzoo.predict(ours, [image], top_k=1000), pipeline(image, top_k=1000)
    assert (found["label"], found["index"], expected[0]["label"]) == ("crane (134)", 134, "crane")
    shares = [each["score"] for each in expected]
    assert list(found["probabilities"].values()) == pytest.approx(shares, abs=1e-5)


@pytest.mark.slow
def test_downloading_leaves_the_librarys_progress_bars_as_they_were():
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

    with disable_progress_bars("mine"):
        checkpoint._download.cache_clear()
        both(SMALL)
        assert are_progress_bars_disabled("mine")
