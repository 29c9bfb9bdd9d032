{{/* It always holds "opweave", which the alert rules look for in a job's name. */}}
{{- define "opweave.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" (trunc 47 .Release.Name) .Chart.Name) -}}
{{- end -}}

{{- define "opweave.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "opweave.labels" -}}
{{ include "opweave.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Rounded down, since a thread with part of a core is throttled. Empty if no CPU is given. */}}
{{- define "opweave.threads" -}}
{{- with ((.Values.resources).limits).cpu | default ((.Values.resources).requests).cpu -}}
{{- $cpu := toString . -}}
{{- hasSuffix "m" $cpu | ternary (divf (trimSuffix "m" $cpu) 1000) (float64 $cpu) | floor | int | max 1 -}}
{{- end -}}
{{- end -}}
