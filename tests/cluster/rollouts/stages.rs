//! Stages and rollbacks.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::*;

#[test]
fn a_hundred_clusters_in_three_stages_finish_a_good_image_and_roll_back_a_bad_one_through_crashes() {
    let bed = bed();
    let clusters = names("cluster", 100);
    let stage = |name: &str| match name.trim_start_matches("fleet-agent-")["cluster".len()..].parse().unwrap() {
        95.. => 0,
        70.. => 1,
        _ => 2,
    };
    let (mut operator, agents) = running(&bed, &clusters, &[]);
    clusters.iter().for_each(|name| label(&bed, name, json!({"ring": (["canary", "early", "late"][stage(name)])})));
    let stages = rings(&["canary", "early", "late"]);
    pace(&bed, &operator, json!({"stages": stages, "maxConcurrent": 12, "failureBudget": 1, "onFailure": "RollBack"}));
    let mut crash_when = |what: &str, has_come: &dyn Fn() -> bool| {
        within(Duration::from_secs(300), what, has_come);
        operator.signal("KILL");
        operator = bed.operator(&[]);
    };

    // A request that a kill cuts off is logged as failed, whether or not it was stored. So generations count what was
    // stored, and the accepted writes show any that changed only metadata.
    let generation = |name: &str| {
        bed.management.get("bundles", &format!("{WORKSPACE}/fleet-agent-{name}"))["metadata"]["generation"]
            .as_u64()
            .unwrap()
    };
    let first = BTreeMap::from_iter(clusters.iter().map(|name| (name.as_str(), generation(name))));
    let assert_written = |management: &Audit, name: &str, times: usize, generations: u64| {
        let mut writes = management.writes_to("bundles");
        writes.retain(|write| write.code < 300 && write.name.strip_prefix("fleet-agent-") == Some(name));
        assert!(writes.len() <= times && generation(name) == first[name] + generations, "{name}: {writes:?}");
    };

    let management = bed.management.audit();
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    crash_when("the canaries have begun", &|| !management.writes_to("bundles").is_empty());
    crash_when("half have begun", &|| management.writes_to("bundles").len() >= 50);
    assert_contains(&succeeds(&mut bed.command(&["rollout", "status", "--timeout=5m"])), &["Complete; 100 updated"]);
    let wait = ["wait", "agentpolicy/default", "-n", SYSTEM, "--for=condition=RolloutComplete"];
    succeeds(&mut bed.management.kubectl(&wait));
    let order: Vec<usize> = management.writes_to("bundles").iter().map(|write| stage(&write.name)).collect();
    assert!(order.is_sorted(), "{order:?}");
    clusters.iter().for_each(|name| assert_written(&management, name, 1, 1));
    assert!(clusters.iter().all(|name| agents.starts(name) == 2));

    // The canaries can pull it, and so have it when the next stage fails.
    clusters.iter().filter(|name| stage(name) == 0).for_each(|name| agents.let_pull(name));
    let management = bed.management.audit();
    bed.configure(json!({"agentImage": BROKEN}));
    crash_when("the second stage has begun", &|| management.writes_to("bundles").len() > 5);
    crash_when("the rollback has begun", &|| rollout(&bed)["rollback"].is_object());
    until_equal("RolledBack", || rollout(&bed)["phase"].clone());
    operator.settle();
    let writes = management.writes_to("bundles");
    let changed: BTreeSet<&str> = writes.iter().map(|write| write.name.trim_start_matches("fleet-agent-")).collect();
    let in_stage = |number| changed.iter().filter(|name| stage(name) == number).count();
    assert!(in_stage(0) == 5 && (2..=13).contains(&in_stage(1)) && in_stage(2) == 0, "{changed:?}");
    assert_eq!(having(&bed, NEXT_IMAGE).len(), 100);
    for name in changed {
        assert_written(&management, name, 2, 3);
        assert_eq!((image(&bed.deployment(name)), bed.pods(name).len()), (NEXT_IMAGE.to_owned(), 1));
        assert_eq!(bed.report(name).text("/status/applied/image"), NEXT_IMAGE);
    }
    let (status, text) = outcome(&mut bed.command(&["rollout", "status", "--wait"]));
    assert_contains(&text, &["RolledBack", "PodCannotStart: ImagePullBackOff", "with 0 to go", "edit the policy"]);
    assert_eq!((status, operator.metric("rollout_phase phase=RolledBack")), (3, 1.0));
}

#[test]
fn a_change_that_was_rolled_back_is_tried_again_only_after_an_edit() {
    for has_bundles in [true, false] {
        let bed = bed();
        bed.configure(json!({"manageAgent": has_bundles}));
        let (operator, _agents) = running(&bed, &["a", "b"], &[]);
        pace(&bed, &operator, json!({"maxConcurrent": 1, "onFailure": "RollBack"}));
        let workloads = || ["a", "b"].map(|name| bed.deployment(name)["spec"]["template"].clone());
        let (before, tried) = (workloads(), ["Rollout image podTemplate", "Rollout rollback image podTemplate"]);
        let rolled_back = |times: usize| {
            until_equal(tried.repeat(times), || ["a", "b"].map(|name| bed.history(name).split_off(1)).concat());
            wait_for_rollout(&bed, "RolledBack", [0, 0, 1, 1, 0]);
            assert_eq!(workloads(), before);
        };
        bed.policy(SYSTEM, json!({"image": BROKEN, "podTemplate": {"spec": {"nodeSelector": {"pool": "system"}}}}));
        rolled_back(1);
        let victim = rollout(&bed).text("/failedClusters/0").to_owned();
        assert_contains(&bed.wait_for(&victim, "Held"), &["keeps what it last ran well with"]);

        drop(operator);
        let (downstream, _operator) = (bed.downstream.audit(), bed.operator(&[OFTEN]));
        label(&bed, "b", json!({"ignored.cattle.io/label": "new"}));
        wait_for_repair_rounds(&bed, "a");
        assert_untouched(&downstream);
        bed.policy(SYSTEM, json!({"rollout": {"timeout": "9m"}}));
        rolled_back(2);
        bed.policy(SYSTEM, json!({"image": NEXT_IMAGE}));
        wait_for_rollout(&bed, "Complete", [2, 0, 0, 0, 0]);
        assert_eq!(["a", "b"].map(|name| image(&bed.deployment(name))), [NEXT_IMAGE; 2]);
    }
}

#[test]
fn a_self_registered_agent_gets_its_old_bundle_back_and_its_silence_does_not_fail_the_next_change() {
    let bed = bed();
    bed.configure(json!({"agentCheckinInterval": "1s"}));
    let operator = bed.operator(&[]);
    let own = Enrolment::request(&bed.token("join"), "own", &json!({})).unwrap().wait();
    until("it has a Bundle", || own.check_in(SYSTEM) && !bed.bundle(&own.cluster).is_null());
    pace(&bed, &operator, json!({"timeout": "1s"}));
    let before = bed.bundle(&own.cluster)["spec"].clone();
    until_equal("AgentSilent", || bed.report(&own.cluster).condition("Healthy")["reason"].clone());

    bed.configure(json!({"agentImage": MUTE}));
    wait_for_rollout(&bed, "Halted", [0, 0, 0, 1, 0]);
    bed.policy(SYSTEM, json!({"rollout": {"onFailure": "RollBack"}}));
    until_equal(before, || bed.bundle(&own.cluster)["spec"].clone());
    wait_for_rollout(&bed, "RollingBack", [0, 0, 0, 1, 0]);

    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    wait_for_rollout(&bed, "Complete", [0, 0, 0, 0, 1]);
    until("it is back", || own.check_in(SYSTEM) && rollout(&bed)["updated"] == 1);
    assert_eq!(having(&bed, NEXT_IMAGE).len(), 1);
}
