//! The agent's Bundle, and sharing the workload with an agent that applies it itself.

use sha2::{Digest as _, Sha256};

use crate::support::*;

/// Does what Fleet's main controller does: passes the Bundle's current content on.
fn deliver(bed: &Bed, cluster: &str) {
    let resource = bed.bundle(cluster).at("/spec/resources/0").clone();
    let manifest =
        format!("{{\"resources\":[{{\"name\":{},\"content\":{}}}]}}\n", resource["name"], resource["content"]);
    let id = format!("s-{}:options", &hex::encode(Sha256::digest(manifest))[..61]);
    let metadata =
        json!({"namespace": bed.cluster(cluster).at("/status/namespace"), "name": format!("fleet-agent-{cluster}")});
    bed.management.apply(json!({"kind": "BundleDeployment", "metadata": metadata, "spec": {"deploymentID": id}}));
}

#[test]
fn a_healthy_agent_is_left_to_apply_its_own_bundle() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["edge"], &[]);
    deliver(&bed, "edge");
    operator.settle();
    let downstream = bed.downstream.audit();
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    bed.wait_for("edge", "Applying");
    assert_eq!(
        (image(&bed.bundled_workload("edge")), image(&bed.deployment("edge"))),
        (NEXT_IMAGE.to_owned(), IMAGE.to_owned())
    );

    deliver(&bed, "edge");
    bed.downstream.patch("deployments", "edge/fleet-agent", json!({"spec": bed.bundled_workload("edge")["spec"]}));
    bed.wait_for_history("edge", &["Rollout image"]);
    until_equal(2, || agents.starts("edge"));
    assert_untouched(&downstream);
}

#[test]
fn past_the_deadline_a_change_is_pushed_but_only_once_the_bundle_is_delivered() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    deliver(&bed, "edge");
    operator.settle();
    bed.edit("edge", json!({"hostNetwork": true}));
    drop(operator);
    let long_ago = json!({"fleet-agent-operator.io/changed-at": "2020-01-01T00:00:00Z"});
    bed.management.patch("bundles", "fleet-default/fleet-agent-edge", json!({"metadata": {"annotations": long_ago}}));
    let (downstream, _operator) = (bed.downstream.audit(), bed.operator(&[]));
    until("the wait is explained", || bed.wait_for("edge", "Applying").contains("has not passed the new Bundle on"));
    assert_untouched(&downstream);

    deliver(&bed, "edge");
    bed.wait_for_history("edge", &["Rollout hostNetwork strategy"]);
    assert_eq!(bed.deployment("edge")["spec"]["strategy"], json!({"type": "Recreate"}));
}

#[test]
fn a_paused_cluster_gets_no_rollout_until_it_resumes() {
    let bed = bed();
    let _running = running(&bed, &["edge"], &[]);
    let downstream = bed.downstream.audit();
    bed.edit("edge", json!({"paused": true}));
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    bed.wait_for("edge", "Paused");
    assert_untouched(&downstream);
    bed.edit("edge", json!({"paused": null}));
    bed.wait_for_history("edge", &["Rollout image"]);
    assert_eq!(image(&bed.deployment("edge")), NEXT_IMAGE);
}

#[test]
fn a_self_registered_clusters_bundle_follows_the_config_and_is_restored() {
    let bed = bed();
    let _operator = bed.operator(&[]);
    bed.management.add("Cluster", "fleet-default/own", json!({"spec": {"clientID": "own"}}));
    until_equal(IMAGE, || image(&bed.bundled_workload("own")));
    let bundle = bed.bundle("own");
    assert_eq!(bundle.at("/metadata/annotations")["objectset.rio.cattle.io/id"], "fleet-manage-agent");
    assert_eq!(bundle.text("/metadata/ownerReferences/0/kind"), "Namespace");
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    until_equal(NEXT_IMAGE, || image(&bed.bundled_workload("own")));
    bed.management.patch("bundles", &bundle.key(), json!({"spec": bundle["spec"]}));
    until_equal(NEXT_IMAGE, || image(&bed.bundled_workload("own")));
    bed.management.delete("bundles", &bundle.key());
    until_equal(NEXT_IMAGE, || image(&bed.bundled_workload("own")));

    let labels = json!({"fleet.cattle.io/cluster-management": "other"});
    bed.management.patch("clusters", "fleet-default/own", json!({"metadata": {"labels": labels}}));
    bed.wait_for("own", "Skipped");
    assert!(bed.bundle("own").is_null());
}

#[test]
fn with_manage_agent_off_bundles_are_neither_written_nor_pruned() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["old"], &[]);
    let management = bed.management.audit();
    bed.configure(json!({"manageAgent": false, "agentImage": NEXT_IMAGE}));
    bed.wait_for_history("old", &["Rollout image"]);
    bed.import("new", json!({}));
    bed.wait_for_history("new", &[]);
    bed.management.delete("clusters", "fleet-default/old");
    until("its namespace goes", || {
        !management.writes().iter().all(|write| write.verb != "delete" || write.resource != "namespaces")
    });
    operator.settle();
    assert_eq!(management.writes_to("bundles"), []);
}
