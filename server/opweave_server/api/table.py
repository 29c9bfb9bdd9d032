"""The table of every HTTP route and every RPC. The transports, their guards and the OpenAPI page all read it."""

from opweave_server.api import admin, health, tf_serving, ui, v1, v2, v2_stream
from opweave_server.api.openapi import docs_routes
from opweave_server.api.reflection import reflection_rpcs
from opweave_server.api.tasks import cohere, deepstack, hugging_face, openai, tei

ROUTES = [
    *health.ROUTES,
    *v2.ROUTES,
    *v1.ROUTES,
    *openai.ROUTES,
    *cohere.ROUTES,
    *hugging_face.ROUTES,
    *tei.ROUTES,
    *deepstack.ROUTES,
    *admin.ROUTES,
    *ui.ROUTES,
]
ROUTES += docs_routes(ROUTES)

RPCS = [
    *health.RPCS,
    *v2.RPCS,
    *v2_stream.RPCS,
    *tf_serving.PREDICTION_RPCS,
    *tf_serving.MODEL_RPCS,
    *admin.RPCS,
]
RPCS += reflection_rpcs(RPCS)
