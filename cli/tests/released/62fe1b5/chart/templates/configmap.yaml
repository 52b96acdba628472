{{- if .Values.gateway.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
data:
  {{- toYaml (merge (dict "rouse.toml" .Values.config) .Values.files) | nindent 2 }}
{{- end }}
