{{- if .Values.gateway.enabled }}
{{- $name := include "rouse.name" . }}
{{- $others := concat .Values.watchNamespaces .Values.workloadNamespaces | uniq }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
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
  {{- if has $namespace $others }}
  {{- include "rouse.scalingRules" (list "deployments" "statefulsets") | nindent 2 }}
  {{- include "rouse.borrowingRules" . | nindent 2 }}
  {{- else }}
  {{- include "rouse.scalingRules" (list "deployments") | nindent 2 }}
  {{- end }}
  {{- if has $namespace $.Values.watchNamespaces }}
  {{- include "rouse.serviceRules" . | nindent 2 }}
  {{- end }}
  {{- include "rouse.logRules" . | nindent 2 }}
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
    verbs: [get, update, patch, delete]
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
