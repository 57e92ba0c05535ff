//! Agents that remove themselves when their Cluster is deleted.

use super::*;

pub const QUICK: [&str; 2] = ["--move-deadline=12s", "--revocation-wait=2s"];

/// Opts in, and waits until Fleet could not delete the Clusters' namespaces.
pub fn opt_in(bed: &Bed, names: &[&str]) {
    bed.install_admission_policy();
    bed.policy(WORKSPACE, json!({"removeSelfRegisteredOnDelete": true}));
    until("they are kept", || names.iter().all(|name| bed.is_kept(bed.cluster(name).text("/status/namespace"))));
}

#[test]
fn an_agent_removes_itself_only_by_its_own_opt_in_and_one_that_is_offline_is_revoked_instead() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
    let operator = bed.operator(&QUICK);
    let sites = Sites::join(&bed, &["shop", "depot"]);
    operator.settle();
    assert!(bed.cluster("shop").at("/metadata/finalizers").is_null());

    opt_in(&bed, &["shop", "depot"]);
    let impatient =
        json!({"clusterSelector": {"matchLabels": {"is": "offline"}}, "removalTimeout": "3s", "priority": 1});
    bed.named_policy(&key("offline"), impatient);
    bed.management.patch("clusters", &key("depot"), json!({"metadata": {"labels": {"is": "offline"}}}));
    let credentials = ["shop", "depot"].map(|name| credential(&bed, name));
    sites.agents.freeze("depot", true);
    ["shop", "depot"].iter().for_each(|name| bed.management.delete("clusters", &key(name)));
    bed.wait_for("shop", "Removing");
    until_equal(NONE, || {
        let kinds = [
            "deployments",
            "pods",
            "secrets",
            "serviceaccounts",
            "configmaps",
            "networkpolicies",
            "clusterroles",
            "clusterrolebindings",
        ];
        let keys = kinds.iter().flat_map(|kind| bed.downstream.list(kind, "")).map(|it| it.key());
        keys.filter(|key| key.starts_with("shop") && key.contains("fleet-agent") && !key.contains("sh.helm"))
            .collect::<Vec<_>>()
    });
    for credential in credentials {
        until("all has gone", || {
            !credential.works() && !bed.management.has("namespaces", &credential.cluster_namespace)
        });
    }
    until_equal(["till-depot", "till-shop"], || {
        Vec::from_iter(bed.management.list("bundles", "").iter().map(|it| it.name().to_owned()))
    });
    assert_eq!(bed.events("AgentRemoved").len(), 1);
    assert_contains(&bed.events("AgentLeftBehind").concat(), &["so it is revoked", "fleet-default/depot"]);
    assert!(bed.downstream.has("namespaces", "shop") && bed.downstream.has("deployments", "depot/fleet-agent"));
    sites.assert_workloads_kept();

    // A new agent would uninstall what the last has left.
    bed.import("again", json!({"agentNamespace": "shop"}));
    assert_contains(&bed.wait_for("again", "WouldUninstall"), &["till-shop (in namespace app-shop)"]);
}

#[test]
fn the_namespace_is_no_longer_kept_once_the_policy_ends_or_the_agents_are_handed_back() {
    let bed = bed();
    let mut operator = bed.operator(&[]);
    bed.management.add("Cluster", &key("shop"), json!({"spec": {"clientID": "shop"}}));
    let namespace = until("it has one", || bed.cluster("shop").at("/status/namespace").as_str().map(str::to_owned));
    opt_in(&bed, &["shop"]);
    bed.policy(WORKSPACE, json!({"removeSelfRegisteredOnDelete": false}));
    until("it is free", || !bed.is_kept(&namespace));
    opt_in(&bed, &["shop"]);
    operator.terminate();
    succeeds(&mut bed.command(&["release"]));
    assert!(!bed.is_kept(&namespace) && bed.cluster("shop").at("/metadata/finalizers").is_null());
}

#[test]
fn a_deletion_in_the_foreground_does_not_wait_for_an_agent_that_has_lost_its_credential() {
    let bed = bed();
    let _operator = bed.operator(&QUICK);
    let sites = Sites::join(&bed, &["shop"]);
    opt_in(&bed, &["shop"]);
    let delete =
        ["delete", "clusters.fleet.cattle.io", "shop", "-n", WORKSPACE, "--cascade=foreground", "--wait=false"];
    succeeds(&mut bed.management.kubectl(&delete));
    until("it has gone", || bed.cluster("shop").is_null());
    assert_contains(&bed.events("AgentLeftBehind").concat(), &["It has no credential"]);
    sites.assert_workloads_kept();
}
