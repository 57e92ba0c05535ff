//! What an earlier release has stored is opened as it is. `tests/bed/examples/record.rs` makes the recordings.

use crate::support::*;

fn replayed(name: &str) -> Bed {
    let bed = Bed::dedicated(BINARY, None);
    replay(&bed, &std::fs::read_to_string(project_file(&format!("tests/data/released/7dd2d97/{name}.jsonl"))).unwrap());
    bed
}

/// One test, because the recordings share their addresses.
#[test]
fn moves_and_a_rollout_of_the_first_release_are_finished_and_no_other_agent_restarts() {
    let bed = replayed("moves");
    let (pods, downstream, management) =
        (["idle", "url"].map(|it| pod_uids(&bed, it)), bed.downstream.audit(), bed.management.audit());
    let (operator, agents) = (bed.operator(&[OFTEN]), bed.agents());
    bed.wait_for_history("url", &["Reregister apiServerURL"]);
    bed.wait_for_history("namespace", &["Reregister namespace"]);
    until("the leftovers are gone", || {
        !bed.downstream.has("secrets", "url/fleet-agent-previous")
            && !bed.downstream.has("configmaps", "namespace/fleet-agent")
    });
    assert!(credential(&bed, "url").api.server == RECORDED_URLS[1] && credential(&bed, "elsewhere").works());
    wait_for_repair_rounds(&bed, "idle");
    bed.wait_for_history("idle", &[]);
    assert_eq!((["idle", "url"].map(|it| pod_uids(&bed, it)), agents.starts("elsewhere")), (pods, 1));
    assert_eq!(downstream.writes_to("idle"), []);
    let about_others = |resource| {
        let names = management.writes_to(resource).into_iter().map(|write| write.name);
        let mut names = Vec::from_iter(names.filter(|name| !name.ends_with("url") && !name.ends_with("namespace")));
        names.sort();
        names
    };
    assert_eq!(about_others("bundles"), NONE);
    assert_eq!(about_others("fleetagents/status"), ["cluster-5b3975651c3c", "idle"], "once, for the credential's age");
    assert_eq!(management.writes_to(TOKENS).iter().filter(|write| write.name.starts_with("way-back")).count(), 0);
    drop((operator, agents, bed));

    let bed = replayed("rollout");
    let (pods, downstream) = (["a", "b"].map(|it| pod_uids(&bed, it)), bed.downstream.audit());
    let _operator = bed.operator(&[]);
    let progress = || bed.management.get("agentpolicies", "cattle-fleet-system/default")["status"]["rollout"].clone();
    until("b is looked at", || downstream.all().iter().any(|read| read.resource == "pods" && read.namespace == "b"));
    assert_eq!(image(&bed.deployment("c")), IMAGE, "it is still b's turn");
    let _agents = bed.agents();
    until_equal(json!(["Complete", 3]), || json!([progress()["phase"], progress()["updated"]]));
    ["a", "b", "c"].iter().for_each(|name| bed.wait_for_history(name, &["Rollout image"]));
    assert_eq!(["a", "b"].map(|it| pod_uids(&bed, it)), pods);
    assert_eq!(downstream.changes(), ["patch deployments fleet-agent"]);
}
