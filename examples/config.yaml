# Fleet's chart owns this ConfigMap. Apply this one only where Fleet is not installed, with your own URL.
apiVersion: v1
kind: ConfigMap
metadata:
  name: fleet-controller
  namespace: cattle-fleet-system
data:
  config: |
    agentImage: rancher/fleet-agent:v0.16.1
    agentCheckinInterval: 15m
    agentTLSMode: system-store
    apiServerURL: https://127.0.0.1:6443
