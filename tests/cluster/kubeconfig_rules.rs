//! Which Secrets a Cluster may use, and where they may lead.

use crate::support::*;

fn lead_to_management(bed: &Bed, cluster: &str) {
    bed.kubeconfig_secret(cluster, json!({"value": bed.management.kubeconfig().to_string()}));
    bed.add_cluster(cluster, json!({}));
}

#[test]
fn only_fleets_own_namespaces_get_an_agent_on_the_management_cluster() {
    let bed = bed();
    bed.management.add("Namespace", "hub", json!({}));
    bed.configure(json!({"allowUnlabeledKubeConfigSecretNamespaces": true, "bootstrap": {"namespace": "hub"}}));
    let (_operator, agents) = (bed.operator(&[]), Kubelet::simulating(&bed.management));
    ["intruder", "hub/admitted", "cattle-fleet-system/system"].iter().for_each(|name| lead_to_management(&bed, name));
    until("it is refused", || {
        bed.cluster("intruder").condition("Imported").text("/message").contains("targets the management cluster")
    });
    bed.wait_for("intruder", "TargetNotAllowed");
    ["hub/admitted", "cattle-fleet-system/system"].iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
    assert!(!bed.management.has("namespaces", "intruder") && bed.management.list(TOKENS, WORKSPACE).is_empty());

    // One that was imported before keeps its agent, and gets nothing more.
    let (management, deployment) =
        (bed.management.audit(), || bed.management.get("deployments", "admitted/fleet-agent"));
    bed.configure(json!({"bootstrap": null}));
    bed.wait_for("hub/admitted", "TargetNotAllowed");
    bed.policy("hub", json!({"removeAgentOnDelete": true}));
    bed.edit("hub/admitted", json!({"hostNetwork": true, "redeployAgentGeneration": 1}));
    let (status, text) = outcome(&mut bed.command(&["plan", "admitted"]));
    assert!(status == 1 && text.contains("targets the management cluster"), "{text}");
    assert_eq!(management.writes_to("bundles"), []);
    until("it has our finalizer", || bed.cluster("hub/admitted").at("/metadata/finalizers").is_array());
    bed.management.delete("clusters", "hub/admitted");
    until("it is gone", || bed.cluster("hub/admitted").is_null());
    assert_eq!((deployment().at("/metadata/generation").as_i64(), agents.starts("admitted")), (Some(1), 1));
}

#[test]
fn a_cluster_that_cannot_be_told_from_the_management_cluster_is_refused() {
    let bed = bed();
    let (_operator, downstream) = (bed.operator(&[]), bed.downstream.audit());
    for (name, status, state) in [("forbidden", 403, "Rejected"), ("missing", 404, "TargetNotAllowed")] {
        let proxy = Proxy::start(&bed.downstream.user("operator"), "");
        proxy.rule(move |call| if call.path.ends_with("/kube-system") { Fault::Refuse(status) } else { Fault::None });
        bed.kubeconfig_secret(name, json!({"value": proxy.kubeconfig()}));
        bed.add_cluster(name, json!({}));
        assert_contains(&bed.wait_for(name, state), &["kube-system"]);
    }
    assert_untouched(&downstream);
    assert!(bed.management.list(TOKENS, "").is_empty());
}

#[test]
fn a_missing_secret_elsewhere_reads_like_an_unlabelled_one_and_no_cluster_namespace_is_waived() {
    let bed = bed();
    bed.configure(json!({"allowUnlabeledKubeConfigSecretNamespaces": true}));
    bed.management.add("Namespace", "cluster-other", json!({}));
    bed.add_cluster("edge", json!({"kubeConfigSecretNamespace": "cluster-other"}));
    let operator = bed.operator(&[]);
    let missing = bed.wait_for("edge", "SecretNotAllowed");
    operator.settle();
    let (management, downstream) = (bed.management.audit(), bed.downstream.audit());
    bed.kubeconfig_secret("cluster-other/edge", json!({}));
    until("the Secret is read", || management.all().iter().any(|read| read.name == "edge-kubeconfig"));
    operator.settle();
    assert_eq!(bed.wait_for("edge", "SecretNotAllowed"), missing);
    assert_untouched(&management);
    assert_eq!(downstream.all(), []);
}
