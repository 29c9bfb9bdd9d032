apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: opweave
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: tflite, autoSelect: true}
    - {name: circle, autoSelect: true}
    - {name: paddle-lite, autoSelect: true}
    - {name: samediff, autoSelect: true}
    - {name: graphdef, autoSelect: true}
    - {name: acuity, autoSelect: true}
    # KServe's own runtimes claim these, so a service that wants opweave for them says `runtime: opweave`.
    - {name: onnx, version: "1"}
    - {name: paddle, version: "2"}
    - {name: tensorflow, version: "2"}
    - {name: triton, version: "2"}
  protocolVersions: [v2, grpc-v2, v1]
  containers:
    - name: kserve-container
      # Replace with where you pushed the image that the Dockerfile builds.
      image: registry.example.com/opweave:0.1.0
      args:
        - serve
        - "{{.Name}}=/mnt/models"
        - --host=0.0.0.0
        - --http-port=8080
        - --grpc-port=9000
        - --metrics-port=8002
        - --log-format=json
        # Together, within the default grace period of 30 seconds.
        - --drain-delay=15
        - --drain-seconds=12
        # Under the delay, so that gRPC clients have left by its end.
        - --max-connection-age=10
      startupProbe:
        httpGet: {path: /v2/health/ready, port: 8002}
        periodSeconds: 2
        failureThreshold: 450
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8002}
        periodSeconds: 5
        timeoutSeconds: 5
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
  volumes:
    - {name: scratch, emptyDir: {}}
