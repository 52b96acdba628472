{{- if .Values.gateway.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "rouse.selector" . | nindent 4 }}
  ports:
    - { name: http, port: 8082, targetPort: http }
---
# Apart, so that a load balancer in front of the other never exposes these.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rouse.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "rouse.selector" . | nindent 4 }}
  ports:
    - { name: metrics, port: 9082, targetPort: metrics }
    - { name: admin, port: 9083, targetPort: admin }
{{- end }}
