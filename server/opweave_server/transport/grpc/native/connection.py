"""One HTTP/2 connection of the gRPC port. This is the only module that uses ngh2, a binding of libnghttp2.

What we assume of ngh2, each of which tests/server/transport/test_grpc_frames.py exercises:

- It checks frames, pseudo-headers and flow control, and it answers pings and settings by itself.
- After a violation it either raises, and is then unusable, or gives ConnectionClosed once its GOAWAY has been taken.
- Every stream ends with StreamClosed, which may also come from `data_to_send`.
- One batch of events may open a stream and close it. Sending on that stream then raises NGH2Error, and does no harm.
- Replies wait inside it, without a copy, until the client's window is open and `data_to_send` takes them.
- It grants more window as data arrives, except on a stream whose window has been set to 0.
"""

import asyncio
import math
import random
from contextlib import suppress
from time import perf_counter
from typing import Any, cast

import ngh2
from ngh2 import DataReceived, ErrorCode, NGH2Error, RequestReceived, Setting, StreamClosed

from opweave_server.protocol.errors import RequestError, TooSlow, Unavailable
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.transport.grpc.native.calls import Call, StreamingCall, UnaryCall
from opweave_server.transport.grpc.native.floods import IDLE_FRAMES_A_SECOND, MOST_IDLE_FRAMES, FrameBudget, PingStrikes
from opweave_server.transport.grpc.native.framing import (
    OK_TRAILERS,
    PREFIX,
    Head,
    Headers,
    read_head,
    trailers_of,
    trailers_only,
)
from opweave_server.transport.grpc.settings import MOST_OPEN_CALLS, GrpcSettings
from opweave_server.transport.grpc.site import GrpcSite
from opweave_server.transport.timeouts import Timeouts

_CALL_WINDOW, _CONNECTION_WINDOW = 1 << 22, 1 << 24
_WRITE_BYTES = 1 << 18
_MOST_QUEUED_BY_A_STREAM = 1 << 16
# A connection whose unsent replies take more than this share of the memory for requests may start no call.
_MOST_UNREAD_SHARE = 1 / 4
_UNREAD = "this connection has too many unread replies (--max-memory)"
_AGE_JITTER = 0.1
_KEEPALIVE, _FAREWELL = b"alive?  ", b"goodbye "
_SETTINGS = {
    Setting.MAX_CONCURRENT_STREAMS: MOST_OPEN_CALLS,
    Setting.INITIAL_WINDOW_SIZE: _CALL_WINDOW,
    Setting.MAX_HEADER_LIST_SIZE: MOST_HEADER_BYTES,
}
_CONFIGURATION = ngh2.Configuration(
    # Past these ngh2 ends the whole connection. They are above our own limit, which only refuses the one call.
    max_inbound_header_list_size=4 * MOST_HEADER_BYTES,
    max_inbound_header_count=MOST_HEADER_BYTES // 8,
    max_continuations=16,
    # FrameBudget counts resets. The second limit is for the frames that ngh2 drops without an event.
    stream_reset_rate_limit=(1 << 32, 1 << 32),
    glitch_rate_limit=(MOST_IDLE_FRAMES, IDLE_FRAMES_A_SECOND),
)


class GrpcConnection(asyncio.Protocol):
    """Turns one client's frames into calls and their replies into frames, and ends the connection when it must."""

    def __init__(
        self, site: GrpcSite, timeouts: Timeouts, settings: GrpcSettings, connections: set["GrpcConnection"]
    ) -> None:
        self.site, self._timeouts, self._settings, self._connections = site, timeouts, settings, connections
        self._memory, self._loop = site.service.memory, asyncio.get_running_loop()
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._calls: dict[int, Call | None] = {}
        """Each open stream. One that was refused at its headers has no call."""
        self._last_headers: Headers = ()
        self._last_head: Head
        self._budget, self._strikes = FrameBudget(), PingStrikes(settings)
        self._draining: dict[int, asyncio.Future[None]] = {}
        self._stalled: dict[int, tuple[tuple[int, int], float]] = {}
        """How far each ended or blocked call's replies had come at the last check, and since when."""
        self._replies = self._queued_bytes = self._written_bytes = self._held = 0
        self._will_flush = self._writing_paused = self._greeted = self._leaving = self._closed = False
        self._opened = self._last_heard = self._last_busy = self._last_written = perf_counter()
        self._written_at_check = self._pings_without_data = self._output_at_ping = 0
        self._pinged, self._farewell_due, self._close_due = -math.inf, math.inf, math.inf
        # Clients that connected together then leave at different times.
        self._too_old = self._opened + (settings.max_age or timeouts.age or math.inf) * random.uniform(
            1 - _AGE_JITTER, 1 + _AGE_JITTER
        )
        self._timer: asyncio.TimerHandle | None = None

    # asyncio and the listener call these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if not transport.get_extra_info("sslcontext"):
            # Below this mark, uvloop keeps a reply until the end of its turn. Its TLS layer stalls on so low a one.
            self._transport.set_write_buffer_limits(high=1)
        self._connections.add(self)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_CONNECTION_WINDOW)
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._drop_calls()
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._closed:
            return
        self._last_heard = perf_counter()
        try:
            self._h2.receive_data(data)
        except (NGH2Error, ValueError):
            self.abort()
            return
        self._flush()

    def pause_writing(self) -> None:
        self._writing_paused = True

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._flush_soon()

    def go_away(self) -> None:
        """Ask the client to use another connection, with no call lost.

        The first GOAWAY only warns. The answer to the ping behind it shows that the client has seen the warning, and
        the second GOAWAY then names the last call that is served.
        """
        if not self._greeted:
            self.abort()
        elif not (self._leaving or self._closed):
            self._leaving, self._farewell_due = True, perf_counter() + self._settings.keepalive_timeout
            with suppress(NGH2Error):
                self._h2.send_shutdown_notice()
                # libnghttp2 would send a ping ahead of the GOAWAY that was queued before it.
                self._write(self._h2.data_to_send(_WRITE_BYTES))
                self._h2.ping(_FAREWELL)
            self._flush_soon()

    def abort(self) -> None:
        self._drop_calls()
        self._transport.abort()

    # Calls use these.

    def send(self, stream_id: int, message: bytes, headers: Headers, last: bool) -> None:
        h2, size = self._h2, len(message)
        try:
            if headers:
                h2.send_response(stream_id, headers)
            if size > _MOST_QUEUED_BY_A_STREAM:
                h2.send_data(stream_id, PREFIX.pack(0, size))
                h2.send_data(stream_id, message)
                self._account()
            else:
                h2.send_data(stream_id, PREFIX.pack(0, size) + message)
            if last:
                h2.send_trailers(stream_id, OK_TRAILERS)
        except NGH2Error:
            return
        self._replies += 1
        self._queued_bytes += PREFIX.size + size
        if not last or len(self._calls) > 1:
            # The replies of one batch then leave in one write.
            self._flush_soon()
        elif not self._will_flush:
            self._flush()
        elif not self._writing_paused:
            # The client need not wait for the rest of our turn.
            self._write(h2.data_to_send(_WRITE_BYTES))

    def send_status(self, stream_id: int, error: RequestError | None, first: bool) -> None:
        try:
            if first:
                self._h2.send_response(stream_id, trailers_only(error), end_stream=True)
            else:
                self._h2.send_trailers(stream_id, trailers_of(error))
        except NGH2Error:
            return
        self._replies += 1
        self._flush_soon()

    async def drain(self, stream_id: int) -> None:
        if self._h2.queued_body_size(stream_id) > _MOST_QUEUED_BY_A_STREAM:
            self._draining[stream_id] = self._loop.create_future()
            try:
                await self._draining[stream_id]
            finally:
                del self._draining[stream_id]

    def set_receiving(self, stream_id: int, receiving: bool) -> None:
        with suppress(NGH2Error):
            self._h2.set_local_window_size(_CALL_WINDOW * receiving, stream_id=stream_id)
        self._flush_soon()

    # Frames that arrive

    def _handle(self, events: list[Any]) -> None:
        calls = self._calls
        for event in events:
            kind = type(event)
            if kind is RequestReceived:
                self._open(event)
            elif kind is StreamClosed:
                if (call := calls.pop(event.stream_id, None)) and not call.ended:
                    call.on_client_gone()
            elif kind is DataReceived and (call := calls.get(event.stream_id)) and (event.data or event.end_stream):
                call.receive(event.data, event.end_stream)
            else:
                self._handle_rare(event)
                if self._closed:
                    return

    def _open(self, event: RequestReceived) -> None:
        stream_id, headers, self._last_busy = event.stream_id, event.headers, self._last_heard
        if self._held and self._held > self._memory.limit * _MOST_UNREAD_SHARE:
            return self._refuse_call(stream_id, self.site.service.count(Unavailable(_UNREAD)))
        # A client tends to repeat its headers. With keys they are always read anew, to compare keys in constant time.
        if headers == self._last_headers:
            head = self._last_head
        elif isinstance(read := read_head(headers, self.site), RequestError):
            return self._refuse_call(stream_id, read)
        else:
            head = self._last_head = read
            self._last_headers = () if self.site.access.keys else headers
        kind = StreamingCall if head.rpc.streaming else UnaryCall
        call = self._calls[stream_id] = kind(self, stream_id, head, self._last_heard)
        return call.receive(b"", True) if event.end_stream else None

    def _refuse_call(self, stream_id: int, error: RequestError) -> None:
        self._calls[stream_id] = None
        self.send_status(stream_id, error, True)

    def _handle_rare(self, event: ngh2.Event) -> None:
        match event:
            case ngh2.SettingsReceived():
                self._greeted = True
            case ngh2.PingReceived() if self._strikes.is_one_too_many(self._output(), bool(self._calls)):
                # gRPC's clients know this text, and ping less often after it.
                return self._refuse_connection(b"too_many_pings")
            case ngh2.PingAcknowledged(data) if data == _FAREWELL and self._leaving:
                self._say_last_goaway()
            case ngh2.TrailersReceived(stream_id) if call := self._calls.get(stream_id):
                call.receive(b"", True)
            case ngh2.ConnectionClosed():
                return self._close()
        self._budget.left -= 1
        if self._budget.left < 0 and not self._budget.refill(self._replies, self._sent_bytes()):
            self._refuse_connection(b"too many frames that carry no request")
        return None

    # Frames that leave

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """Act on what has happened, and write as much as the socket takes. The rest stays in ngh2."""
        h2, self._will_flush = self._h2, True
        try:
            while not self._closed:
                if events := h2.events():
                    self._handle(events)
                elif self._writing_paused or not h2.want_write:
                    break
                elif data := h2.data_to_send(_WRITE_BYTES):
                    self._write(data)
                else:
                    self._handle(h2.events())
                    break
        except NGH2Error:
            self.abort()
        self._will_flush = False
        if self._held or h2.queued_body_size():
            self._account()
        if self._draining:
            for stream_id, waiter in self._draining.items():
                if not waiter.done() and h2.queued_body_size(stream_id) <= _MOST_QUEUED_BY_A_STREAM:
                    waiter.set_result(None)

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._written_bytes += len(data)
            self._transport.write(data)

    def _account(self) -> None:
        """Count the unsent replies against --max-memory."""
        held = 0 if self._closed else self._h2.queued_body_size()
        self._memory.held += held - self._held
        self._held = held

    def _sent_bytes(self) -> int:
        return self._queued_bytes - self._h2.queued_body_size()

    def _output(self) -> int:
        return self._replies + self._sent_bytes()

    # Timeouts. One timer looks at them all, so that a call pays nothing for them.

    def _check(self, due: float = math.inf) -> None:
        settings, timeouts, now = self._settings, self._timeouts, perf_counter()
        interval = min(timeouts.handshake, settings.keepalive_time or math.inf, settings.max_age or math.inf, 4) / 4
        self._timer = self._loop.call_later(interval, self._check, now + interval)
        # If the loop has been held up, the client's bytes are waiting for us and not the other way round.
        if now > due + 1:
            return
        if self._written_bytes != self._written_at_check or not self._writing_paused:
            self._written_at_check, self._last_written = self._written_bytes, now
        if self._calls:
            self._last_busy = now
        if (
            now > min(self._close_due, self._too_old + (settings.max_age_grace or math.inf))
            or now - self._last_written > timeouts.idle
            or (not self._greeted and now - self._opened > timeouts.handshake)
        ):
            self.abort()
        elif not self._closed:
            with suppress(NGH2Error):
                self._check_calls(now)
                self._keep_alive(now)
            if now > self._farewell_due:
                self._say_last_goaway()
            if now > self._too_old or now - self._last_busy > timeouts.idle:
                self.go_away()
            self._flush_soon()

    def _check_calls(self, now: float) -> None:
        h2, idle, before, self._stalled = self._h2, self._timeouts.idle, self._stalled, {}
        for stream_id, call in list(self._calls.items()):
            if queued := h2.queued_body_size(stream_id):
                # A call whose own window is open is only waiting for its turn, for as long as others get theirs.
                progress = queued, self._sent_bytes() * (h2.stream_remote_window_size(stream_id) > 0)
                last, since = before.get(stream_id, (None, now))
                self._stalled[stream_id] = progress, since = progress, since if progress == last else now
                if now - since > idle:
                    h2.reset_stream(stream_id, ErrorCode.CANCEL)
            elif not call or call.ended:
                # Its status has left, and its client has not closed its side. A reset would overtake an unsent status.
                if not h2.want_write:
                    h2.reset_stream(stream_id, ErrorCode.NO_ERROR)
            elif call.waiting_since is not None and now - call.waiting_since > idle:
                call.fail(TooSlow())

    def _keep_alive(self, now: float) -> None:
        settings = self._settings
        if self._pinged > self._last_heard:
            if now - self._pinged > settings.keepalive_timeout:
                self.abort()
        elif now - self._last_heard > (settings.keepalive_time or self._timeouts.idle) and (
            self._calls or settings.permit_without_calls
        ):
            self._pings_without_data = 1 + self._pings_without_data * (self._output() == self._output_at_ping)
            self._output_at_ping = self._output()
            if not 0 < settings.max_pings_without_data < self._pings_without_data:
                self._h2.ping(_KEEPALIVE)
                self._pinged = now

    # The end

    def _say_last_goaway(self) -> None:
        if self._farewell_due != math.inf:
            self._farewell_due = math.inf
            with suppress(NGH2Error):
                self._h2.send_goaway()

    def _refuse_connection(self, reason: bytes) -> None:
        with suppress(NGH2Error):
            self._h2.send_goaway(ErrorCode.ENHANCE_YOUR_CALM, debug_data=reason)
            self._write(self._h2.data_to_send(_WRITE_BYTES))
        self._close()
        if not self._transport.is_closing():
            self._transport.pause_reading()

    def _close(self) -> None:
        """Leave the closing to the client for a while. If bytes met a closed socket, its last replies would be lost."""
        self._drop_calls()
        self._close_due = perf_counter() + self._timeouts.handshake
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    def _drop_calls(self) -> None:
        self._closed, calls = True, list(self._calls.values())
        self._calls.clear()
        for call in calls:
            if call and not call.ended:
                call.on_client_gone()
        self._account()
        # The old one may hold replies, and this object may wait for the garbage collector.
        self._h2 = ngh2.Connection(ngh2.Role.SERVER)
