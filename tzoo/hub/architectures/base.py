"""An architecture of `transformers` is a config mapping and a key table, read both ways."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from tzoo.blocks.limits import MAX_DEPTH
from tzoo.core.errors import TzooError

Keys = Mapping[str, Sequence[str]]
"""Maps our modules or weights to their Hugging Face names; a fused projection has several."""

FlatOptions = Mapping[str, Any]
"""A model's options by dotted key, with nothing left to a default."""

# Of several names for one function, the last is the one that is written.
ACTIVATIONS = {
    **dict.fromkeys(("gelu_python", "gelu"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_fast", "gelu_accurate", "gelu_new"), "gelu_tanh"),
    **dict.fromkeys(("swish", "silu"), "silu"),
    **{"quick_gelu": "quick_gelu", "relu": "relu", "relu2": "squared_relu", "tanh": "tanh"},
}
THEIR_ACTIVATIONS = {ours: theirs for theirs, ours in ACTIVATIONS.items()}

_FIXED_IN_ALL = {"add_cross_attention": False, "pruned_heads": {}, "auto_map": {}}
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Config:
    """A `config.json`, with the defaults of its architecture filled in."""

    place: object
    values: Mapping[str, Any]
    holds: Callable[[str], bool]
    """Whether the checkpoint has a weight of this name."""

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise TzooError(f"{self.place}: the key '{key}' is missing. Add it.")
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def activation(self, key: str) -> str:
        if self[key] not in ACTIVATIONS:
            self.refuse(key, f"one of {', '.join(sorted(ACTIVATIONS))}")
        return ACTIVATIONS[self[key]]

    def layers(self, key: str) -> range:
        if not 0 < self[key] <= MAX_DEPTH:
            self.refuse(key, f"1 to {MAX_DEPTH}")
        return range(self[key])

    def refuse(self, key: str, supported: object) -> NoReturn:
        raise TzooError(
            f"{self.place}: {key}: {self.values.get(key)!r} would not be honoured, so the model is "
            f"not loaded. Supported: {supported}."
        )


@dataclass(frozen=True)
class HeadLayout:
    class_name: str
    keys: Keys = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """What the zoo's head of this kind needs to be the same function."""
    dropout: str | None = None
    """The config key of its dropout."""


class Rows(NamedTuple):
    """Where in one of their weights the rows of one of ours lie."""

    chosen: Tensor
    total: int


def grouped_rows(sizes: Sequence[int], wanted: Sequence[int], groups: int = 1) -> Rows:
    """The sections `wanted` of a weight that has `groups` runs of sections of these `sizes`."""
    total = groups * sum(sizes)
    sections = torch.arange(total).view(groups, -1).split(list(sizes), 1)
    return Rows(torch.cat([sections[index].flatten() for index in wanted]), total)


class Architecture:
    """Subclasses fill in the tables, and override a method for what no table can say."""

    model_type: ClassVar[str]
    prefix: ClassVar[str]
    """Comes before the body's weights in a model that has a head."""
    constants: ClassVar[FlatOptions]
    """The options that every model of the architecture has."""
    choices: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The kinds of part that the config chooses from, such as each layer's `attention.type`."""
    unread: ClassVar[str] = ""
    """Options that have no effect on a model of the architecture, so that an export drops them."""
    fields: ClassVar[Mapping[str, str]]
    """Our options, each with its key in the config."""
    defaults: ClassVar[Mapping[str, Any]]
    """What `transformers` assumes for a key that the config lacks."""
    synonyms: ClassVar[Mapping[str, str]] = {}
    """Keys that `transformers` takes in place of the architecture's own."""
    fixed: ClassVar[Mapping[str, Any]] = {}
    """Keys of which we honour only this value."""
    keys: ClassVar[Keys]
    """`{}` stands for the number of a layer, and a second one for that of an expert."""
    zero_centred: ClassVar[str] = ""
    """Our norms' gains, of which `transformers` stores the difference from 1."""
    heads: ClassVar[Mapping[str, HeadLayout]]
    """By the name of the zoo's head. The first is assumed where a config names no class."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Second names under which files may repeat a tied weight."""
    inert: ClassVar[str] = r"embeddings\.(position_ids|token_type_ids)"
    """Tensors in older files that `transformers` never reads either."""
    optional: ClassVar[str] = ""
    """Weights that a file may leave out. They are zero then."""
    spare: ClassVar[str] = r"pooler\..*"
    """Weights of other heads, which pretraining leaves in a checkpoint."""
    roles: ClassVar[Mapping[str, str]] = {}
    """The usual special tokens."""
    tokenizer: ClassVar[str] = ""
    """The class of tokenizer that `transformers` takes where the files name none."""
    follows_tokenizer_class: ClassVar[bool] = True
    """If not, `transformers` uses tokenizer.json as it is, whatever class is named."""
    imposes_tokenizer: ClassVar[bool] = False
    """`transformers` takes the class `tokenizer`, whatever class is named."""

    def options(self, config: Config) -> dict[str, Any]:
        """Our options by dotted key, without the head."""
        for key, value in {**_FIXED_IN_ALL, "quantization_config": None, **self.fixed}.items():
            if config.get(key, value) != value:
                config.refuse(key, repr(value))
        options = {**self.constants, "init.std": config.get("initializer_range", 0.02)}
        for ours, theirs in self.fields.items():
            named = ours.endswith(".activation")
            options[ours] = config.activation(theirs) if named else config[theirs]
        for key in ("attention_dropout", "embedding_dropout"):
            if options.get(key) == options.get("dropout", 0):
                del options[key]  # so that an override of `dropout` governs it too
        return options

    def head(self, name: str, config: Config) -> dict[str, Any]:
        """The options of the zoo's head `name`, as this architecture builds it."""
        layout = self.heads[name]
        options = {"type": name, **layout.options}
        if name == "lm":
            options["tied"] = config["tie_word_embeddings"]
        if layout.dropout:
            options["dropout"] = config.get(layout.dropout)
        return options

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        """The inverse of `options` and `head`, as far as there is one."""
        layout = self.heads[facts["head.type"]]
        config = {"model_type": self.model_type, "architectures": [layout.class_name]}
        written = {
            **self.fields,
            "head.tied": "tie_word_embeddings",
            "head.dropout": layout.dropout,
        }
        for ours, theirs in written.items():
            if theirs and (value := first_of(facts, ours)) is not None:
                config[theirs] = THEIR_ACTIVATIONS[value] if ours.endswith(".activation") else value
        return config

    def names(self, ours: str, head: str, config: Config) -> tuple[str, ...]:
        """The Hugging Face names, without `prefix`, of the parts of one of our weights."""
        pattern, table = (
            _NUMBER.sub("{}", ours),
            {**self.table(ours, config), **self.heads[head].keys},
        )
        module, _, leaf = pattern.rpartition(".")
        found, ending = (
            table.get(pattern, table.get(module, ())),
            f".{leaf}" * (pattern not in table),
        )
        parts = (found,) if isinstance(found, str) else found
        return tuple(part.format(*numbers_in(ours)) + ending for part in parts)

    def table(self, ours: str, config: Config) -> Keys:
        """`keys`, for an architecture whose names differ from layer to layer or file to file."""
        return self.keys

    def holds(self, theirs: str, config: Config) -> bool:
        return config.holds(theirs) or config.holds(f"{self.prefix}.{theirs}")

    def in_body(self, theirs: str) -> bool:
        roots = {names.partition(".")[0] for names in self.keys.values() if isinstance(names, str)}
        return theirs.partition(".")[0] in {*roots, "pooler"}

    def renamed(self, theirs: str) -> str:
        """A name in a file as `keys` has it, whichever version of `transformers` wrote it."""
        name = theirs.removeprefix(f"{self.prefix}.")
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def rows(self, ours: str, part: int, config: Config) -> Rows | None:
        """For a part that is not the whole of their weight in its order. It serves both ways."""
        return None

    def joined(self, ours: str, parts: Sequence[Tensor], config: Config) -> Tensor:
        """A copy of our weight, from those that `names` gives. A misfit is a `ValueError`."""
        converted = []
        for index, part in enumerate(parts):
            if rows := self.rows(ours, index, config):
                if part.shape[:1] != (rows.total,):
                    raise ValueError(f"expected {rows.total} rows")
                part = part[rows.chosen]
            converted.append(self.to_ours(ours, part, config))
        if len({part.shape[1:] for part in converted}) > 1 or not converted[0].ndim:
            raise ValueError("the parts differ in shape")
        return torch.cat(converted).contiguous()

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        if re.fullmatch(self.zero_centred, ours):
            return weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1
        return weight

    def to_theirs(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        return weight - 1 if re.fullmatch(self.zero_centred, ours) else weight


def by_layer(facts: FlatOptions, key: str) -> list[Any]:
    """Each layer's value of an option. A list among the facts has one for each layer."""
    value = facts.get(key)
    return value if isinstance(value, list) else [value] * facts["depth"]


def first_of(facts: FlatOptions, key: str) -> Any:
    """An option's value in the first layer that has one."""
    return next((value for value in by_layer(facts, key) if value is not None), None)


def part_at(facts: FlatOptions, name: str, layer: int) -> dict[str, Any]:
    """The options that are set in one layer's `attention`, `position` or `feedforward`."""
    keys = (key for key in facts if key.startswith(f"{name}."))
    found = {key.removeprefix(f"{name}."): by_layer(facts, key)[layer] for key in keys}
    return {key: value for key, value in found.items() if value is not None}


def layers(ours: str, theirs: str, table: Keys) -> Keys:
    """`table`, which names the modules of one layer, for each layer of a stack."""
    return {
        f"{ours}.blocks.{{}}.{module}": (
            f"{theirs}.{{}}.{names}"
            if isinstance(names, str)
            else tuple(f"{theirs}.{{}}.{name}" for name in names)
        )
        for module, names in table.items()
    }


def numbers_in(name: str) -> list[int]:
    """The number of a weight's layer, and then that of its expert."""
    return [int(number) for number in _NUMBER.findall(name)]


def shortest_cycle(parts: Sequence[Any]) -> Any:
    """An option that gives each layer its entry of `parts`: one part, or a list that cycles."""
    period = next(n for n in range(1, len(parts) + 1) if parts[n:] == parts[: len(parts) - n])
    return parts[0] if period == 1 else list(parts[:period])


def each(template: str, *words: str) -> tuple[str, ...]:
    return tuple(template.replace("*", word) for word in words)


def size_synonyms(width: str, depth: str, heads: str) -> dict[str, str]:
    return {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}


STANDARD_FIELDS = {
    "dim": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "feedforward.hidden": "intermediate_size",
    "feedforward.activation": "hidden_act",
}
STANDARD_BLOCKS = {
    "attention.type": "dense",
    "position.type": "learned",
    "feedforward.type": "mlp",
    "norm.type": "layer_norm",
    "norm_position": "pre",
}
