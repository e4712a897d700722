"""Trims a JSON schema to the part that can be enforced, so that no valid schema fails a request."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from halfbyte.chat.request import Schema
from halfbyte.errors import InputError

_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_EXTENDING = {"$ref", "anyOf", "oneOf", "if", "minProperties", "dependentRequired", "unevaluatedProperties"}
_KEPT_FIRST = ("type", "properties", "items", "required", "enum")
_PATIENCE = 1.0  # seconds; after that, what is still in doubt is dropped whole


def check_schema(schema: Schema) -> None:
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        # Patterns are JavaScript's, so Python's verdict on one proves nothing.
        if error.validator != "format":
            raise InputError(f"the schema is not valid at {error.json_path}: {error.message[:300]}") from None
    except (RecursionError, TypeError, AttributeError):
        raise InputError("the schema is not valid, or is nested too deeply") from None


def close_objects(root: Schema) -> None:
    """Forbid undeclared properties, unless the schema mentions them: a model that may invent keys rambles.

    A schema that builds one object out of several is left alone, since each part declares only its own.
    """
    nodes = list(_subschemas(root))
    if any("allOf" in node or ("properties" in node and node.keys() & _EXTENDING) for node in nodes):
        return
    for node in nodes:
        declared, required = node.get("properties"), node.get("required", [])
        listed = declared and isinstance(declared, dict) and isinstance(required, list)
        if listed and all(str(name) in node["properties"] for name in required):
            node.setdefault("additionalProperties", False)


def _subschemas(node: Any) -> Iterator[Schema]:
    if not isinstance(node, dict):
        return
    yield node
    for key, value in node.items():
        if key in _MAPS + _DEFINITIONS and isinstance(value, dict):
            children = list(value.values())
        else:
            children = value if key in _LISTS and isinstance(value, list) else [value] * (key in _SINGLES)
        for child in children:
            yield from _subschemas(child)


def relax(root: Schema, compiles: Callable[[Schema], bool]) -> tuple[Schema, list[str]]:
    """Drop as few keywords as it takes for the schema to compile. Also returns where they were."""
    dropped: list[str] = []
    deadline = time.monotonic() + _PATIENCE
    # Each definition is tried with the others standing for anything, until it is their turn.
    shared = {key: dict.fromkeys(root[key], True) for key in _DEFINITIONS if isinstance(root.get(key), dict)}

    def fits(node: Any) -> bool:
        return time.monotonic() < deadline and compiles({**node, **shared})

    def trim(node: Any, path: str) -> Any:
        if isinstance(node, bool) or (isinstance(node, dict) and fits(node)):
            return node
        if not isinstance(node, dict) or time.monotonic() > deadline:
            dropped.append(path)
            return {}
        node = {key: trim_children(key, value, f"{path}/{key}") for key, value in node.items()}
        if fits(node):
            return node
        kept: Schema = {}
        for key in sorted(node, key=lambda key: key not in _KEPT_FIRST):
            if fits({**kept, key: node[key]}):
                kept[key] = node[key]
            else:
                dropped.append(f"{path}/{key}")
        return kept

    def trim_children(key: str, value: Any, path: str) -> Any:
        if key in _MAPS and isinstance(value, dict):
            return {name: trim(child, f"{path}/{name}") for name, child in value.items()}
        if key in _LISTS and isinstance(value, list):
            return [trim(child, f"{path}/{i}") for i, child in enumerate(value)]
        return trim(value, path) if key in _SINGLES else value

    for key, definitions in shared.items():
        for name in definitions:
            definitions[name] = trim(root[key][name], f"#/{key}/{name}")
    body = trim({key: value for key, value in root.items() if key not in shared}, "#")
    return ({**body, **shared}, dropped) if body and compiles({**body, **shared}) else ({}, ["#"])
