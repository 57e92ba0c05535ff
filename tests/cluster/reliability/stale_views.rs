//! The operator acts on an old view, or loses a reply.

use std::sync::{
    Arc, Once,
    atomic::{AtomicUsize, Ordering},
    mpsc,
};

use super::rig::Rig;
use crate::support::*;

#[test]
fn an_old_view_never_deletes_a_successor_of_the_same_name() {
    let bed = bed();
    let mut rig = Rig::new(&bed, &[]);
    rig.restart();
    let old = bed.management.add("ClusterRegistrationToken", "fleet-default/join", json!({"spec": {"ttl": "1h"}}));
    until("it is ready", || bed.management.has("secrets", &old.key()));
    let management = bed.management.clone();
    rig.rule(move |_, call| {
        let is_old = || management.get("clusterregistrationtokens", "fleet-default/join").at("/spec/ttl") == "1ms";
        if call.method == "DELETE" && call.path.contains("/clusterregistrationtokens/") && is_old() {
            management.delete("clusterregistrationtokens", "fleet-default/join");
            management.add("ClusterRegistrationToken", "fleet-default/join", json!({}));
        }
        Fault::None
    });
    let audit = bed.management.audit();
    bed.management.patch("clusterregistrationtokens", &old.key(), json!({"spec": {"ttl": "1ms"}}));
    let deletion = until("it tries", || {
        audit.writes_to("clusterregistrationtokens").into_iter().find(|write| write.verb == "delete")
    });
    assert!(deletion.code == 409 && bed.management.has("clusterregistrationtokens", &old.key()));
}

/// The API server ignores the UID in such a patch.
#[test]
fn an_old_view_never_writes_the_status_of_a_successor() {
    let bed = bed();
    let mut rig = Rig::new(&bed, &[]);
    rig.restart();
    for (kind, key, spec) in [
        ("ClusterRegistrationToken", "fleet-default/join", json!({"ttl": "1h"})),
        ("ClusterRegistration", "fleet-default/request", json!({"clientID": "id", "clientRandom": "random"})),
        ("AgentPolicy", "fleet-default/default", json!({})),
    ] {
        let (management, audit, object) = (bed.management.clone(), bed.management.audit(), json!({"spec": spec}));
        let (status, replacement, successor) = (format!("{}/status", resource_of(kind)), Once::new(), object.clone());
        rig.rule(move |_, call| {
            if call.is_write()
                && call.path.contains(&format!("/{}/", resource_of(kind)))
                && call.path.contains("/status")
            {
                replacement.call_once(|| {
                    management.delete(&resource_of(kind), key);
                    management.add(kind, key, successor.clone());
                });
            }
            Fault::None
        });
        bed.management.add(kind, key, object);
        assert_eq!(until("it tries", || audit.writes_to(&status).into_iter().next()).code, 409, "{kind}");
        until("the successor gets its own", || bed.management.get(&resource_of(kind), key)["status"].is_object());
    }
}

#[test]
fn a_turn_never_lands_on_a_successor() {
    let bed = bed();
    let (mut rig, _agents) = (Rig::new(&bed, &[]), bed.agents());
    rig.import("edge");
    rig.restart();
    bed.policy(SYSTEM, json!({"rollout": {"maxConcurrent": 1}}));
    bed.wait_for("edge", "Ready");
    rig.operator().settle();

    let (management, (sender, receiver)) = (bed.management.clone(), mpsc::channel());
    let (replacement, key) = (Once::new(), "fleet-default/edge");
    rig.rule(move |_, call| {
        if call.is_write() && call.body.contains("Admitted") {
            replacement.call_once(|| {
                management.delete("fleetagents", key);
                until("it has a successor", || management.get("fleetagents", key)["status"].is_object());
                sender.send(management.audit()).unwrap();
            });
        }
        Fault::None
    });
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    let audit = until("a turn is on its way", || receiver.try_recv().ok());
    until("it is refused", || audit.writes_to("fleetagents/status").iter().any(|write| write.code == 409));
    until_equal(NEXT_IMAGE, || image(&bed.deployment("edge")));
    assert!(!rig.operator().log().contains("goes on without"));
}

#[test]
fn an_object_that_is_written_and_deleted_during_a_list_is_seen_to_be_gone() {
    let bed = bed();
    let (mut rig, _agents) = (Rig::new(&bed, &["--repair-interval=8760h"]), bed.agents());
    let (management, watches, (sender, receiver)) = (bed.management.clone(), AtomicUsize::default(), mpsc::channel());
    let (deletion, key) = (Once::new(), "fleet-default/edge");
    rig.rule(move |_, call| {
        let is_for_all = call.method == "GET" && call.path.contains("/fleetagents?");
        if is_for_all && call.is_watch() && watches.fetch_add(1, Ordering::Relaxed) == 0 {
            return Fault::Expired;
        }
        if is_for_all && watches.load(Ordering::Relaxed) > 0 {
            deletion.call_once(|| {
                management.add("Cluster", key, json!({"spec": {"clientID": "id"}}));
                until("it is reported", || management.get("fleetagents", key)["status"].is_object());
                sender.send(management.get("fleetagents", key)).unwrap();
                management.delete("fleetagents", key);
            });
        }
        Fault::None
    });
    rig.restart();
    let deleted = until("the list is under way", || receiver.try_recv().ok());
    until("it is made anew", || ![deleted.uid(), ""].contains(&bed.report("edge").uid()));
}

/// An agent that starts with a working credential discards any bootstrap Secret.
#[test]
fn a_bootstrap_secret_that_a_starting_agent_discards_too_early_is_put_back() {
    let bed = bed();
    let (mut rig, _agents) = (Rig::new(&bed, &[]), bed.agents());
    rig.import("edge");
    rig.restart();
    bed.wait_for("edge", "Ready");
    let (old, downstream) = (credential(&bed, "edge"), bed.downstream.clone());
    rig.rule(move |_, call| {
        if call.is_write() && call.method == "DELETE" && call.path.contains("/secrets/fleet-agent?") {
            downstream.delete("secrets", "edge/fleet-agent-bootstrap");
        }
        Fault::None
    });
    bed.edit("edge", json!({"redeployAgentGeneration": 1}));
    bed.wait_for_history("edge", &["Reregister redeployAgentGeneration", "Reregister credential"]);
    until("the old credential is retired", || !old.works());
    assert!(credential(&bed, "edge").works());
}

#[test]
fn an_agent_that_registers_just_as_its_url_changes_is_registered_once_more() {
    let bed = bed();
    let mut rig = Rig::new(&bed, &[]);
    rig.import("edge");
    rig.restart();
    until("it has a pod", || bed.pods("edge").len() == 1);
    let late = until("it can ask", || Enrolment::as_agent(&bed.downstream, "edge")).wait().to_secret("edge");
    let (downstream, storing) = (bed.downstream.clone(), Once::new());
    rig.rule(move |_, call| {
        if call.is_write() && call.method == "DELETE" && call.path.contains("/pods/") {
            storing.call_once(|| {
                downstream.try_create(late.clone()).unwrap();
                downstream.delete("secrets", "edge/fleet-agent-bootstrap");
            });
        }
        Fault::None
    });
    bed.configure(json!({"apiServerURL": bed.other_url()}));
    until("the old pod has stored its credential", || bed.history("edge").len() > 1);
    let _agents = bed.agents();
    bed.wait_for_history("edge", &["Reregister apiServerURL", "Reregister apiServerURL"]);
    assert_eq!(credential(&bed, "edge").api.server, bed.other_url());
}

/// Scripts wait for the FleetAgent, and then read the Cluster.
#[test]
fn the_report_waits_for_a_conflict_on_the_clusters_status_but_for_no_other_failure() {
    let bed = bed();
    let (mut rig, _agents) = (Rig::new(&bed, &[]), bed.agents());
    rig.import("edge");
    rig.restart();
    bed.wait_for("edge", "Ready");
    let refuse_status = |code| {
        let refusals = Arc::new(AtomicUsize::default());
        let counted = refusals.clone();
        rig.rule(move |_, call| match call.is_write() && call.path.contains("/clusters/edge/status") {
            true => {
                counted.fetch_add(1, Ordering::Relaxed);
                Fault::Refuse(code)
            }
            false => Fault::None,
        });
        refusals
    };
    let conflicts = refuse_status(409);
    bed.management.patch("clusters", "fleet-default/edge", json!({"spec": {"agentNamespace": "No Place"}}));
    until("it tries again", || conflicts.load(Ordering::Relaxed) >= 2);
    assert_eq!(bed.report("edge").condition("Ready")["status"], "True");

    refuse_status(500);
    until_equal(json!("False"), || bed.report("edge").condition("Ready")["status"].clone());
}

#[test]
fn news_of_health_does_not_wait_for_a_stalled_watch_of_the_reports() {
    let bed = bed();
    let mut rig = Rig::new(&bed, &[]);
    rig.import("edge");
    rig.restart();
    bed.wait_for("edge", "Registering");
    rig.management.stall_watches(Some("fleetagents"));
    bed.management.patch("fleetagents", "fleet-default/edge", json!({"metadata": {"labels": {"unseen": "edit"}}}));

    let _agents = bed.agents();
    bed.wait_for("edge", "Ready");
    assert_eq!(bed.history("edge").len(), 1);
}

#[test]
fn a_workspace_that_is_seen_after_its_cluster_still_gets_the_bundle() {
    let bed = bed();
    let mut rig = Rig::new(&bed, &["--repair-interval=8760h"]);
    rig.restart();
    rig.management.stall_watches(Some("v1/namespaces?"));
    bed.management.add("Namespace", "late", json!({}));
    bed.management.add("Cluster", "late/edge", json!({"spec": {"clientID": "id"}}));
    bed.wait_for("late/edge", "Registering");
    rig.operator().settle();
    assert!(bed.bundle("late/edge").is_null());

    rig.heal();
    until("the Bundle is written", || !bed.bundle("late/edge").is_null());
}
