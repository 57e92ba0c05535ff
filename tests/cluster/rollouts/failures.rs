//! What counts as a failure, and what ends one.

use super::*;

#[test]
fn a_change_that_a_cluster_refuses_fails_its_turn_and_is_rolled_back() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["a", "b", "c"], &[]);
    pace(&bed, &operator, json!({"first": first(&bed, &["a", "b"]), "maxConcurrent": 1, "onFailure": "RollBack"}));
    let mut sample = bed.deployment("b");
    sample["metadata"] = json!({"namespace": "b", "name": "sample"});
    sample["spec"]["template"]["spec"]["containers"][0]["image"] = NEXT_IMAGE.into();
    let condition = format!("request.namespace == 'b' && object.spec.template.spec.containers[0].image != '{IMAGE}'");
    let _denial = deny(&bed.downstream, &condition, sample);

    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    wait_for_rollout(&bed, "RolledBack", [0, 0, 2, 1, 0]);
    assert_contains(&rollout(&bed)["failures"].to_string(), &["fleet-default/b", "Rejected"]);
    assert_eq!((having(&bed, IMAGE).len(), bed.history("c").len()), (3, 1));
}

#[test]
fn a_rollback_ends_when_the_change_is_corrected_for_those_that_failed() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["lab", "site"], &[]);
    label(&bed, "lab", json!({"ring": "canary"}));
    label(&bed, "site", json!({"registry": "own"}));
    pace(&bed, &operator, json!({"stages": rings(&["canary"]), "onFailure": "RollBack"}));
    agents.let_pull("lab");
    bed.configure(json!({"agentImage": BROKEN}));
    wait_for_rollout(&bed, "RolledBack", [0, 0, 1, 1, 0]);

    let mirror = json!({"clusterSelector": {"matchLabels": {"registry": "own"}}, "image": NEXT_IMAGE});
    bed.named_policy("fleet-default/mirror", mirror);
    wait_for_rollout(&bed, "Complete", [2, 0, 0, 0, 0]);
    assert_eq!([having(&bed, BROKEN), having(&bed, NEXT_IMAGE)], [["lab"], ["site"]]);
}

#[test]
fn a_halt_outlasts_a_restart_although_the_cluster_that_failed_has_become_invalid_or_skipped() {
    let invalid = json!({"spec": {"agentNamespace": "Not valid"}});
    let skipped = json!({"metadata": {"labels": {"fleet.cattle.io/cluster-management": "other"}}});
    for (edit, state) in [(invalid, "InvalidCluster"), (skipped, "Skipped")] {
        let bed = bed();
        let (operator, _agents) = running(&bed, &["a", "b"], &[]);
        pace(&bed, &operator, json!({"first": first(&bed, &["a"]), "maxConcurrent": 1}));
        bed.configure(json!({"agentImage": BROKEN}));
        wait_for_rollout(&bed, "Halted", [0, 0, 1, 1, 0]);
        bed.management.patch("clusters", "fleet-default/a", edit);
        bed.wait_for("a", state);
        operator.settle();
        drop(operator);
        let operator = bed.operator(&[]);
        operator.settle();
        assert_eq!(image(&bed.deployment("b")), IMAGE, "{state}");
        wait_for_rollout(&bed, "Halted", [0, 0, 1, 1, 0]);

        bed.configure(json!({"agentImage": NEXT_IMAGE}));
        wait_for_rollout(&bed, "Complete", [1, 0, 0, 0, 1]);
    }
}

#[test]
fn an_upgrade_to_a_version_that_we_do_not_know_is_not_complete() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    pace(&bed, &operator, json!({}));
    bed.configure(json!({"agentImage": "rancher/fleet-agent:v0.17.0"}));
    wait_for_rollout(&bed, "Complete", [0, 0, 0, 0, 1]);
    let (status, text) = outcome(&mut bed.command(&["rollout", "status"]));
    assert_contains(&text, &["Set aside: fleet-default/edge: UnsupportedVersion"]);
    assert_eq!(status, 2);
}

#[test]
fn one_stuck_replica_of_an_agent_that_works_lifts_no_hold() {
    let bed = bed();
    bed.fleet_deployment("v0.16.1", json!({"env": [{"name": "FLEET_AGENT_REPLICA_COUNT", "value": "2"}]}), Value::Null);
    let (operator, _agents) = running(&bed, &["edge"], &[OFTEN]);
    until_equal(2, || bed.deployment("edge")["status"]["readyReplicas"].clone());
    // A check-in proves a pod only from the second after its start. A policy's counts tell when there has been one.
    pace(&bed, &operator, json!({}));
    wait_for_rollout(&bed, "Complete", [1, 0, 0, 0, 0]);
    bed.management.delete("agentpolicies", POLICY);
    let unscheduled = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let status = json!({"status": {"conditions": [unscheduled]}});
    bed.downstream.patch("pods", &format!("{}/status", bed.pods("edge")[1].key()), status);
    bed.wait_for("edge", "PodCannotStart");

    bed.annotate("edge", "hold", json!("true"));
    operator.settle();
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    until_equal("Held", || bed.report("edge").condition("Deployed")["reason"].clone());
    assert_eq!(image(&bed.deployment("edge")), IMAGE);
}
