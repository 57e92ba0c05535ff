# Alerts about agents fire once per state, however many clusters share it, and name the first of them.
groups:
  - name: fleet-agent-operator
    rules:
      - alert: FleetAgentRedeployLoop
        expr: max by (state) (fleet_agent_operator_troubled_agents{state="RedeployLoop"}) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} agents were restarted four times within 30 minutes.'
          description: &clusters >-
            Clusters:{{ range printf "max by (workspace, cluster) (fleet_agent_operator_troubled_cluster_info{state=%q})"
            $labels.state | query | sortByLabel "cluster" }} {{ .Labels.workspace }}/{{ .Labels.cluster }}{{ end }}
          runbook_url: docs/runbooks.md#redeploy-loop
      - alert: FleetAgentImportFailing
        expr: >-
          max by (state) (fleet_agent_operator_troubled_agents{state!~"RedeployLoop|UnsupportedVersion|AgentSilent|APIUnreachable|PodCannotStart|Registering|RolledBack|RouteFailed|SwapStuck|CannotSwap"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} agents cannot be installed or updated: {{ $labels.state }}.'
          description: *clusters
          runbook_url: docs/runbooks.md#failing-import
      - alert: FleetAgentSilent
        expr: max by (state) (fleet_agent_operator_troubled_agents{state=~"AgentSilent|APIUnreachable|PodCannotStart|Registering"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} agents are not working: {{ $labels.state }}.'
          description: *clusters
          runbook_url: docs/runbooks.md#silent-agent
      - alert: FleetAgentUnsupportedVersion
        expr: max by (state) (fleet_agent_operator_troubled_agents{state="UnsupportedVersion"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} agents are held, because the operator does not know this Fleet version.'
          description: *clusters
          runbook_url: docs/runbooks.md#unsupported-version
      - alert: FleetAgentOperatorHandedBack
        expr: max(fleet_agent_operator_handed_back) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The operator does not know this Fleet version, and has left the agents to Fleet.
          runbook_url: docs/runbooks.md#unsupported-version
      - alert: FleetAgentMoveRolledBack
        expr: max by (state) (fleet_agent_operator_troubled_agents{state=~"RolledBack|RouteFailed"}) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} agents did not come back on a new management URL, CA or TLS mode.'
          description: *clusters
          runbook_url: docs/runbooks.md#move-rolled-back
      - alert: FleetAgentSwapStuck
        expr: max by (state) (fleet_agent_operator_troubled_agents{state=~"SwapStuck|CannotSwap"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} self-registered agents do not get their new credential: {{ $labels.state }}.'
          description: *clusters
          runbook_url: docs/runbooks.md#stuck-swap
      - alert: FleetAgentRolloutHalted
        expr: max by (policy) (fleet_agent_operator_rollout_halted) > 0
        labels: {severity: warning}
        annotations:
          summary: The rollout of AgentPolicy {{ $labels.policy }} has used up its failure budget.
          runbook_url: docs/runbooks.md#halted-rollout
      - alert: FleetAgentOperatorNoLeader
        expr: absent(fleet_agent_operator_leader + fleet_agent_operator_observing + fleet_agent_operator_fleet_holds_lease > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the operator leads, so agents are not installed, registered or repaired.
          runbook_url: docs/runbooks.md#no-leader
      - alert: FleetAgentOperatorFleetHoldsLease
        expr: max(fleet_agent_operator_fleet_holds_lease) > 0 unless max(fleet_agent_operator_handed_back) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Fleet's own agent management holds its Lease again, and the operator stands by.
          runbook_url: docs/runbooks.md#fleet-holds-the-lease
