//! Restarts wait for work in progress, and for users who ask.

use crate::support::*;

/// Sets what a user's BundleDeployment is to have, and what its agent has applied.
fn chart(bed: &Bed, name: &str, wanted: &str, applied: &str) {
    let metadata = json!({"namespace": bed.cluster("edge").at("/status/namespace"), "name": name});
    let key = bed
        .management
        .apply(json!({"kind": "BundleDeployment", "metadata": metadata, "spec": {"deploymentID": wanted}}))
        .key();
    bed.management.set_status("bundledeployments", &key, json!({"appliedDeploymentID": applied}));
}

#[test]
fn changes_that_arrive_during_a_series_of_upgrades_become_one_restart_after_it() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["edge"], &["--hold-deadline=80s"]);
    let downstream = bed.downstream.audit();
    let edits: [&dyn Fn(); 3] = [
        &|| bed.configure(json!({"agentImage": NEXT_IMAGE})),
        &|| bed.configure(json!({"apiServerURL": bed.other_url()})),
        &|| bed.edit("edge", json!({"agentTolerations": [{"operator": "Exists"}]})),
    ];
    for (name, edit) in ["harvester", "monitoring", "logging"].iter().zip(edits) {
        chart(&bed, name, "2", "1");
        operator.settle();
        edit();
        until("it is held", || bed.report("edge").text("/status/hold/reason") == "WorkInProgress");
        operator.settle();
        chart(&bed, name, "2", "2");
    }
    assert_untouched(&downstream);
    assert_contains(
        &outcome(&mut bed.command(&["plan"])).1,
        &["Reregister", "held while the agent applies BundleDeployments, at most until 20"],
    );
    bed.wait_for_history("edge", &["Reregister apiServerURL image tolerations"]);
    until_equal((2, 1), || (agents.starts("edge"), bed.pods("edge").len()));
}

#[test]
fn the_deadline_survives_a_restart_and_a_forced_redeploy_goes_at_once() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &["--hold-deadline=6s"]);
    chart(&bed, "stuck", "2", "1");
    operator.settle();
    bed.edit("edge", json!({"hostNetwork": true}));
    bed.wait_for("edge", "Held");
    drop(operator);
    let _operator = bed.operator(&["--hold-deadline=1h"]);
    bed.wait_for_history("edge", &["Rollout hostNetwork strategy"]);

    bed.edit("edge", json!({"agentEnvVars": [{"name": "A"}]}));
    until("the new pod is up", || bed.pods("edge").iter().all(|pod| pod.condition("Ready")["status"] == "True"));
    bed.edit("edge", json!({"agentEnvVars": [{"name": "B"}], "redeployAgentGeneration": 1}));
    until("it goes at once", || bed.history("edge").last().unwrap() == "Reregister redeployAgentGeneration env");
}

#[test]
fn users_hold_restarts_for_one_cluster_or_for_all() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge", "other"], &[]);
    bed.annotate("edge", "hold", json!("true"));
    operator.settle();
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    bed.wait_for_history("other", &["Rollout image"]);
    assert_contains(&bed.wait_for("edge", "Held"), &["fleet-agent-operator.io/hold"]);
    assert_eq!(
        (image(&bed.bundled_workload("edge")), operator.metric("held_agents reason=ByUser")),
        (IMAGE.to_owned(), 1.0)
    );

    bed.policy(SYSTEM, json!({"holdRestarts": true}));
    operator.settle();
    bed.annotate("edge", "hold", Value::Null);
    bed.configure(json!({"garbageCollectionInterval": "1m"}));
    bed.wait_for("other", "Held");
    assert_contains(&succeeds(&mut bed.command(&["explain", "edge"])), &["Held", "holdRestarts"]);
    bed.management.delete("agentpolicies", "cattle-fleet-system/default");
    bed.wait_for_history("edge", &["Rollout image garbageCollectionInterval"]);
    bed.wait_for_history("other", &["Rollout image", "Restart garbageCollectionInterval"]);
}
