image:
  # Build it with deploy/Dockerfile, and push it where the cluster can pull it.
  repository: rouse
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gateway:
  enabled: true

# The text of rouse.toml: --set-file config=rouse.toml. A change is picked up without a restart.
config: |
  schema_version = 1
# Further files beside it, by name, for `source`, `apps` and `waiting_page`.
files: {}

# Every service answers at SERVICE.NAME.DOMAIN. Empty leaves that to the file.
domain: ""
# Where workloads may opt in by label.
watchNamespaces: []
# Further namespaces that a `workload` in the file names.
workloadNamespaces: []

# Ceilings from the room that is left, for which the controller reads every node and pod of the
# cluster; see docs/capacity.md. Their other settings go under [capacity] in `config`.
ceilings:
  enabled: true
  # Give the services' pods the runtime PriorityClass below, so that they yield to all others.
  yield: false

# Warm pools; see docs/pools.md. Their other settings go under [pools] in `config`.
pools:
  enabled: false
  # Where the pools are.
  namespaces: []
  # A Secret of this namespace, whose key key.pem is the PASETO private key.
  keySecret: ""
  # Who may call functions, as NetworkPolicy peers. A caller can choose any tenant.
  from:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          rouse/pool-caller: "true"

# Every gateway admits and wakes, and one of them owns the Lease; see docs/reliability.md.
replicaCount: 2
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
# A Secret of this namespace, whose key `secret` is what the controllers know each other by. By
# default the chart makes one. Name your own where the chart is only rendered, as by Argo CD.
peerSecret: ""
# A Secret of this namespace, whose key `token` is the admin token. By default each gateway makes its own.
adminTokenSecret: ""

# TLS on the gateway's own listeners. A renewed certificate is picked up without a restart.
tls:
  # A kubernetes.io/tls Secret of this namespace.
  secret: ""
  # Of services and pools.
  listeners: [services]

# How long a gateway that is stopped waits for its requests.
drainSeconds: 60
# Further ROUSE_* variables for both containers, by name.
env: {}

resources:
  proxy:
    requests: { cpu: 100m, memory: 64Mi }
    limits: { memory: 512Mi }
  controller:
    requests: { cpu: 50m, memory: 64Mi }
    limits: { memory: 256Mi }
nodeSelector: {}
tolerations: []
affinity: {}
# By default the gateways prefer different nodes.
topologySpreadConstraints: []
priorityClassName: ""
podAnnotations: {}

service:
  type: ClusterIP
  annotations: {}

networkPolicy:
  enabled: true
  # Who may send requests, as NetworkPolicy peers. Empty is anyone.
  from: []
  # Who may read the metrics.
  metricsFrom:
    - namespaceSelector: {}

ingress:
  enabled: false
  className: ""
  annotations: {}
  # Such as "*.demo.example.com".
  hosts: []
  tls: []

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# `rouse capacity`, for Fission's Functions; see docs/capacity.md. It needs no gateway.
capacity:
  enabled: false
  # The copies elect one writer.
  replicaCount: 1
  # Without this it may only list, and does so at the interval.
  watch: true
  resources:
    requests: { cpu: 20m, memory: 32Mi }
    limits: { memory: 512Mi }
# Its settings, under Autofission's names.
controller:
  intervalSeconds: 15
  requestTimeoutSeconds: 10
  retryAttempts: 3
  fetcherCpuRequest: 10m
  fetcherMemoryRequest: 16Mi
  managedLabel: autoscaling.fission.io/cluster-capacity
  managedValue: "true"
  includeTaintedNodes: false
  logLevel: INFO
  model: autofission
  fairShare: false
  headroomPercent: 0
# Neither preempts. The runtime one is for elastic pods, and is kept on uninstall.
priorityClasses:
  create: true
  controller:
    # By default RELEASE-controller.
    name: ""
    value: 1000000
  runtime:
    # By default RELEASE-runtime.
    name: ""
    value: -10
