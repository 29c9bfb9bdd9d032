"""The long path, which runs in an asyncio task: handlers, compressed bodies, browsers, and callers without a key."""

import asyncio
from contextlib import suppress

from opweave_server.api.calls import Call, Client, Reply, error_reply
from opweave_server.api.routes import Role
from opweave_server.observe.traces import KEY_LABEL, log_admin_call
from opweave_server.protocol.errors import BadRequest, Forbidden, RequestError, as_request_error
from opweave_server.scheduling.offloading import SMALL_BYTES
from opweave_server.transport.http.browsers import is_from_foreign_page, preflight_reply
from opweave_server.transport.http.compression import MOST_COMPRESSED_INLINE, compressed, inflated
from opweave_server.transport.http.head import Head
from opweave_server.transport.http.site import Site


async def respond(site: Site, head: Head, role: Role, body: bytes, client: Client, began: float) -> Reply:
    route, call = head.route, Call(site.service, head.target, body, client, began)
    if head.method == b"OPTIONS" and (answer := preflight_reply(call.headers, site.access.origins)):
        return head.with_cors(answer)
    admitted, memory, held = False, site.service.memory, 0
    try:
        if len(body) > SMALL_BYTES and route.key_field:
            await asyncio.to_thread(call.read_ahead)
        _guard(site, head, role, call)
        if encoding := call.headers.get("content-encoding"):
            call.replace_body(await inflated(body, encoding, site.limit, memory))
        if route.handler and len(call.body) > SMALL_BYTES:
            # The body, and what is parsed from it.
            memory.claim(2 * len(call.body), "the request")
            held = 2 * len(call.body)
            await asyncio.to_thread(call.read_ahead)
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
        if (route.infers and not call.has_inferred) or (error is not cause and error.outcome == "error"):
            site.count(error, call.params.get("name", ""))
        elif not admitted and site.limit:
            # Alerts should see a wrong key on any route, but it is no failed inference for the page to list.
            site.service.repository.unrouted[error.outcome] += 1
        reply = error_reply(error, route.errors)
    finally:
        memory.held -= held
        call.close()
    return head.with_cors(reply)


def _guard(site: Site, head: Head, role: Role, call: Call) -> None:
    route, keys = head.route, site.access.keys
    if keys and route.key_field and role < route.role:
        with suppress(BadRequest):
            caller = keys.caller_with(call.form().get(route.key_field, b""))
            role, call.headers = max(role, caller.role), {**call.headers, KEY_LABEL: caller.label}
    error: RequestError | None = role.denial(route.role)
    call.has_keys = keys is not None
    call.is_admin = role is Role.ADMIN if keys else not is_from_foreign_page(call.headers)
    if not keys and route.role is Role.ADMIN and not call.is_admin:
        error = Forbidden("a web page can only change a server that has keys; see --api-keys")
    if error:
        raise error
    if route.role is Role.ADMIN and head.method == b"POST":
        log_admin_call(head.url.partition(b"?")[0].decode("latin-1"), call.headers)
