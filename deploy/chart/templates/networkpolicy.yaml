{{- if and .Values.gateway.enabled .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rouse.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: http }{{ if .Values.tls.plainPort }}, { port: plain }{{ end }}]
      {{- with .Values.networkPolicy.from }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{ port: peers }]
      from:
        - podSelector:
            matchLabels:
              {{- include "rouse.selector" . | nindent 14 }}
    {{- with and .Values.pools.enabled .Values.pools.from }}
    - ports: [{ port: pools }]
      from: {{ toJson . }}
    {{- end }}
    {{- with .Values.networkPolicy.servicePortsFrom }}
    - from: {{ toJson . }}
      ports:
        # Rouse chooses from these for a service that has no `listen`.
        - { port: 20000, endPort: 29999 }
        {{- range $.Values.networkPolicy.servicePorts }}
        - { port: {{ int . }} }
        {{- end }}
    {{- end }}
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports: [{ port: metrics }, { port: admin }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
