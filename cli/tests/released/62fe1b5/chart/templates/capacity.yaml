{{- if .Values.capacity.enabled }}
{{- $release := include "rouse.name" . }}
{{- $name := printf "%s-capacity" $release }}
{{- $global := printf "%s:%s" .Release.Namespace $name }}
{{- $labels := dict "app.kubernetes.io/name" "rouse-capacity" "app.kubernetes.io/instance" $release | toJson }}
{{- $reads := ternary "list, watch" "list" .Values.capacity.watch }}
apiVersion: v1
kind: ServiceAccount
metadata: { name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, labels: {{ $labels }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: {{ $global | quote }}, labels: {{ $labels }} }
rules:
  - apiGroups: [""]
    resources: [nodes, pods{{ if eq .Values.controller.model "scheduler" }}, resourcequotas, limitranges{{ end }}]
    verbs: [{{ $reads }}]
  - apiGroups: [fission.io]
    resources: [environments]
    verbs: [{{ $reads }}]
  - apiGroups: [fission.io]
    resources: [functions]
    verbs: [{{ $reads }}, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: {{ $global | quote }}, labels: {{ $labels }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global | quote }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, labels: {{ $labels }} }
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [rouse-capacity-{{ printf "%s=%s" .Values.controller.managedLabel .Values.controller.managedValue | sha256sum | trunc 8 }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, labels: {{ $labels }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }} }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, labels: {{ $labels }} }
spec:
  podSelector: { matchLabels: {{ $labels }} }
  policyTypes: [Ingress]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, labels: {{ $labels }} }
spec:
  replicas: {{ .Values.capacity.replicaCount }}
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata: { labels: {{ $labels }} }
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ include "rouse.controllerClass" . | quote }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: capacity
          image: {{ include "rouse.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [capacity]
          env:
            - { name: AUTOFISSION_STATE_DIRECTORY, value: /var/run/autofission }
            {{- range $key, $value := .Values.controller }}
            - { name: AUTOFISSION_{{ snakecase $key | upper }}, value: {{ toString $value | quote }} }
            {{- end }}
          {{- range $probe := list "readiness" "liveness" }}
          {{ $probe }}Probe:
            exec:
              command: [rouse, capacity, --probe, {{ $probe }}, --max-age-seconds, {{ max 60 (mul 4 $.Values.controller.intervalSeconds) | quote }}]
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ ternary 3 12 (eq $probe "readiness") }}
          {{- end }}
          resources: {{ toJson .Values.capacity.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/run/autofission }
      volumes:
        - name: state
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
      {{- include "rouse.placement" . | nindent 6 }}
{{- end }}
