{{- /* Some agents first render a chart without a cluster. Every lookup is then empty, and proves nothing. */ -}}
{{- define "isLive" }}{{ if lookup "v1" "Namespace" "" "kube-system" }}true{{ end }}{{ end }}

{{- /* The URL and CA that the agent works with, as the JSON of a kubeconfig's cluster. */ -}}
{{- define "presentRoute" }}
  {{- $credential := (lookup "v1" "Secret" .Release.Namespace "fleet-agent").data }}
  {{- $bootstrap := (lookup "v1" "Secret" .Release.Namespace "fleet-agent-bootstrap").data }}
  {{- if $credential }}
    {{- if ne (printf "%s/%s" (b64dec $credential.clusterNamespace) (b64dec $credential.clusterName)) .Values.cluster }}
      {{- fail "the agent in this namespace belongs to another Cluster" }}
    {{- end }}
    {{- (first (b64dec $credential.kubeconfig | fromYaml).clusters).cluster | toJson }}
  {{- else if $bootstrap }}
    {{- /* An earlier try was cut off after it had stored the way back and deleted the credential. */}}
    {{- dict "server" (b64dec $bootstrap.apiServerURL) "certificate-authority-data" (default "" $bootstrap.apiServerCA) | toJson }}
  {{- else if include "isLive" . }}
    {{- fail "there is no agent in this namespace" }}
  {{- else }}
    {{- dict "server" "" | toJson }}
  {{- end }}
{{- end }}

{{- /* A kubeconfig with the new token, for the present route with the changes in the values. */ -}}
{{- define "kubeconfig" }}
  {{- $cluster := include "presentRoute" . | fromJson }}
  {{- range $field, $value := .Values.route }}{{ $_ := set $cluster $field $value }}{{ end }}
  {{- $user := dict "token" (required "the values have not arrived" .Values.credential.token) }}
  {{- $context := dict "cluster" "cluster" "user" "user" "namespace" .Values.credential.deploymentNamespace }}
  {{- dict "apiVersion" "v1" "kind" "Config" "current-context" "default"
    "clusters" (list (dict "name" "cluster" "cluster" $cluster))
    "users" (list (dict "name" "user" "user" $user))
    "contexts" (list (dict "name" "default" "context" $context)) | toYaml }}
{{- end }}
