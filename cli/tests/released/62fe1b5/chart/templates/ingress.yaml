{{- if and .Values.gateway.enabled .Values.ingress.enabled }}
{{- if not .Values.ingress.hosts }}
{{- fail "ingress.enabled needs ingress.hosts, such as *.demo.example.com" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
  {{- with .Values.ingress.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with .Values.ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range .Values.ingress.hosts }}
    - host: {{ lower . | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "rouse.name" $ | quote }}
                port: { name: http }
    {{- end }}
{{- end }}
