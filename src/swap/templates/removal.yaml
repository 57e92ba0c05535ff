{{- /*
An agent cannot delete its objects one by one, since it would lose its pod or its rights halfway. So its ClusterRole
becomes the owner of the rest. Once that leaves the chart, Helm deletes it, and Kubernetes collects the others.
*/}}
{{- $role := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" .Values.role }}
{{- if and (not $role) (include "isLive" .) }}
{{- fail (printf "ClusterRole %s does not exist" .Values.role) }}
{{- end }}
{{- if $role }}
{{- if not .Values.isFinal }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote .Values.role }}
rules: {{ toJson $role.rules }}
{{- end }}
{{- $owner := dict "apiVersion" $role.apiVersion "kind" $role.kind "name" $role.metadata.name "uid" $role.metadata.uid }}
{{- /* All agents of a cluster that came from Fleet's chart share these names, so the binding must be this one's. */}}
{{- $subjects := (lookup "rbac.authorization.k8s.io/v1" "ClusterRoleBinding" "" .Values.chartBinding).subjects | default list }}
{{- $hasChartRights := and (eq (len $subjects) 1) (eq (dig "namespace" "" (first $subjects | default dict)) .Release.Namespace) }}
{{- range $object := concat .Values.objects (ternary .Values.chartRights list $hasChartRights) }}
{{- with lookup $object.apiVersion $object.kind $object.namespace $object.name }}
---
apiVersion: {{ $object.apiVersion }}
kind: {{ $object.kind }}
metadata:
  name: {{ quote $object.name }}
  ownerReferences: {{ list $owner | toJson }}
{{- /* Only what the schemas require. Above all, a Secret's data stays out of the release. */}}
{{- range $field, $value := pick . "roleRef" "spec" }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
