"""What an HTTP route is given and what it gives back: Call for a handler, HttpInference for a codec, and Reply."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias
from urllib.parse import parse_qsl

import orjson

from opweave_server.api.service import ClientRequest, Service
from opweave_server.protocol.errors import BadRequest, RequestError, encodable
from opweave_server.protocol.forms import parse_form
from opweave_server.protocol.json_text import parse
from opweave_server.protocol.request import Request
from opweave_server.scheduling.internal_request import InternalRequest, Listener
from opweave_server.scheduling.pipeline import Answers

JSON_HEADERS = b"content-type: application/json\r\n"

ErrorForm: TypeAlias = Callable[[RequestError], tuple[int, Any]]
"""How an API reports an error: its status and its JSON body."""


@dataclass(slots=True, eq=False)
class Reply:
    status: int
    headers: bytes
    """Whole lines, without Content-Length."""
    body: bytes


EMPTY = Reply(200, b"", b"")


def json_reply(document: Any, status: int = 200) -> Reply:
    """The document may hold NumPy scalars and contiguous arrays."""
    try:
        return Reply(status, JSON_HEADERS, orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))
    except orjson.JSONEncodeError:
        return Reply(status, JSON_HEADERS, orjson.dumps(_escaped(document), option=orjson.OPT_SERIALIZE_NUMPY))


def _escaped(value: Any) -> Any:
    """A client's text or a file's name may hold lone surrogates, which orjson refuses."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escaped, value))
    return encodable(value) if isinstance(value, str) else value


def plain_error(error: RequestError) -> tuple[int, Any]:
    """The error form of the v2 and v1 APIs."""
    return error.http_status, {"error": str(error)}


def error_reply(error: RequestError, form: ErrorForm) -> Reply:
    status, document = form(error)
    return Reply(status, JSON_HEADERS + error.http_headers, json_reply(document).body)


@dataclass(frozen=True, slots=True)
class Target:
    """What a request's line and headers say, once they have been matched to a route."""

    params: Mapping[str, str]
    """The values of the path's placeholders."""
    query: bytes
    headers: Mapping[str, str]
    """Under lower-case names, and without the key."""
    errors: ErrorForm


class Client(Protocol):
    """Where the reply to an HttpInference goes."""

    def answer(self, request: ClientRequest, reply: Reply) -> None: ...


class HttpInference(ClientRequest):
    """The codec of a route that is exactly one inference.

    A subclass has `decode`, which fills in `inputs` and `wanted` from `body`, and `encode`, which returns a Reply.
    It overrides `model` unless the path names the model as `{name}`, and perhaps `{version}`.
    """

    reads_in_place = False
    """Whether `body` may be a memoryview, which saves a copy of large binary tensors."""

    def __init__(self, body: Any, target: Target, client: Client) -> None:
        ClientRequest.__init__(self, len(body))
        self.body: bytes = body
        self.target, self._client = target, client

    @property
    def headers(self) -> Mapping[str, str]:
        return self.target.headers

    def model(self, service: Service) -> tuple[str, str]:
        params = self.target.params
        return params["name"], params.get("version", "")

    def send(self, reply: Reply) -> None:
        self._client.answer(self, reply)

    def refuse(self, error: RequestError) -> None:
        self._client.answer(self, error_reply(error, self.target.errors))


class Call:
    """One request to a handler. The handler's task is cancelled if the client leaves."""

    def __init__(self, service: Service, target: Target, body: bytes, client: Client, began: float) -> None:
        self.service, self.body = service, body
        self.params, self.headers = target.params, target.headers
        self._target, self._client, self._began = target, client, began
        self._open: dict[Request, asyncio.Future[Any]] = {}
        self._parsed: dict[str, Any] = {}
        self.has_inferred = False
        self.has_keys, self.is_admin = True, False
        """Whether the server asks for keys, and whether this caller may use the admin routes."""

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._target.query.decode(errors="replace"), keep_blank_values=True))

    def json(self) -> dict[str, Any]:
        """The body as a JSON object. An empty body is an empty object."""
        document = self._read(self._parse_json)
        if not isinstance(document, dict):
            raise BadRequest("the request must be a JSON object")
        return document

    def form(self) -> dict[str, bytes]:
        """The fields and files of a multipart or URL-encoded body."""
        fields: dict[str, bytes] = self._read(self._parse_form)
        return fields

    def replace_body(self, body: bytes) -> None:
        self.body, self._parsed = body, {}

    def read_ahead(self) -> None:
        """Parse a large body, in a thread, so that `json` or `form` returns at once. They report any mistake."""
        is_form = self.headers.get("content-type", "").lower().startswith("multipart/")
        with suppress(RequestError):
            self._read(self._parse_form if is_form else self._parse_json)

    def _parse_json(self) -> Any:
        return parse(self.body or b"{}")

    def _parse_form(self) -> dict[str, bytes]:
        return parse_form(self.body, self.headers.get("content-type", ""))

    def _read(self, parser: Callable[[], Any]) -> Any:
        if parser.__name__ not in self._parsed:
            try:
                self._parsed[parser.__name__] = parser()
            except RequestError as error:
                self._parsed[parser.__name__] = error.with_traceback(None)
        if isinstance(outcome := self._parsed[parser.__name__], RequestError):
            raise outcome.within("")
        return outcome

    async def infer(
        self,
        name: str,
        inputs: Answers,
        outputs: Sequence[str] = (),
        version: str = "",
        parameters: Mapping[str, Any] | None = None,
    ) -> Answers:
        """Run a model through its queue, like any client. No `outputs` means all of them."""
        answers: Answers = await self.submit(name, partial(InternalRequest, inputs, outputs, parameters or {}), version)
        return answers

    async def submit(self, name: str, make: Callable[[Listener], InternalRequest], version: str = "") -> Any:
        """`infer`, for any kind of internal request. Returns its result, or raises its error."""
        request = make(lambda sent, outcome, _: self._end(sent, outcome))
        request.streams, request.origin = False, _Origin(self.headers)
        outcome = self._expect(request)
        self.service.infer(name, version, request, self._began)
        if isinstance(result := await outcome, RequestError):
            raise result
        return result

    async def run(self, codec: type[HttpInference], **params: str) -> Reply:
        """Answer with a codec, as if the path also had these `params`."""
        request = codec(self.body, replace(self._target, params={**self.params, **params}), self)
        outcome: asyncio.Future[Reply] = self._expect(request)
        self.service.submit(request, self._began)
        return await outcome

    def close(self) -> None:
        """Abandon the inferences that the handler has left running."""
        requests, self._open = self._open, {}
        for request, outcome in requests.items():
            outcome.cancel()
            request.abandon()

    def answer(self, request: ClientRequest, reply: Reply) -> None:
        self._end(request, reply)

    def _expect(self, request: Request) -> asyncio.Future[Any]:
        outcome = self._open[request] = asyncio.get_running_loop().create_future()
        self.has_inferred = True
        return outcome

    def _end(self, request: Request, result: object) -> None:
        if (outcome := self._open.pop(request, None)) and not outcome.done():
            outcome.set_result(result)


class _Origin(Request):
    """Carries a call's headers to the logs and traces of its internal requests."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        super().__init__(0)
        self._headers = headers

    @property
    def headers(self) -> Mapping[str, str]:
        return self._headers
