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
  {{- include "rouse.ipFamilies" . | indent 2 }}
  selector:
    {{- include "rouse.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port | default 8082 | int }}, targetPort: http }
    {{- with .Values.tls.plainPort }}
    - { name: plain, port: {{ int . }}, targetPort: plain }
    {{- end }}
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
---
# This name leads to every port of the gateways that are ready, so services' own ports can come and go with `config`.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rouse.name" . }}-ports
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
spec:
  clusterIP: None
  {{- include "rouse.ipFamilies" . | indent 2 }}
  selector:
    {{- include "rouse.selector" . | nindent 4 }}
{{- end }}
