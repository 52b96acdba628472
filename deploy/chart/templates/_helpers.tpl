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
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{ ternary $image (printf "%s@%s" $image .Values.image.digest) (empty .Values.image.digest) | quote }}
{{- end }}

{{/* The key in the ConfigMap of one of `files`. A key cannot have a slash. */}}
{{- define "rouse.fileKey" -}}
{{- ternary (printf "%s-%s" (sha256sum . | trunc 12) (base .)) . (contains "/" .) }}
{{- end }}

{{/* The first of two maps with the second laid over it, less the keys that are "" there. */}}
{{- define "rouse.overlay" -}}
{{- $merged := first . }}
{{- range $key, $value := last . }}
{{- $merged = ternary (omit $merged $key) (set $merged $key $value) (eq (toString $value) "") }}
{{- end }}
{{- toJson $merged }}
{{- end }}

{{- define "rouse.podSecurityContext" -}}
{{- $own := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- include "rouse.overlay" (list $own .Values.podSecurityContext) }}
{{- end }}

{{- define "rouse.securityContext" -}}
{{- $own := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
{{- include "rouse.overlay" (list $own .Values.securityContext) }}
{{- end }}

{{- define "rouse.ipFamilies" -}}
{{- if .Values.ipv6 }}
ipFamilyPolicy: PreferDualStack
{{- end }}
{{- end }}

{{/* The volumes that `rouse.container` mounts, and the credentials. */}}
{{- define "rouse.volumes" -}}
- name: config
  configMap:
    name: {{ include "rouse.name" . | quote }}
    {{- if contains "/" (keys .Values.files | join "") }}
    items:
      {{- range $path := append (keys .Values.files | sortAlpha) "rouse.toml" }}
      - { key: {{ include "rouse.fileKey" $path | quote }}, path: {{ quote $path }} }
      {{- end }}
    {{- end }}
# For the sockets. Everything that has to last is in the API server.
- name: state
  emptyDir: { medium: Memory, sizeLimit: 64Mi }
{{- with .Values.tls.secret }}
- name: tls
  secret:
    secretName: {{ quote . }}
{{- end }}
{{- range $index, $name := .Values.tls.moreSecrets }}
- name: tls-{{ $index }}
  secret:
    secretName: {{ quote $name }}
{{- end }}
- name: credentials
  projected:
    sources:
      - serviceAccountToken: { path: token }
      - configMap:
          name: kube-root-ca.crt
          items: [{ key: ca.crt, path: ca.crt }]
      - downwardAPI:
          items: [{ path: namespace, fieldRef: { fieldPath: metadata.namespace } }]
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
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

{{/* What the gateway's containers have in common. */}}
{{- define "rouse.container" -}}
image: {{ include "rouse.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- $any := ternary "[::]" "0.0.0.0" (not (empty .Values.ipv6)) }}
{{- $secrets := list (include "rouse.peerSecret" .) .Values.adminTokenSecret .Values.tls.secret .Values.pools.keySecret }}
{{- $secrets = concat $secrets (.Values.tls.moreSecrets | default list) }}
{{- $env := dict
  "ROUSE_CONFIG" "/etc/rouse/rouse.toml"
  "ROUSE_STATE_DIR" "/run/rouse"
  "ROUSE_PLATFORM" "kubernetes"
  "ROUSE_NAMESPACE" .Release.Namespace
  "ROUSE_INSTALLATION" (include "rouse.name" .)
  "ROUSE_GATEWAY_HOST" (printf "%s-ports.%s.svc" (include "rouse.name" .) .Release.Namespace)
  "ROUSE_WATCH_NAMESPACES" (join "," .Values.watchNamespaces)
  "ROUSE_NAMESPACE_SELECTOR" (.Values.namespaceSelector | default "")
  "ROUSE_PROFILE" (.Values.profile | default "")
  "ROUSE_IPV6" (.Values.ipv6 | default "")
  "ROUSE_RESERVED_SECRETS" (compact $secrets | join ",")
  "ROUSE_CLUSTER_AUTOSCALER" (.Values.ceilings.clusterAutoscaler | default "")
  "ROUSE_CAPACITY_MODEL" (ternary "" "none" .Values.ceilings.enabled)
  "ROUSE_PRIORITY_CLASS" (ternary (include "rouse.runtimeClass" .) "" .Values.ceilings.yield)
  "ROUSE_DOMAIN" .Values.domain
  "ROUSE_DRAIN_SECONDS" (int .Values.drainSeconds)
  "ROUSE_LISTEN" (printf "%s:8082" $any)
  "ROUSE_METRICS_LISTEN" (printf "%s:9082" $any)
  "ROUSE_ADMIN_LISTEN" (printf "%s:9083" $any)
  "ROUSE_ADMIN_TOKEN_FILE" (ternary "" "/etc/rouse-admin/token" (empty .Values.adminTokenSecret))
  "ROUSE_PEER_LISTEN" "$(POD_IP):9084"
  "ROUSE_PEER_SECRET_FILE" "/etc/rouse-peers/secret"
}}
{{- if .Values.tls.secret }}
{{- $certificates := list }}
{{- range $index, $_ := .Values.tls.moreSecrets }}
{{- $certificates = append $certificates (printf "/etc/rouse-tls-%d/tls.crt:/etc/rouse-tls-%d/tls.key" $index $index) }}
{{- end }}
{{- if and .Values.tls.redirect (not .Values.tls.plainPort) }}
{{- fail "tls.redirect has no plain port to redirect from; set tls.plainPort, such as 80" }}
{{- end }}
{{- $env = merge $env (dict
  "ROUSE_TLS_CERTIFICATE_FILE" "/etc/rouse-tls/tls.crt"
  "ROUSE_TLS_KEY_FILE" "/etc/rouse-tls/tls.key"
  "ROUSE_TLS_CERTIFICATES" (join "," $certificates)
  "ROUSE_TLS_LISTENERS" (join "," .Values.tls.listeners)
  "ROUSE_TLS_PLAIN_LISTEN" (ternary "" (printf "%s:8081" $any) (empty .Values.tls.plainPort))
  "ROUSE_TLS_REDIRECT" (.Values.tls.redirect | default "")
  "ROUSE_TLS_REDIRECT_PORT" (ternary "" (.Values.service.port | default 8082) (empty .Values.tls.redirect))
) }}
{{- else if or .Values.tls.moreSecrets .Values.tls.plainPort .Values.tls.redirect }}
{{- fail "tls.moreSecrets, tls.plainPort and tls.redirect need a first certificate; set tls.secret" }}
{{- end }}
{{- if .Values.pools.enabled }}
{{- $env = merge $env (dict
  "ROUSE_POOLS_LISTEN" (printf "%s:8080" $any)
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
securityContext: {{ include "rouse.securityContext" . }}
volumeMounts:
  - { name: config, mountPath: /etc/rouse, readOnly: true }
  - { name: state, mountPath: /run/rouse }
  {{- if .Values.tls.secret }}
  - { name: tls, mountPath: /etc/rouse-tls, readOnly: true }
  {{- end }}
  {{- range $index, $_ := .Values.tls.moreSecrets }}
  - { name: tls-{{ $index }}, mountPath: /etc/rouse-tls-{{ $index }}, readOnly: true }
  {{- end }}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
