"""Examples made of several passages, some of which are linked."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch

from tzoo.core.errors import TzooError
from tzoo.core.options import Choice
from tzoo.data.base import Batch, Data, DataSource, Form, Length, Needs, Split
from tzoo.data.cache import key_of
from tzoo.data.corpus import Stream, settle, tokenize, tokenizer_with_cls
from tzoo.data.hashes import Hashes
from tzoo.data.holdout import UserFiles, files_by_split
from tzoo.data.label_column import LabelColumn
from tzoo.data.labels import answer_array, label_set
from tzoo.data.layout import Layout
from tzoo.data.pool import Pool
from tzoo.data.rows import Row
from tzoo.data.sentences import EncodedTexts, padded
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


class _Example(NamedTuple):
    graph: Graph
    answer: Any
    place: str
    hashes: Hashes


class GraphSplit(Split):
    def __init__(
        self, graphs: list[Graph], texts: EncodedTexts, labels: np.ndarray, pad: int
    ) -> None:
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
    length: Length | None = None
    """Longer passages are cut to this many tokens. Unset, they are read whole if the model can."""

    def prepare(self, needs: Needs) -> Data:
        needs.require_hops()
        self.refuse_unread(needs)
        kind, pool = settle(self.tokenizer, "bpe", needs), self._pool(needs).drawn(needs)
        streams = {
            name: Stream.of([text for row in rows for text in row.graph.passages])
            for name, rows in pool.splits.items()
        }
        data = Data.within({}, {}, needs, self.length)
        tokenizer = tokenizer_with_cls(kind, needs, [streams["train"]] if self.train else [])
        data.tokenizer = tokenizer
        if needs.form == "classes":
            placed = {n: [(r.answer, r.place) for r in rows] for n, rows in pool.splits.items()}
            data.labels = label_set(placed, needs.labels)
        for name, rows in pool.splits.items():
            graphs, answers = [row.graph for row in rows], [row.answer for row in rows]
            corpus = tokenize(streams[name], tokenizer)
            texts = EncodedTexts([corpus], tokenizer.frame(), self.length, needs)
            labels = answer_array(answers, data.labels)
            data.splits[name] = GraphSplit(graphs, texts, labels, tokenizer.pad_id or 0)
            data.fingerprints[name] = key_of(graphs, answers)
            data.count(name, examples=len(rows))
            texts.record(data, name, "passages")
        pool.record(data, needs)
        return data

    def _pool(self, needs: Needs) -> Pool[_Example]:
        files, columns = files_by_split(self.files(), needs), (self.passages, self.edges)
        self.refuse_unread_for(files, needs)
        rows, notices = self.labelled_rows(files, [*columns, self.label], needs)
        for name in (name for name, each in rows.items() if not each):
            raise TzooError(f"data.{name}: holds no rows. Check its files.")
        splits = {name: [self._example(row, needs) for row in each] for name, each in rows.items()}
        layout = Layout(columns, "graph", self.header, self.encoding)
        return Pool(splits, self.fractions(), "rows", (layout,), tuple(notices))

    def _example(self, row: Row, needs: Needs) -> _Example:
        graph = Graph.of_row(row)
        # The same passages under other links are another input.
        hashes = Hashes.of([*graph.passages, json.dumps(sorted(graph.edges))])
        return _Example(graph, self.answer(row, needs.form), row.place, Hashes(hashes.key))
