"""Builds the OpenAPI document from a list of operations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from doorkeep import __version__
from doorkeep.config.base import Section
from doorkeep.messages import JSONObject

JSON_MEDIA_TYPE = "application/json"

_ERROR_SCHEMA = {
    "properties": {"error": {"title": "Error", "type": "string"}},
    "required": ["error"],
    "title": "Problem",
    "type": "object",
}
_SESSION_PARAMETER = {"name": "session", "in": "path", "required": True, "schema": {"type": "string"}}


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    operation_id: str
    summary: str
    response: JSONObject  # The result of `describe_content` for a successful response.
    request_model: type[Section] = Section  # Validates the body of a POST, or the query of a GET.
    status_code: int = 200


def build_reference(schema_name: str) -> JSONObject:
    """`schema_name` is a key of schemas.json."""
    return {"$ref": f"#/components/schemas/{schema_name}"}


def describe_content(schema: JSONObject, media_type: str = JSON_MEDIA_TYPE) -> JSONObject:
    return {"content": {media_type: {"schema": schema}}}


def build_document(operations: Sequence[Operation]) -> JSONObject:
    schemas = json.loads(files(__package__).joinpath("schemas.json").read_bytes())
    paths: dict[str, JSONObject] = {}
    for operation in operations:
        path_item = paths.setdefault(operation.path, {})
        path_item[operation.method.lower()] = _describe_operation(operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "doorkeep", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe_operation(operation: Operation) -> JSONObject:
    request_schema = operation.request_model.model_json_schema()
    properties = request_schema["properties"]
    parameters = [_SESSION_PARAMETER] if "{session}" in operation.path else []
    if operation.method == "GET":
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in properties.items()]
    description: JSONObject = {
        "operationId": operation.operation_id,
        "summary": operation.summary,
        "parameters": parameters,
    }
    if operation.method == "POST" and properties:
        description["requestBody"] = describe_content(request_schema)
    description["responses"] = {
        str(operation.status_code): {"description": "Success", **operation.response},
        "default": {"description": "The cause and the remedy", **describe_content(_ERROR_SCHEMA)},
    }
    return description
