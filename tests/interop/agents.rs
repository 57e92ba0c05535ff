//! Fleet's real controllers and agent, with the operator in place of its agent management.

use bed::*;
use serde_json::json;

use crate::*;

/// Waits until the agent has applied its own Bundle and a user's, and Fleet calls the Cluster Ready.
pub fn assert_deploys(bed: &Bed, cluster: &str, namespace: &str) {
    let name = cluster.rsplit('/').next().unwrap();
    let content = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "hello"}}).to_string();
    bed.management.add(
        "Bundle",
        &format!("{WORKSPACE}/hello-{namespace}"),
        json!({"spec": {
            "defaultNamespace": format!("app-{namespace}"),
            "resources": [{"name": "hello.yaml", "content": content}],
            "targets": [{"clusterName": name}],
        }}),
    );
    until("the user's Bundle arrives", || bed.downstream.has("configmaps", &format!("app-{namespace}/hello")));
    until_equal(json!(["True", "2/2"]), || {
        let cluster = bed.cluster(cluster);
        json!([cluster.condition("Ready")["status"], cluster.at("/status/display/readyBundles")])
    });
    assert_eq!(bed.deployment(namespace).at("/metadata/labels")["app.kubernetes.io/managed-by"], "Helm");
}

fn imports_a_cluster(version: &str) {
    let fleet = Fleet::version(version);
    let bed = fleet.bed(BINARY);
    let (_controllers, operator, agents) =
        (fleet.controllers(&bed), bed.operator(&["--repair-interval=2s"]), fleet.agents(&bed));
    let tolerations = json!([{"key": "z", "operator": "Exists"}, {"key": "a", "operator": "Exists"}]);
    bed.import("real", json!({"agentTolerations": tolerations, "agentResources": {"limits": {"memory": "1024Mi"}}}));
    bed.wait_for_history("real", &[]);
    if version == OLDEST {
        return assert_eq!(agents.starts("real"), 1);
    }
    assert_deploys(&bed, "real", "real");
    bed.wait_for("real", "Ready");
    assert_eq!((agents.starts("real"), bed.downstream.list("replicasets", "real").len()), (1, 1));

    let downstream = bed.downstream.audit();
    bed.edit("real", json!({"agentEnvVars": [{"name": "ADDED", "value": "1"}]}));
    bed.wait_for_history("real", &["Rollout env"]);
    until_equal((2, 1), || (agents.starts("real"), bed.pods("real").len()));
    assert_eq!(downstream.writes(), [], "the agent applies its own Bundle");

    // A forced redeploy is pushed as soon as the BundleDeployment is seen to carry the new content.
    bed.edit("real", json!({"agentEnvVars": null, "redeployAgentGeneration": 1}));
    bed.wait_for_history("real", &["Rollout env", "Reregister redeployAgentGeneration env"]);
    until("the old registration is retired", || bed.management.list("clusterregistrations", "").len() == 1);
    operator.settle();
    assert_eq!(agents.starts("real"), 3);
}

#[test]
fn the_newest_agent_registers_and_deploys() {
    imports_a_cluster(NEWEST);
}

#[test]
fn an_agent_in_between_registers_and_deploys() {
    imports_a_cluster(BETWEEN);
}

#[test]
fn the_oldest_agent_registers_and_checks_in() {
    imports_a_cluster(OLDEST);
}

#[test]
fn an_agent_registers_itself_and_deploys() {
    for version in [NEWEST, BETWEEN] {
        let fleet = Fleet::version(version);
        let bed = fleet.bed(BINARY);
        let (_controllers, _operator, _agents) = (fleet.controllers(&bed), bed.operator(&[]), fleet.agents(&bed));
        bed.install_by_hand(&fleet.image(), SYSTEM, &bed.token("join"));
        let cluster = until("its Cluster appears", || bed.management.list("clusters", "").pop());
        assert_eq!(cluster.text("/metadata/labels/tier"), "edge");
        assert_deploys(&bed, &cluster.key(), SYSTEM);
        bed.wait_for(&cluster.key(), "Ready");
    }
}
