image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Give a volume, some paths, or both.
models:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted read-only at /models.
  volume: {}
  # What to serve: s3://, gs:// and hf:// addresses, or paths under /models. All of /models, if empty.
  paths: []
  # none, poll, explicit or lazy.
  control: none

# Further flags of `opweave serve`.
extraArgs: []
# An object store's credentials go here, such as envFrom: [{secretRef: {name: s3}}].
env: []
envFrom: []

# Ignored with autoscaling.
replicas: 2

# The whole cores of the CPU limit, or else of the request, are the server's --threads.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 2Gi}

# The share of the memory limit that requests may use, as --max-memory.
# The models' weights and the server itself must fit in the rest, so lower it for large models.
maxMemoryPercent: 50

# /tmp holds a private copy of each loaded model, besides uploads and downloads from an object store or the hub.
# Any volume source; an emptyDir, if empty. One with `medium: Memory` counts against the memory limit.
scratch: {}

# How long a pod may take to fetch and load its models before it is restarted.
startupSeconds: 900
# After SIGTERM, how long it goes on answering while it is taken out of the Service.
drainDelaySeconds: 20
# How long it then waits for work in flight. The pod's grace period is these two, and five seconds more.
drainSeconds: 30
# Clients reconnect this often, and so reach new replicas. 0 turns it off.
# Keep it well under drainDelaySeconds: it is also how gRPC clients leave a pod that is about to stop.
maxConnectionAgeSeconds: 10

tls:
  # A secret with tls.crt and tls.key.
  secretName: ""
  # A secret with ca.crt. With it, clients need a certificate from that authority.
  clientCaSecretName: ""

apiKeys:
  # A secret in which `key` holds lines of KEY ROLE.
  secretName: ""
  key: api-keys

service:
  type: ClusterIP
  annotations: {}

serviceAccountName: ""

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs KEDA, and a Prometheus that scrapes the ServiceMonitor.
autoscaling:
  enabled: false
  prometheusAddress: ""
  minReplicas: 2
  maxReplicas: 10
  # The mean time that a request may wait in a queue.
  queueMilliseconds: 50

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
