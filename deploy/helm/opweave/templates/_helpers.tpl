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

{{/* The bytes of --max-memory: a share of the memory limit. Empty if there is no limit. */}}
{{- define "opweave.maxMemory" -}}
{{- $percent := float64 .Values.maxMemoryPercent -}}
{{- if or (le $percent 0.0) (ge $percent 100.0) -}}
{{- fail "maxMemoryPercent must be a number between 0 and 100" -}}
{{- end -}}
{{- with ((.Values.resources).limits).memory -}}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- $number := toString . | trimSuffix $unit | float64 -}}
{{- if not (and (hasKey $units $unit) (gt $number 0.0)) -}}
{{- fail (printf "resources.limits.memory is %v, not a size such as 2Gi" .) -}}
{{- end -}}
{{- divf (mulf $number (get $units $unit) $percent) 100 | int64 -}}
{{- end -}}
{{- end -}}
