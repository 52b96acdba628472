{{- $classes := .Values.priorityClasses }}
{{- $labels := dict "app.kubernetes.io/name" "rouse-capacity" "app.kubernetes.io/instance" (include "rouse.name" .) | toJson }}
{{- if and $classes.create .Values.capacity.enabled }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: { name: {{ include "rouse.controllerClass" . | quote }}, labels: {{ $labels }} }
value: {{ int $classes.controller.value }}
preemptionPolicy: Never
{{- end }}
{{- if and $classes.create (or .Values.capacity.enabled .Values.ceilings.yield) }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "rouse.runtimeClass" . | quote }}
  labels: {{ $labels }}
  # Workloads go on naming it, and could start no pod without it.
  annotations:
    helm.sh/resource-policy: keep
value: {{ int $classes.runtime.value }}
preemptionPolicy: Never
{{- end }}
