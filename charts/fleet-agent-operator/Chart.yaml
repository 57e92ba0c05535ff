apiVersion: v2
name: fleet-agent-operator
description: Installs, registers and updates Rancher Fleet's agents, and redeploys them only on a real change
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
keywords: [fleet, gitops, multi-cluster]
