{{- if and .Values.gateway.enabled .Values.pools.enabled }}
{{- $name := include "rouse.name" . }}
{{- $role := printf "%s:%s:pools" .Release.Namespace $name }}
{{- if not (and .Values.pools.namespaces .Values.pools.keySecret) }}
{{- fail "pools.enabled needs pools.namespaces and pools.keySecret" }}
{{- end }}
# Apart, and never a load balancer, because its callers choose their tenant.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pools
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "rouse.selector" . | nindent 4 }}
  ports:
    - { name: pools, port: 8080, targetPort: pools }
{{- range $namespace := .Values.pools.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "rouse.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list, watch]
  # For a pool that asks to be sized.
  - apiGroups: [apps]
    resources: [deployments/scale]
    verbs: [patch]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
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
