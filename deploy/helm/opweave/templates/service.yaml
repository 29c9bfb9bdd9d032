apiVersion: v1
kind: Service
metadata:
  name: {{ include "opweave.name" . }}
  labels: {{- include "opweave.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "opweave.selector" . | nindent 4 }}
  ports:
    {{- $tls := not (empty .Values.tls.secretName) }}
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ $tls | ternary "https" "http" }}}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: {{ $tls | ternary "https" "kubernetes.io/h2c" }}}
---
# Apart from the other, so that a LoadBalancer does not publish the port that takes no key.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "opweave.name" . }}-metrics
  labels:
    {{- include "opweave.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "opweave.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8002, targetPort: metrics}
