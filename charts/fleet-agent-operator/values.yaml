# For a parent chart's `condition`. In takeover mode, switch to observe before you turn this off.
enabled: true

# observe:  log and export what would change, with read-only RBAC. Fleet goes on managing the agents.
# takeover: manage the agents, and keep Fleet's own agent management on standby.
mode: observe

image:
  # Put before the repository, such as the host of an air-gapped mirror. If empty, and the repository names no host,
  # global.imageRegistry or global.cattle.systemDefaultRegistry is used.
  registry: ""
  # Required: no image is published, so build and push your own.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
# A list of {name: ...}, for the operator and its hand-back Job. Those of global.imagePullSecrets are added.
imagePullSecrets: []
# The name of the Deployment and of most other objects. Made of the release's name and the chart's if empty.
fullnameOverride: ""
# true sets no user and no group, so that OpenShift can assign them.
openshift: false

crds:
  # No choice ever deletes a CRD.
  # auto:   install and upgrade them, but leave alone those that kubectl or another release has made.
  # always: install and upgrade them. With Helm's --take-ownership, this adopts those of others.
  # never:  you apply them yourself.
  install: auto

handBack:
  # A hook that gives the agents back to Fleet after an uninstall, or an upgrade to observe. Without it, run
  # `fleet-agent-operator release` yourself.
  enabled: true

fleet:
  # Where Fleet is installed.
  namespace: cattle-fleet-system
  # The version whose manifest agents get, such as v0.16. That of the agent image's tag if empty.
  version: ""
  # false leaves the local Cluster to someone else. Fleet's own --disable-bootstrap is followed too.
  bootstrap: true

# When Fleet is upgraded to a version that the operator does not know:
# hold:      running agents stay as they are, and new and lost ones get the last known image.
# hand-back: Fleet's own agent management resumes, until the operator knows the version.
onUnknownVersion: hold
# How often each imported agent is looked at when nothing suggests a change. Every sixth look is a whole check.
repairInterval: 10m
# How long Fleet stays on standby after the operator has stopped.
fenceDuration: 30m
# Credential plugins that downstream kubeconfigs may run. They must be in the image, and get a writable /tmp.
allowExec: []
log:
  level: info
  format: json
extraArgs: []
extraEnv: []

# With two, one stands by, and a PodDisruptionBudget keeps one running.
replicas: 1
# Enough for 1,000 clusters. docs/performance.md has the sizes for more.
resources:
  requests:
    cpu: 50m
    memory: 80Mi
  limits:
    memory: 512Mi
# kubernetes.io/os is always linux.
nodeSelector: {}
# cattle.io/os=linux:NoSchedule is always tolerated.
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
serviceAccount:
  annotations: {}

metrics:
  # Use "[::]" on an IPv6-only cluster.
  host: 0.0.0.0
  port: 8090
  # One series for every Cluster.
  perCluster: false
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    # Where your team reads docs/runbooks.md. Alerts link to its sections.
    runbookURL: docs/runbooks.md
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    # The release's if empty.
    namespace: ""
    labels:
      grafana_dashboard: "1"

backup:
  # A ResourceSet for rancher-backup, named like the operator's Deployment. It needs rancher-backup's CRDs.
  resourceSet:
    enabled: false
    # A Backup names only one ResourceSet, so ours takes in this one's selectors at each install and upgrade.
    # With "", it holds the operator alone.
    extends: rancher-resource-set-full
    # More entries for these two lists. Argo CD and `helm template` cannot read the ResourceSet above, so copy its entries here.
    resourceSelectors: []
    controllerReferences: []

networkPolicy:
  # Admits only the metrics port.
  enabled: false
  # Who may scrape, as NetworkPolicy peers. Everyone if empty.
  from: []
  # Egress rules. They must allow DNS and every cluster's API. Unrestricted if empty.
  egress: []
