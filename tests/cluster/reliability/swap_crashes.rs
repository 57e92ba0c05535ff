//! The operator is killed after each write of a flow for an agent that has registered itself. Each run must end as an
//! undisturbed one does, and before each write the site must have a credential or a way to get one.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use super::{rig::Rig, scale};
use crate::{
    edge::{Sites, closed_port, move_up_to_the_restart, removal},
    support::*,
};

const NAME: &str = "edge";
const KEY: &str = "fleet-default/edge";

/// Tells whether the flow is over.
type IsOver = Box<dyn Fn(&Bed) -> bool>;

/// What the other parties do before the writes are counted, and what then starts the flow.
type Prepare<'a> = &'a dyn Fn(&Rig, &Sites) -> Box<dyn FnOnce(&Bed) -> IsOver>;

fn end_state(bed: &Bed, sites: &Sites) -> Value {
    let mut counts = snapshot(bed);
    counts.retain(|field, _| field.starts_with("number of management") || field == "number of downstream deployments");
    let (record, cluster) = (bed.credential_record(NAME), bed.cluster(NAME));
    json!({
        "counts": counts,
        "leftovers": bed.swap_leftovers(),
        "pods started": sites.agents.starts(NAME),
        "state": bed.report(NAME).condition("Ready")["reason"],
        "record": [record["generation"], record["hasArrived"], record["failedMove"]["ending"]],
        "finalizers": cluster["metadata"]["finalizers"],
    })
}

/// Returns the number of writes that were made before the crash or the end.
fn run(rig: &mut Rig, prepare: Prepare, crash_after: u64, expected: &mut Option<Value>) -> u64 {
    let bed = rig.bed;
    rig.kill();
    rig.guard(NAME, false);
    bed.reset();
    rig.restart();
    let sites = Sites::join(bed, &[NAME]);
    rig.guard(NAME, true);
    let begin = prepare(rig, &sites);
    rig.operator().settle();
    let writes = Arc::new(AtomicU64::new(0));
    let counter = writes.clone();
    rig.rule(move |_, call| match counter.fetch_add(call.is_write().into(), SeqCst) + 1 {
        number if number > crash_after => Fault::DropRequest,
        number if number == crash_after && call.is_write() => Fault::DropReply,
        _ => Fault::None,
    });
    let is_over = begin(bed);
    until("the flow crashes or ends", || {
        writes.load(SeqCst) >= crash_after || (is_over(bed) && rig.orphans().is_empty())
    });
    let count = writes.load(SeqCst).min(crash_after);
    if count == crash_after {
        rig.kill();
    }
    rig.heal();
    if count == crash_after {
        rig.restart();
        until("the flow ends", || is_over(bed) && rig.orphans().is_empty());
    }
    rig.operator().settle();
    let expected = expected.get_or_insert_with(|| {
        let mut last = Value::Null;
        until("nothing changes", || std::mem::replace(&mut last, end_state(bed, &sites)) == last);
        last
    });
    until_equal(expected.clone(), || end_state(bed, &sites));
    rig.assert_no_violation();
    sites.assert_workloads_kept();
    count
}

fn survives_every_crash(name: &str, bed: &Bed, arguments: &[&'static str], prepare: Prepare) {
    let (mut rig, mut expected) = (Rig::new(bed, arguments), None);
    at_crash_points(name, |point| run(&mut rig, prepare, point, &mut expected));
}

/// `run` crashes after that many writes, and returns how many were made.
fn at_crash_points(name: &str, mut run: impl FnMut(u64) -> u64) {
    let writes = run(u64::MAX);
    let samples = scale("CRASH_POINTS", 1).min(writes);
    for point in (1..=samples).map(|sample| (sample * writes).div_ceil(samples + 1)) {
        eprintln!("{name}: crashing after write {point} of {writes}");
        run(point);
    }
    println!("{name}: {samples} of {writes} crash points passed");
}

fn has_ended_as(state: &'static str) -> IsOver {
    Box::new(move |bed| {
        bed.credential_record(NAME)["ended"].is_string()
            && bed.swap_leftovers().is_empty()
            && bed.report(NAME).condition("Ready")["reason"] == state
            && bed.management.list("clusterregistrations", "").len() == 1
    })
}

#[test]
fn rotation() {
    survives_every_crash("rotation", &bed(), &[], &|_, _| {
        Box::new(|bed| {
            bed.management.patch("clusters", KEY, json!({"spec": {"redeployAgentGeneration": 1}}));
            has_ended_as("Ready")
        })
    });
}

fn move_to(name: &str, arguments: &[&'static str], url: fn(&Bed) -> String, state: &'static str) {
    survives_every_crash(name, &bed(), arguments, &|rig, _| {
        rig.bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
        until("the policy applies", || rig.bed.setting(NAME, "apiServerURL").1 == "ConfigMap");
        Box::new(move |bed| {
            bed.configure(json!({"apiServerURL": url(bed)}));
            has_ended_as(state)
        })
    });
}

#[test]
fn url_move() {
    move_to("self-registered URL move", &[], Bed::other_url, "Ready");
}

#[test]
fn dead_route() {
    move_to("dead route", &["--move-deadline=1s"], |_| closed_port(), "RouteFailed");
}

#[test]
fn fall_back() {
    survives_every_crash("fall-back", &bed(), &[], &|rig, sites| {
        move_up_to_the_restart(rig.bed, &sites.agents, NAME).lead_to(&closed_port());
        Box::new(|bed| {
            bed.annotate(NAME, "hold", Value::Null);
            has_ended_as("RolledBack")
        })
    });
}

#[test]
fn departure() {
    let bed = bed();
    let second = Arc::new(bed.with_other_management(None));
    survives_every_crash("departure", &bed, &[], &|rig, _| {
        // Its new credential is not one that the rig's management cluster accepts.
        rig.guard(NAME, false);
        second.management.reset();
        second.furnish();
        second.add_workload(NAME);
        let (second, others) = (second.clone(), (second.operator(&[]), Delivery::start(&second.management)));
        Box::new(move |bed| {
            let command =
                Process::start("move", &mut bed.command_with_context(&second, &["move", NAME, "--to-context=second"]));
            Box::new(move |bed| {
                let _running = &others;
                command.log().contains("moved. Its Cluster")
                    && bed.report(NAME).condition("Ready")["reason"] == "Moved"
                    && [bed.swap_leftovers(), second.swap_leftovers()].concat().is_empty()
                    && second.has_applied_its_bundle(NAME)
            })
        })
    });
}

/// Here the command is cut off, and is run again.
#[test]
fn move_command() {
    let first = bed();
    let second = first.with_other_management(None);
    at_crash_points("move command", |point| {
        [&first, &second].iter().for_each(|bed| bed.reset());
        let (_operators, _delivery) =
            ([&first, &second].map(|bed| bed.operator(&[])), Delivery::start(&second.management));
        let sites = Sites::join(&first, &[NAME]);
        second.add_workload(NAME);
        let writes = Arc::new(AtomicU64::new(0));
        let proxies = [&first, &second].map(|bed| {
            let (proxy, writes) = (Proxy::start(&bed.management, ""), writes.clone());
            proxy.rule(move |call| match writes.fetch_add(call.is_write().into(), SeqCst) + 1 {
                number if number > point => Fault::Refuse(403),
                number if number == point && call.is_write() => Fault::DropReply,
                _ => Fault::None,
            });
            proxy
        });
        let arguments = ["move", NAME, "--to-context=second", "--timeout=3m"];
        let (status, text) = outcome(&mut first.command_between(&proxies[0].api(), &proxies[1].api(), &arguments));
        assert_eq!(status, i32::from(writes.load(SeqCst) >= point), "{text}");

        succeeds(&mut first.command_with_context(&second, &arguments));
        until_equal(NONE, || [first.swap_leftovers(), second.swap_leftovers()].concat());
        until_equal([0, 1], || [&first, &second].map(|bed| bed.management.list("clusterregistrations", "").len()));
        second.assert_in_touch(NAME);
        sites.assert_workloads_kept();
        writes.load(SeqCst).min(point)
    });
}

#[test]
fn revocation() {
    survives_every_crash("revocation", &bed(), &["--revocation-wait=2s"], &|rig, _| {
        rig.guard(NAME, false);
        Box::new(|bed| {
            let old = credential(bed, NAME);
            bed.annotate(NAME, "revoked", json!("true"));
            Box::new(move |bed| {
                let is_free =
                    |kind| bed.management.list(kind, "").iter().all(|it| it.at("/metadata/finalizers").is_null());
                let report = bed.report(NAME);
                report.condition("Ready").text("/message").ends_with("gets none.")
                    && (is_free("clusters") && is_free("bundledeployments") && !old.works())
            })
        })
    });
}

#[test]
fn self_removal() {
    survives_every_crash("self-removal", &bed(), &removal::QUICK, &|rig, _| {
        rig.guard(NAME, false);
        removal::opt_in(rig.bed, &[NAME]);
        Box::new(|bed| {
            let namespace = bed.cluster(NAME).text("/status/namespace").to_owned();
            bed.management.delete("clusters", KEY);
            Box::new(move |bed| {
                bed.cluster(NAME).is_null()
                    && !bed.management.has("namespaces", &namespace)
                    && bed.deployment(NAME).is_null()
                    && bed.management.list("bundles", "").len() == 1
            })
        })
    });
}
