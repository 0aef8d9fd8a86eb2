"""Prints the configuration's JSON Schema, for editors. `make schema` writes it to docs/."""

import json

from pydantic import TypeAdapter

from doorkeep.config.schema import Config, EffortLevel
from doorkeep.tools.python import UntitledSchema

VARIABLE_SCHEMA = {"type": "string", "pattern": r"\$\{"}
SCALAR_SCHEMA = {"type": ["string", "number", "boolean"]}


def relax_schema(schema, key=None):
    """Add the loader's coercions to `schema`: a string for a list, `off` for false, a variable for any value."""
    if isinstance(schema, list):
        return [relax_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {name: value if name == "default" else relax_schema(value, name) for name, value in schema.items()}
    match key, schema.get("type"):
        case "args", _:
            return schema | {"items": SCALAR_SCHEMA}
        case "env" | "headers", _:
            return schema | {"additionalProperties": SCALAR_SCHEMA}
        case "effort", _:
            return {"anyOf": [TypeAdapter(EffortLevel).json_schema(), schema, VARIABLE_SCHEMA]}
        case _, "array" if schema.get("items") == {"type": "string"}:
            return schema | {"type": ["array", "string"]}
        case _, "boolean":
            return {"anyOf": [schema, {"enum": ["on", "off", "yes", "no"]}, VARIABLE_SCHEMA]}
        case _, type_name if type_name in ("integer", "number") or (type_name == "string" and "enum" in schema):
            return {"anyOf": [schema, VARIABLE_SCHEMA]}
    return schema


def build_config_schema():
    schema = relax_schema(Config.model_json_schema(schema_generator=UntitledSchema))
    schema["properties"]["mcpServers"] = {"type": "object", "description": "Servers, as another host writes them."}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "doorkeep.yaml"}


if __name__ == "__main__":
    print(json.dumps(build_config_schema(), indent=1))
