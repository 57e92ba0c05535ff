agentImage: &image rancher/fleet-agent:v0.16.1 # pinned
agentCheckinInterval: 15m
agentWorkers: {drift: 50, bundledeployment: "50"}
apiServerURL: 'https://127.0.0.1:6443'
apiServerCA: |
  cGVt
manageAgent: !!bool true
imagePullSecrets:
- name: pull
bootstrap:
  namespace: fleet-local
  clusterLabels: {image: *image}
