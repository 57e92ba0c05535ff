# For every workspace, as it is in Fleet's system namespace. Each field is optional.
apiVersion: fleet-agent-operator.io/v1alpha1
kind: AgentPolicy
metadata:
  name: default
  namespace: cattle-fleet-system
spec:
  hardened: true
  env:
    - {name: HTTP_PROXY, value: "http://127.0.0.1:3128"}
  rollout:
    stages:
      - {name: canary, selector: {matchLabels: {ring: canary}}}
    maxConcurrent: 10
    soak: 5m
    failureBudget: 2
    onFailure: RollBack
