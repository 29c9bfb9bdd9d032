"""OpenTelemetry spans, sent over OTLP/HTTP. Only `--otlp-endpoint` imports this, since the packages are optional."""

import re
import threading
import time
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from opweave import Error
from opweave_server.observe.logs import log, printable

Interval = tuple[float, float]
"""A start and an end, as `perf_counter` gives them."""
_LAST_SPANS_SECONDS = 3


class Spans:
    """Makes the spans of finished requests, and sends them in batches from a thread."""

    def __init__(self, endpoint: str) -> None:
        if not (parts := re.fullmatch(r"(https?://[^/\s]+)(/\S+)?/?", endpoint, re.IGNORECASE)):
            raise Error(f"--otlp-endpoint is {endpoint!r}, not a URL such as http://localhost:4318")
        # Attributes that are given to `create` would win over the user's OTEL_* variables.
        resource = Resource.create({"service.name": "opweave", **OTELResourceDetector().detect().attributes})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(parts[1] + (parts[2] or "/v1/traces"))))
        self._tracer = self._provider.get_tracer("opweave")
        self._propagator = TraceContextTextMapPropagator()

    def add(
        self, facts: Mapping[str, str], headers: Mapping[str, str], whole: Interval, stages: Mapping[str, Interval]
    ) -> dict[str, str]:
        """The spans of a request that is over. Returns the ids that tie a line of the log to them."""
        epoch = time.time_ns() - time.perf_counter_ns()

        def at(moment: float) -> int:
            return epoch + round(moment * 1e9)

        name = printable(f"infer {facts['model']}") if "model" in facts else "infer"
        span = self._tracer.start_span(
            name, self._propagator.extract(headers), SpanKind.SERVER, start_time=at(whole[0])
        )
        if span.is_recording():
            # One lone surrogate would keep a whole batch of spans from being encoded.
            span.set_attributes({f"opweave.{key}": printable(value) for key, value in facts.items() if key != "error"})
            if "error" in facts:
                span.set_status(StatusCode.ERROR, printable(facts["error"]))
            inside = set_span_in_context(span)
            for stage, (start, end) in stages.items():
                self._tracer.start_span(stage, inside, start_time=at(start)).end(at(end))
        span.end(at(whole[1]))
        ids = span.get_span_context()
        return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}

    def close(self) -> None:
        # The SDK waits half a minute for a collector, and its `force_flush` ignores the timeout that it is given.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_SPANS_SECONDS)
        if closing.is_alive():
            log.warning("stopping without waiting any longer for the trace collector")
