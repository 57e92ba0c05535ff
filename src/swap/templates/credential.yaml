{{- /*
Both Secrets are hooks, which Helm does not own: it would delete an owned one with the release, and write a failed
one again after the agent has fallen back. The ConfigMap marks the hooks as done.
*/}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  id: {{ required "the values have not arrived" .Values.id | quote }}
{{- $credential := lookup "v1" "Secret" .Release.Namespace "fleet-agent" }}
{{- $isStored := eq (dig "metadata" "annotations" "fleet-agent-operator.io/swap" "" $credential) .Values.id }}
{{- if not (or $isStored (lookup "v1" "ConfigMap" .Release.Namespace .Release.Name)) }}
{{- $route := include "presentRoute" . | fromJson }}
---
apiVersion: v1
kind: Secret
metadata:
  name: fleet-agent-bootstrap
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation
data:
  apiServerURL: {{ b64enc $route.server | quote }}
  apiServerCA: {{ get $route "certificate-authority-data" | quote }}
  {{- range $key, $value := .Values.wayBack }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: fleet-agent
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation
    fleet-agent-operator.io/swap: {{ quote .Values.id }}
data:
  kubeconfig: {{ include "kubeconfig" . | b64enc | quote }}
  {{- range $key, $value := omit .Values.credential "token" }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
