image:
  # Build it with deploy/Dockerfile, and push it where the cluster can pull it.
  repository: rouse
  # By default the chart's appVersion.
  tag: ""
  # Such as sha256:0123..., which then decides instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gateway:
  enabled: true

# The text of rouse.toml: --set-file config=rouse.toml. A change is picked up without a restart.
config: |
  schema_version = 1
# Further files beside it, by name, for `source`, `apps` and `waiting_page`. A name may have directories, such as
# previews/a.toml. Once any has, adding or removing a file replaces the gateways, one at a time.
files: {}
# "app" for ordinary applications, or "function". Empty leaves that to the file.
profile: ""

# Every service answers at SERVICE.NAME.DOMAIN. Empty leaves that to the file.
domain: ""
# Each namespace that matches opts in as a whole, such as "rouse/enabled=true". The terms KEY=VALUE, KEY!=VALUE, KEY
# and !KEY may be joined by commas. See docs/reference/kubernetes.md for the rights that this takes.
namespaceSelector: ""
# Let `rouse logs` and `rouse status` show pods' output in those. That is a right to every pod's output in the cluster.
readLogsEverywhere: false
# Where workloads may opt in by label.
watchNamespaces: []
# Further namespaces that a `workload` in the file names.
workloadNamespaces: []
# `helm uninstall` first runs `rouse restore`, which gives every workload back and removes what Rouse has made.
restoreOnUninstall: true
# The cluster's pods have IPv6 addresses, alone or beside IPv4.
ipv6: false

# Ceilings from the room that is left, for which the controller reads every node and pod of the
# cluster; see docs/reference/capacity.md. Their other settings go under [capacity] in `config`.
ceilings:
  enabled: true
  # Give the services' pods the runtime PriorityClass below, so that they yield to all others.
  yield: false
  # The cluster adds nodes for pods that are Pending, so a wake asks for its pod even when there is no room.
  clusterAutoscaler: false

# Warm pools; see docs/reference/pools.md. Their other settings go under [pools] in `config`.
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

# Every gateway admits and wakes, and one of them owns the Lease; see docs/reference/reliability.md.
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
  # Further such Secrets. A client gets the certificate that has the name it asks for, and otherwise that of `secret`.
  moreSecrets: []
  # Of services and pools.
  listeners: [services]
  # With a port here, the Service also takes plain HTTP on it.
  plainPort: null
  # Plain requests are redirected to HTTPS, on service.port.
  redirect: false

# How long a gateway that is stopped goes on accepting, until every node has seen it leave the Services.
preStopSeconds: 3
# How long it then waits for its requests.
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
podLabels: {}
# These two are laid over the chart's own, which meet the `restricted` Pod Security Standard. A key that is set to ""
# is left out, as OpenShift needs for runAsUser, runAsGroup and fsGroup.
podSecurityContext: {}
securityContext: {}
# For both containers.
extraVolumes: []
extraVolumeMounts: []

serviceAccount:
  annotations: {}

service:
  type: ClusterIP
  port: 8082
  annotations: {}

networkPolicy:
  enabled: true
  # Who may send requests, as NetworkPolicy peers. Empty is anyone.
  from: []
  # Who may connect to services' own ports; see docs/reference/tcp.md. By default, the pods of this namespace.
  servicePortsFrom:
    - podSelector: {}
  # The ports that `listen` names in `config`, such as 5432.
  servicePorts: []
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

# `rouse capacity`, for Fission's Functions; see docs/reference/capacity.md. It needs no gateway.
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
  reservePending: false
  runtimePriorityClass: ""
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
