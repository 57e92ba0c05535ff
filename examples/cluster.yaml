# An imported cluster. Create its Secret from a kubeconfig with cluster-admin:
#   kubectl -n fleet-default create secret generic edge-kubeconfig --from-file=value=edge.kubeconfig
apiVersion: fleet.cattle.io/v1alpha1
kind: Cluster
metadata:
  name: edge
  namespace: fleet-default
  labels:
    ring: canary
spec:
  kubeConfigSecret: edge-kubeconfig
  agentResources:
    requests: {cpu: 50m, memory: 128Mi}
