//! Shutting a site out, and letting it in again.

use std::sync::mpsc;

use super::*;

fn assert_refused(bed: &Bed, values: &Value, client_id: &str) {
    let enrolment = Enrolment::request(values, client_id, &json!({})).unwrap();
    until("it is refused", || {
        let request = bed.management.get("clusterregistrations", &enrolment.request.key());
        request.at("/metadata/annotations")["fleet-agent-operator.io/trouble"].is_string()
    });
    assert!(enrolment.collect().is_none());
}

#[test]
fn a_revoked_agent_gets_no_other_credential_and_joins_again_with_a_new_token() {
    let bed = bed();
    bed.configure(json!({"allowClusterRegistrationTokenChange": true}));
    let _operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop"]);
    bed.annotate("shop", "revoked", json!("yes"));
    assert_contains(&bed.wait_for("shop", "InvalidCluster"), &["neither true nor false"]);
    bed.annotate("shop", "revoked", Value::Null);

    // In the middle of a swap the site has three tokens more.
    let old = credential(&bed, "shop");
    let _relay = move_up_to_the_restart(&bed, &sites.agents, "shop");
    let values = |name| yaml(&bed.management.get("secrets", &key(name)).secret("values"));
    let (issued, join, way_back) = (credential(&bed, "shop"), values("join"), values("way-back-shop"));
    assert_contains(
        &succeeds(&mut bed.command(&["revoke", "shop"])),
        &["revoked.", "are kept until", "ClusterRegistrationToken join"],
    );
    until("nothing works", || {
        !old.works() && !issued.works() && Enrolment::request(&way_back, "shop", &json!({})).is_err()
    });
    assert_refused(&bed, &join, "shop");
    assert_eq!(
        (bed.report("shop").condition("Ready")["status"].clone(), outcome(&mut bed.command(&["rotate", "shop"])).0),
        (json!("False"), 1)
    );

    // As the manual has it.
    bed.configure(json!({"allowClusterRegistrationTokenChange": false, "apiServerURL": bed.management.server}));
    let fresh = bed.token("shop-again");
    let annotate = ["annotate", "clusters.fleet.cattle.io", "shop", "-n", WORKSPACE, "--overwrite"];
    let changes = [
        "fleet.cattle.io/registered-token=shop-again",
        "fleet-agent-operator.io/revoked-",
        "fleet-agent-operator.io/hold-",
    ];
    succeeds(&mut bed.management.kubectl(&[&annotate[..], &changes].concat()));
    assert_refused(&bed, &join, "shop");
    bed.downstream.apply(json!({"kind": "Secret", "metadata": {"namespace": "shop", "name": "fleet-agent-bootstrap"}, "stringData": fresh}));
    bed.downstream.delete("pods", &bed.pods("shop")[0].key());
    bed.wait_for("shop", "Ready");
    bed.assert_in_touch("shop");
    assert!(bed.management.list("bundledeployments", "").iter().all(|it| it.at("/metadata/finalizers").is_null()));
    sites.assert_workloads_kept();
}

#[test]
fn a_watch_that_outlasts_its_credential_sees_no_deletion_until_the_wait_is_over() {
    let bed = bed();
    let mut operator = bed.operator(&[]);
    let _sites = Sites::join(&bed, &["shop"]);
    let (old, (sender, events)) = (credential(&bed, "shop"), mpsc::channel());
    let watch = old.api.watch_in("bundledeployments", &old.cluster_namespace);
    std::thread::spawn(move || watch.map(|event| sender.send(event)).all(|sent| sent.is_ok()));
    succeeds(&mut bed.command(&["revoke", "shop"]));
    until("the credential is dead", || !old.works());

    bed.management.delete("bundles", &key("till-shop"));
    bed.management.delete("clusters", &key("shop"));
    let mut seen = Vec::new();
    until("the watch has seen both being deleted", || {
        seen.extend(events.try_iter());
        let has_seen = |name| {
            seen.iter().any(|it| it["object"].name() == name && it.at("/object/metadata/deletionTimestamp").is_string())
        };
        has_seen("till-shop") && has_seen("fleet-agent-shop")
    });
    operator.terminate();
    let (status, text) = outcome(&mut bed.command(&["release"]));
    assert!(status == 1 && text.contains("release` again after"), "{text}");
    let operator = bed.operator(&[]);
    operator.settle();
    seen.extend(events.try_iter());
    assert!(seen.iter().all(|event| event["type"] != "DELETED") && !bed.cluster("shop").is_null());

    bed.annotate("shop", "revoked-at", json!("2000-01-01T00:00:00Z"));
    until("all has gone", || {
        bed.cluster("shop").is_null() && !bed.management.has("namespaces", &old.cluster_namespace)
    });
}

#[test]
fn a_revoked_imported_agent_is_not_repaired_and_release_takes_every_finalizer_off() {
    let bed = bed();
    let (_delivery, (mut operator, _agents)) = (Delivery::start(&bed.management), running(&bed, &["hub"], &[OFTEN]));
    let (old, downstream) = (credential(&bed, "hub"), bed.downstream.audit());
    until("it has its BundleDeployment", || !bed.management.list("bundledeployments", "").is_empty());
    assert_contains(&succeeds(&mut bed.command(&["revoke", "hub", "--dry-run"])), &["(dry run)"]);
    bed.annotate("hub", "revoked", json!("true"));
    bed.wait_for("hub", "Revoked");
    until("the credential is dead", || !old.works());
    assert_untouched(&downstream);

    let finalizers = || {
        ["clusters", "bundledeployments"]
            .map(|kind| bed.management.list(kind, "")[0].items("/metadata/finalizers").len())
    };
    assert_eq!(finalizers(), [1, 1]);
    operator.terminate();
    succeeds(&mut bed.command(&["release"]));
    assert_eq!(finalizers(), [0, 0]);

    let _operator = bed.operator(&[]);
    bed.annotate("hub", "revoked", Value::Null);
    bed.wait_for_history("hub", &["Reregister credential"]);
}
