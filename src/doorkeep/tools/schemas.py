"""Validates arguments against a tool's original schema, and converts it to a form that every provider accepts."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from doorkeep.messages import JSONObject
from doorkeep.text import remove_invisible, to_json
from doorkeep.tools.names import normalize_name
from doorkeep.tools.schema_upgrade import DATA_KEYWORDS, MAP_KEYWORDS, upgrade_schema

MAX_DEPTH = 64  # Levels of JSON nesting in a definition.
_MAX_INLINED_CHARACTERS = 100_000  # Per tool. Further references keep only their target's `type`.
_MAX_ERROR_COUNT = 6

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_SUBSCHEMA_KEYWORDS = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "not", "if", "then", "else"),
)
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
_DROPPED_KEYWORDS = (
    "$schema",
    "$id",
    "$defs",
    "definitions",
    "$comment",
    "$anchor",
    "$ref",
    "discriminator",
    "dependencies",
)
# These constrain nothing, so an invalid value in one of them does not make a tool unusable.
_ANNOTATIONS = ("examples", "deprecated", "readOnly", "writeOnly", "$comment", "contentEncoding", "contentMediaType")
_KEYWORDS_BY_TYPE = {"array": ("items",), "object": ("properties", "required", "additionalProperties")}


def exceeds_depth(value: object, limit: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(exceeds_depth(item, limit - 1) for item in items)


def remove_empty_keywords(schema: Any) -> Any:
    """Go serializes an empty list or map as null, and PHP an empty map as []. Both mean that the keyword is absent."""
    if isinstance(schema, list):
        return [remove_empty_keywords(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key in MAP_KEYWORDS and isinstance(value, dict):
            result[key] = {name: remove_empty_keywords(item) for name, item in value.items()}
        elif key in ("const", "default"):
            result[key] = value
        elif value is None or (key in MAP_KEYWORDS and value == []):
            continue
        else:
            result[key] = value if key in DATA_KEYWORDS else remove_empty_keywords(value)
    return result


class SchemaValidator:
    """Enforces the keywords of every draft. Raises ValueError for an invalid schema. Never follows a remote `$ref`.

    With `strict`, `format` is enforced and every keyword needs a valid value. Without it, the schema is a server's:
    the server decides what a `format` accepts, and a keyword that is null counts as absent.
    """

    def __init__(self, schema: JSONObject, *, strict: bool = False) -> None:
        schema = upgrade_schema(schema) if strict else upgrade_schema(remove_empty_keywords(schema), _ANNOTATIONS)
        try:
            self._validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=strict, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            location = ".".join(map(str, getattr(error, "instance_path", ())))
            message = str(error).partition("\n")[0]
            raise ValueError(_truncate_message(f"at {location}, {message}" if location else message)) from None

    def find_errors(self, value: object) -> str:
        """Return one line for each validation error, or an empty string if `value` is valid."""
        if self._validator.is_valid(value):
            return ""
        return "\n".join(f"- {location or 'arguments'}: {message}" for location, message in self.iterate_errors(value))

    def iterate_errors(self, value: object) -> Iterator[tuple[str, str]]:
        """Yield each error's location, which is empty for `value` itself, and its message."""
        for error in islice(self._validator.iter_errors(value), _MAX_ERROR_COUNT):
            yield ".".join(map(str, error.instance_path)), _truncate_message(error.message)


def _truncate_message(message: str) -> str:
    return message if len(message) <= 300 else f"{message[:100]} … {message[-200:]}"


def inline_references(schema: JSONObject) -> JSONObject:
    """Return a copy of `schema` with no `$ref`, with `items` on every array, and with no list as a `type`."""
    schema = remove_empty_keywords(schema)
    return _SchemaInliner(schema).rewrite_schema(schema, ("#",))


def to_portable_schema(schema: JSONObject) -> JSONObject:
    """Return `schema` with its references inlined, and with an object without combinators at the root."""
    root = _flatten_combinators(inline_references(schema))
    for keyword in ("title", "enum", "not", "if", "then", "else"):
        root.pop(keyword, None)
    return _add_missing_keywords(root | {"type": "object"})


class _SchemaInliner:
    def __init__(self, root: JSONObject) -> None:
        self._root = root
        self._inlined_size = 0

    def rewrite_schema(self, schema: Any, reference_stack: tuple[str, ...]) -> JSONObject:
        if not isinstance(schema, dict):
            return {}
        result = self._inline_reference(schema["$ref"], reference_stack) if isinstance(schema.get("$ref"), str) else {}
        local_keywords = dict(self._rewrite_keywords(schema, reference_stack))
        if isinstance(result.get("properties"), dict) and "properties" in local_keywords:
            local_keywords["properties"] = result["properties"] | local_keywords["properties"]
        if "required" in result and "required" in local_keywords:
            local_keywords["required"] = list(dict.fromkeys([*result["required"], *local_keywords["required"]]))
        result |= local_keywords
        if len(result.get("allOf", ())) == 1:
            result = result.pop("allOf")[0] | result
        return _split_type_list(result)

    def _rewrite_keywords(self, schema: JSONObject, reference_stack: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        for key, value in schema.items():
            if key in _DROPPED_KEYWORDS or key.startswith("x-"):
                continue
            if key in ("items", "prefixItems") and isinstance(value, list):
                if not isinstance(schema.get("items"), dict):
                    item_schemas = [self.rewrite_schema(item, reference_stack) for item in value]
                    yield "items", {"anyOf": item_schemas} if item_schemas else {}
            elif key in _COMBINATORS and isinstance(value, list):
                combinator = "anyOf" if key == "oneOf" else key
                yield combinator, [self.rewrite_schema(item, reference_stack) for item in value]
            elif key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                subschemas = {name: self.rewrite_schema(item, reference_stack) for name, item in value.items()}
                yield key, {name: _remove_redundant_title(item, name) for name, item in subschemas.items()}
            elif key in _SUBSCHEMA_KEYWORDS and (isinstance(value, dict) or key == "items"):
                yield key, self.rewrite_schema(value, reference_stack)
            elif key == "const":
                yield "enum", [value]
            elif key in ("description", "title"):
                yield key, remove_invisible(str(value))
            else:
                yield key, value

    def _inline_reference(self, reference: str, reference_stack: tuple[str, ...]) -> JSONObject:
        target = _resolve_pointer(self._root, reference)
        if not isinstance(target, dict):
            return {}
        is_too_deep = reference_stack.count(reference) > 1 or len(reference_stack) > 8
        if not is_too_deep and self._inlined_size <= _MAX_INLINED_CHARACTERS:
            self._inlined_size += len(to_json(target))
            result = self.rewrite_schema(target, (*reference_stack, reference))
            if not exceeds_depth(result):
                return _remove_redundant_title(result, reference.rpartition("/")[2])
        return _split_type_list({"type": target["type"]}) if "type" in target else {}


def _resolve_pointer(root: JSONObject, reference: str) -> Any:
    """Return None unless `reference` is a JSON Pointer to a value in `root`."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    target: Any = root
    for segment in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(segment.replace("~1", "/").replace("~0", "~"))
    return target


def _remove_redundant_title(schema: JSONObject, name: str) -> JSONObject:
    """Schema generators add a `title` that only repeats `name`, which wastes tokens."""
    if normalize_name(schema.get("title", "")).replace("_", "") == normalize_name(name).replace("_", ""):
        schema.pop("title", None)
    return schema


def _split_type_list(schema: JSONObject) -> JSONObject:
    if not isinstance(schema.get("type"), list):
        return _add_missing_keywords(schema)
    alternatives = []
    for type_name in schema.pop("type"):
        type_keywords = {key: schema.pop(key) for key in _KEYWORDS_BY_TYPE.get(type_name, ()) if key in schema}
        alternatives.append(_add_missing_keywords({"type": type_name} | type_keywords))
    if len(alternatives) == 1:
        return schema | alternatives[0]
    return {"anyOf": alternatives} | schema


def _add_missing_keywords(schema: JSONObject) -> JSONObject:
    if schema.get("type") == "array":
        schema.setdefault("items", {})
    elif schema.get("type") == "object":
        properties = schema.setdefault("properties", {})
        for name in schema.get("required", ()):
            properties.setdefault(name, {})
    return schema


def _flatten_combinators(root: JSONObject) -> JSONObject:
    """Merge the properties of the `allOf` and `anyOf` branches into `root`."""
    for combinator in ("allOf", "anyOf"):
        branches = [_flatten_combinators(branch) for branch in root.pop(combinator, ())]
        if not branches:
            continue
        _merge_properties(root.setdefault("properties", {}), branches)
        if required_names := _list_required_names(combinator, branches):
            root["required"] = list(dict.fromkeys([*root.get("required", ()), *required_names]))
    return root


def _merge_properties(properties: JSONObject, branches: list[JSONObject]) -> None:
    variants_by_name: dict[str, list[JSONObject]] = {}
    for branch in branches:
        for name, schema in branch.get("properties", {}).items():
            variants = variants_by_name.setdefault(name, [])
            if schema and schema not in variants:
                variants.append(schema)
    for name, variants in variants_by_name.items():
        if properties.get(name):
            continue
        if len(variants) > 1:
            properties[name] = {"anyOf": variants}
        else:
            properties[name] = variants[0] if variants else {}


def _list_required_names(combinator: str, branches: list[JSONObject]) -> list[str]:
    """Under `anyOf`, a property is required only if every branch requires it."""
    required_lists = [branch.get("required", []) for branch in branches]
    names = list(chain.from_iterable(required_lists))
    if combinator == "allOf":
        return names
    return [name for name in names if all(name in required_list for required_list in required_lists)]
