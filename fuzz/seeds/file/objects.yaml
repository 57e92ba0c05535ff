apiVersion: fleet.cattle.io/v1alpha1
kind: Cluster
metadata: {name: edge, labels: &labels {ring: canary}}
spec:
  kubeConfigSecret: edge
  agentTolerations: [{operator: Exists, tolerationSeconds: 5}]
  agentResources: {limits: {cpu: 0.5, memory: 1Gi}}
---
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Secret, metadata: {name: edge}, data: {a: YQ==}, stringData: {<<: {value: b}}}
- apiVersion: fleet-agent-operator.io/v1alpha1
  kind: AgentPolicy
  metadata: {name: default}
  spec: {env: [{name: A}], rollout: {soak: 1m, first: {matchLabels: {ring: canary}}}}
