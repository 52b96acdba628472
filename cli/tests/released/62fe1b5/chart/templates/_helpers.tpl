{{/* The release's name is the installation's, and that of its Lease. */}}
{{- define "rouse.name" -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$" .Release.Name) -}}
{{- fail "name the release with 1 to 40 lower-case letters, digits and hyphens, starting with a letter" -}}
{{- end -}}
{{- .Release.Name -}}
{{- end }}

{{/* The policies that Rouse writes for its services admit pods with this label. */}}
{{- define "rouse.selector" -}}
rouse/gateway: {{ include "rouse.name" . | quote }}
{{- end }}

{{- define "rouse.labels" -}}
{{ include "rouse.selector" . }}
app.kubernetes.io/name: rouse
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rouse.metadata" -}}
name: {{ include "rouse.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "rouse.labels" . | nindent 2 }}
{{- end }}

{{- define "rouse.controllerClass" -}}
{{- $classes := .Values.priorityClasses }}
{{- $classes.controller.name | default (ternary (printf "%s-controller" (include "rouse.name" .)) "" $classes.create) }}
{{- end }}

{{- define "rouse.runtimeClass" -}}
{{- .Values.priorityClasses.runtime.name | default (printf "%s-runtime" (include "rouse.name" .)) }}
{{- end }}

{{- define "rouse.peerSecret" -}}
{{- .Values.peerSecret | default (printf "%s-peers" (include "rouse.name" .)) }}
{{- end }}

{{- define "rouse.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{/* The keys of a pod's spec that say where it may run, and how its image is pulled. */}}
{{- define "rouse.placement" -}}
imagePullSecrets: [{{ range .Values.image.pullSecrets }}{ name: {{ quote . }} }, {{ end }}]
{{- range $key := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the two containers have in common. */}}
{{- define "rouse.container" -}}
image: {{ include "rouse.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- $env := dict
  "ROUSE_CONFIG" "/etc/rouse/rouse.toml"
  "ROUSE_STATE_DIR" "/run/rouse"
  "ROUSE_PLATFORM" "kubernetes"
  "ROUSE_NAMESPACE" .Release.Namespace
  "ROUSE_INSTALLATION" (include "rouse.name" .)
  "ROUSE_WATCH_NAMESPACES" (join "," .Values.watchNamespaces)
  "ROUSE_CAPACITY_MODEL" (ternary "" "none" .Values.ceilings.enabled)
  "ROUSE_PRIORITY_CLASS" (ternary (include "rouse.runtimeClass" .) "" .Values.ceilings.yield)
  "ROUSE_DOMAIN" .Values.domain
  "ROUSE_DRAIN_SECONDS" (int .Values.drainSeconds)
  "ROUSE_LISTEN" "0.0.0.0:8082"
  "ROUSE_METRICS_LISTEN" "0.0.0.0:9082"
  "ROUSE_ADMIN_LISTEN" "0.0.0.0:9083"
  "ROUSE_ADMIN_TOKEN_FILE" (ternary "" "/etc/rouse-admin/token" (empty .Values.adminTokenSecret))
  "ROUSE_PEER_LISTEN" "$(POD_IP):9084"
  "ROUSE_PEER_SECRET_FILE" "/etc/rouse-peers/secret"
}}
{{- if .Values.tls.secret }}
{{- $env = merge $env (dict
  "ROUSE_TLS_CERTIFICATE_FILE" "/etc/rouse-tls/tls.crt"
  "ROUSE_TLS_KEY_FILE" "/etc/rouse-tls/tls.key"
  "ROUSE_TLS_LISTENERS" (join "," .Values.tls.listeners)
) }}
{{- end }}
{{- if .Values.pools.enabled }}
{{- $env = merge $env (dict
  "ROUSE_POOLS_LISTEN" "0.0.0.0:8080"
  "ROUSE_PASETO_PRIVATE_KEY_FILE" "/etc/rouse-key/key.pem"
  "SKIPPER_FUNCTION_NAMESPACES" (join "," .Values.pools.namespaces)
) }}
{{- end }}
env:
  - name: POD_IP
    valueFrom: { fieldRef: { fieldPath: status.podIP } }
  {{- range $name, $value := mergeOverwrite $env .Values.env }}
  {{- /* Helm reads numbers as floats, and would print a large one with an exponent. */}}
  {{- with ternary (int64 $value) $value (kindIs "float64" $value) | toString }}
  - name: {{ $name | quote }}
    value: {{ . | quote }}
  {{- end }}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
volumeMounts:
  - { name: config, mountPath: /etc/rouse, readOnly: true }
  - { name: state, mountPath: /run/rouse }
  {{- if .Values.tls.secret }}
  - { name: tls, mountPath: /etc/rouse-tls, readOnly: true }
  {{- end }}
{{- end }}
