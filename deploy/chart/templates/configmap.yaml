{{- if .Values.gateway.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
data:
  {{- $data := dict "rouse.toml" .Values.config }}
  {{- range $path, $text := .Values.files }}
  {{- $data = set $data (include "rouse.fileKey" $path) $text }}
  {{- end }}
  {{- toYaml $data | nindent 2 }}
{{- end }}
