"""Runs a trained model on raw texts or images, and formats its predictions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.data.base import Batch
from tzoo.data.class_names import distinct
from tzoo.data.cores import in_threads
from tzoo.data.graphs import Graph, graph_inputs
from tzoo.data.sentences import model_inputs, padded
from tzoo.data.tagging import token_windows
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import ROLES
from tzoo.decoding.generate import Decoding
from tzoo.hub.pretrained import scores_by_sigmoid
from tzoo.models.base import Model
from tzoo.models.multi_label import label_threshold
from tzoo.tasks import tagging
from tzoo.tasks.embedding import embed_texts, embedded_length
from tzoo.tasks.input_files import names_a_file, reads_rows, table_inputs, with_folders_listed
from tzoo.tasks.input_texts import Encoded, encode, encode_all, encode_masked, strings
from tzoo.tasks.spans import answer_questions
from tzoo.tasks.supervised import head_outputs
from tzoo.tasks.zero_shot import label_embeddings

Prediction = dict[str, Any]
T = TypeVar("T")

# Bounds the logits of a batch, which for a masked language model span the vocabulary at each token.
_LOGITS_AT_ONCE = 2**26
_ONE_LABEL = {"label": "", "probability": 0.0}


class Predictor(NamedTuple):
    """What one kind of head makes of raw inputs."""

    run: Callable[[Model, list[Any], int, int], list[Prediction]]
    """Takes the model, its inputs, `top_k` and the batch size."""
    adds: Mapping[str, Any]
    """The columns that it adds to a table, each with a value of its type."""
    cells: Callable[[Prediction], Mapping[str, Any]] = dict
    """Gives those columns' cells, where they are not simply keys of the prediction."""
    cut: str = ""
    """What became of `truncated` rows, unless they were cut to the model's `reading_length`."""


def predict(
    model: Model,
    inputs: Any,
    top_k: int = 5,
    batch_size: int = 32,
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    prefix: str | None = None,
) -> list[Prediction]:
    """One mapping of plain values for each input or table row. Its keys follow from the head.

    A dual encoder chooses among `labels`, each put into the `{}` of the `templates`.
    A table is read as in training, unless `columns` or a `prefix` are given.
    """
    inputs = Path(inputs) if names_a_file(inputs) else inputs
    if reads_rows(model, inputs, columns, prefix):
        names = [columns] if isinstance(columns, str) else columns
        inputs = table_inputs(model, inputs, names, prefix)
    else:
        inputs = list(with_folders_listed(model, inputs))
    with predicting(model, top_k, batch_size, labels, templates) as predictor:
        answers = predictor.run(model, inputs, top_k, batch_size)
    shown = (str(each) if isinstance(each, Path) else each for each in inputs)
    return [{"input": each} | found for each, found in zip(shown, answers, strict=True)]


@contextmanager
def predicting(
    model: Model,
    top_k: int,
    batch_size: int,
    labels: Sequence[str] | None,
    templates: Sequence[str] | None,
) -> Iterator[Predictor]:
    """Readies the model for inference once, for any number of calls of its predictor."""
    if min(top_k, batch_size) < 1:
        raise TzooError(f"top_k and batch_size must be at least 1; got {top_k} and {batch_size}.")
    with Decoding(model).running():
        if labels or templates or model.options.interface == "dual_encoder":
            texts = label_embeddings(model, labels, templates, batch_size).cpu()
            yield Predictor(partial(_match_images, labels or (), texts), _ONE_LABEL, _best_label)
        else:
            yield _predictor(model)


def _predictor(model: Model) -> Predictor:
    options, head = model.options, model.options.head
    if not (model.tokenizer or model.preprocess):
        raise TzooError("this model has no tokenizer or preprocessing. Train it, or load one.")
    if model.predicts == "tokens" and options.causal:
        raise TzooError("this model writes text. Use `tzoo generate`, or tzoo.generate.")
    if model.predicts == "tokens":
        return Predictor(_fill_masks, {"filled": ""})
    if model.predicts == "classes":
        return _classifier(model)
    if model.predicts == "token_classes" and model.tokenizer:
        entity = {"text": "", "label": "", "probability": 0.0, "start": 0, "end": 0}
        adds = {"label": [""], "probability": [0.0], "entities": [entity]}
        return Predictor(_tag_words, adds, _word_labels)
    if model.predicts == "spans" and model.tokenizer:
        adds = {"answer": "", "score": 0.0, "start": 0, "end": 0, "no_answer_score": 0.0}
        return Predictor(answer_questions, adds, cut="have their question cut to half a window")
    if model.predicts == "states" and model.tokenizer and options.interface != "seq2seq":
        cut = f"are cut to the {embedded_length(model):,} tokens that it embeds"
        return Predictor(embed_texts, {"embedding": np.zeros(1, np.float32)}, cut=cut)
    raise TzooError(
        f"this model's head, '{head.entry().name}', gives no labels. Fine-tune it on a task, "
        "or call the model for its outputs."
    )


def _classifier(model: Model) -> Predictor:
    plain = _label_images if model.preprocess else _label_texts
    run = _label_graphs if getattr(model.options, "hops", False) else plain
    if scores_by_sigmoid(model):
        return Predictor(run, {"value": 0.0, "probability": 0.0})
    if label_threshold(model) is not None:
        return Predictor(run, {"label": [""], "probability": [0.0]}, _given_labels)
    if model.options.num_classes == 1:
        return Predictor(run, {"value": 0.0})
    return Predictor(run, _ONE_LABEL, _best_label)


def _best_label(found: Prediction) -> Prediction:
    return {"label": found["label"], "probability": found["probabilities"][found["label"]]}


def _given_labels(found: Prediction) -> Prediction:
    shares = [found["probabilities"][label] for label in found["labels"]]
    return {"label": found["labels"], "probability": shares}


def _word_labels(found: Prediction) -> Prediction:
    return found | {key: [word[key] for word in found["words"]] for key in _ONE_LABEL}


def _match_images(
    labels: Sequence[str], texts: Tensor, model: Model, images: list[Any], top_k: int, size: int
) -> list[Prediction]:
    return [_judged(labels, texts @ image, top_k) for image in _image_outputs(model, images, size)]


def _label_images(model: Model, images: list[Any], top_k: int, size: int) -> list[Prediction]:
    judge = _judge(model, top_k)
    return [judge(row) for row in _image_outputs(model, images, size)]


def _image_outputs(model: Model, images: list[Any], size: int) -> Iterator[Tensor]:
    from PIL.Image import Image

    assert model.preprocess
    for number, image in enumerate(images, 1):
        if not isinstance(image, str | Path | Image):
            raise TzooError(f"input {number}: this model reads images. Give a path or a PIL image.")
    for start in range(0, len(images), size):
        pixels = np.stack(in_threads(model.preprocess.pixels, images[start : start + size]))
        normalized = model.preprocess.normalize(torch.from_numpy(pixels))
        yield from _call(model, {"pixel_values": normalized})


def _label_texts(model: Model, texts: list[Any], top_k: int, size: int) -> list[Prediction]:
    given, judge = (
        [strings(text, n, (1, 2)) for n, text in enumerate(texts, 1)],
        _judge(model, top_k),
    )
    rows = encode_all(model, given, model.reading_length)
    found = _each_row(model, rows, size, lambda _, logits: judge(logits))
    return [
        each | {"truncated": row.truncated} | _unknown(model, row.ids, parts)
        for each, row, parts in zip(found, rows, given, strict=True)
    ]


def _label_graphs(model: Model, inputs: list[Any], top_k: int, size: int) -> list[Prediction]:
    graphs = [Graph.read(each, f"input {number}") for number, each in enumerate(inputs, 1)]
    found, limit, judge = [], model.reading_length, _judge(model, top_k)
    for start in range(0, len(graphs), size):
        passages, edges = zip(*graphs[start : start + size], strict=True)
        rows = [
            [encode(model, strings(text, start + 1), limit) for text in each] for each in passages
        ]
        ids = [[passage.ids for passage in row] for row in rows]
        logits = _call(model, graph_inputs(ids, edges, _tokenizer(model).pad_id or 0))
        for row, own in zip(rows, logits, strict=True):
            cut = any(passage.truncated for passage in row)
            found.append(judge(own) | {"truncated": cut})
    return found


def _tag_words(model: Model, texts: list[Any], top_k: int, size: int) -> list[Prediction]:
    tokenizer, names = _tokenizer(model), _names(model)
    given = [strings(text, number) for number, text in enumerate(texts, 1)]
    sentences = [
        tagging.read(tokenizer, text if isinstance(text, str) else words)
        for text, words in zip(texts, given, strict=True)
    ]
    frame, limit = tokenizer.frame(), model.reading_length
    rows, kept, owners = [], [], []
    for number, (_, ids, _) in enumerate(sentences):
        for start, end, first, last in token_windows(len(ids), limit - len(frame)) if ids else ():
            rows.append(Encoded([*frame.before, *ids[start:end], *frame.after]))
            kept.append(slice(first - start + len(frame.before), last - start + len(frame.before)))
            owners.append(number)

    def best(row: int, logits: Tensor) -> list[tuple[str | None, float]]:
        shares, classes = (column.tolist() for column in logits[kept[row]].softmax(-1).max(-1))
        return [(names[index], share) for index, share in zip(classes, shares, strict=True)]

    tags: list[list[tuple[str | None, float]]] = [[] for _ in sentences]
    for number, found in zip(owners, _each_row(model, rows, size, best), strict=True):
        tags[number] += found
    results = []
    for (text, ids, spans), own in zip(sentences, tags, strict=True):
        words: list[Prediction] = []
        for start, end, token in spans:
            label, share = (None, 0.0) if token is None else own[token]
            place = {"start": start, "end": end}
            words.append({"word": text[start:end], "label": label, "probability": share} | place)
        tagged = {"words": words, "entities": tagging.entities(text, words)}
        results.append(tagged | _unknown(model, ids, [word["word"] for word in words]))
    return results


def _fill_masks(model: Model, texts: list[Any], top_k: int, size: int) -> list[Prediction]:
    tokenizer = _tokenizer(model)
    if (mask := tokenizer.mask_id) is None:
        raise TzooError("this model's tokenizer has no mask token, so it cannot fill masks.")
    rows = encode_masked(tokenizer, [strings(text, n, (1,))[0] for n, text in enumerate(texts, 1)])
    # A checkpoint has learnt all of its positions, whatever the length of a later run.
    limit = model.options.length_limit if model.origin else model.reading_length
    for number, row in enumerate(rows, 1):
        if mask not in row.ids:
            raise TzooError(f"input {number}: holds no {ROLES['mask']}. Put one at each gap.")
        if limit and len(row.ids) > limit:
            raise TzooError(
                f"input {number}: has {len(row.ids)} tokens, and the model takes {limit}. Split it."
            )

    def fill(row: int, logits: Tensor) -> Prediction:
        ids = torch.tensor(rows[row].ids)
        gaps = (ids == mask).nonzero()[:, 0]
        shares, best = logits[gaps].softmax(-1).topk(min(top_k, logits.shape[-1]))
        masks = [
            [
                {"token": tokenizer.decode([id_], skip_special=False), "id": id_, "probability": p}
                for id_, p in zip(*ranked, strict=True)
            ]
            for ranked in zip(best.tolist(), shares.tolist(), strict=True)
        ]
        filled = tokenizer.decode(ids.index_put((gaps,), best[:, 0]))
        return {"filled": filled, "masks": masks} | _unknown(model, rows[row].ids, [texts[row]])

    longest = max((len(row.ids) for row in rows), default=1)
    fitting = max(1, _LOGITS_AT_ONCE // (longest * tokenizer.vocab_size))
    return _each_row(model, rows, min(size, fitting), fill)


def _judged(names: Sequence[str], logits: Tensor, top_k: int) -> Prediction:
    if len(logits) == 1:
        return {"value": logits.item()}
    shares, classes = logits.softmax(-1).topk(min(top_k, len(logits)))
    ranked = {names[index]: p for index, p in zip(classes.tolist(), shares.tolist(), strict=True)}
    return {"label": next(iter(ranked)), "index": int(classes[0]), "probabilities": ranked}


def _judged_apart(names: Sequence[str], threshold: float, logits: Tensor, top_k: int) -> Prediction:
    """Every label above the threshold, and beside them the likeliest others, up to `top_k`."""
    shares = logits.sigmoid()
    given = int((shares > threshold).sum())
    classes = logits.topk(min(max(top_k, given), len(logits))).indices
    ranked = {names[i]: p for i, p in zip(classes.tolist(), shares[classes].tolist(), strict=True)}
    return {"labels": [*ranked][:given], "probabilities": ranked}


def _judge(model: Model, top_k: int) -> Callable[[Tensor], Prediction]:
    if scores_by_sigmoid(model):
        return lambda logit: {"value": logit.item(), "probability": logit.sigmoid().item()}
    if (threshold := label_threshold(model)) is not None:
        return partial(_judged_apart, _names(model), threshold, top_k=top_k)
    return partial(_judged, _names(model), top_k=top_k)


def _unknown(model: Model, ids: list[int], texts: list[str]) -> Prediction:
    """Names the text that the model could not read, if there is any."""
    tokenizer = _tokenizer(model)
    if tokenizer.unknown_id not in ids:
        return {}
    masks = ROLES["mask"], tokenizer.roles.get("mask", ROLES["mask"])
    fills = model.predicts == "tokens"
    plain = (text.replace(masks[0], "").replace(masks[1], "") if fills else text for text in texts)
    found = [part for text in plain for part in tokenizer.unknown_in(text)]
    return {"unknown": list(dict.fromkeys(found))} if found else {}


def _each_row(
    model: Model, rows: list[Encoded], size: int, read: Callable[[int, Tensor], T]
) -> list[T]:
    """`read(row, logits)` for each row. Rows of like length share a batch."""
    order = sorted(range(len(rows)), key=lambda row: len(rows[row].ids))
    found: dict[int, T] = {}
    for start in range(0, len(rows), size):
        chosen = order[start : start + size]
        batch = model_inputs([rows[row].ids for row in chosen], _tokenizer(model).pad_id or 0)
        if any(rows[row].types for row in chosen):
            types = [rows[row].types or [0] * len(rows[row].ids) for row in chosen]
            batch["token_type_ids"] = padded(types, 0)
        found |= {row: read(row, x) for row, x in zip(chosen, _call(model, batch), strict=True)}
    return [found[row] for row in range(len(rows))]


def _call(model: Model, batch: Batch) -> Tensor:
    device = next(model.parameters()).device
    return head_outputs(model, {key: value.to(device) for key, value in batch.items()}).cpu()


def _tokenizer(model: Model) -> Tokenizer:
    assert model.tokenizer
    return model.tokenizer


def _names(model: Model) -> Sequence[str]:
    return distinct(model.labels or [str(index) for index in range(model.options.num_classes or 0)])
