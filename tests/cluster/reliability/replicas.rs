//! Two replicas, and a management API server that goes away.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use super::scale;
use crate::support::*;

/// Its requests to both clusters are those of `user`, but for those made with the Cluster's kubeconfig.
fn replica(bed: &Bed, api: &Api) -> Operator {
    let mut command = bed.run_command(&[]);
    command.envs([("CATTLE_ELECTION_LEASE_DURATION", "6s"), ("CATTLE_ELECTION_RENEW_DEADLINE", "4s")]);
    command.env("KUBECONFIG", bed.management.kubeconfig_file(api));
    Operator::start(command)
}

/// The leader is stopped by `fail` amid a stream of edits, and let go on by `recover`.
fn never_has_two_writers(fail: impl Fn(&Operator, &Proxy), recover: impl Fn(&Operator, &Proxy) -> bool) {
    let bed = bed();
    let link = Proxy::start(&bed.management.user("operator"), "");
    let (first, agents) = (replica(&bed, &link.api()), bed.agents());
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Ready");
    let second = replica(&bed, &bed.management.user("second-operator"));
    second.wait_for_log("standing by");
    let (audit, downstream, is_over) = (bed.management.audit(), bed.downstream.audit(), AtomicBool::new(false));
    let writes_by = |user| audit.by(user).into_iter().filter(Request::is_write).collect::<Vec<_>>();
    let label = |text: &str| {
        bed.management.patch("clusters", "fleet-default/edge", json!({"metadata": {"labels": {"edit": text}}}));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut number = 0;
            until("the test is over", || {
                number += 1;
                label(&number.to_string());
                is_over.load(Ordering::Relaxed)
            });
        });
        until("the leader is busy", || writes_by("operator").len() > 3);
        fail(&first, &link);
        until("the other has taken over", || writes_by("second-operator").len() > 3);
        if recover(&first, &link) {
            first.wait_for_log("standing by");
        }
        is_over.store(true, Ordering::Relaxed);
    });
    label("last");
    until("the last edit arrives", || {
        bed.downstream.get("configmaps", "edge/fleet-agent").text("/data/config").contains("last")
    });

    let handover = writes_by("second-operator")[0].received;
    let late: Vec<Request> = writes_by("operator").into_iter().filter(|write| write.received > handover).collect();
    assert!(late.len() <= 1 && late.iter().all(|write| write.code == 409 || write.resource == "events"), "{late:?}");
    assert!(downstream.writes().iter().all(|write| write.resource == "configmaps") && agents.starts("edge") == 1);
    let fence = bed.management.get("leases", "cattle-fleet-system/fleet-agentmanagement-lock");
    assert_eq!(fence.at("/spec/leaseTransitions"), 0, "Fleet could never have slipped in");
}

#[test]
fn a_leader_that_is_killed() {
    never_has_two_writers(|leader, _| leader.signal("KILL"), |_, _| false);
}

#[test]
fn a_leader_that_is_frozen_past_its_lease_and_thawed() {
    let thaw = |leader: &Operator, _: &Proxy| {
        leader.signal("CONT");
        true
    };
    never_has_two_writers(|leader, _| leader.signal("STOP"), thaw);
}

#[test]
fn a_leader_that_is_cut_off_from_the_api_server() {
    let reconnect = |_: &Operator, link: &Proxy| {
        link.always(Fault::None);
        link.cut();
        true
    };
    never_has_two_writers(|_, link| link.always(Fault::Hang), reconnect);
}

#[test]
fn a_management_api_server_that_is_away_costs_no_redeploy() {
    let bed = Bed::dedicated(BINARY, None);
    let (operator, agents) = (replica(&bed, &bed.management.user("operator")), bed.agents());
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Ready");
    operator.settle();
    let (downstream, stopped) = (bed.downstream.audit(), Instant::now());
    bed.management.stop_server();
    operator.wait_for_log("no longer leading");
    until("the outage is over", || stopped.elapsed() > Duration::from_secs(scale("OUTAGE_SECONDS", 0)));
    bed.management.start_server();
    until_equal(1.0, || operator.metric("agents state=Ready"));
    operator.shrugs_off(1, || bed.kubeconfig_secret("edge", json!({"prompt": "a look"})));
    assert_untouched(&downstream);
    assert_eq!(agents.starts("edge"), 1);
}

#[test]
fn a_compacted_history_costs_no_redeploy_and_loses_no_deletion() {
    let bed = bed();
    let mut rig = super::rig::Rig::new(&bed, &[]);
    let _agents = bed.agents();
    rig.restart();
    ["edge", "gone"].iter().for_each(|name| rig.import(name));
    ["edge", "gone"].iter().for_each(|name| until_equal(None, || rig.unfinished(name)));
    let (management, downstream) = (bed.management.audit(), bed.downstream.audit());
    let has_listed = move |path: &str| {
        management.all().iter().any(|r| r.verb == "list" && path.contains(&format!("/{}?", r.resource)))
    };
    rig.rule(move |_, call| if call.is_watch() && !has_listed(&call.path) { Fault::Expired } else { Fault::None });
    rig.management.cut();
    bed.management.delete("clusters", "fleet-default/gone");
    until("the deletion is noticed", || bed.bundle("gone").is_null());
    rig.operator().shrugs_off(1, || {
        bed.kubeconfig_secret("edge", json!({"value": rig.downstream.kubeconfig(), "prompt": "a look"}))
    });
    assert_untouched(&downstream);
}
