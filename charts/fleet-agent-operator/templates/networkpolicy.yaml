{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "operator.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "operator.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: metrics}]
      from: {{ toJson .from }}
  egress: {{ default (list dict) .egress | toJson }}
{{- end }}
{{- end }}
