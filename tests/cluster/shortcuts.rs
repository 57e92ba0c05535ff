//! A glance, and a change of the image alone, read less than a whole check. They must miss nothing that matters.

use crate::support::*;

const NO_REPAIRS: &[&str] = &["--repair-interval=8760h"];

/// The operator's downstream reads until its first write, which must come.
fn reads_before_the_repair(audit: &Audit) -> Vec<Request> {
    until("the operator writes", || !audit.writes().is_empty());
    audit.by("operator").into_iter().take_while(|request| !request.is_write()).collect()
}

#[test]
fn the_next_glance_finds_a_lost_agent() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &["--repair-interval=1s"]);
    let losses: [(&str, &dyn Fn()); 3] = [
        ("Rollout workload", &|| bed.downstream.delete("deployments", "edge/fleet-agent")),
        ("Update replicas", &|| {
            drop(bed.downstream.patch("deployments", "edge/fleet-agent", json!({"spec": {"replicas": 0}})))
        }),
        ("Reregister credential", &|| bed.downstream.delete("secrets", "edge/fleet-agent")),
    ];
    let mut history = Vec::new();
    for (repair, lose) in losses {
        let audit = bed.downstream.audit();
        until("a glance follows a check", || {
            let requests = audit.by("operator");
            let latest: Vec<&str> = requests.iter().rev().take(2).map(|request| &*request.resource).collect();
            latest == ["secrets", "deployments"]
        });
        operator.signal("STOP");
        lose();
        let audit = bed.downstream.audit();
        operator.signal("CONT");
        let reads = reads_before_the_repair(&audit);
        let glances = reads.iter().take_while(|it| it.name != "kube-system").filter(|it| it.resource == "deployments");
        assert!(glances.count() <= 1, "{reads:#?}");
        history.push(repair);
        bed.wait_for_history("edge", &history);
    }
}

#[test]
fn an_agent_that_has_lost_its_credential_gets_one_before_a_new_image_restarts_it() {
    let bed = bed();
    let _running = with_deploying_agents(&bed, &["edge"], NO_REPAIRS);
    bed.downstream.delete("secrets", "edge/fleet-agent");
    let audits = [bed.management.audit(), bed.downstream.audit()];
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    until_equal(NEXT_IMAGE, || image(&bed.deployment("edge")));
    bed.wait_for("edge", "Ready");
    let (bundle, bootstrap) = (&audits[0].writes_to("bundles")[0], &audits[1].writes_to("secrets")[0]);
    assert!(bootstrap.name == "fleet-agent-bootstrap" && bootstrap.received < bundle.received);
    assert!(credential(&bed, "edge").works());
}

#[test]
fn a_new_image_that_the_cluster_refuses_does_not_reach_the_bundle() {
    let bed = bed();
    let _running = with_deploying_agents(&bed, &["edge"], NO_REPAIRS);
    let containers = json!([{"name": "a", "image": NEXT_IMAGE}]);
    let pod =
        json!({"kind": "Pod", "metadata": {"namespace": "edge", "name": "a"}, "spec": {"containers": containers}});
    let _denial = deny(&bed.downstream, &format!("object.spec.containers[0].image == '{NEXT_IMAGE}'"), pod);
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    assert_contains(&bed.wait_for("edge", "Rejected"), &[DENIAL]);
    assert_eq!(image(&bed.bundled_workload("edge")), IMAGE);
}

#[test]
fn a_new_image_that_cannot_be_pulled_is_reported_and_the_old_pod_stays() {
    let bed = bed();
    let _running = with_deploying_agents(&bed, &["edge"], NO_REPAIRS);
    let old = pod_uids(&bed, "edge");
    bed.configure(json!({"agentImage": "rancher/broken:v0.16.2"}));
    assert_contains(&bed.wait_for("edge", "PodCannotStart"), &["ImagePullBackOff"]);
    assert!(pod_uids(&bed, "edge").contains(&old[0]));
    assert_eq!(bed.history("edge"), ["Reregister agent", "Rollout image"]);
}

#[test]
fn another_setting_that_changes_with_the_image_arrives_in_the_same_restart() {
    let bed = bed();
    let (operator, agents, _delivery) = with_deploying_agents(&bed, &["edge"], NO_REPAIRS);
    drop(operator);
    let starts = agents.starts("edge");
    bed.configure(json!({"agentImage": NEXT_IMAGE, "garbageCollectionInterval": "7m"}));
    let _operator = bed.operator(NO_REPAIRS);
    bed.wait_for_history("edge", &["Rollout image garbageCollectionInterval"]);
    assert_contains(bed.downstream.get("configmaps", "edge/fleet-agent").text("/data/config"), &["7m"]);
    until_equal(starts + 1, || agents.starts("edge"));
}

#[test]
fn an_import_token_that_was_damaged_while_the_operator_was_down_is_replaced_when_it_is_needed() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge", "other"], NO_REPAIRS);
    drop(operator);
    // A start checks the oldest token, so one of the two is taken on trust.
    for name in ["edge", "other"] {
        let key = format!("{WORKSPACE}/import-token-{name}");
        bed.management.patch("secrets", &key, json!({"stringData": {"values": "lost"}}));
    }
    let operator = bed.operator(NO_REPAIRS);
    operator.settle();
    for name in ["edge", "other"] {
        bed.edit(name, json!({"redeployAgentGeneration": 1}));
        bed.wait_for_history(name, &["Reregister redeployAgentGeneration"]);
    }
}
