{{- /* A second agent, with no rights on either cluster, tries the new route as the real one would. */}}
{{- $namespace := required "the values have not arrived" .Values.namespace | quote }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    app.kubernetes.io/name: fleet-agent-route-test
    {{- range $key, $value := dig "metadata" "labels" dict (lookup "v1" "Namespace" "" .Release.Namespace) }}
    {{- if hasPrefix "pod-security.kubernetes.io/" $key }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
    {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fleet-agent
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleet-agent
  namespace: {{ $namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleet-agent
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fleet-agent}
subjects:
  - {kind: ServiceAccount, name: fleet-agent, namespace: {{ $namespace }}}
---
apiVersion: v1
kind: Secret
metadata:
  name: fleet-agent
  namespace: {{ $namespace }}
data:
  kubeconfig: {{ include "kubeconfig" . | b64enc | quote }}
{{- range $copy := .Values.copies }}
{{- with lookup "v1" $copy.kind $.Release.Namespace $copy.name }}
---
apiVersion: v1
kind: {{ $copy.kind }}
metadata:
  name: {{ quote $copy.name }}
  namespace: {{ $namespace }}
{{- range $field, $value := pick . "type" "data" "binaryData" }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: route-test
  namespace: {{ $namespace }}
spec:
  {{- /* The operator ends the test. This is for a site that never hears of that. */}}
  activeDeadlineSeconds: 86400
  template: {{ toJson .Values.pod }}
