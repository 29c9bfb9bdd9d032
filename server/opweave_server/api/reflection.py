"""gRPC's server reflection, through which tools such as grpcurl learn the services and their messages."""

from collections.abc import Sequence

from opweave_server.api.routes import Role
from opweave_server.api.rpcs import Fields, Rpc, RpcGroup, Stream, parse_message
from opweave_server.api.service import Service
from opweave_server.protocol.errors import shown
from opweave_server.protocol.messages import POOL, Message, message_class

# The two versions differ only in their names.
_SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
_Request = message_class("ServerReflectionRequest", "grpc.reflection.v1")
_Response = message_class("ServerReflectionResponse", "grpc.reflection.v1")
_INVALID_ARGUMENT, _NOT_FOUND = 3, 5


def reflection_rpcs(others: Sequence[Rpc]) -> list[Rpc]:
    services = sorted({*(rpc.service for rpc in others), *_SERVICES})

    async def reflect(service: Service, stream: Stream) -> None:
        while (data := await stream.read()) is not None:
            request = parse_message(_Request, data, service)
            await stream.write(_Response(original_request=request, **_answer(request, services)).SerializeToString())

    groups = [RpcGroup(name, Role.INFER) for name in _SERVICES]
    for group in groups:
        group.add("ServerReflectionInfo")(reflect)
    return [rpc for group in groups for rpc in group]


def _answer(request: Message, services: Sequence[str]) -> Fields:
    question = request.WhichOneof("message_request")
    if question is None:
        return {"error_response": {"error_code": _INVALID_ARGUMENT, "error_message": "the request asks for nothing"}}
    if question == "list_services":
        return {"list_services_response": {"service": [{"name": name} for name in services]}}
    subject = getattr(request, question)
    try:
        if question == "all_extension_numbers_of_type":
            numbers = sorted(field.number for field in POOL.FindAllExtensions(POOL.FindMessageTypeByName(subject)))
            return {"all_extension_numbers_response": {"base_type_name": subject, "extension_number": numbers}}
        files = _with_imports(_file(question, subject))
    except KeyError:
        return {"error_response": {"error_code": _NOT_FOUND, "error_message": f"{shown(subject)} is not found"}}
    return {"file_descriptor_response": {"file_descriptor_proto": list(files.values())}}


def _file(question: str, subject: Message) -> Message:
    if question == "file_by_filename":
        return POOL.FindFileByName(subject)
    if question == "file_containing_extension":
        extended = POOL.FindMessageTypeByName(subject.containing_type)
        return POOL.FindFileContainingSymbol(POOL.FindExtensionByNumber(extended, subject.extension_number).full_name)
    try:
        # The pool does not count a method as a symbol, and the protocol does.
        return POOL.FindMethodByName(subject).containing_service.file
    except KeyError:
        return POOL.FindFileContainingSymbol(subject)


def _with_imports(file: Message) -> dict[str, bytes]:
    files = {file.name: file.serialized_pb}
    for imported in file.dependencies:
        files |= _with_imports(imported)
    return files
