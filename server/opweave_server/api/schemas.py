"""The shapes of the JSON bodies, for the OpenAPI document. Requests are validated by the pipeline, not by these."""

from typing import Any

_PARAMETERS = {"type": "object", "additionalProperties": True}
_TENSOR = {
    "type": "object",
    "required": ["name", "datatype", "shape"],
    "properties": {
        "name": {"type": "string"},
        "datatype": {"type": "string", "example": "FP32"},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "data": {"type": "array", "items": {}, "description": "Row-major, flat or nested."},
        "parameters": _PARAMETERS,
    },
}


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def json_content(schema: dict[str, Any], example: Any = None) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, **({} if example is None else {"example": example})}}}


_STRING = {"type": "string"}
INFER = {
    "requestBody": {
        "required": True,
        **json_content(
            _object(
                ["inputs"],
                id=_STRING,
                inputs={"type": "array", "items": _TENSOR},
                outputs={"type": "array", "items": _object(["name"], name=_STRING, parameters=_PARAMETERS)},
                parameters=_PARAMETERS,
            )
        ),
    },
    "responses": {
        "200": {"description": "The outputs."}
        | json_content(
            _object(
                ["model_name", "model_version", "outputs"],
                id=_STRING,
                model_name=_STRING,
                model_version=_STRING,
                outputs={"type": "array", "items": _TENSOR},
            )
        )
    },
}
