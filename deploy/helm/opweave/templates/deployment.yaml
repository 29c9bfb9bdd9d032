{{- if not (or .Values.models.volume .Values.models.paths) }}
{{- fail "set models.volume or models.paths" }}
{{- end }}
{{- if and .Values.tls.clientCaSecretName (not .Values.tls.secretName) }}
{{- fail "tls.clientCaSecretName needs tls.secretName" }}
{{- end }}
{{- $secrets := dict "tls" .Values.tls.secretName "client-ca" .Values.tls.clientCaSecretName "api-keys" .Values.apiKeys.secretName }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "opweave.name" . }}
  labels: {{- include "opweave.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 300 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "opweave.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "opweave.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # A Service called opweave-http would set OPWEAVE_HTTP_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      terminationGracePeriodSeconds: {{ addf .Values.drainDelaySeconds .Values.drainSeconds 5 | ceil | int }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        # A fresh volume belongs to root, until the kubelet gives it to this group.
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: opweave
          image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- range .Values.models.paths | default (list "/models") }}
            - {{ quote . }}
            {{- end }}
            - --host=0.0.0.0
            - --log-format=json
            - --model-control={{ .Values.models.control }}
            - --drain-delay={{ .Values.drainDelaySeconds }}
            - --drain-seconds={{ .Values.drainSeconds }}
            {{- with include "opweave.threads" . }}
            - --threads={{ . }}
            {{- end }}
            {{- with include "opweave.maxMemory" . }}
            - --max-memory={{ . }}
            {{- end }}
            {{- with .Values.maxConnectionAgeSeconds }}
            - --max-connection-age={{ . }}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientCaSecretName }}
            - --tls-client-ca=/secrets/client-ca/ca.crt
            {{- end }}
            {{- if .Values.apiKeys.secretName }}
            - --api-keys=/secrets/api-keys/{{ .Values.apiKeys.key }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .Values.env }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The metrics port has no TLS, and the kubelet has no client certificate.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ divf .Values.startupSeconds 2 | ceil | int }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # A restart loads every model again, so a pod that is only short of CPU gets a minute.
          livenessProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.models.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - {{ merge (dict "name" "scratch") (.Values.scratch | default (dict "emptyDir" dict)) | toJson }}
        {{- with .Values.models.volume }}
        {{- /* fsGroup would change the group of every file on a claim that is not itself read-only. */}}
        {{- $claim := hasKey . "persistentVolumeClaim" | ternary (dict "persistentVolumeClaim" (dict "readOnly" true)) dict }}
        - {{ mergeOverwrite $claim . (dict "name" "models") | toJson }}
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "opweave.selector" . | nindent 14 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
