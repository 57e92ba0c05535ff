//! An agent has one owner, also between two management clusters.

use crate::support::*;

/// The former owner shows the conflict, and goes on looking without a write.
#[track_caller]
fn assert_yields(former: &Bed, name: &str, url: &str) {
    until("the other is named", || former.wait_for(name, "Conflict").contains(url));
    assert_contains(&former.wait_for(name, "Conflict"), &["redeployAgentGeneration"]);
    let downstream = former.downstream.audit();
    wait_for_repair_rounds(former, name);
    assert_untouched(&downstream);
}

fn wait_until_with(bed: &Bed, name: &str) {
    until("the agent has come", || {
        let credential = credential(bed, name);
        credential.api.server == bed.management.server && credential.works()
    });
    bed.wait_for(name, "Ready");
}

#[test]
fn the_newcomer_takes_the_agent_and_the_former_owner_yields_until_its_generation_is_raised() {
    let a = bed();
    let b = a.with_other_management(None);
    a.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
    let clusters = ["edge", "unmarked", "deleted"];
    let (first, agents) = running(&a, &clusters, &[OFTEN]);
    b.import("edge", json!({}));
    assert_contains(
        &outcome(&mut b.command(&["plan"])).1,
        &[&format!("taken from the management cluster at {}", a.management.server)],
    );

    // One is taken while A runs, and two while it is away.
    let second = b.operator(&[]);
    wait_until_with(&b, "edge");
    assert_yields(&a, "edge", &b.management.server);
    drop(first);
    for name in &clusters[1..] {
        b.import(name, json!({}));
        wait_until_with(&b, name);
    }
    drop(second);
    // As plain Fleet leaves it.
    disown(&b, "unmarked");
    a.management.delete("clusters", "fleet-default/deleted");
    let (downstream, first) = (a.downstream.audit(), a.operator(&[OFTEN]));
    assert_yields(&a, "unmarked", &b.management.server);
    until("the Cluster is gone", || a.cluster("deleted").is_null());
    assert_contains(&a.events("AgentLeftBehind")[0], &[&b.management.server]);

    // Neither the loss of every trace, nor a restart, nor a blank URL makes it A's again.
    drop(first);
    for (resource, name) in
        [("secrets", "fleet-agent"), ("configmaps", "fleet-agent"), ("networkpolicies", "default-allow-all")]
    {
        a.downstream.delete(resource, &format!("unmarked/{name}"));
    }
    a.configure(json!({"apiServerURL": ""}));
    let _first = a.operator(&[OFTEN]);
    ["unmarked", "edge"].iter().for_each(|name| assert_yields(&a, name, &b.management.server));
    assert_untouched(&downstream);
    assert_eq!(clusters.map(|name| agents.starts(name)), [2; 3]);

    a.configure(json!({"apiServerURL": a.management.server}));
    a.edit("edge", json!({"redeployAgentGeneration": 1}));
    wait_until_with(&a, "edge");
    b.management.delete("clusters", "fleet-default/unmarked");
    let _second = b.operator(&[OFTEN]);
    assert_yields(&b, "edge", &a.management.server);
    assert_eq!(agents.starts("edge"), 3);
}

#[test]
fn a_management_cluster_from_an_etcd_snapshot_takes_the_agent_and_the_original_yields() {
    let a = bed();
    let b = a.with_other_management(None);
    let (first, agents) = running(&a, &["edge"], &[]);
    drop(first);
    b.management.become_copy_of(&a.management);
    b.configure(json!({}));
    let second = b.operator(&[]);
    wait_until_with(&b, "edge");
    drop(second);
    let _first = a.operator(&[OFTEN]);
    assert_yields(&a, "edge", &b.management.server);
    assert_eq!(agents.starts("edge"), 2);
}

#[test]
fn an_agent_on_its_way_to_a_url_that_is_no_longer_wanted_is_still_ours() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["edge"], &[]);
    agents.freeze("edge", true);
    bed.kubeconfig_secret("edge", json!({"apiServerURL": bed.other_url()}));
    bed.wait_for("edge", "Moving");
    drop(operator);
    bed.management.delete(TOKENS, "fleet-default/import-token-edge");
    until("its account is gone", || bed.management.list("serviceaccounts", WORKSPACE).len() == 1);
    bed.kubeconfig_secret("edge", json!({"apiServerURL": ""}));
    let _operator = bed.operator(&[]);
    until_equal(3, || agents.starts("edge"));
    agents.freeze("edge", false);
    wait_until_with(&bed, "edge");
    assert_eq!(bed.events("Conflict"), NONE);
}

#[test]
fn a_copied_cluster_is_told_what_to_delete_and_is_then_imported() {
    let bed = bed();
    let (_operator, _agents) = running(&bed, &["edge"], &[OFTEN]);
    let copy = bed.with_other_management(None).management.clone();
    copy.become_copy_of(&bed.downstream);
    let original = bed.downstream.audit();
    bed.kubeconfig_secret("copy", json!({"value": copy.user("operator").kubeconfig().to_string()}));
    bed.add_cluster("copy", json!({"agentNamespace": "edge"}));
    assert_contains(
        &bed.wait_for("copy", "Conflict"),
        &[
            "Cluster fleet-default/edge",
            "may instead be a copy",
            "delete ConfigMap fleet-agent and Secrets fleet-agent",
        ],
    );

    ["configmaps", "secrets"].iter().for_each(|resource| copy.delete(resource, "edge/fleet-agent"));
    let _copied_agents = Kubelet::simulating(&copy);
    ["copy", "edge"].iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
    assert_untouched(&original);
}
