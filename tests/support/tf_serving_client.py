"""Makes calls through tensorflow-serving-api's own stubs, one for each line of JSON that it reads.

It runs in an environment of its own, because the stubs import TensorFlow. A line has the address, the method and the
request in protobuf's JSON form. `arrays` are further inputs, each a dtype and its values, for `tf.make_tensor_proto`.
"""

import json
import sys

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict, ParseDict
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

PREDICTION, MODEL = prediction_service_pb2_grpc.PredictionServiceStub, model_service_pb2_grpc.ModelServiceStub
METHODS = {
    "Predict": (PREDICTION, predict_pb2.PredictRequest),
    "Classify": (PREDICTION, classification_pb2.ClassificationRequest),
    "Regress": (PREDICTION, regression_pb2.RegressionRequest),
    "GetModelMetadata": (PREDICTION, get_model_metadata_pb2.GetModelMetadataRequest),
    "GetModelStatus": (MODEL, get_model_status_pb2.GetModelStatusRequest),
}


def plain(array):
    return np.char.decode(array.astype(bytes)).tolist() if array.dtype == object else array.astype(float).tolist()


def call(address, method, request, arrays):
    stub, request_class = METHODS[method]
    message = ParseDict(request, request_class())
    for name, (dtype, values, *shape) in arrays.items():
        message.inputs[name].CopyFrom(tf.make_tensor_proto(values, tf.as_dtype(dtype), *shape))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            response = getattr(stub(channel), method)(message, timeout=60)
        except grpc.RpcError as error:
            return {"code": error.code().name, "error": error.details()}
    answer = MessageToDict(response, preserving_proto_field_name=True)
    if method == "Predict":
        answer["arrays"] = {name: plain(tf.make_ndarray(tensor)) for name, tensor in response.outputs.items()}
    return answer


for line in sys.stdin:
    print(json.dumps(call(*json.loads(line))), flush=True)
