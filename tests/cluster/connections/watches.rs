//! The operator keeps seeing the management cluster, whatever happens to its connections and API servers.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use super::operator_through;
use crate::support::*;

fn import_and_rest(bed: &Bed, operator: &Operator, name: &str) {
    bed.import(name, json!({}));
    bed.wait_for(name, "Ready");
    operator.settle();
}

#[test]
fn watches_on_connections_that_have_gone_silent_are_back_within_a_minute() {
    let bed = bed();
    let relay = Relay::start(&bed.management.user("operator"));
    let (operator, _agents) = (operator_through(&bed, &relay.api, &[]), bed.agents());
    import_and_rest(&bed, &operator, "edge");
    relay.silence();
    bed.management.patch("clusters", "fleet-default/edge", json!({"spec": {"hostNetwork": true}}));
    within(Duration::from_secs(60), "the edit is seen", || {
        bed.report("edge").at("/status/observedGeneration") == bed.cluster("edge").at("/metadata/generation")
    });
    bed.wait_for_history("edge", &["Rollout hostNetwork strategy"]);
}

#[test]
fn a_watch_that_keeps_failing_is_listed_again_ever_more_slowly() {
    let bed = bed();
    let (proxy, lists) = (Proxy::start(&bed.management.user("operator"), ""), Arc::new(Mutex::new(Vec::new())));
    let noted = lists.clone();
    proxy.rule(move |call| {
        match (call.path.contains("/clusters?"), call.path.contains("/agentpolicies?"), call.is_watch()) {
            (true, _, true) => Fault::Refuse(500),
            // A proxy that ends each watch at once.
            (_, true, true) => Fault::Reply(200, String::new()),
            (_, true, false) if !call.path.contains("limit=1&") && !call.path.ends_with("limit=1") => {
                noted.lock().unwrap().push(Instant::now());
                Fault::None
            }
            _ => Fault::None,
        }
    });
    let _operator = operator_through(&bed, &proxy.api(), &[]);
    bed.add_cluster("edge", json!({}));
    bed.wait_for("edge", "SecretMissing");
    until("the policies are listed again and again", || lists.lock().unwrap().len() >= 5);
    let lists = lists.lock().unwrap();
    assert!(lists[4] - lists[3] >= Duration::from_secs(3), "{lists:?}");
}

#[test]
fn a_rolling_restart_of_the_api_servers_costs_no_write() {
    let bed = bed();
    let relay = Relay::start(&bed.management.user("operator"));
    let (operator, _agents) = (operator_through(&bed, &relay.api, &[]), bed.agents());
    import_and_rest(&bed, &operator, "edge");
    let (peer, url) = bed.management.start_peer();
    let audits = [bed.management.audit(), bed.downstream.audit()];
    relay.lead_to(&url);
    bed.management.stop_server();
    bed.management.start_server();
    relay.lead_to(&bed.management.server);
    drop(peer);
    operator.shrugs_off(1, || bed.kubeconfig_secret("edge", json!({"prompt": "a check"})));
    audits.iter().for_each(assert_untouched);
}

#[test]
fn after_an_etcd_restore_changes_are_seen_and_nothing_is_written_for_the_rest() {
    let shared = bed();
    let bed = shared.with_other_management(None);
    let (proxy, is_away) = (Proxy::start(&bed.management.user("operator"), ""), Arc::new(Mutex::new(())));
    let away = is_away.clone();
    // As a balancer may, it holds requests until a server is back. So no watch fails.
    proxy.rule(move |_| away.lock().map_or(Fault::DropRequest, |_| Fault::None));
    let (operator, _agents) = (operator_through(&bed, &proxy.api(), &[]), bed.agents());
    import_and_rest(&bed, &operator, "edge");
    let backup = bed.management.back_up();
    for round in 0..backup.len() + 300 {
        bed.management.patch("namespaces", "default", json!({"metadata": {"labels": {"round": round.to_string()}}}));
    }
    operator.shrugs_off(1, || bed.kubeconfig_secret("edge", json!({"prompt": "a late revision"})));
    bed.annotate("edge", "unused", "a late revision".into());
    operator.settle();

    let audits = [bed.management.audit(), bed.downstream.audit()];
    let held = is_away.lock().unwrap();
    bed.management.restore_etcd(&backup);
    drop(held);
    operator.shrugs_off(1, || bed.kubeconfig_secret("edge", json!({"prompt": "an early revision"})));
    audits.iter().for_each(assert_untouched);
    bed.edit("edge", json!({"hostNetwork": true}));
    bed.wait_for_history("edge", &["Rollout hostNetwork strategy"]);
}
