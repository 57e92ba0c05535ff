//! Agents that are lost or damaged come back by themselves, and their health is told truthfully.

use crate::support::*;

#[test]
fn an_agent_whose_account_is_deleted_registers_again_unasked() {
    let bed = bed();
    let (_operator, agents) = running(&bed, &["edge"], &[]);
    let (old, cluster) = (credential(&bed, "edge"), bed.cluster("edge"));
    let account = &bed
        .management
        .list("serviceaccounts", &format!("{}?labelSelector=fleet.cattle.io/managed", old.cluster_namespace))[0];
    bed.management.delete("serviceaccounts", &account.key());
    bed.wait_for_history("edge", &["Reregister credential"]);
    assert!(credential(&bed, "edge").works() && agents.starts("edge") == 2);
    assert_eq!(bed.management.list("clusters", "").iter().map(Json::uid).collect::<Vec<_>>(), [cluster.uid()]);
    assert_contains(&bed.events("Repair")[0], &["Reregister: credential", "no longer accepts it"]);
}

#[test]
fn an_import_token_that_expires_before_the_agent_runs_is_replaced() {
    let bed = bed();
    let _operator = bed.operator(&[]);
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Registering");
    let token = || bed.downstream.get("secrets", "edge/fleet-agent-bootstrap").secret("token");
    let first = token();
    bed.management.patch(
        "clusterregistrationtokens",
        "fleet-default/import-token-edge",
        json!({"spec": {"ttl": "1ms"}}),
    );
    until("the bootstrap Secret is refreshed", || token() != first);
    let _agents = bed.agents();
    bed.wait_for_history("edge", &["Reregister credential"]);
}

#[test]
fn each_lost_object_is_restored_with_the_smallest_change() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["edge"], &[OFTEN, "--repair-rate=600"]);
    let mut history = Vec::new();
    for (resource, key, change, restarts) in [
        ("clusterrolebindings", "edge-fleet-agent-role-binding", "Update rbac", 0),
        ("configmaps", "edge/fleet-agent", "Update config", 0),
        ("networkpolicies", "edge/default-allow-all", "Update networkPolicy", 0),
        ("deployments", "edge/fleet-agent", "Rollout workload", 1),
    ] {
        let (downstream, starts) = (bed.downstream.audit(), agents.starts("edge"));
        bed.downstream.delete(resource, key);
        history.push(change);
        bed.wait_for_history("edge", &history);
        until_equal(starts + restarts, || agents.starts("edge"));
        assert_eq!(downstream.changes(), [format!("create {resource} {}", key.rsplit('/').next().unwrap())]);
    }
    bed.downstream.patch("clusterroles", "edge-fleet-agent-role", json!({"rules": []}));
    history.push("Update rbac");
    bed.wait_for_history("edge", &history);
    assert_eq!(bed.events("Repair").len(), 5);

    let old = credential(&bed, "edge");
    bed.downstream.delete("namespaces", "edge");
    until("the agent is back in a new namespace", || !old.works());
    bed.wait_for("edge", "Ready");
    let old = credential(&bed, "edge");
    operator.signal("STOP");
    bed.downstream.reset();
    operator.signal("CONT");
    until("the agent is back in a rebuilt cluster", || !old.works());
    assert!(credential(&bed, "edge").works());
}

#[test]
fn checks_of_a_healthy_agent_write_nothing() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let audits = [bed.management.audit(), bed.downstream.audit()];
    drop(operator);
    let _operator = bed.operator(&[OFTEN]);
    wait_for_repair_rounds(&bed, "edge");
    audits.iter().for_each(assert_untouched);
}

#[test]
fn a_restored_management_cluster_gets_every_agent_back_at_a_bounded_rate() {
    let bed = Bed::dedicated(BINARY, None);
    let clusters = names("edge", 9);
    let (operator, _agents) = running(&bed, &clusters, &[]);
    drop(operator);
    let mut backup = bed.lose_management(&["clusters", "fleetagents", "secrets"]);
    backup.retain(|object| object["kind"] != "Secret" || object.name().ends_with("-kubeconfig"));
    let (downstream, _operator) = (bed.downstream.audit(), bed.operator(&["--repair-rate=60"]));
    // In any order: some Secrets before their Cluster and some after, and some reports before either.
    backup
        .sort_by_key(|object| object.name().len() * 7 % 5 + object.name().bytes().map(usize::from).sum::<usize>() % 3);
    for object in backup {
        let number = object.name().as_bytes()[4] - b'0';
        if object["kind"] == "FleetAgent" && number.is_multiple_of(3) {
            continue;
        }
        let resource = if object["kind"] == "Cluster" { "clusters" } else { "fleetagents" };
        let _ = bed.management.try_create(object.clone());
        if object["status"].is_object() && number.is_multiple_of(2) {
            let _ = bed.management.try_patch(
                resource,
                &format!("{}/status", object.key()),
                json!({"status": object["status"]}),
            );
        }
    }
    for name in &clusters {
        until("its credential works", || credential(&bed, name).works());
        bed.wait_for(name, "Ready");
    }
    assert_eq!(bed.management.list("clusters", "").len(), 9);
    let restarts = downstream.writes_to("pods");
    assert_eq!(restarts.len(), 9);
    assert!(
        restarts[8].received.duration_since(restarts[0].received).as_secs_f64() > 2.0,
        "five at once, then one a second"
    );
}

#[test]
fn a_silent_agent_a_dead_api_and_a_stuck_pod_are_told_apart_and_clear_on_return() {
    let bed = bed();
    bed.configure(json!({"agentCheckinInterval": "2s"}));
    let proxy = Proxy::start(&bed.downstream.user("operator"), "");
    bed.kubeconfig_secret("edge", json!({"value": proxy.kubeconfig()}));
    bed.add_cluster("edge", json!({}));
    let (operator, agents) = running(&bed, NONE, &[OFTEN]);
    bed.wait_for("edge", "Ready");
    let health = |reason: &str, cause: &str| {
        until_equal((reason.to_owned(), true), || {
            let healthy = bed.report("edge").condition("Healthy").clone();
            (healthy.text("/reason").to_owned(), healthy.text("/message").contains(cause))
        });
        until_equal(1.0, || operator.metric(&format!("agents state={}", reason.replace("CheckingIn", "Ready"))));
    };

    agents.freeze("edge", true);
    health("AgentSilent", "missed two check-ins");
    proxy.always(Fault::DropRequest);
    health("APIUnreachable", "does not answer");
    proxy.always(Fault::None);
    let pod = bed.pods("edge")[0].clone();
    for reason in ["CrashLoopBackOff", "ErrImagePull"] {
        let mut status = pod["status"].clone();
        status["containerStatuses"][0]["state"] = json!({"waiting": {"reason": reason, "message": "its own words"}});
        status["conditions"] = json!([{"type": "Ready", "status": "False"}]);
        bed.downstream.set_status("pods", &pod.key(), status);
        health("PodCannotStart", &format!("{reason}: its own words"));
    }
    let unschedulable =
        json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no nodes"}]);
    bed.downstream.set_status("pods", &pod.key(), json!({"containerStatuses": null, "conditions": unschedulable}));
    health("PodCannotStart", "Unschedulable: no nodes");
    bed.downstream.set_status("pods", &pod.key(), pod["status"].clone());
    agents.freeze("edge", false);
    health("CheckingIn", "");
    bed.wait_for_history("edge", &[]);
}

#[test]
fn two_clusters_never_fight_over_an_agent_or_a_client_id() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["older"], &[OFTEN]);
    let (downstream, created) = (bed.downstream.audit(), bed.cluster("older"));
    bed.management.add("Namespace", "elsewhere", json!({}));
    bed.import("same-place", json!({"agentNamespace": "older"}));
    bed.import("same-id", json!({"clientID": created["spec"]["clientID"]}));
    bed.import("elsewhere/copy", json!({"agentNamespace": "older", "clientID": created["spec"]["clientID"]}));
    drop(operator);
    let _operator = bed.operator(&[OFTEN]);
    for name in ["same-place", "same-id", "elsewhere/copy"] {
        assert_contains(&bed.wait_for(name, "Conflict"), &["Cluster fleet-default/older"]);
        assert!(bed.bundle(name).is_null());
    }
    wait_for_repair_rounds(&bed, "older");
    assert_untouched(&downstream);
    bed.wait_for_history("older", &[]);

    ["elsewhere/copy", "fleet-default/same-id", "fleet-default/older"]
        .iter()
        .for_each(|key| bed.management.delete("clusters", key));
    bed.wait_for("same-place", "Ready");
}

#[test]
fn paused_and_opted_out_clusters_are_not_repaired() {
    let bed = bed();
    let _running = running(&bed, &["paused", "opted-out"], &[OFTEN]);
    bed.edit("paused", json!({"paused": true}));
    bed.annotate("opted-out", "repair", json!("false"));
    wait_for_repair_rounds(&bed, "opted-out");
    let downstream = bed.downstream.audit();
    for name in ["paused", "opted-out"] {
        bed.downstream.delete("secrets", &format!("{name}/fleet-agent"));
        assert_contains(&bed.wait_for(name, "Held"), &["paused or has opted out"]);
    }
    assert_untouched(&downstream);
    bed.edit("paused", json!({"paused": null}));
    bed.annotate("opted-out", "repair", Value::Null);
    ["paused", "opted-out"].iter().for_each(|name| bed.wait_for_history(name, &["Reregister credential"]));
}

#[test]
fn with_repairs_off_a_hand_edit_outlasts_whatever_does_not_concern_it() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[OFTEN]);
    bed.annotate("edge", "repair", json!("false"));
    wait_for_repair_rounds(&bed, "edge");
    let by_hand = json!([{"key": "by-hand", "operator": "Exists"}]);
    let edit = json!({"spec": {"template": {"spec": {"tolerations": by_hand}}}});
    bed.downstream.patch("deployments", "edge/fleet-agent", edit);
    bed.downstream.delete("networkpolicies", "edge/default-allow-all");
    let assert_left_alone = || {
        wait_for_repair_rounds(&bed, "edge");
        assert_eq!(pod_spec(&bed.deployment("edge"))["tolerations"], by_hand);
        assert!(!bed.downstream.has("networkpolicies", "edge/default-allow-all"));
        assert_contains(&bed.wait_for("edge", "Held"), &["opted out of repairs"]);
    };
    let config = || bed.downstream.get("configmaps", "edge/fleet-agent").text("/data/config").to_owned();
    let label = |value: &str| {
        bed.management.patch("clusters", "fleet-default/edge", json!({"metadata": {"labels": {"ring": value}}}));
    };
    assert_left_alone();

    label("first");
    assert_left_alone();
    assert_contains(&config(), &["first"]);
    bed.management.delete("fleetagents", "fleet-default/edge");
    assert_left_alone();
    bed.configure(json!({"garbageCollectionInterval": "7m"}));
    until("the new setting arrives", || config().contains("7m"));
    assert_left_alone();

    drop(operator);
    label("second");
    bed.management.delete("fleetagents", "fleet-default/edge");
    let _operator = bed.operator(&[OFTEN]);
    assert_left_alone();
    assert_contains(&config(), &["second"]);

    bed.annotate("edge", "repair", Value::Null);
    until("the edit is undone", || pod_spec(&bed.deployment("edge"))["tolerations"] != by_hand);
    until("it counts as a repair", || !bed.events("Repair").is_empty());
}

#[test]
fn a_repair_that_waits_for_the_rate_limit_does_not_hide_a_stuck_pod() {
    let bed = bed();
    let clusters = names("edge", 6);
    let (_operator, _agents) = running(&bed, &clusters, &["--repair-rate=1"]);
    let prompt = |name: &str| bed.kubeconfig_secret(name, json!({"prompt": "a check"}));
    for name in &clusters[1..] {
        bed.downstream.delete("networkpolicies", &format!("{name}/default-allow-all"));
        prompt(name);
    }
    clusters[1..].iter().for_each(|name| bed.wait_for_history(name, &["Update networkPolicy"]));

    let pod = bed.pods("edge0")[0].clone();
    let mut status = pod["status"].clone();
    status["containerStatuses"][0]["state"] = json!({"waiting": {"reason": "CrashLoopBackOff"}});
    status["conditions"] = json!([{"type": "Ready", "status": "False"}]);
    bed.downstream.set_status("pods", &pod.key(), status);
    bed.downstream.delete("secrets", "edge0/fleet-agent");
    prompt("edge0");
    let report = until("the repair waits", || {
        Some(bed.report("edge0")).filter(|report| report.text("/status/hold/reason") == "RepairRate")
    });
    assert_eq!(report.condition("Ready")["reason"], "PodCannotStart");
}

#[test]
fn a_repair_that_keeps_being_undone_backs_off_even_across_a_restart() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let damage = |round: usize| {
        bed.downstream.delete("networkpolicies", "edge/default-allow-all");
        bed.kubeconfig_secret("edge", json!({"prompt": round.to_string()}));
    };
    for round in 1..=2 {
        damage(round);
        bed.wait_for_history("edge", &vec!["Update networkPolicy"; round]);
    }
    let downstream = bed.downstream.audit();
    damage(3);
    let message = bed.wait_for("edge", "RepairNotHelping");
    assert_contains(&message, &["waits until", "Find what undoes it"]);
    drop(operator);
    let operator = bed.operator(&[]);
    until_equal(1.0, || operator.metric("held_agents reason=RepairNotHelping"));
    assert_untouched(&downstream);
    assert_eq!(bed.wait_for("edge", "RepairNotHelping"), message);
}

#[test]
fn a_mutating_policy_and_its_sidecar_are_not_fought() {
    let bed = bed();
    let (_operator, agents) = running(&bed, &["mutated"], &[OFTEN]);
    let rules = json!([{"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["deployments"], "operations": ["CREATE", "UPDATE"]}]);
    let pod = "Object.spec.template.spec";
    let containers = format!(
        "[{pod}.containers{{name: 'fleet-agent', imagePullPolicy: 'Always'}}, {pod}.containers{{name: 'sidecar', image: 'mesh'}}]"
    );
    let expression = format!(
        "Object{{spec: Object.spec{{template: Object.spec.template{{spec: {pod}{{containers: {containers}}}}}}}}}"
    );
    bed.downstream.add("MutatingAdmissionPolicy", "mutated", json!({"spec": {
        "matchConstraints": {"resourceRules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "mutated"}}},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}}],
    }}));
    bed.downstream.add("MutatingAdmissionPolicyBinding", "mutated", json!({"spec": {"policyName": "mutated"}}));
    until("the policy has changed the Deployment", || {
        let touched = bed.downstream.patch(
            "deployments",
            "mutated/fleet-agent",
            json!({"metadata": {"labels": {"touched": "yes"}}}),
        );
        pod_spec(&touched).items("/containers").len() == 2
    });
    until_equal(2, || agents.starts("mutated"));
    let downstream = bed.downstream.audit();
    wait_for_repair_rounds(&bed, "mutated");
    assert_untouched(&downstream);

    bed.edit("mutated", json!({"agentEnvVars": [{"name": "A"}]}));
    bed.wait_for_history("mutated", &["Rollout env"]);
    wait_for_repair_rounds(&bed, "mutated");
    assert_eq!(downstream.changes(), ["patch deployments fleet-agent"]);
}

#[test]
fn a_shorter_check_in_interval_makes_no_agent_silent_before_it_has_it() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["edge"], &[]);
    agents.freeze("edge", true);
    bed.annotate("edge", "hold", json!("true"));
    operator.settle();
    bed.configure(json!({"agentCheckinInterval": "1ms"}));
    bed.wait_for("edge", "Held");
    assert_eq!(bed.report("edge").condition("Healthy")["reason"], "CheckingIn");
}
