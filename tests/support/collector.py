"""An OpenTelemetry collector on loopback, which keeps the spans that it gets over OTLP/HTTP."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import wait_for


class Collector(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.paths, self.services = [], set(), set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            self.server.paths.add(self.path)
            for group in message.resource_spans:
                self.server.services.add(attributes(group.resource)["service.name"])
                self.server.received += [span for scope in group.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    def request(self, request_id):
        """Its span, and those below it. A request's own span is the last to be sent."""
        (top,) = wait_for(lambda: [s for s in self.received if attributes(s).get("opweave.request_id") == request_id])
        return top, [span for span in self.received if span.parent_span_id == top.span_id]


def attributes(owner):
    return {pair.key: pair.value.string_value for pair in owner.attributes}
