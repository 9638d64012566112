"""YAML as plain values whose strings remember where they were written.

Because keys carry their own origin, documents can be merged and overridden freely, and an error
or a relative path still leads back to the file and line that named it.
"""

import io
import warnings
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, Self

from tzoo.core.errors import TzooError

with warnings.catch_warnings():  # importing it adds filters to the caller's process
    from ruamel.yaml import YAML, YAMLError
    from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000  # after aliases are expanded

_TAG = "tag:yaml.org,2002:"


class LocatedStr(str):
    """A string that knows its file and line, and the folder that relative paths start from."""

    place: str
    folder: Path

    @classmethod
    def at(cls, value: str, place: str, folder: Path) -> Self:
        text = cls(value)
        text.place, text.folder = place, folder
        return text


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TzooError(f"{path}: a config may hold at most {MAX_BYTES // 1024} KB.")
        content = path.read_bytes()
    except OSError as error:
        raise TzooError(f"{path}: {error.strerror}.") from None
    document = _Reader(path).read(content)
    if not isinstance(document, dict):
        raise TzooError(f"{path}:1: expected lines of the form 'key: value'.")
    return document


def to_yaml(value: Any) -> str:
    """YAML for plain values, keys in their given order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.representer.add_representer(LocatedStr, lambda out, text: out.represent_str(str(text)))
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue()


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`key=value` arguments as dotted keys with YAML values."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not (key and equals):
            raise TzooError(f"'{argument}' is no override. Write key=value, as in train.steps=100.")
        reader = _Reader(None)
        overrides[reader.text(key, 0)] = reader.read(value.encode(errors="surrogateescape"))
    return overrides


def merge(base: Any, change: Any) -> Any:
    """`base` with `change` laid over it; neither is modified.

    Mappings merge key by key, and a dotted key reaches into nested ones. A change of `type`
    replaces the whole mapping, so that one block's options never leak into another.
    """
    if not isinstance(change, Mapping):
        names_same_block = isinstance(base, Mapping) and change == base.get("type", object())
        return base if names_same_block else change
    if isinstance(base, list) and change and "type" not in change:
        return _merge_items(base, change)
    if isinstance(base, str):
        base = {"type": base}
    if not isinstance(base, Mapping):
        base = {}
    if "type" in base and change.get("type", base["type"]) != base["type"]:
        base = {}
    layers = _by_key(change)
    newer = {key: key for key in layers}  # these keys carry the change's file and line
    merged = {newer.get(key, key): value for key, value in base.items()}
    return merged | {key: reduce(merge, values, merged.get(key)) for key, values in layers.items()}


def place_of(document: Any, path: Iterable[str | int]) -> str | None:
    """Where the deepest key of `path` that `document` holds was written."""
    place = None
    for step in path:
        if isinstance(document, Mapping) and step in document:
            place = getattr(next(key for key in document if key == step), "place", place)
        elif not (isinstance(document, list) and isinstance(step, int)):
            break
        document = document[step]
    return place


def _by_key(change: Mapping[Any, Any]) -> dict[Any, list[Any]]:
    """Each key's own value, then what dotted keys set below it, whichever was written first."""
    layers: dict[Any, list[Any]] = {}
    below: dict[Any, dict[str, Any]] = {}
    for dotted, value in change.items():
        if not isinstance(dotted, str) or "." not in dotted:
            layers.setdefault(dotted, []).append(value)
            continue
        head, rest = dotted.split(".", 1)
        if isinstance(dotted, LocatedStr):
            head, rest = (LocatedStr.at(part, dotted.place, dotted.folder) for part in (head, rest))
        layers.setdefault(head, [])
        below.setdefault(head, {})[rest] = value
    return {key: values + ([below[key]] if key in below else []) for key, values in layers.items()}


def _merge_items(base: list[Any], change: Mapping[str, Any]) -> list[Any]:
    items = list(base)
    for key, values in _by_key(change).items():
        if not (str(key).isdecimal() and int(key) < len(items)):
            raise TzooError(
                f"{getattr(key, 'place', 'override')}: '{key}' is no item of a list of "
                f"{len(items)}. Name one by its number from 0, as in attention.0.window."
            )
        items[int(key)] = reduce(merge, values, items[int(key)])
    return items


class _Reader:
    """Turns YAML's node graph into values, within the limits above."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.folder = (path.parent if path else Path()).absolute()
        self.yaml = YAML(typ="safe", pure=True)
        self.values = 0

    def place(self, line: int) -> str:
        return f"{self.path}:{line + 1}" if self.path else "command line"

    def text(self, value: str, line: int) -> LocatedStr:
        return LocatedStr.at(value, self.place(line), self.folder)

    def read(self, content: bytes) -> Any:
        try:
            root = self.yaml.compose(content)
            return None if root is None else self.convert(root, 0)
        except RecursionError:
            raise TzooError(f"{self.place(0)}: nested more than {MAX_DEPTH} deep.") from None
        except (YAMLError, ValueError) as error:
            line = getattr(getattr(error, "problem_mark", None), "line", 0)
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
            raise TzooError(
                f"{self.place(line)}: not valid YAML: {problem}. "
                "Use UTF-8, indent with spaces, and close every bracket and quote."
            ) from None

    def convert(self, node: Node, depth: int) -> Any:
        line = node.start_mark.line
        self.values += 1
        if depth > MAX_DEPTH:
            raise TzooError(f"{self.place(line)}: nested more than {MAX_DEPTH} deep.")
        if self.values > MAX_VALUES:
            raise TzooError(f"{self.place(line)}: expands to more than {MAX_VALUES:,} values.")
        tag = str(node.tag).removeprefix(_TAG)
        if tag == "map" and isinstance(node, MappingNode):
            return self.mapping(node, depth)
        if tag == "seq" and isinstance(node, SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        if tag in ("int", "float", "bool", "null"):
            return self.yaml.constructor.construct_object(node)
        if tag in ("str", "timestamp", "value") and isinstance(node.value, str):
            return self.text(node.value, line)
        raise TzooError(f"{self.place(line)}: a config holds plain values; remove the tag '{tag}'.")

    def mapping(self, node: MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = self.text(str(key_node.value), key_node.start_mark.line)
            value = self.convert(value_node, depth + 1)
            if not isinstance(key_node.value, str):
                raise TzooError(f"{key.place}: a key must be a name, not a list or a mapping.")
            if key in own:
                raise TzooError(f"{key.place}: '{key}' is given twice. Remove one of them.")
            if key_node.tag != _TAG + "merge":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise TzooError(f"{key.place}: '<<' takes a mapping or a list of mappings.")
                inherited = source | inherited
        return {key: value for key, value in inherited.items() if key not in own} | own
