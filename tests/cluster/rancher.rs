//! Under a stand-in for Rancher, its dashboard, rancher-backup and Harvester's upgrade.

use jiff::Timestamp;

use crate::support::*;

const LOCAL_WORKLOAD: &str = "cattle-fleet-local-system/fleet-agent";

fn time(object: &Value, pointer: &str) -> Timestamp {
    object.text(pointer).parse().unwrap()
}

fn with_local<'a>(bed: &'a Bed, version: &str) -> (Rancher<'a>, Operator, Kubelet) {
    let rancher = Rancher::install(bed, version);
    let (operator, agents) = (bed.operator(&[]), Kubelet::simulating(&bed.management));
    rancher.add_cluster("local");
    bed.wait_for(LOCAL, "Ready");
    operator.settle();
    (rancher, operator, agents)
}

/// Forces a redeploy as Harvester's upgrade does. What it returns waits for the three things that Harvester waits for.
fn upgrade_harvester<'a>(bed: &'a Bed, resource: &'a str) -> impl FnOnce() + 'a {
    let created = move || {
        bed.management.get(resource, LOCAL_WORKLOAD).text("/metadata/creationTimestamp").parse::<Timestamp>().ok()
    };
    let imported = || time(bed.cluster(LOCAL).condition("Imported"), "/lastUpdateTime");
    let (old, last_import) = (created(), imported());
    let controller_started =
        until("a later second", || Some(Timestamp::now().as_second()).filter(|now| *now > last_import.as_second()));
    let generation = bed.cluster(LOCAL).at("/status/agentDeployedGeneration").as_i64().unwrap() + 1;
    bed.management.patch("clusters", LOCAL, json!({"spec": {"redeployAgentGeneration": generation}}));
    move || {
        until("the workload is newer", || created() > old);
        until("Imported is newer", || imported().as_second() >= controller_started);
        until("its one pod is newer", || match &bed.management.list("pods", LOCAL_AGENT)[..] {
            [pod] => time(pod, "/metadata/creationTimestamp").as_second() >= controller_started,
            _ => false,
        });
        until("only its credential is left", || bed.management.list("secrets", LOCAL_AGENT).len() == 1);
    }
}

#[test]
fn a_forced_redeploy_makes_the_local_workload_anew_with_what_others_added_even_across_a_crash() {
    let bed = bed();
    let (_rancher, operator, agents) = with_local(&bed, "v0.16.1");
    let helm = json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": {"meta.helm.sh/release-name": "fleet-agent-local"}});
    let added = json!({"metadata": helm, "spec": {"revisionHistoryLimit": 3, "template": {"metadata": {"annotations": {"mesh": "on"}}}}});
    let before = bed.management.patch("deployments", LOCAL_WORKLOAD, added);
    until_equal((2, 1), || (agents.starts(LOCAL_AGENT), bed.management.list("pods", LOCAL_AGENT).len()));

    upgrade_harvester(&bed, "deployments")();
    bed.wait_for(LOCAL, "Ready");
    assert_eq!(agents.starts(LOCAL_AGENT), 3);

    // Without the garbage collector the deletion cannot end, so the operator dies halfway.
    operator.settle();
    bed.management.stop_controllers();
    let wait = upgrade_harvester(&bed, "deployments");
    until("it is being deleted", || {
        bed.management.get("deployments", LOCAL_WORKLOAD).at("/metadata/deletionTimestamp").is_string()
    });
    drop(operator);
    bed.management.start_controllers();
    until("it is gone", || !bed.management.has("deployments", LOCAL_WORKLOAD));
    let _operator = bed.operator(&[]);
    wait();
    let after = bed.management.get("deployments", LOCAL_WORKLOAD);
    for part in ["/spec", "/metadata/labels", "/metadata/annotations/meta.helm.sh~1release-name"] {
        assert_eq!(after.at(part), before.at(part));
    }
    assert_eq!(agents.starts(LOCAL_AGENT), 4);
    bed.wait_for_history(LOCAL, &["Reregister redeployAgentGeneration"; 2]);
}

#[test]
fn under_rancher_an_old_agent_is_the_stateful_set_that_the_dashboard_and_harvester_look_for() {
    let bed = bed();
    let (_rancher, _operator, agents) = with_local(&bed, "v0.10.2");
    assert!(bed.management.has("statefulsets", LOCAL_WORKLOAD));
    upgrade_harvester(&bed, "statefulsets")();
    bed.wait_for(LOCAL, "Ready");
    assert_eq!(agents.starts(LOCAL_AGENT), 2);
}

#[test]
fn harvesters_upgrade_gets_on_while_a_pause_holds_the_new_image() {
    let bed = bed();
    let (_rancher, _operator, agents) = with_local(&bed, "v0.16.1");
    bed.edit(LOCAL, json!({"paused": true}));
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    bed.wait_for(LOCAL, "Paused");
    upgrade_harvester(&bed, "deployments")();
    bed.wait_for(LOCAL, "Paused");
    assert_eq!(bed.cluster(LOCAL)["status"]["agentDeployedGeneration"], 1);
    assert_eq!(
        (image(&bed.management.get("deployments", LOCAL_WORKLOAD)), agents.starts(LOCAL_AGENT)),
        (IMAGE.to_owned(), 2)
    );
}

#[test]
fn a_local_workload_that_could_not_be_created_again_is_not_deleted() {
    let bed = bed();
    let (rancher, _operator, agents) = with_local(&bed, "v0.16.1");
    let mut sample = bed.management.get("deployments", LOCAL_WORKLOAD);
    sample["metadata"] = json!({"namespace": LOCAL_AGENT, "name": "sample"});
    let _denial = deny(&bed.management, "request.operation == 'CREATE'", sample);
    let management = bed.management.audit();
    rancher.force_update("local");
    assert_contains(&bed.wait_for(LOCAL, "Rejected"), &[DENIAL]);
    assert_eq!((management.writes_to(LOCAL_AGENT), agents.starts(LOCAL_AGENT)), (vec![], 1));
}

#[test]
fn the_local_secret_is_recreated_in_two_writes_and_the_agent_does_not_move() {
    let bed = bed();
    let (rancher, operator, agents) = with_local(&bed, "v0.16.1");
    let (management, imported) = (bed.management.audit(), bed.cluster(LOCAL).condition("Imported").clone());
    let source = || bed.setting(LOCAL, "apiServerURL").1;
    rancher.recreate_secret("local");
    until_equal("Deployed", source);
    drop(operator);
    let operator = bed.operator(&[]);
    operator.settle();
    rancher.complete_local_secret();
    until_equal("Secret", source);
    bed.wait_for_history(LOCAL, &[]);
    assert_eq!((management.writes_to(LOCAL_AGENT), agents.starts(LOCAL_AGENT)), (vec![], 1));
    assert_eq!(*bed.cluster(LOCAL).condition("Imported"), imported);
}

#[test]
fn a_cluster_follows_a_change_of_workspace_without_a_label_and_no_other_workspace_gets_its_secret() {
    let bed = bed();
    let rancher = Rancher::install(&bed, "v0.16.1");
    let (_operator, agents) = running(&bed, NONE, &[]);
    rancher.add_cluster("edge");
    bed.wait_for("edge", "Ready");
    ["team", "thief"].iter().for_each(|name| drop(bed.management.add("Namespace", name, json!({}))));
    bed.add_cluster("thief/edge", json!({"kubeConfigSecretNamespace": WORKSPACE, "agentNamespace": "stolen"}));

    rancher.move_fleet_cluster("edge", "team");
    bed.wait_for("team/edge", "SecretNotAllowed");
    rancher.record_workspace("edge", "team");
    bed.wait_for("team/edge", "Ready");
    assert_eq!((credential(&bed, "edge").cluster.as_str(), agents.starts("edge")), ("team/edge", 2));
    bed.wait_for("thief/edge", "SecretNotAllowed");
    assert!(!bed.downstream.has("namespaces", "stolen"));
}

#[test]
fn a_cluster_that_goes_together_with_its_secret_does_not_wait() {
    let bed = bed();
    let rancher = Rancher::install(&bed, "v0.16.1");
    bed.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
    let _running = running(&bed, NONE, &[]);
    rancher.add_cluster("edge");
    bed.wait_for("edge", "Ready");
    assert!(bed.cluster("edge").at("/metadata/finalizers").is_array());
    rancher.delete_cluster("edge");
    until("it is gone", || bed.cluster("edge").is_null());
    assert_contains(&bed.events("AgentLeftBehind")[0], &["edge-kubeconfig", "does not exist"]);
}

#[test]
fn an_offline_cluster_stays_imported_while_its_agent_has_its_settings() {
    let bed = bed();
    let proxy = Proxy::start(&bed.downstream.user("operator"), "/k8s/clusters/c-1");
    bed.kubeconfig_secret("edge", json!({"value": proxy.kubeconfig()}));
    bed.add_cluster("edge", json!({}));
    let (operator, _agents) = running(&bed, NONE, &[OFTEN]);
    bed.wait_for("edge", "Ready");
    let imported = || bed.cluster("edge").condition("Imported").clone();
    let before = imported();
    for (fault, state) in
        [(Fault::Refuse(401), "Unauthorized"), (Fault::Reply(500, "no tunnel".to_owned()), "Unreachable")]
    {
        proxy.always(fault);
        bed.wait_for("edge", state);
        assert_eq!(imported(), before);
    }
    // As at a take-over from Fleet, when there is no report yet.
    drop(operator);
    bed.management.delete("fleetagents", "fleet-default/edge");
    let _operator = bed.operator(&[OFTEN]);
    bed.wait_for("edge", "Unreachable");
    assert_eq!(imported(), before);

    bed.edit("edge", json!({"hostNetwork": true}));
    assert_eq!(imported()["status"], "False");
}

#[test]
fn force_update_and_a_restore_each_cost_one_restart() {
    let bed = Bed::dedicated(BINARY, None);
    let rancher = Rancher::install(&bed, "v0.16.1");
    let (operator, agents) = running(&bed, NONE, &[]);
    for name in ["forced", "plain"] {
        rancher.add_cluster(name);
        bed.wait_for(name, "Ready");
    }
    let (workload, stale) = (bed.deployment("forced"), bed.token("join"));
    rancher.force_update("forced");
    bed.wait_for_history("forced", &["Reregister redeployAgentGeneration"]);
    assert_eq!(bed.deployment("forced").uid(), workload.uid());
    until("the old registration is retired", || bed.management.list("clusterregistrations", "").len() == 2);

    drop(operator);
    rancher.restore();
    let operator = bed.operator(&[]);
    for name in ["forced", "plain"] {
        until("its credential works", || credential(&bed, name).works());
        bed.wait_for(name, "Ready");
        assert_eq!(
            bed.cluster(name)["status"]["agentDeployedGeneration"],
            bed.cluster(name)["spec"]["redeployAgentGeneration"]
        );
    }
    until("the token's values are new", || published_token(&bed, "join").is_some_and(|token| token != stale["token"]));
    operator.settle();
    assert_eq!(["forced", "plain"].map(|name| agents.starts(name)), [3, 2]);
    assert_eq!(bed.events("Conflict"), NONE);
}
