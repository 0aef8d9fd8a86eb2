"""Translates the keywords of older JSON Schema drafts to draft 2020-12.

Schemas often mix drafts, whatever their `$schema` says, and a validator ignores the keywords of other drafts.
"""

import re
from typing import Any

from doorkeep.messages import JSONObject

# Keywords whose value is instance data, and keywords whose value maps names to subschemas or to lists of names.
DATA_KEYWORDS = ("const", "default", "enum", "examples")
MAP_KEYWORDS = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependencies", "dependentSchemas", "dependentRequired"),
)
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_ANCHOR_NAME = re.compile(r"[A-Za-z_][-\w.]*", re.ASCII)


def upgrade_schema(schema: JSONObject, ignored_keywords: tuple[str, ...] = ()) -> JSONObject:
    """Return a 2020-12 copy of `schema` without `ignored_keywords`. Invalid values are left for the validator."""
    id_keyword = "id" if "draft-04" in str(schema.get("$schema")) else "$id"

    def upgrade_node(node: Any) -> Any:
        if isinstance(node, list):
            return [upgrade_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        result = {key: upgrade_value(key, value) for key, value in node.items() if key not in ignored_keywords}
        _upgrade_bounds(result)
        _upgrade_tuple(result)
        _upgrade_identifiers(result, id_keyword)
        _upgrade_references(result)
        return result

    def upgrade_value(keyword: str, value: Any) -> Any:
        if keyword in MAP_KEYWORDS and isinstance(value, dict):
            return {name: upgrade_node(subschema) for name, subschema in value.items()}
        return value if keyword in DATA_KEYWORDS else upgrade_node(value)

    return dict(upgrade_node(schema))


def _upgrade_bounds(schema: JSONObject) -> None:
    for exclusive, inclusive in _EXCLUSIVE_BOUNDS.items():
        if schema.get(exclusive) is False:
            del schema[exclusive]
        elif schema.get(exclusive) is True and inclusive in schema:
            schema[exclusive] = schema[inclusive]


def _upgrade_tuple(schema: JSONObject) -> None:
    if isinstance(schema.get("items"), list):
        schema.setdefault("prefixItems", schema.pop("items"))
    if "prefixItems" in schema and "additionalItems" in schema:
        schema.setdefault("items", schema.pop("additionalItems"))


def _upgrade_identifiers(schema: JSONObject, id_keyword: str) -> None:
    if isinstance(schema.get("$schema"), str):
        del schema["$schema"]
    if isinstance(schema.get(id_keyword), str):
        base_uri, _, fragment = schema.pop(id_keyword).partition("#")
        if base_uri:
            schema["$id"] = base_uri
        if _ANCHOR_NAME.fullmatch(fragment):
            schema["$anchor"] = fragment


def _upgrade_references(schema: JSONObject) -> None:
    schema.pop("$recursiveAnchor", None)
    if "$recursiveRef" in schema:
        schema["$dynamicRef"] = schema.pop("$recursiveRef")
    reference = schema.get("$ref")
    if isinstance(reference, str):  # Rewrite pointers into the keywords that `_upgrade_tuple` renames.
        reference = re.sub(r"(?<!/properties)/items(?=/\d+(/|$))", "/prefixItems", reference)
        schema["$ref"] = re.sub(r"(?<!/properties)/additionalItems(?=/|$)", "/items", reference)
