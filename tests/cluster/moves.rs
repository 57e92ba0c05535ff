//! A new management URL, CA or TLS mode never strands an agent.

use crate::support::*;

const DEADLINE: &str = "--move-deadline=8s";

fn states(bed: &Bed) -> Vec<String> {
    let mut states: Vec<String> = bed
        .management
        .list("fleetagents", "")
        .iter()
        .map(|r| r.condition("Ready").text("/reason").to_owned())
        .collect();
    states.sort();
    states
}

#[test]
fn a_wrong_url_stops_after_three_agents_and_those_get_their_credential_back() {
    let bed = bed();
    let clusters = names("edge", 6);
    let (operator, agents) = running(&bed, &clusters, &[DEADLINE]);
    let tokens = || clusters.iter().map(|name| credential(&bed, name).api.token).collect::<Vec<_>>();
    let before = tokens();
    bed.configure(
        json!({"apiServerURL": format!("https://127.0.0.1:{}", free_port()), "agentTLSMode": "system-store"}),
    );
    until_equal(["Held", "Held", "Held", "Moving", "Moving", "Moving"], || states(&bed));
    drop(operator);
    let operator = bed.operator(&[DEADLINE]);
    until_equal(["Held", "Held", "Held", "RolledBack", "RolledBack", "RolledBack"], || states(&bed));
    until("the copies are gone", || {
        bed.downstream.list("secrets", "?fieldSelector=metadata.name%3Dfleet-agent-previous").is_empty()
    });
    assert!(tokens() == before && clusters.iter().all(|name| credential(&bed, name).works()));
    assert_eq!(clusters.iter().map(|name| agents.starts(name)).sum::<usize>(), 6 + 3 * 2);
    let victim = clusters.iter().find(|name| agents.starts(name) == 3).unwrap();
    assert_eq!(bed.history(victim)[1..], ["Reregister apiServerURL agentTLSMode", "Restart rollback"]);
    assert_contains(bed.cluster(victim).condition("Imported").text("/message"), &["has its old credential again"]);
    let status = succeeds(&mut bed.command(&["status"]));
    assert_contains(&status, &["3 RolledBack"]);
    let behind = status.lines().find(|line| line.starts_with("Still on an old management URL or CA:")).unwrap();
    clusters.iter().for_each(|name| assert_contains(behind, &[&format!(" fleet-default/{name}")]));
    assert_eq!(operator.metric("troubled_agents state=RolledBack"), 3.0);

    bed.configure(json!({"apiServerURL": bed.management.server, "agentTLSMode": "strict"}));
    until_equal(["Ready"; 6], || states(&bed));
    operator.settle();
    assert_eq!(clusters.iter().map(|name| agents.starts(name)).sum::<usize>(), 12, "going back restarts nobody");
    bed.configure(json!({"apiServerURL": bed.other_url()}));
    until("all have moved", || clusters.iter().all(|name| credential(&bed, name).api.server == bed.other_url()));
    until_equal(["Ready"; 6], || states(&bed));
}

#[test]
fn a_wrong_ca_is_rolled_back_while_other_changes_go_on_and_can_be_tried_again() {
    let bed = bed();
    let (_operator, _agents) = running(&bed, &["edge"], &["--move-deadline=2s"]);
    bed.kubeconfig_secret("edge", json!({"apiServerCA": unrelated_ca()}));
    bed.wait_for("edge", "RolledBack");
    bed.edit("edge", json!({"hostNetwork": true}));
    until_equal(true, || pod_spec(&bed.deployment("edge"))["hostNetwork"].clone());
    assert!(credential(&bed, "edge").works());

    bed.edit("edge", json!({"redeployAgentGeneration": 1}));
    until_equal(2, || bed.history("edge").iter().filter(|change| *change == "Restart rollback").count());
    until("the old credential is back", || credential(&bed, "edge").works());
}

#[test]
fn a_ca_rotation_strands_nobody_and_sends_nobody_back_to_a_dead_ca() {
    let bed = Bed::dedicated(BINARY, None);
    let (old, new) = (bed.management.first_ca(), bed.management.next_ca());
    bed.configure(json!({"apiServerCA": base64(&old)}));
    bed.kubeconfig_secret("late", json!({"apiServerCA": old}));
    bed.add_cluster("late", json!({}));
    let (operator, _agents) = running(&bed, &["early"], &[DEADLINE]);
    bed.wait_for("late", "Ready");
    let own = Enrolment::request(&bed.token("join"), "own", &json!({})).unwrap().wait();
    until("it checks in", || own.check_in(SYSTEM));
    bed.wait_for(&own.cluster, "Ready");
    operator.settle();

    bed.configure(json!({"apiServerCA": base64(old.clone() + &new)}));
    bed.wait_for_history("early", &["Reregister apiServerCA"]);
    assert_contains(&succeeds(&mut bed.command(&["status"])), &[&format!("to be moved by hand: {}", own.cluster)]);
    drop(operator);
    bed.management.switch_ca();
    let _operator = bed.operator(&[DEADLINE]);
    assert!(credential(&bed, "early").works() && !credential(&bed, "late").works());

    bed.kubeconfig_secret("late", json!({"apiServerCA": unrelated_ca()}));
    assert_contains(&bed.wait_for("late", "MoveFailed"), &["old credential no longer works"]);
    assert!(!bed.downstream.has("secrets", "late/fleet-agent"));
    bed.kubeconfig_secret("late", json!({"apiServerCA": new}));
    bed.wait_for_history("late", &["Reregister apiServerCA"; 2]);
    assert!(credential(&bed, "late").works());
}
