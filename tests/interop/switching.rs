//! Switching a live installation to the operator and back, and upgrading Fleet underneath it.

use std::collections::BTreeMap;

use bed::*;
use serde_json::{Value, json};

use crate::*;

fn workload(bed: &Bed, namespace: &str) -> Value {
    let stateful = bed.downstream.get("statefulsets", &format!("{namespace}/fleet-agent"));
    if stateful.is_null() { bed.deployment(namespace) } else { stateful }
}

/// All that a switch must leave as it is.
fn fingerprints(bed: &Bed, clusters: &[String]) -> BTreeMap<String, Value> {
    let fingerprint = |name: &String| {
        let credential = bed.downstream.get("secrets", &format!("{name}/fleet-agent"));
        assert!(Credential::from_secret(&credential).works(), "{name}");
        json!({
            "workload": [workload(bed, name).uid(), workload(bed, name).at("/spec/template")],
            "pods": bed.pods(name).iter().map(|pod| pod.uid()).collect::<Vec<_>>(),
            "credential": credential.uid(),
            "bundle": [bed.bundle(name).uid(), without_min_ready(bed.bundle(name).at("/spec/resources"))],
        })
    };
    clusters.iter().map(|name| (name.clone(), fingerprint(name))).collect()
}

fn assert_same(before: &BTreeMap<String, Value>, after: &BTreeMap<String, Value>) {
    before.iter().for_each(|(name, fingerprint)| assert_eq!(&after[name], fingerprint, "{name}"));
}

fn varied_spec(number: usize) -> Value {
    match number % 5 {
        0 => json!({}),
        1 => json!({"agentTolerations": [{"key": "a", "operator": "Exists"}, {"key": "b", "operator": "Exists"}]}),
        2 => json!({"agentEnvVars": [{"name": "NO_PROXY", "value": "<a>&b"}], "privateRepoURL": "registry.example"}),
        3 => json!({"agentResources": {"limits": {"cpu": "0.5", "memory": "1024Mi"}}, "hostNetwork": true}),
        _ => json!({"agentAffinity": {}, "redeployAgentGeneration": 3}),
    }
}

fn import_with_fleet(bed: &Bed, fleet: &Fleet, agents: &Kubelet, clusters: &[String]) -> Process {
    // Fleet's import can overwrite a first check-in.
    bed.configure(json!({"agentCheckinInterval": "30s"}));
    let manager = fleet.agent_management(bed);
    clusters.iter().for_each(|name| agents.freeze(name, true));
    clusters.iter().enumerate().for_each(|(number, name)| drop(bed.import(name, varied_spec(number))));
    wait_until_deployed(bed, clusters);
    clusters.iter().for_each(|name| agents.freeze(name, false));
    clusters.iter().for_each(|name| wait_for_check_in(bed, name));
    wait_until_fleet_rests(bed);
    clusters.iter().for_each(|name| wait_for_check_in(bed, name));
    manager
}

fn switches_and_switches_back(version: &str) {
    let fleet = Fleet::version(version);
    let bed = fleet.bed(BINARY);
    let (_controllers, agents) = (fleet.controllers(&bed), fleet.agents(&bed));
    let mut clusters: Vec<String> =
        ["real".to_owned()].into_iter().chain((1..20).map(|number| format!("edge{number}"))).collect();
    let mut manager = import_with_fleet(&bed, &fleet, &agents, &clusters);
    let before = fingerprints(&bed, &clusters);

    let (management, downstream) = (bed.management.audit(), bed.downstream.audit());
    let mut operator = bed.operator(&["--takeover"]);
    // Fleet exits when it loses its Lease. In a pod it would come back, and stand by.
    until("Fleet notices", || manager.exit_status());
    let mut manager = fleet.agent_management(&bed);
    clusters.iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
    operator.settle();
    assert_eq!(downstream.writes(), []);
    assert_same(&before, &fingerprints(&bed, &clusters));
    let mut ours: BTreeMap<String, usize> = BTreeMap::new();
    management
        .writes()
        .iter()
        .for_each(|write| *ours.entry(format!("{} {}", write.verb, write.resource)).or_default() += 1);
    println!("{version}: our writes to the management cluster on taking over: {ours:?}");

    bed.import("ours", varied_spec(2));
    bed.edit("edge1", json!({"redeployAgentGeneration": 1}));
    bed.edit("edge2", json!({"agentTolerations": [{"key": "new", "operator": "Exists"}]}));
    clusters.push("ours".to_owned());
    ["ours", "edge1", "edge2"].iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
    until("the changes are over", || {
        bed.pods("edge2").len() == 1 && !bed.downstream.has("secrets", "edge1/fleet-agent-previous")
    });
    operator.settle();
    let first_write = management.writes()[0].received;
    assert!(
        management.by("fleet").iter().all(|request| !request.is_write() || request.received < first_write),
        "two writers"
    );

    let before = fingerprints(&bed, &clusters);
    operator.terminate();
    let (management, downstream) = (bed.management.audit(), bed.downstream.audit());
    assert!(bed.command(&["release"]).status().unwrap().success());
    until("Fleet resumes", || management.by("fleet").iter().any(|request| request.resource == "clusters"));
    wait_until_fleet_rests(&bed);
    manager.assert_running();
    assert_eq!(downstream.writes(), []);
    let mut after = fingerprints(&bed, &clusters);
    if version == OLDEST {
        // Fleet v0.10 knows only the StatefulSet. See the next test for what its Bundle then does.
        after.insert("ours".to_owned(), before["ours"].clone());
    }
    assert_same(&before, &after);
    let deletions: Vec<Request> =
        management.by("fleet").into_iter().filter(|request| request.verb == "delete").collect();
    println!("{version}: Fleet's deletions on resuming: {deletions:?}");
}

#[test]
fn the_newest_fleet_is_taken_over_and_handed_back() {
    switches_and_switches_back(NEWEST);
}

#[test]
fn a_fleet_in_between_is_taken_over_and_handed_back() {
    switches_and_switches_back(BETWEEN);
}

#[test]
fn the_oldest_fleet_is_taken_over_and_handed_back() {
    switches_and_switches_back(OLDEST);
}

fn upgrades_in_order(orders: [[&str; 3]; 2]) {
    let (old, new) = (Fleet::version(OLDEST), Fleet::version(NEWEST));
    for order in orders {
        let bed = old.bed(BINARY);
        let (mut controllers, agents) = (Some(old.controllers(&bed)), bed.agents());
        let clusters: Vec<String> = (0..4).map(|number| format!("edge{number}")).collect();
        import_with_fleet(&bed, &old, &agents, &clusters).terminate();
        let operator = bed.operator(&["--takeover"]);
        clusters.iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
        let before: Vec<usize> = clusters.iter().map(|name| agents.starts(name)).collect();
        for step in order {
            match step {
                "CRDs" => bed.management.install(&new.crds()),
                "ConfigMap" => bed.configure(
                    json!({"agentImage": new.image(), "agentWorkers": {"drift": "50", "bundledeployment": "50"}}),
                ),
                _ => {
                    controllers.take();
                    bed.fleet_deployment(
                        NEWEST,
                        json!({"env": [{"name": "FLEET_AGENT_ELECTION_RETRY_PERIOD", "value": "7s"}]}),
                        Value::Null,
                    );
                }
            }
            operator.settle();
        }
        let _controllers = new.controllers(&bed);
        for (name, before) in clusters.iter().zip(before) {
            until_equal("Deployment", || workload(&bed, name)["kind"].clone());
            bed.wait_for(name, "Ready");
            until_equal(vec![new.image()], || {
                bed.pods(name)
                    .iter()
                    .map(|pod| pod.text("/spec/containers/0/image").replace("registry.example/", ""))
                    .collect::<Vec<_>>()
            });
            until_equal(before + 1, || agents.starts(name));
            assert_eq!(bed.history(name).len(), 1, "{order:?}: {:?}", bed.history(name));
        }
    }
}

#[test]
fn an_upgrade_that_starts_with_the_crds_restarts_each_agent_once() {
    upgrades_in_order([["CRDs", "ConfigMap", "Deployment"], ["CRDs", "Deployment", "ConfigMap"]]);
}

#[test]
fn an_upgrade_that_starts_with_the_config_restarts_each_agent_once() {
    upgrades_in_order([["ConfigMap", "CRDs", "Deployment"], ["ConfigMap", "Deployment", "CRDs"]]);
}

#[test]
fn an_upgrade_that_starts_with_the_deployment_restarts_each_agent_once() {
    upgrades_in_order([["Deployment", "CRDs", "ConfigMap"], ["Deployment", "ConfigMap", "CRDs"]]);
}

#[test]
fn five_restarts_redeploy_the_local_agent_under_fleet_and_never_under_us() {
    let fleet = Fleet::version(OLDEST);
    let bed = fleet.bed(BINARY);
    let (local, namespace) = ("fleet-local/local", "cattle-fleet-local-system");
    let (_controllers, agents) = (fleet.controllers(&bed), bed.agents());
    bed.management.add("Namespace", "fleet-local", json!({}));
    bed.kubeconfig_secret(
        local,
        json!({"apiServerURL": bed.other_url(), "apiServerCA": bed.management.ca.clone() + &unrelated_ca()}),
    );
    bed.add_cluster(local, json!({"agentNamespace": namespace}));
    let redeploys =
        |audit: &Audit| audit.changes().iter().filter(|change| change.starts_with("create statefulsets")).count();

    let mut audit = bed.downstream.audit();
    for round in 0..=5 {
        let _ = bed.management.try_delete("leases", "cattle-fleet-system/fleet-agentmanagement-lock");
        let _manager = fleet.agent_management(&bed);
        wait_for_check_in(&bed, local);
        wait_until_fleet_rests(&bed);
        wait_for_check_in(&bed, local);
        if round == 0 {
            audit = bed.downstream.audit();
        }
    }
    let by_fleet = redeploys(&audit);

    let (audit, starts) = (bed.downstream.audit(), agents.starts(namespace));
    for _ in 0..=5 {
        let operator = bed.operator(&[]);
        bed.wait_for(local, "Ready");
        operator.settle();
    }
    println!(
        "redeploys in five restarts: Fleet {OLDEST} {by_fleet}, this operator {}",
        agents.starts(namespace) - starts
    );
    assert!(by_fleet > 0);
    assert_eq!(audit.writes(), []);
}
