{{/* The rules for following and scaling workloads of the given kinds. */}}
{{- define "rouse.scalingRules" -}}
- apiGroups: [apps]
  resources: {{ toJson . }}
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [{{ range . }}{{ . }}/scale, {{ end }}]
  verbs: [patch]
# The patch is the deletion cost, by which a drained pod is the one to go.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch]
# A pod in a kubelet's back-off is replaced.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
# Only a pod's events say why its volumes cannot be mounted.
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]
- apiGroups: [metrics.k8s.io]
  resources: [pods]
  verbs: [list]
{{- end }}

{{/* The further rules for someone else's workloads. */}}
{{- define "rouse.borrowingRules" -}}
# Rouse's two annotations are written through the status, which cannot change what runs. A ReplicaSet gets copies of them.
- apiGroups: [apps]
  resources: [deployments/status, statefulsets/status, replicasets/status]
  verbs: [patch]
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [list]
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [list, watch]
{{- end }}

{{/* The further rules for leading Services through the gateway. */}}
{{- define "rouse.serviceRules" -}}
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch, patch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch]
{{- end }}

{{- define "rouse.logRules" -}}
- apiGroups: [""]
  resources: [pods/log]
  verbs: [get]
{{- end }}
