{{- /* Only a cluster reports kinds, so a chart that is merely rendered and applied gets no Job, which would run at once. */}}
{{- $isRelease := .Capabilities.APIVersions.Has "batch/v1/Job" }}
{{- if and .Values.gateway.enabled $isRelease (ne (toString .Values.restoreOnUninstall) "false") }}
{{- $labels := omit (include "rouse.labels" . | fromYaml) "rouse/gateway" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "rouse.name" . }}-restore
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{ merge $labels (.Values.podLabels | default dict) | toJson }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "rouse.name" . | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{ include "rouse.podSecurityContext" . }}
      containers:
        - name: restore
          args: [restore]
          {{- include "rouse.container" . | nindent 10 }}
            - { name: credentials, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true }
          resources:
            {{- toYaml .Values.resources.controller | nindent 12 }}
      volumes:
        {{- include "rouse.volumes" . | nindent 8 }}
      {{- include "rouse.placement" . | nindent 6 }}
{{- end }}
