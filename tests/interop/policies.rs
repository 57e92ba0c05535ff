//! Fleet's real agent under a policy: pinned, patched and rolled back, all through its own Bundle.

use bed::*;
use serde_json::{Value, json};

use crate::{agents::assert_deploys, *};

/// Waits until the agent has applied its Bundle and finds no drift, and the operator has checked it three times more.
fn wait_until_both_agree(bed: &Bed) {
    let key = format!("{}/fleet-agent-real", bed.cluster("real").text("/status/namespace"));
    until_equal(json!([true, true, true]), || {
        let deployment = bed.management.get("bundledeployments", &key);
        let is_applied = deployment.at("/spec/deploymentID") == deployment.at("/status/appliedDeploymentID");
        json!([is_applied, deployment.at("/status/ready"), deployment.at("/status/nonModified")])
    });
    let audit = bed.downstream.audit();
    until("it is checked again", || audit.all().iter().filter(|read| read.resource == "pods").count() >= 3);
}

#[test]
fn a_pinned_and_patched_agent_applies_its_own_bundle_undoes_nothing_and_rolls_itself_back() {
    let (fleet, older) = (Fleet::version(NEWEST), Fleet::version(BETWEEN));
    let bed = fleet.bed(BINARY);
    let _running = (fleet.controllers(&bed), bed.operator(&["--repair-interval=2s"]));
    let agents = Fleet::agents_by_image(&[fleet.clone(), older.clone()], &bed);
    let patch = |pool: &str| {
        let agent = json!({"name": "fleet-agent", "env": [{"name": "GOMEMLIMIT", "value": "900MiB"}]});
        let sidecar = json!({"name": "sidecar", "image": "sidecar", "resources": {"limits": {"memory": "64Mi"}}});
        let pod = json!({"nodeSelector": {"pool": pool}, "containers": [agent, sidecar]});
        json!({"metadata": {"annotations": {"note": "{{ .Values }} ${text}"}}, "spec": pod})
    };
    let template = || bed.deployment("real")["spec"]["template"].clone();
    let rollout = || bed.management.get("agentpolicies", "fleet-default/default")["status"]["rollout"].clone();

    // Installed directly, and then taken over by the agent's Helm release.
    bed.policy(
        WORKSPACE,
        json!({"image": older.image(), "podTemplate": patch("a"), "rollout": {"onFailure": "RollBack"}}),
    );
    bed.import("real", json!({}));
    bed.wait_for_history("real", &[]);
    let installed = template();
    assert_deploys(&bed, "real", "real");
    wait_until_both_agree(&bed);
    assert_eq!((template(), agents.starts("real")), (installed.clone(), 1));
    assert_eq!(
        [installed.text("/spec/containers/0/image"), installed.text("/spec/nodeSelector/pool")],
        [&*older.image(), "a"]
    );

    let downstream = bed.downstream.audit();
    let is_on = |phase: &str, changes: usize| rollout()["phase"] == phase && bed.history("real").len() == changes;
    bed.policy(WORKSPACE, json!({"image": "rancher/broken-agent:v0.13.15", "podTemplate": patch("b")}));
    until("it is rolled back", || is_on("RolledBack", 3));
    wait_until_both_agree(&bed);
    assert_eq!((template(), agents.starts("real")), (installed, 1));

    bed.policy(WORKSPACE, json!({"image": null, "podTemplate": null}));
    until("it has Fleet's own version", || is_on("Complete", 4));
    wait_until_both_agree(&bed);
    assert_eq!((template().at("/metadata/annotations"), template().items("/spec/containers").len()), (&Value::Null, 1));
    assert_eq!((agents.starts("real"), downstream.writes()), (2, vec![]));
}
