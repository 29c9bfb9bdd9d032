"""The long path, which runs in an asyncio task: handlers, compressed bodies, browsers, and callers without a key."""

import asyncio
from contextlib import suppress

from opweave_server.api.calls import Call, Client, Reply, error_reply
from opweave_server.api.routes import Role
from opweave_server.protocol.errors import BadRequest, Forbidden, RequestError, as_request_error
from opweave_server.transport.http.browsers import is_from_foreign_page, preflight_reply
from opweave_server.transport.http.compression import MOST_COMPRESSED_INLINE, compressed, inflate
from opweave_server.transport.http.head import Head
from opweave_server.transport.http.site import Site


async def respond(site: Site, head: Head, role: Role, body: bytes, client: Client, began: float) -> Reply:
    route, call = head.route, Call(site.service, head.target, body, client, began)
    if head.method == b"OPTIONS" and (answer := preflight_reply(call.headers, site.access.origins)):
        return head.with_cors(answer)
    admitted = False
    try:
        _guard(site, head, role, call)
        if encoding := call.headers.get("content-encoding"):
            call.body = await asyncio.to_thread(inflate, body, encoding, site.limit)
        admitted = True
        if route.handler:
            reply = await route.handler(call)
        elif route.codec:
            reply = await call.run(route.codec)
        if head.reply_encoding and reply.status == 200:
            small, arguments = len(reply.body) <= MOST_COMPRESSED_INLINE, (reply, head.reply_encoding)
            reply = compressed(*arguments) if small else await asyncio.to_thread(compressed, *arguments)
    except Exception as cause:
        error = as_request_error(cause)
        # A model counts the failures of its own requests. A fault of ours always counts, so that alerts see it.
        if (
            not admitted
            or (route.infers and not call.has_inferred)
            or (error is not cause and error.outcome == "error")
        ):
            site.count(error)
        reply = error_reply(error, route.errors)
    finally:
        call.close()
    return head.with_cors(reply)


def _guard(site: Site, head: Head, role: Role, call: Call) -> None:
    route, keys = head.route, site.access.keys
    if keys and route.key_field and role < route.role:
        with suppress(BadRequest):
            role = max(role, keys.role_of_key(call.form().get(route.key_field, b"")))
    error: RequestError | None = role.denial(route.role)
    if not keys and route.role is Role.ADMIN and is_from_foreign_page(call.headers):
        error = Forbidden("a web page can only change a server that has keys; see --api-keys")
    if error:
        raise error
