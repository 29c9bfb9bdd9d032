{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "opweave.name" . }}
  labels: {{ merge (dict) .Values.serviceMonitor.labels (include "opweave.labels" . | fromYaml) | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "opweave.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {targetLabel: job, replacement: {{ include "opweave.name" . }}}
{{- end }}
