"""The JSON Schema of run files, from which editors complete keys and mark wrong ones."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from tzoo.blocks.options import StackOptions
from tzoo.core import registry
from tzoo.core.options import Choice, part_class
from tzoo.data.augment import Augment
from tzoo.data.parallel import Sides
from tzoo.training.config import Pretrained, Run

Schema = dict[str, Any]


class _AsWritten(GenerateJsonSchema):
    """Describes options as a file may write them, including the shorthands of validators."""

    def function_before_schema(self, schema: Any) -> Schema:
        full = super().function_before_schema(schema)
        if "properties" in full or "$ref" in full or full.get("format") == "path":
            return full
        one_item = [full["items"]] if "items" in full else []
        return {"anyOf": [full, *one_item, {"type": ["string", "number", "boolean"]}]}

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def run_schema() -> Schema:
    """Covers every registered name, users' own included."""
    kinds = registry.kinds()
    targets = {entry: _target(entry) for kind in kinds for entry in registry.entries(kind).values()}
    shapes: dict[Any, None] = dict.fromkeys(
        [Run, Pretrained, Sides, Augment, StackOptions, *targets.values()]
    )
    references, found = models_json_schema(
        [(shape, "validation") for shape in shapes], schema_generator=_AsWritten
    )
    definitions = _linked(found["$defs"])

    def definition(shape: Any) -> Schema:
        return definitions[references[shape, "validation"]["$ref"].rpartition("/")[2]]

    for entry, target in targets.items():
        own = definition(target)
        own["properties"] = {"type": {}, **own["properties"]}
        for side in {"encoder", "decoder"} & own["properties"].keys():
            own["properties"][side] |= references[StackOptions, "validation"]
        required = [key for key in own.get("required", []) if not entry.options]
        options = references[target, "validation"] if not entry.options else own
        definitions[f"{entry.kind}.{entry.name}"] = options | {"required": required}
    definitions |= {kind: _any_of_kind(kind) for kind in kinds}
    definition(Sides)["type"] = ["object", "array"]  # also written as [source, target]
    definition(Augment)["type"] = ["object", "boolean"]
    run = definition(Run)
    run["properties"]["model"] = {
        "description": run["properties"]["model"]["description"],
        "if": {"type": "object", "required": ["from"]},
        "then": references[Pretrained, "validation"],
        "else": {"$ref": "#/$defs/model", "required": ["type"]},
    }
    return {"$schema": GenerateJsonSchema.schema_dialect, **run, "$defs": definitions}


def _target(entry: registry.Entry) -> Any:
    return part_class(registry.entries(entry.kind)[Choice(entry.kind).expand(entry.name)["type"]])


def _any_of_kind(kind: str) -> Schema:
    """A name, or a mapping whose `type` decides its other keys."""
    entries = registry.entries(kind)
    if not entries:
        return {"not": {}}
    names = {"anyOf": [{"const": name, "description": e.summary} for name, e in entries.items()]}
    cases = [
        {
            "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
            "then": {"$ref": f"#/$defs/{kind}.{name}"},
        }
        for name in entries
    ]
    return {"anyOf": [names, {"type": "object", "properties": {"type": names}, "allOf": cases}]}


def _linked(node: Any) -> Any:
    """Replaces the `x-kind` marker that each `Choice` leaves with a `$ref` to that kind."""
    if isinstance(node, list):
        return [_linked(item) for item in node]
    if not isinstance(node, dict):
        return node
    rest = {key: _linked(value) for key, value in node.items() if not key.startswith("x-")}
    if "x-kind" not in node:
        return rest
    kind = node["x-kind"]
    one: Schema = {"$ref": f"#/$defs/{kind}"}
    if default := node["x-default-type"]:
        untyped = {"type": "object", "not": {"required": ["type"]}}
        one |= {"if": untyped, "then": {"$ref": f"#/$defs/{kind}.{default}"}}
    several = {"anyOf": [one, {"type": "array", "items": one, "minItems": node["x-fewest"]}]}
    return rest | (several if node["x-many"] else one)
