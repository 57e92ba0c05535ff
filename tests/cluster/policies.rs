//! AgentPolicy: defaults, the hardened pod, and removing an agent with its Cluster.

use crate::support::*;

#[test]
fn defaults_come_from_the_cluster_then_its_workspace_then_the_fleet() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let (plain, downstream) = (bed.deployment("edge"), bed.downstream.audit());
    bed.policy(SYSTEM, json!({}));
    until_equal("True", || {
        bed.management.get("agentpolicies", "cattle-fleet-system/default").condition("Accepted")["status"].clone()
    });
    operator.settle();
    assert_untouched(&downstream);

    let memory = |amount| json!({"limits": {"memory": amount}});
    let expect = |amount: &str, source: &str| {
        until_equal(source, || bed.setting("edge", "resources").1);
        assert_eq!(pod_spec(&bed.deployment("edge")).text("/containers/0/resources/limits/memory"), amount);
    };
    bed.policy(SYSTEM, json!({"resources": memory("1Gi"), "env": [{"name": "A"}], "tolerations": [{"operator": "Exists"}], "affinity": {}}));
    expect("1Gi", "FleetPolicy");
    bed.policy(WORKSPACE, json!({"resources": memory("2Gi")}));
    expect("2Gi", "WorkspacePolicy");
    bed.edit("edge", json!({"agentResources": memory("3Gi")}));
    expect("3Gi", "Cluster");
    assert_eq!(["env", "tolerations", "affinity"].map(|name| bed.setting("edge", name).1), ["FleetPolicy"; 3]);
    assert_contains(&succeeds(&mut bed.command(&["explain", "edge"])), &["overrides", "WorkspacePolicy"]);
    let (status, text) = outcome(&mut bed.command(&["plan", "--hand-back"]));
    assert_eq!(status, 2);
    assert_contains(&text, &["env: Fleet drops", "tolerations: Fleet drops"]);

    [SYSTEM, WORKSPACE]
        .iter()
        .for_each(|namespace| bed.management.delete("agentpolicies", &format!("{namespace}/default")));
    bed.edit("edge", json!({"agentResources": null}));
    until_equal(pod_spec(&plain).clone(), || pod_spec(&bed.deployment("edge")).clone());
}

#[test]
fn an_invalid_policy_is_refused_or_changes_nothing_and_says_why() {
    let bed = bed();
    let _running = running(&bed, &["edge"], &[]);
    for (name, spec) in [
        ("other", json!({"rollout": {"onFailure": "Ignore"}})),
        ("other", json!({"windows": [{"schedule": "0 2 * * *"}]})),
        ("default", json!({"rollout": {"maxConcurrent": 0}})),
        ("default", json!({"rollout": {"soak": "1d"}})),
        ("default", json!({"tolerations": "all"})),
    ] {
        let policy = json!({"kind": "AgentPolicy", "metadata": {"namespace": WORKSPACE, "name": name}, "spec": spec});
        assert_eq!(bed.management.try_create(policy).unwrap_err().status, 422, "{spec}");
    }
    let downstream = bed.downstream.audit();
    bed.policy(WORKSPACE, json!({"hardened": true, "resources": {"limits": {"cpu": "lots"}}}));
    let message = bed.wait_for("edge", "InvalidPolicy");
    assert_contains(&message, &["AgentPolicy fleet-default/default", "spec.resources.limits"]);
    until_equal(message, || {
        bed.management.get("agentpolicies", "fleet-default/default").condition("Accepted").text("/message").to_owned()
    });
    assert_untouched(&downstream);
}

#[test]
fn a_restricted_namespace_rejects_the_plain_pod_and_admits_the_hardened_one() {
    let bed = bed();
    bed.downstream.add(
        "Namespace",
        "strict",
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    );
    let _running = running(&bed, NONE, &["--repair-interval=500ms"]);
    bed.import("strict", json!({}));
    until("the rejection is reported", || bed.wait_for("strict", "PodCannotStart").contains("violates PodSecurity"));
    bed.policy(WORKSPACE, json!({"hardened": true}));
    bed.wait_for_history("strict", &["Rollout securityContext"]);
}

#[test]
fn a_deleted_cluster_takes_its_agent_along_but_not_its_workloads() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"removeAgentOnDelete": true, "removalTimeout": "3s"}));
    let (mut operator, _agents) = running(&bed, &["edge", "dead", "released"], &[]);
    bed.downstream.add("ConfigMap", "edge/workload", json!({}));
    bed.import("twin", json!({"agentNamespace": "released", "clientID": bed.cluster("released")["spec"]["clientID"]}));
    bed.wait_for("twin", "Conflict");
    bed.management.delete("clusters", "fleet-default/twin");
    until("the duplicate is gone", || bed.cluster("twin").is_null());
    assert!(!bed.deployment("released").is_null(), "a duplicate takes no agent along");
    let dead = Proxy::start(&bed.downstream.user("operator"), "");
    dead.always(Fault::DropRequest);
    bed.kubeconfig_secret("dead", json!({"value": dead.kubeconfig()}));
    bed.wait_for("dead", "Unreachable");

    ["edge", "dead"].iter().for_each(|name| bed.management.delete("clusters", &format!("{WORKSPACE}/{name}")));
    until("both are gone", || bed.cluster("edge").is_null() && bed.cluster("dead").is_null());
    assert!(bed.deployment("edge").is_null() && !bed.downstream.has("clusterroles", "edge-fleet-agent-role"));
    assert!(bed.downstream.has("configmaps", "edge/workload") && !bed.deployment("dead").is_null());
    assert_contains(&bed.events("AgentLeftBehind")[0], &["remove it by hand"]);

    operator.terminate();
    assert!(bed.cluster("released")["metadata"]["finalizers"].is_array());
    succeeds(&mut bed.command(&["release"]));
    assert!(bed.cluster("released")["metadata"]["finalizers"].is_null());
}
