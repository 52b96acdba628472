{{- if and .Values.gateway.enabled .Values.namespaceSelector }}
{{- $name := include "rouse.name" . }}
{{- $role := printf "%s:%s:namespaces" .Release.Namespace $name }}
{{- $policy := printf "%s.%s.rouse" $name .Release.Namespace }}
{{- $terms := list }}
{{- range splitList "," (nospace .Values.namespaceSelector) }}
{{- if not (regexMatch "^(!?[-./_a-zA-Z0-9]+|[-./_a-zA-Z0-9]+(==?|!=)[-._a-zA-Z0-9]*)$" .) }}
{{- fail "namespaceSelector takes the terms KEY=VALUE, KEY!=VALUE, KEY and !KEY, joined by commas" }}
{{- end }}
{{- $parts := regexSplit "[!=]+" (trimPrefix "!" .) 2 }}
{{- $test := printf "%q in variables.labels" (first $parts) }}
{{- if contains "=" . }}
{{- $test = printf "%s && variables.labels[%q] == %q" $test (first $parts) (last $parts) }}
{{- end }}
{{- $terms = append $terms (printf "%s(%s)" (ternary "!" "" (contains "!" .)) $test) }}
{{- end }}
# RBAC cannot follow a label, so these rights are for every namespace. The policy below takes back every write but the
# few that Rouse makes, and those outside the namespaces that are selected.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  {{- include "rouse.scalingRules" (list "deployments" "statefulsets") | nindent 2 }}
  {{- include "rouse.borrowingRules" . | nindent 2 }}
  {{- include "rouse.serviceRules" . | nindent 2 }}
  {{- if .Values.readLogsEverywhere }}
  {{- include "rouse.logRules" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ $name | quote }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
spec:
  matchConstraints:
    # In these, a Role says what Rouse may do.
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ concat (list .Release.Namespace) .Values.watchNamespaces .Values.workloadNamespaces .Values.pools.namespaces | uniq | toJson }}
    resourceRules:
      - apiGroups: ["", apps, discovery.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources:
          - services
          - endpointslices
          - pods
          - pods/eviction
          - deployments/scale
          - statefulsets/scale
          - deployments/status
          - statefulsets/status
          - replicasets/status
  matchConditions:
    - name: rouse
      expression: request.userInfo.username == {{ printf "system:serviceaccount:%s:%s" .Release.Namespace $name | squote }}
  variables:
    - name: labels
      expression: namespaceObject.metadata.labels
    - name: isSelected
      expression: {{ join " && " $terms | quote }}
    - name: part
      expression: "has(request.subResource) ? request.subResource : request.resource.resource"
    - name: after
      expression: dyn(object)
    - name: before
      expression: dyn(oldObject)
    - name: annotations
      expression: variables.after.metadata.?annotations.orValue({})
    - name: earlierAnnotations
      expression: variables.before.metadata.?annotations.orValue({})
    - name: ownAnnotations
      expression: >-
        variables.part == 'pods' ? ['controller.kubernetes.io/pod-deletion-cost']
        : variables.part == 'status' ? ['rouse/found-replicas', 'rouse/status'] : []
    - name: selector
      expression: variables.after.spec.?selector.orValue({})
    - name: earlierSelector
      expression: variables.before.spec.?selector.orValue({})
  validations:
    - message: Rouse may change no metadata but its own annotations
      expression: >-
        !(variables.part in ['services', 'pods', 'status'])
        || ['labels', 'finalizers', 'ownerReferences'].all(key, variables.after.metadata[?key] == variables.before.metadata[?key])
        && [variables.annotations, variables.earlierAnnotations].all(either, either.all(key,
          key in variables.ownAnnotations || variables.annotations[?key] == variables.earlierAnnotations[?key]))
    - message: Rouse may change neither a pod's spec nor a workload's status
      expression: >-
        (variables.part != 'pods' || variables.after.spec == variables.before.spec)
        && (variables.part != 'status' || variables.after.?status == variables.before.?status)
    - message: Rouse may change nothing of a Service but rouse/via in its selector
      expression: >-
        variables.part != 'services'
        || [variables.after.spec, variables.before.spec].all(either, either.all(key,
          key == 'selector' || variables.after.spec[?key] == variables.before.spec[?key]))
        && [variables.selector, variables.earlierSelector].all(either, either.all(key,
          key == 'rouse/via' || variables.selector[?key] == variables.earlierSelector[?key]))
    - message: Rouse may write only its own EndpointSlices
      expression: >-
        variables.part != 'endpointslices' || [variables.after, variables.before].all(slice,
          slice == null || slice.metadata.?labels[?'rouse/installation'] == optional.of({{ squote $name }}))
    - message: In a namespace that is not selected, Rouse may only give things back
      expression: >-
        variables.isSelected
        || variables.part == 'scale' && variables.before.spec.?replicas.orValue(0) == 0
        || variables.part == 'services' && !('rouse/via' in variables.selector)
        || variables.part == 'status' && variables.ownAnnotations.all(key, !(key in variables.annotations))
        || variables.part == 'endpointslices' && request.operation != 'CREATE'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy | quote }}
  labels:
    {{- include "rouse.labels" . | nindent 4 }}
spec:
  policyName: {{ $policy | quote }}
  validationActions: [Deny]
{{- end }}
