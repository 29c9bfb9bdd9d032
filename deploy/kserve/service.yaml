apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits
spec:
  predictor:
    model:
      modelFormat: {name: onnx}
      runtime: opweave
      protocolVersion: v2
      # A copy of models/digits, on a PersistentVolumeClaim called `models`.
      storageUri: pvc://models/digits
      # For gRPC in place of HTTP, add: ports: [{name: h2c, containerPort: 9000, protocol: TCP}]
