{{- if and .Values.gateway.enabled (not .Values.peerSecret) }}
{{- $name := include "rouse.peerSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
data:
  {{- /* It is kept across upgrades, so that old and new gateways know each other. */}}
  secret: {{ dig "data" "secret" (randAlphaNum 48 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) | quote }}
{{- end }}
