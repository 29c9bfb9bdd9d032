"""TF Serving's gRPC API. Its REST API is in v1.py."""

from collections.abc import Mapping

from google.protobuf.json_format import ParseDict

from opweave import Array
from opweave.graph import DEFAULT_SIGNATURE
from opweave_server.api.routes import Role
from opweave_server.api.rpcs import Fields, GrpcInference, RpcGroup
from opweave_server.api.service import Service
from opweave_server.api.v1 import labelled_version, version_statuses
from opweave_server.protocol.columns import as_answered
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.messages import Message, message_class
from opweave_server.protocol.outputs import presented
from opweave_server.protocol.signature import Signature
from opweave_server.protocol.tf_serving import examples, tensors
from opweave_server.protocol.tf_serving.metadata import signature_def_map

_PACKAGE = "tensorflow.serving"
PREDICTION_RPCS = RpcGroup(f"{_PACKAGE}.PredictionService", Role.INFER)
MODEL_RPCS = RpcGroup(f"{_PACKAGE}.ModelService", Role.INFER)


def _model(service: Service, spec: Message) -> tuple[str, str]:
    if not spec.name:
        raise BadRequest("the request has no model_spec.name")
    if spec.version_label:
        return spec.name, labelled_version(service, spec.name, spec.version_label)
    return spec.name, str(spec.version.value) if spec.HasField("version") else ""


class _Inference(GrpcInference):
    def model(self, service: Service) -> tuple[str, str]:
        return _model(service, self.message.model_spec)

    def _response(self, kind: str, signature: Signature, **fields: object) -> Message:
        name = self.message.model_spec.signature_name or DEFAULT_SIGNATURE
        spec = {"name": signature.name, "version": {"value": int(signature.version)}, "signature_name": name}
        return message_class(kind, _PACKAGE)(model_spec=spec, **fields)

    def _read_examples(self, signature: Signature, *outputs: str) -> None:
        signature, given = self.choose(signature, self.message.model_spec.signature_name), self.message.input
        listed = getattr(given, given.WhichOneof("kind") or "example_list")
        examples.want_scores(self, signature, outputs)
        examples.read_examples(self, signature, listed.examples, listed.context)


@PREDICTION_RPCS.add("Predict")
class Predict(_Inference):
    def decode(self, signature: Signature) -> None:
        signature = self.choose(signature, self.message.model_spec.signature_name)
        tensors.read_inputs(self, signature, self.message.inputs)
        wanted = [signature.wanted(name, {}) for name in dict.fromkeys(self.message.output_filter)]
        self.wanted = wanted or signature.all_outputs()

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Message:
        response = self._response("PredictResponse", signature)
        for wanted in self.wanted:
            if (array := answers.get(wanted.tensor.name)) is not None:
                tensors.write_tensor(
                    response.outputs[wanted.name], *presented(signature, wanted, as_answered(self, array))
                )
        return response


@PREDICTION_RPCS.add("Classify")
class Classify(_Inference):
    def decode(self, signature: Signature) -> None:
        self._read_examples(signature, "scores", "classes")

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Message:
        rows = examples.classifications(self, answers)
        listed = [{"classes": [{"label": label, "score": score} for label, score in row]} for row in rows]
        return self._response("ClassificationResponse", signature, result={"classifications": listed})


@PREDICTION_RPCS.add("Regress")
class Regress(_Inference):
    def decode(self, signature: Signature) -> None:
        self._read_examples(signature, "outputs")

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Message:
        listed = [{"value": value} for value in examples.regressions(self, answers)]
        return self._response("RegressionResponse", signature, result={"regressions": listed})


@PREDICTION_RPCS.add("GetModelMetadata")
async def get_model_metadata(service: Service, request: Message) -> Fields:
    if set(request.metadata_field) != {"signature_def"}:
        raise BadRequest(f"metadata_field must be ['signature_def'], not {shown(list(request.metadata_field))}")
    signature = (await service.repository.acquire(*_model(service, request.model_spec))).pipeline.signature
    # Our schema has no names for the axes of a shape, which are always empty.
    definitions = ParseDict(signature_def_map(signature), message_class("SignatureDefMap", _PACKAGE)(), True)
    packed = {"type_url": f"type.googleapis.com/{_PACKAGE}.SignatureDefMap", "value": definitions.SerializeToString()}
    spec = {"name": signature.name, "version": {"value": int(signature.version)}}
    return {"model_spec": spec, "metadata": {"signature_def": packed}}


@MODEL_RPCS.add("GetModelStatus")
async def get_model_status(service: Service, request: Message) -> Fields:
    statuses = await version_statuses(service, *_model(service, request.model_spec))
    return {"model_version_status": [status | {"version": int(status["version"])} for status in statuses]}
