"""The protobuf messages of proto/."""

from functools import cache
from typing import Any, TypeAlias

from google.protobuf.message_factory import GetMessageClass

from opweave.descriptors import private_pool

Message: TypeAlias = Any
"""A protobuf message. Its class is made at run time, so its fields cannot be checked statically."""

POOL = private_pool("opweave_server.protocol", "inference.desc")


@cache
def message_class(name: str, package: str = "inference") -> Any:
    return GetMessageClass(POOL.FindMessageTypeByName(f"{package}.{name}"))


def to_json_form(message: Message) -> dict[str, Any]:
    """A message as Triton writes it. Unlike protobuf's own JSON, 64-bit integers stay numbers."""

    def plain(field: Any, value: Any) -> Any:
        if field.message_type:
            return to_json_form(value)
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    form: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            values = field.message_type.fields_by_name["value"]
            form[field.name] = {str(key): plain(values, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            form[field.name] = [plain(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            form[field.name] = plain(field, value)
    return form


def enum_name(message: Message, field: str) -> str:
    name: str = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name
    return name


def parameter_values(parameters: Message) -> dict[str, Any]:
    """A map of one-of parameters as plain values."""
    return {key: value for key, parameter in parameters.items() for _, value in parameter.ListFields()}
