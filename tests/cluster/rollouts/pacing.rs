//! Fleet-wide changes under a policy that paces them.

use std::collections::BTreeSet;

use super::*;

#[test]
fn a_bad_image_stops_within_the_budget_even_across_a_crash_and_reverting_heals() {
    let bed = bed();
    let clusters = names("cluster", 100);
    let (operator, _agents) = running(&bed, &clusters, &[]);
    pace(&bed, &operator, json!({"maxConcurrent": 4, "failureBudget": 2}));
    let (management, downstream) = (bed.management.audit(), bed.downstream.audit());
    bed.configure(json!({"agentImage": BROKEN}));
    until("it has begun", || !downstream.writes().is_empty());
    drop(operator);
    let operator = bed.operator(&[]);
    until_equal(json!(["Halted", 0]), || json!([rollout(&bed)["phase"], rollout(&bed)["changing"]]));
    operator.settle();

    let victims: BTreeSet<String> = downstream.writes().into_iter().map(|write| write.namespace).collect();
    assert!((3..=6).contains(&victims.len()), "{victims:?}");
    assert_eq!(
        management.writes_to("bundles").iter().map(|write| &write.name).collect::<BTreeSet<_>>().len(),
        victims.len()
    );
    assert_eq!(
        (rollout(&bed)["failed"].as_u64(), operator.metric("rollout_halted")),
        (Some(victims.len() as u64), 1.0)
    );
    assert_eq!(bed.events("RolloutHalted").len(), 1);
    assert_contains(
        &succeeds(&mut bed.command(&["status"])),
        &["Rollout of cattle-fleet-system/default: Halted", "PodCannotStart"],
    );

    bed.configure(json!({"agentImage": IMAGE}));
    until_equal(json!(["Complete", 100]), || json!([rollout(&bed)["phase"], rollout(&bed)["updated"]]));
    assert_eq!(operator.metric("agents state=Ready"), 100.0);
    assert_eq!(downstream.writes().into_iter().map(|write| write.namespace).collect::<BTreeSet<_>>(), victims);
}

#[test]
fn clusters_go_in_order_and_an_offline_one_gets_one_merged_change_on_its_return() {
    let bed = bed();
    let link = Proxy::start(&bed.downstream.user("operator"), "");
    bed.kubeconfig_secret("away", json!({"value": link.kubeconfig()}));
    bed.add_cluster("away", json!({}));
    let (operator, agents) = running(&bed, &["a", "b", "canary"], &[]);
    bed.wait_for("away", "Ready");
    let own = Enrolment::request(&bed.token("join"), "own", &json!({})).unwrap().wait();
    until("it checks in", || own.check_in(SYSTEM));
    pace(&bed, &operator, json!({"first": first(&bed, &["canary", &own.cluster]), "maxConcurrent": 1, "soak": "2s"}));
    link.always(Fault::DropRequest);
    bed.policy(SYSTEM, json!({"rollout": {"paused": true}}));
    until_equal("Paused", || rollout(&bed)["phase"].clone());

    let management = bed.management.audit();
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    until_equal(json!([4, 1]), || json!([rollout(&bed)["waiting"], rollout(&bed)["setAside"]]));
    assert_contains(&outcome(&mut bed.command(&["plan", "a"])).1, &["Rollout", "waits for its turn"]);
    assert_eq!(management.writes_to("bundles"), []);
    bed.policy(SYSTEM, json!({"rollout": {"paused": false}}));
    until("it is complete", || own.check_in(SYSTEM) && rollout(&bed)["phase"] == "Complete");
    let writes = management.writes_to("bundles");
    let order: Vec<&str> = writes.iter().map(|write| write.name.trim_start_matches("fleet-agent-")).collect();
    assert_eq!(order, ["canary", "a", "b", own.cluster.trim_start_matches("fleet-default/")]);
    assert!(
        writes.windows(2).all(|pair| pair[1].received.duration_since(pair[0].received).as_secs_f64() > 1.0),
        "each soaks"
    );

    // A Cluster's own edit is not paced.
    bed.policy(SYSTEM, json!({"rollout": {"paused": true}}));
    until_equal("Paused", || rollout(&bed)["phase"].clone());
    bed.edit("a", json!({"agentEnvVars": [{"name": "A"}]}));
    bed.wait_for_history("a", &["Rollout image", "Rollout env"]);
    bed.policy(SYSTEM, json!({"rollout": {"paused": false}}));
    bed.edit("away", json!({"agentEnvVars": [{"name": "A"}]}));
    link.always(Fault::None);
    bed.wait_for_history("away", &["Rollout env image"]);
    until_equal(2, || agents.starts("away"));
}
