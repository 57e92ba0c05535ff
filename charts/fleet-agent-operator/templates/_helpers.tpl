{{- define "operator.name" -}}
{{ if contains .Chart.Name .Release.Name }}{{ .Release.Name | trunc 50 | trimSuffix "-" }}{{ else }}{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 50 | trimSuffix "-" }}{{ end }}
{{- end }}

{{- define "operator.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "operator.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name, namespace and labels of most objects. */}}
{{- define "operator.metadata" -}}
name: {{ include "operator.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "operator.labels" . | nindent 2 }}
{{- end }}

{{/* What the operator's pod and the hand-back Job's have in common. */}}
{{- define "operator.pod" -}}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 2 }}
{{- /* Rancher puts this taint on the Linux nodes of a cluster that has Windows nodes. */}}
{{- $linux := dict "key" "cattle.io/os" "operator" "Equal" "value" "linux" "effect" "NoSchedule" }}
tolerations: {{ append (default list .Values.tolerations) $linux | uniq | toJson }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "operator.container" -}}
{{- $image := .Values.image }}
{{- $repository := required "Set image.repository to where you pushed the image. The README shows how to build it." $image.repository }}
{{- $name := list (trimSuffix "/" $image.registry) $repository | compact | join "/" -}}
image: {{ ternary (printf "%s@%s" $name $image.digest) (printf "%s:%s" $name (default .Chart.AppVersion $image.tag)) (ne $image.digest "") | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
