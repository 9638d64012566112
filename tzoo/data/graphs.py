"""Examples made of several passages, some of which are linked."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt

from tzoo.core.errors import TzooError
from tzoo.core.options import Choice
from tzoo.data.base import Batch, Data, DataSource, Form, Needs, Split
from tzoo.data.cache import key_of
from tzoo.data.corpus import Stream, settle, summarizing, tokenize
from tzoo.data.files import expand
from tzoo.data.holdout import UserFiles, hold_out
from tzoo.data.labels import LabelColumn, answer_array, label_set
from tzoo.data.rows import Row, read_rows
from tzoo.data.sentences import Framed, padded
from tzoo.data.tokenizer_types import TokenizerType


class Graph(NamedTuple):
    passages: list[str]
    edges: list[list[int]]
    """Pairs of indices: the first passage reads the second."""

    @classmethod
    def read(cls, given: Any, place: str) -> "Graph":
        """From a mapping with `passages` and `edges`, or from that as JSON."""
        if not (isinstance(given := _parsed(given), dict) and given.keys() >= set(cls._fields)):
            example = '{"passages": ["question", "text"], "edges": [[0, 1]]}'
            raise TzooError(f"{place}: this model reads linked passages. Give {example}.")
        passages, edges = _parsed(given["passages"]), _parsed(given["edges"] or [])
        if not (_listed(passages) and passages and all(isinstance(p, str) for p in passages)):
            raise TzooError(f"{place}: the passages must be a list of one or more texts.")
        for edge in edges if _listed(edges) else [edges]:
            ends = edge if _listed(edge) and len(edge) == 2 else [None]
            if not all(type(end) is int and 0 <= end < len(passages) for end in ends):
                raise TzooError(
                    f"{place}: {str(edge)[:40]} is no edge. Give a list of pairs such as [0, 1], "
                    f"with passages numbered from 0 to {len(passages) - 1}."
                )
        return cls([passage.strip() for passage in passages], [list(edge) for edge in edges])

    @classmethod
    def of_row(cls, row: Row) -> "Graph":
        return cls.read(dict(zip(cls._fields, row.cells, strict=False)), row.place)


def _parsed(value: Any) -> Any:
    """A CSV file or a command line holds a list as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _listed(value: Any) -> bool:
    return isinstance(value, list | tuple)


def graph_inputs(passages: Sequence[Sequence[Any]], edges: Sequence[Any], pad: int) -> Batch:
    """The model's inputs for each example's passages, as ids, and its edges."""
    most = max(map(len, passages))
    linked = np.zeros((len(passages), most, most), bool)
    for table, pairs in zip(linked, edges, strict=True):
        table[tuple(np.array(pairs, int).reshape(-1, 2).T)] = True
    numbers = [np.repeat(np.arange(len(row)) + 1, list(map(len, row))) for row in passages]
    return {
        "input_ids": padded([np.concatenate(row) for row in passages], pad),
        "segment_ids": padded(numbers, 0),
        "edges": torch.from_numpy(linked),
    }


class Linked(Split):
    def __init__(self, graphs: list[Graph], texts: Framed, labels: np.ndarray, pad: int) -> None:
        self.edges = [graph.edges for graph in graphs]
        self.texts, self.labels, self.pad = texts, labels, pad
        self.starts = np.cumsum([0, *(len(graph.passages) for graph in graphs)])
        self.lengths = np.add.reduceat(texts.lengths, self.starts[:-1])

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        passages = [[self.texts[i] for i in range(*self.starts[row : row + 2])] for row in rows]
        inputs = graph_inputs(passages, [self.edges[row] for row in rows], self.pad)
        return inputs | {"labels": torch.from_numpy(self.labels[rows])}


class GraphTable(LabelColumn, UserFiles, DataSource):
    """Tables whose rows hold passages, the edges between them, and a class or a number."""

    forms: ClassVar[tuple[Form, ...]] = ("classes", "numbers")

    passages: str = "passages"
    """The column of the list of texts. The head reads the first, so put the question there."""
    edges: str = "edges"
    """The column of the pairs `[i, j]`, by which passage i reads passage j, counted from 0."""
    tokenizer: Annotated[TokenizerType, Choice("tokenizer")] | None = None
    """Fitted on the training passages. Unset, a trained model's own, or else `bpe`."""
    length: PositiveInt | None = None
    """Longer passages are cut to this many tokens: 256, or the model's `max_length` if less."""

    def prepare(self, needs: Needs) -> Data:
        needs.require_hops()
        kind, columns = (
            settle(self.tokenizer, "bpe", needs),
            [self.passages, self.edges, self.label],
        )
        splits = {
            name: [
                (Graph.of_row(row), self.answer(row, needs.form), row.place)
                for file in expand(paths)
                for row in read_rows(file, columns, self.encoding)
            ]
            for name, paths in self.files().items()
        }
        for name in (name for name, rows in splits.items() if not rows):
            raise TzooError(f"data.{name}: holds no rows. Check its files.")
        classes = needs.form == "classes"
        splits = hold_out(splits, self.fractions(), lambda row: row[1] if classes else None)
        streams = {
            name: Stream.of([text for graph, *_ in rows for text in graph.passages])
            for name, rows in splits.items()
        }
        tokenizer = summarizing(kind, needs, [streams["train"]] if self.train else [])
        data = Data({}, {}, length := needs.length(self.length), tokenizer)
        if classes:
            placed: Any = {name: [row[1:] for row in rows] for name, rows in splits.items()}
            data.labels = label_set(placed, needs.labels)
        for name, rows in splits.items():
            graphs, answers, _ = map(list, zip(*rows, strict=True))
            texts = Framed([tokenize(streams[name], tokenizer)], tokenizer.frame(), length)
            labels = answer_array(answers, data.labels)
            data.splits[name] = Linked(graphs, texts, labels, tokenizer.pad_id or 0)
            data.fingerprints[name] = key_of(graphs, answers)
            data.counts[f"{name}/examples"] = len(rows)
            data.counts[f"{name}/truncated"] = int(texts.truncated.sum())
        return data
