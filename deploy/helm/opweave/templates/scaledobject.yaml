{{- if .Values.autoscaling.enabled }}
{{- $queue := printf "{namespace=%q,job=%q,stage=\"queue\"}" .Release.Namespace (include "opweave.name" .) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "opweave.name" . }}
  labels: {{- include "opweave.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "opweave.name" . }}
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      # Queue time is far from proportional to load, so a reading only says which way to go.
      behavior:
        scaleUp:
          policies: [{type: Percent, value: 50, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 300
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ required "set autoscaling.prometheusAddress" .Values.autoscaling.prometheusAddress | quote }}
        threshold: {{ quote .Values.autoscaling.queueMilliseconds }}
        # With the metrics gone, keep the replicas. An idle server gives 0.
        ignoreNullValues: "false"
        query: >-
          1000 * sum(rate(opweave_stage_duration_seconds_sum{{ $queue }}[1m]))
          / clamp_min(sum(rate(opweave_stage_duration_seconds_count{{ $queue }}[1m])), 0.001)
{{- end }}
