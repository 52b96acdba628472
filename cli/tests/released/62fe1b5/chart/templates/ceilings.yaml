{{- if and .Values.gateway.enabled .Values.ceilings.enabled }}
{{- $role := printf "%s:%s" .Release.Namespace (include "rouse.name" .) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, resourcequotas, limitranges]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "rouse.name" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
