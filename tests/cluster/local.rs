//! The local Cluster, through which the management cluster manages itself.

use crate::support::*;

#[test]
fn the_local_cluster_is_made_and_only_our_fields_are_kept() {
    let bed = bed();
    install_fleet_with_bootstrap(&bed);
    bed.configure(json!({"bootstrap": {"repo": "https://127.0.0.1/repo", "paths": "a, b", "branch": "main"}}));
    let (operator, agents) = (bed.operator(&[]), Kubelet::simulating(&bed.management));
    bed.wait_for_history(LOCAL, &[]);
    let deployment = bed.management.get("deployments", &format!("{LOCAL_AGENT}/fleet-agent"));
    assert_eq!(pod_spec(&deployment).text("/tolerations/2/key"), "control-plane");
    assert_eq!(bed.setting(LOCAL, "apiServerURL").1, "Secret");
    assert_eq!(bed.management.get("gitrepos", "fleet-local/bootstrap")["spec"]["paths"], json!(["a", "b"]));
    assert!(bed.management.has("clustergroups", "fleet-local/default"));

    bed.management.patch("clusters", LOCAL, json!({"metadata": {"labels": {"rancher": "yes"}}}));
    bed.configure(json!({"bootstrap": {"repo": null, "clusterLabels": null}}));
    until_equal(json!("yes"), || bed.cluster(LOCAL).at("/metadata/labels/rancher").clone());
    until("what we no longer set is gone", || {
        bed.cluster(LOCAL).at("/metadata/labels/tier").is_null()
            && !bed.management.has("gitrepos", "fleet-local/bootstrap")
    });
    operator.settle();
    drop(operator);
    let (audit, operator) = (bed.management.audit(), bed.operator(&[]));
    operator.settle();
    assert_untouched(&audit);
    assert_eq!(agents.starts(LOCAL_AGENT), 1);

    bed.configure(json!({"bootstrap": {"localAgentDisabled": true}}));
    bed.wait_for(LOCAL, "Disabled");
    assert!(!bed.management.has("deployments", &deployment.key()) && bed.bundle(LOCAL).is_null());
    assert!(bed.cluster(LOCAL).at("/status/agentDeployedGeneration").is_null());
    bed.configure(json!({"bootstrap": {"localAgentDisabled": false}}));
    bed.wait_for(LOCAL, "Ready");

    bed.configure(json!({"bootstrap": {"namespace": "hub"}}));
    bed.wait_for("hub/local", "Ready");
    assert!(bed.cluster(LOCAL).is_null() && bed.management.has("namespaces", "fleet-local"));
}

#[test]
fn with_bootstrap_disabled_as_under_rancher_no_local_cluster_is_made() {
    let bed = bed();
    install_fleet_with_bootstrap(&bed);
    bed.operator(&["--disable-bootstrap"]).settle();
    bed.fleet_deployment(
        "v0.16.1",
        json!({"command": ["fleetcontroller", "agentmanagement", "--disable-bootstrap"]}),
        Value::Null,
    );
    bed.operator(&[]).settle();
    assert!(!bed.management.has("namespaces", "fleet-local") && bed.management.has("clusterroles", "fleet-content"));
}

#[test]
fn disabling_the_local_agent_spares_one_on_another_cluster() {
    let bed = bed();
    bed.configure(json!({"bootstrap": {"namespace": WORKSPACE}}));
    let _running = running(&bed, &["local"], &["--disable-bootstrap"]);
    let downstream = bed.downstream.audit();
    bed.configure(json!({"bootstrap": {"localAgentDisabled": true}}));
    bed.wait_for("local", "Disabled");
    assert_untouched(&downstream);
}
