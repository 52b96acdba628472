{{- if .Values.gateway.enabled }}
{{- $name := include "rouse.name" . }}
{{- $others := concat .Values.watchNamespaces .Values.workloadNamespaces | uniq }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
automountServiceAccountToken: false
{{- range $namespace := prepend $others .Release.Namespace | uniq }}
{{- $role := printf "%s:%s" $.Release.Namespace $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "rouse.labels" $ | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [deployments{{ if has $namespace $others }}, statefulsets{{ end }}]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments/scale{{ if has $namespace $others }}, statefulsets/scale{{ end }}]
    verbs: [patch]
  # The patch is the deletion cost, by which a drained pod is the one to go.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Only a pod's events say why its volumes cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
  {{- if eq $namespace $.Release.Namespace }}
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name | quote }}]
    verbs: [get, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "rouse.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $role | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ $name | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
