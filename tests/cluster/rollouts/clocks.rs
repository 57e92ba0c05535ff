//! No judgement rests on an agent's clock, or on time in which we were away.

use jiff::Timestamp;

use super::*;

/// A canary whose clock is this many seconds off, and another Cluster, in a rollout of this image. The operator is away
/// while the canary starts.
fn roll_out(bed: &Bed, clock_error: i64, image: &str, timeout: &str) -> (Operator, Kubelet) {
    bed.import("canary", json!({"agentEnvVars": [{"name": "CLOCK_ERROR", "value": clock_error.to_string()}]}));
    let (operator, agents) = running(bed, &["other"], &[]);
    until("it has checked in", || bed.cluster("canary").at("/status/agent/lastSeen").is_string());
    pace(bed, &operator, json!({"first": first(bed, &["canary"]), "maxConcurrent": 1, "timeout": timeout}));
    bed.configure(json!({"agentImage": image}));
    until("the canary has it", || super::image(&bed.deployment("canary")) == image);
    drop(operator);
    until_equal((2, 1), || (agents.starts("canary"), bed.pods("canary").len()));
    (bed.operator(&[]), agents)
}

#[test]
fn a_healthy_canary_with_a_slow_clock_passes() {
    let bed = bed();
    let _running = roll_out(&bed, -20, NEXT_IMAGE, "60s");
    wait_for_rollout(&bed, "Complete", [2, 0, 0, 0, 0]);
    assert_eq!((having(&bed, NEXT_IMAGE).len(), bed.events("RolloutHalted").len()), (2, 0));
}

#[test]
fn a_dead_canary_with_a_fast_clock_fails() {
    let bed = bed();
    let _running = roll_out(&bed, 300, MUTE, "4s");
    until_equal("Halted", || rollout(&bed)["phase"].clone());
    assert_eq!(having(&bed, MUTE), ["canary"]);
}

#[test]
fn health_is_the_same_after_a_restart_whatever_the_agents_clocks_say() {
    let bed = bed();
    bed.configure(json!({"agentCheckinInterval": "4s"}));
    let (operator, agents) = (bed.operator(&[]), bed.agents());
    for (name, error) in [("slow", -86_400), ("fast", 86_400)] {
        bed.import(name, json!({"agentEnvVars": [{"name": "CLOCK_ERROR", "value": error.to_string()}]}));
        bed.wait_for(name, "Ready");
    }
    agents.freeze("fast", true);
    drop(operator);
    let operator = bed.operator(&[]);
    bed.wait_for("fast", "AgentSilent");
    operator.settle();
    drop(operator);
    let audit = bed.management.audit();
    bed.operator(&[]).settle();
    assert_untouched(&audit);
    assert_eq!((bed.events("AgentSilent").len(), bed.wait_for("slow", "Ready").is_empty()), (1, false));
}

#[test]
fn the_deadline_of_a_move_counts_neither_our_absence_nor_the_wait_for_the_agents_lease() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["edge"], &[]);
    agents.freeze("edge", true);
    bed.configure(json!({"apiServerURL": bed.other_url()}));
    bed.wait_for("edge", "Moving");
    drop(operator);
    let_pass(11);
    let operator = bed.operator(&["--move-deadline=10s"]);
    operator.settle();
    assert_eq!(bed.report("edge").condition("Deployed")["reason"], "Moving");
    drop(operator);

    let lease = json!({"spec": {"holderIdentity": "the old pod", "leaseDurationSeconds": 600}});
    bed.downstream.add("Lease", "edge/fleet-agent", lease);
    let _operator = bed.operator(&["--move-deadline=1s"]);
    until("the Lease is allowed for", || {
        let message = bed.wait_for("edge", "Moving");
        let deadline: Timestamp = message.rsplit(' ').next().unwrap().trim_end_matches('.').parse().unwrap();
        deadline.duration_since(Timestamp::now()).as_secs() > 500
    });
    agents.freeze("edge", false);
    bed.wait_for_history("edge", &["Reregister apiServerURL"]);
}
