{{- if and .Values.gateway.enabled .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "rouse.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    {{- range list "metrics" "admin" }}
    - port: {{ . }}
      interval: {{ $.Values.serviceMonitor.interval }}
      # Or the operator's own `service` label would take the place of Rouse's.
      honorLabels: true
    {{- end }}
{{- end }}
