{{- if .Values.gateway.enabled }}
{{- $preStop := .Values.preStopSeconds | default 3 | int }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rouse.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      {{- include "rouse.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $own := set (include "rouse.labels" . | fromYaml) "rouse/endpoint" "true" }}
        {{- merge $own (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- toYaml (merge (dict "kubectl.kubernetes.io/default-container" "controller") .Values.podAnnotations) | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rouse.name" . | quote }}
      # The proxy faces the public and needs no credentials, so only the controller gets them.
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds $preStop 17 }}
      securityContext: {{ include "rouse.podSecurityContext" . }}
      containers:
        - name: proxy
          args: [proxy]
          {{- include "rouse.container" . | nindent 10 }}
          ports:
            - { name: http, containerPort: 8082 }
            - { name: metrics, containerPort: 9082 }
            {{- if .Values.tls.plainPort }}
            - { name: plain, containerPort: 8081 }
            {{- end }}
            {{- if .Values.pools.enabled }}
            - { name: pools, containerPort: 8080 }
            {{- end }}
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 1
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          # Connections go on arriving until every node has seen the pod leave its Service.
          lifecycle:
            preStop:
              sleep: { seconds: {{ $preStop }} }
          resources:
            {{- toYaml .Values.resources.proxy | nindent 12 }}
        - name: controller
          args: [controller]
          {{- include "rouse.container" . | nindent 10 }}
            - { name: credentials, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true }
            - { name: peers, mountPath: /etc/rouse-peers, readOnly: true }
            {{- if .Values.adminTokenSecret }}
            - { name: admin-token, mountPath: /etc/rouse-admin, readOnly: true }
            {{- end }}
            {{- if .Values.pools.enabled }}
            - { name: key, mountPath: /etc/rouse-key, readOnly: true }
            {{- end }}
          ports:
            - { name: admin, containerPort: 9083 }
            - { name: peers, containerPort: 9084 }
          # It has no readiness probe, because the proxy serves without it.
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          # A controller that finds its proxy already draining stays for the requests that are held.
          lifecycle:
            preStop:
              sleep: { seconds: {{ add $preStop 2 }} }
          resources:
            {{- toYaml .Values.resources.controller | nindent 12 }}
      volumes:
        {{- include "rouse.volumes" . | nindent 8 }}
        {{- if .Values.pools.enabled }}
        - name: key
          secret:
            secretName: {{ .Values.pools.keySecret | quote }}
        {{- end }}
        - name: peers
          secret:
            secretName: {{ include "rouse.peerSecret" . | quote }}
        {{- with .Values.adminTokenSecret }}
        - name: admin-token
          secret:
            secretName: {{ quote . }}
        {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rouse.selector" . | nindent 14 }}
        {{- end }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- include "rouse.placement" . | nindent 6 }}
{{- end }}
