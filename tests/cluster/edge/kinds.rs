//! Clusters that gain or lose their kubeconfig.

use super::*;

#[test]
fn a_cluster_keeps_its_agent_credential_and_workload_when_it_gains_and_loses_a_kubeconfig() {
    let bed = bed();
    let _operator = bed.operator(&[OFTEN]);
    let sites = Sites::join(&bed, &["shop"]);
    sites.swap("shop", "Ready", 1, || rotate(&bed, "shop"));
    let (token, pods) = (credential(&bed, "shop").api.token, pod_uids(&bed, "shop"));
    let assert_undisturbed = || {
        bed.wait_for("shop", "Ready");
        assert_eq!((credential(&bed, "shop").api.token, pod_uids(&bed, "shop")), (token.clone(), pods.clone()));
        assert_eq!(bed.cluster("shop").text("/spec/clientID"), "shop");
    };

    // This one leads to another cluster, where a second agent would take the site's place.
    bed.kubeconfig_secret("shop", json!({}));
    let other = bed.with_other_management(None);
    bed.kubeconfig_secret("wrong", json!({"value": other.management.kubeconfig().to_string()}));
    bed.edit("shop", json!({"kubeConfigSecret": "wrong-kubeconfig"}));
    assert_contains(
        &bed.wait_for("shop", "Conflict"),
        &["is not in the cluster that Secret fleet-default/wrong-kubeconfig"],
    );

    bed.edit("shop", json!({"kubeConfigSecret": "shop-kubeconfig"}));
    until("it is imported", || bed.credential_record("shop").is_null());
    wait_for_repair_rounds(&bed, "shop");
    assert_undisturbed();

    bed.edit("shop", json!({"kubeConfigSecret": null}));
    until("it is on record", || bed.credential_record("shop").is_object());
    assert_undisturbed();
    sites.swap("shop", "Ready", 1, || rotate(&bed, "shop"));

    // The generation that was served meanwhile is not served again.
    bed.edit("shop", json!({"kubeConfigSecret": "shop-kubeconfig"}));
    until("it is imported", || bed.credential_record("shop").is_null());
    wait_for_repair_rounds(&bed, "shop");
    assert_eq!(sites.agents.starts("shop"), 4);
    sites.assert_workloads_kept();
}

#[test]
fn a_change_of_kind_in_the_middle_of_a_new_credential_leaves_the_agent_in_touch() {
    let bed = bed();
    let _operator = bed.operator(&[OFTEN]);
    let sites = Sites::join(&bed, &["shop"]);
    let relay = move_up_to_the_restart(&bed, &sites.agents, "shop");
    bed.kubeconfig_secret("shop", json!({}));
    bed.edit("shop", json!({"kubeConfigSecret": "shop-kubeconfig"}));
    bed.annotate("shop", "hold", Value::Null);
    until("it is imported", || bed.credential_record("shop").is_null() && bed.swap_leftovers().is_empty());
    bed.wait_for("shop", "Ready");
    assert!(credential(&bed, "shop").works() && credential(&bed, "shop").api.server == relay.api.server);

    // Its credential is set aside, and it has only the import token.
    sites.agents.freeze("shop", true);
    bed.edit("shop", json!({"redeployAgentGeneration": 1}));
    until("it is set aside", || !bed.downstream.has("secrets", "shop/fleet-agent"));
    bed.edit("shop", json!({"kubeConfigSecret": null}));
    sites.agents.freeze("shop", false);
    assert!(credential(&bed, "shop").works());
    bed.assert_in_touch("shop");
    sites.assert_workloads_kept();
}
