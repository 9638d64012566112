"""What a trained model makes of a few held-out examples."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tzoo.core.pages import as_png
from tzoo.data.base import IGNORED, Batch
from tzoo.data.captions import Captioned
from tzoo.data.chat import Chat
from tzoo.data.conversations import Conversations
from tzoo.decoding.texts import Encoded, completions
from tzoo.models.base import Model
from tzoo.tasks.token_prediction import TokenPrediction
from tzoo.training.setup import Setup

EXAMPLES = 2
CANDIDATES = 100
PROMPT_TOKENS = 24
NEW_TOKENS = 64
SHOWN_TOKENS = 128


def draw_samples(setup: Setup, prompts: list[str]) -> list[dict[str, str]]:
    """Each has an `input` or an `image`, the `output`, and what was `expected`, if anything."""
    model = setup.build_model().eval()
    if prompts:
        return [_sample(prompt, _write(model, setup, prompt)) for prompt in prompts]
    name = "val" if "val" in setup.data.splits else "test"
    count = len(setup.data.splits[name])
    rows = np.unique(np.arange(1, EXAMPLES + 1) * count // (EXAMPLES + 1))
    with torch.no_grad():
        return [_answer(model, setup, name, row) for row in rows[:, None]]


def _answer(model: Model, setup: Setup, split: str, row: np.ndarray) -> dict[str, str]:
    task, batch = setup.run.task, setup.batch(split, row, row)
    if isinstance(examples := setup.data.splits[split], Captioned):
        return _chosen_caption(model, examples, batch)
    if isinstance(examples, Conversations):
        return _first_answer(model, *examples.example(row[0]))
    record = task.records(model, batch, setup.data.splits[split], row, final=True)[0]
    if "predictions" in record:
        answers = " ".join(record["predictions"]), " ".join(record["labels"])
    elif "estimate" in record:
        answers = f"{record['estimate']:.4g}", f"{record['value']:.4g}"
    elif "hypothesis" in record:
        answers = record["hypothesis"], record["reference"]
    elif isinstance(task, TokenPrediction):
        return _predicted_tokens(model, setup, task, batch)
    else:
        answers = ", ".join(f"{key} {value}" for key, value in record.items()), ""
    if "pixel_values" in batch:
        return _sample("", *answers, image=_thumbnail(batch["pixel_values"][0]))
    assert model.tokenizer
    return _sample(model.tokenizer.decode(batch["input_ids"][0, :SHOWN_TOKENS]), *answers)


def _chosen_caption(model: Model, split: Captioned, batch: Batch) -> dict[str, str]:
    """The image's choice among its own caption and some others."""
    captions, own = split.pairing.captions, int(batch["caption_ids"])
    shown = np.unique((own + np.arange(CANDIDATES)) % len(captions))
    logits = model(**split.texts.batch(shown, split.pad), pixel_values=batch["pixel_values"])
    chosen = captions[shown[logits.argmax()]]
    return _sample("", chosen, captions[own], _thumbnail(batch["pixel_values"][0]))


def _first_answer(model: Model, ids: np.ndarray, scored: np.ndarray) -> dict[str, str]:
    assert model.tokenizer
    start = int(scored.argmax())
    end = start + int(np.append(scored[start:], False).argmin())
    prompt = Encoded("", ids[:start].tolist(), is_chat=True)
    room = (model.options.length_limit or start + NEW_TOKENS) - start + 1
    (written,) = completions(model, [prompt], max_new_tokens=min(NEW_TOKENS, room), do_sample=False)
    asked, expected = ids[:start][-SHOWN_TOKENS:], ids[start:end][:SHOWN_TOKENS]
    return _sample(model.tokenizer.decode(asked), written.text, model.tokenizer.decode(expected))


def _predicted_tokens(
    model: Model, setup: Setup, task: TokenPrediction, batch: Batch
) -> dict[str, str]:
    assert model.tokenizer
    ids, targets = batch["input_ids"][0], batch["targets"][0]
    scored = (targets != IGNORED).nonzero()[:, 0]
    if setup.options.interface == "decoder" and 2 * len(scored) > len(ids):  # running text
        prompt = model.tokenizer.decode(ids[: min(PROMPT_TOKENS, len(ids) // 2 + 1)])
        prompt = prompt.partition(" ")[2].lstrip() or prompt  # the first word may be cut
        return _sample(prompt, _write(model, setup, prompt))
    _, predicted = model.score(**task.inputs(model, batch))
    shown = scored[scored < SHOWN_TOKENS]
    writer = model.target_tokenizer or model.tokenizer
    output, expected = (
        writer.decode(x[shown], skip_special=False) for x in (predicted[0], targets)
    )
    return _sample(model.tokenizer.decode(ids[:SHOWN_TOKENS], skip_special=False), output, expected)


def _write(model: Model, setup: Setup, prompt: str) -> str:
    if setup.options.interface != "decoder":
        return completions(model, [prompt])[0].text
    # Sampled, because greedy text from a small model only repeats itself.
    chat = isinstance(setup.run.data, Chat)
    context = model.options.length_limit if chat else max(setup.data.length or 0, 2)
    options: dict[str, Any] = {"temperature": 0.7, "seed": 0, "context": context, "chat": chat}
    return completions(model, [prompt], max_new_tokens=NEW_TOKENS, **options)[0].text


def _thumbnail(pixels: Tensor) -> str:
    spread = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-6)
    image = Image.fromarray((255 * spread).byte().expand(3, -1, -1).permute(1, 2, 0).numpy())
    image.thumbnail((96, 96))
    return as_png(image)


def _sample(given: str, output: str, expected: str = "", image: str = "") -> dict[str, str]:
    return {"input": given, "output": output, "expected": expected, "image": image}
