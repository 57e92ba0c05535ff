//! The operator is killed after the first write of a flow, then after its second, and so on. Each run
//! must end as an undisturbed one does.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use super::{
    rig::{Rig, Side, namespaces},
    scale,
};
use crate::support::*;

/// Starts a flow. What it returns plays the other parties, and tells whether the flow is over.
type Begin = for<'a> fn(&mut Rig<'a>) -> Box<dyn FnMut(&Rig) -> bool>;

struct Flow {
    arguments: &'static [&'static str],
    prepare: fn(&mut Rig),
    begin: Begin,
}

fn with_agent(rig: &mut Rig) {
    rig.import("edge");
    until_equal(None, || rig.unfinished("edge"));
    rig.guard("edge", true);
}

/// Over when the agent is at rest, and this holds.
fn at_rest(holds: fn(&Bed) -> bool) -> Box<dyn FnMut(&Rig) -> bool> {
    Box::new(move |rig| holds(rig.bed) && rig.unfinished("edge").is_none())
}

fn edit(rig: &Rig, spec: Value) {
    rig.bed.management.patch("clusters", "fleet-default/edge", json!({"spec": spec}));
}

fn end_state(rig: &Rig, agents: &Kubelet) -> BTreeMap<String, Value> {
    let mut state = snapshot(rig.bed);
    // These hold UIDs, times and revisions.
    state.retain(|field, _| !field.contains("/annotations/fleet-agent-operator.io/"));
    state.insert("pods started".into(), json!(namespaces("edge").map(|namespace| agents.starts(&namespace))));
    for report in rig.bed.management.list("fleetagents", "") {
        state.insert(report.key(), json!([report.condition("Ready")["reason"], report.at("/status/applied/sources")]));
    }
    state
}

fn differences(expected: &BTreeMap<String, Value>, actual: &BTreeMap<String, Value>) -> Vec<String> {
    let fields: BTreeSet<&String> = expected.keys().chain(actual.keys()).collect();
    let differing = fields.into_iter().filter(|field| expected.get(*field) != actual.get(*field));
    differing.take(12).map(|field| format!("{field}: {:?}, not {:?}", actual.get(field), expected.get(field))).collect()
}

/// Returns the number of writes that were made before the crash or the end.
fn run(rig: &mut Rig, flow: &Flow, crash_after: u64, expected: &mut Option<BTreeMap<String, Value>>) -> u64 {
    rig.kill();
    rig.guard("edge", false);
    rig.bed.reset();
    let agents = Kubelet::eager(&rig.bed.downstream);
    rig.restart();
    (flow.prepare)(rig);
    let writes = Arc::new(AtomicU64::new(0));
    let counter = writes.clone();
    rig.rule(move |_, call| {
        let counts = call.is_write() || call.body.contains("acquireTime");
        match counter.fetch_add(counts.into(), SeqCst) + 1 {
            number if number > crash_after => Fault::DropRequest,
            number if number == crash_after && counts => Fault::DropReply,
            _ => Fault::None,
        }
    });
    let mut is_over = (flow.begin)(rig);
    until("the flow crashes or ends", || {
        writes.load(SeqCst) >= crash_after || (is_over(rig) && rig.orphans().is_empty())
    });
    if writes.load(SeqCst) >= crash_after {
        rig.kill();
        rig.assert_no_violation();
        rig.heal();
        rig.restart();
        until("the flow ends", || is_over(rig));
    }
    rig.operator().settle();
    let count = writes.load(SeqCst).min(crash_after);
    rig.heal();
    let expected = expected.get_or_insert_with(|| {
        let mut last = BTreeMap::new();
        until("nothing changes", || std::mem::replace(&mut last, end_state(rig, &agents)) == last);
        last
    });
    until_equal(NONE, || differences(expected, &end_state(rig, &agents)));
    rig.assert_no_violation();
    count
}

fn survives_every_crash(name: &str, flow: Flow) {
    let bed = bed();
    let (mut rig, mut expected) = (Rig::new(&bed, flow.arguments), None);
    let writes = run(&mut rig, &flow, u64::MAX, &mut expected);
    let samples = scale("CRASH_POINTS", 1).min(writes);
    for point in (1..=samples).map(|sample| (sample * writes).div_ceil(samples + 1)) {
        eprintln!("{name}: crashing after write {point} of {writes}");
        run(&mut rig, &flow, point, &mut expected);
    }
    println!("{name}: {samples} of {writes} crash points passed");
}

fn change(name: &str, begin: Begin) {
    let prepare = |rig: &mut Rig| {
        with_agent(rig);
        rig.operator().settle();
    };
    survives_every_crash(name, Flow { arguments: &[], prepare, begin });
}

#[test]
fn import() {
    let begin: Begin = |rig| {
        rig.import("edge");
        at_rest(|_| true)
    };
    survives_every_crash("import", Flow { arguments: &[], prepare: |rig| rig.operator().settle(), begin });
}

#[test]
fn rollout() {
    change("rollout", |rig| {
        rig.bed.configure(json!({"agentImage": NEXT_IMAGE}));
        at_rest(|bed| bed.pods("edge").iter().all(|pod| pod.text("/spec/containers/0/image") == NEXT_IMAGE))
    });
}

#[test]
fn restart() {
    change("restart", |rig| {
        let old = rig.bed.pods("edge")[0].key();
        rig.bed.configure(json!({"garbageCollectionInterval": "1m"}));
        Box::new(move |rig| !rig.bed.downstream.has("pods", &old) && rig.unfinished("edge").is_none())
    });
}

#[test]
fn reregistration() {
    change("re-registration", |rig| {
        let old = credential(rig.bed, "edge");
        edit(rig, json!({"redeployAgentGeneration": 1}));
        Box::new(move |rig| !old.works() && rig.unfinished("edge").is_none())
    });
}

#[test]
fn scheduled_rotation() {
    change("scheduled rotation", |rig| {
        let (bed, old) = (rig.bed, credential(rig.bed, "edge"));
        let request = bed.management.list("clusterregistrations", "").remove(0);
        bed.management.backdate(request, jiff::Timestamp::now() - std::time::Duration::from_hours(48));
        bed.policy(WORKSPACE, json!({"rotateCredentialsAfter": "24h"}));
        Box::new(move |rig| !old.works() && rig.unfinished("edge").is_none())
    });
}

#[test]
fn namespace_move() {
    change("namespace move", |rig| {
        edit(rig, json!({"agentNamespace": "edge-moved"}));
        at_rest(|bed| !bed.downstream.has("configmaps", "edge/fleet-agent"))
    });
}

#[test]
fn url_move() {
    change("URL move", |rig| {
        rig.bed.configure(json!({"apiServerURL": rig.bed.other_url()}));
        at_rest(|bed| bed.cluster("edge").text("/status/apiServerURL") == bed.other_url())
    });
}

#[test]
fn a_url_move_that_is_interrupted_waits_while_the_url_is_blank() {
    let bed = bed();
    let (mut rig, agents) = (Rig::new(&bed, &[]), Kubelet::eager(&bed.downstream));
    rig.restart();
    with_agent(&mut rig);
    let has_crashed = Arc::new(AtomicBool::new(false));
    let latch = has_crashed.clone();
    rig.rule(move |side, call| {
        latch.fetch_or(side == Side::Downstream && call.is_write() && call.method == "DELETE", SeqCst);
        if latch.load(SeqCst) { Fault::DropRequest } else { Fault::None }
    });
    bed.configure(json!({"apiServerURL": bed.other_url()}));
    until("it is about to delete the credential", || has_crashed.load(SeqCst));
    rig.kill();
    rig.heal();
    bed.configure(json!({"apiServerURL": ""}));
    rig.restart();
    bed.wait_for("edge", "WaitingForURL");

    bed.configure(json!({"apiServerURL": bed.other_url()}));
    until("it has moved", || bed.cluster("edge").text("/status/apiServerURL") == bed.other_url());
    until_equal(None, || rig.unfinished("edge"));
    assert_eq!(agents.starts("edge"), 2);
    rig.assert_no_violation();
}

#[test]
fn rollback() {
    let begin: Begin = |rig| {
        rig.bed.configure(json!({"apiServerCA": base64(&*WRONG_CA)}));
        Box::new(|Rig { bed, .. }| {
            bed.report("edge").condition("Ready")["reason"] == "RolledBack"
                && bed.report("edge").at("/status/turn/phase") == "Failed"
                && !bed.downstream.has("secrets", "edge/fleet-agent-previous")
        })
    };
    static WRONG_CA: std::sync::LazyLock<String> = std::sync::LazyLock::new(unrelated_ca);
    survives_every_crash("rollback", Flow { arguments: &["--move-deadline=8s"], prepare: with_agent, begin });
}

#[test]
fn grant() {
    let prepare = |rig: &mut Rig| {
        rig.bed.token("join");
        rig.operator().settle();
    };
    let begin: Begin = |rig| {
        let values = yaml(&rig.bed.management.get("secrets", "fleet-default/join").secret("values"));
        let enrolment = Enrolment::request(&values, "own", &json!({})).unwrap();
        Box::new(move |Rig { bed, .. }| {
            let Some(credential) = enrolment.collect() else { return false };
            until("a credential that can be read works", || credential.works());
            credential.check_in(SYSTEM)
                && bed.report(&credential.cluster).condition("Ready")["reason"] == "Ready"
                && bed.management.get("clusterregistrations", &enrolment.request.key()).at("/status/granted") == true
        })
    };
    survives_every_crash("grant", Flow { arguments: &[], prepare, begin });
}

#[test]
fn takeover() {
    let prepare = |rig: &mut Rig| {
        with_agent(rig);
        rig.operator().settle();
        rig.kill();
        disown(rig.bed, "edge");
        let (fleet, fence) = ("fleet-controller-7d9", "cattle-fleet-system/fleet-agentmanagement-lock");
        rig.bed.management.patch(
            "leases",
            fence,
            json!({"spec": {"holderIdentity": fleet, "leaseDurationSeconds": 1}}),
        );
        edit(rig, json!({"hostNetwork": true}));
    };
    let begin: Begin = |rig| {
        rig.launch();
        at_rest(|bed| bed.pods("edge").iter().all(|pod| pod.at("/spec/hostNetwork") == true))
    };
    survives_every_crash("take-over", Flow { arguments: &["--takeover"], prepare, begin });
}

#[test]
fn deletion() {
    let prepare = |rig: &mut Rig| {
        rig.bed.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
        with_agent(rig);
        until("it has our finalizer", || rig.bed.cluster("edge").at("/metadata/finalizers").is_array());
        rig.operator().settle();
        rig.guard("edge", false);
    };
    let begin: Begin = |rig| {
        rig.bed.management.delete("clusters", "fleet-default/edge");
        Box::new(|Rig { bed, .. }| {
            ["clusters", "fleetagents", "clusterregistrations", "clusterregistrationtokens"]
                .iter()
                .all(|kind| bed.management.list(kind, "").is_empty())
        })
    };
    survives_every_crash("deletion", Flow { arguments: &[], prepare, begin });
}
