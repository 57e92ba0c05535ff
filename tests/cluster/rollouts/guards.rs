//! Guards hold, whatever else goes wrong.

use super::*;

fn wrong_url() -> String {
    format!("https://127.0.0.1:{}", free_port())
}

fn in_state(bed: &Bed, state: &str) -> Vec<String> {
    let mut reports = bed.management.list("fleetagents", "");
    reports.retain(|report| report.condition("Deployed")["reason"] == state);
    reports.iter().map(|report| report.name().to_owned()).collect()
}

#[test]
fn an_outage_of_the_management_cluster_silences_nobody_and_no_silence_ends_a_trial() {
    let bed = Bed::dedicated(BINARY, None);
    bed.configure(json!({"agentCheckinInterval": "5s"}));
    let (operator, agents) = running(&bed, &names("edge", 6), &["--move-deadline=1s"]);
    bed.configure(json!({"apiServerURL": wrong_url()}));
    until_equal([3, 3], || ["RolledBack", "Held"].map(|state| in_state(&bed, state).len()));
    let spared = in_state(&bed, "Held");

    bed.management.stop_server();
    let_pass(16);
    bed.management.start_server();
    bed.import("later", json!({}));
    until("the operator is back", || !bed.report("later").is_null());
    operator.settle();
    assert_eq!(bed.events("AgentSilent"), [""; 0]);

    // Now only the agents' way to the management cluster is away.
    spared.iter().for_each(|name| agents.freeze(name, true));
    spared.iter().for_each(|name| drop(bed.wait_for(name, "AgentSilent")));
    operator.settle();
    assert_eq!(in_state(&bed, "Held"), spared);
    assert!(spared.iter().all(|name| agents.starts(name) == 1));
}

#[test]
fn a_wrong_url_in_every_secret_stops_after_three_and_a_lost_agent_is_not_sent_there() {
    let bed = bed();
    let (clusters, url) = (names("edge", 8), wrong_url());
    let (operator, _agents) = running(&bed, &clusters, &["--move-deadline=2s", "--repair-interval=5s"]);
    clusters.iter().for_each(|name| bed.kubeconfig_secret(name, json!({"apiServerURL": url})));
    until_equal([3, 5], || ["RolledBack", "Held"].map(|state| in_state(&bed, state).len()));

    let lost = &in_state(&bed, "Held")[0];
    bed.downstream.delete("secrets", &format!("{lost}/fleet-agent"));
    assert_eq!(credential(&bed, lost).api.server, bed.management.server);
    drop(operator);
    let _operator = bed.operator(&[]);
    clusters.iter().for_each(|name| bed.kubeconfig_secret(name, json!({"apiServerURL": bed.other_url()})));
    clusters.iter().for_each(|name| until_equal(bed.other_url(), || credential(&bed, name).api.server));
}

#[test]
fn a_change_is_paced_although_only_the_secrets_make_the_config_valid() {
    let bed = bed();
    let clusters = names("edge", 5);
    bed.configure(json!({"apiServerCA": base64("no PEM")}));
    let (operator, _agents) = (bed.operator(&[]), bed.agents());
    for name in &clusters {
        bed.kubeconfig_secret(name, json!({"apiServerCA": bed.management.ca}));
        bed.add_cluster(name, json!({}));
    }
    clusters.iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
    pace(&bed, &operator, json!({"maxConcurrent": 1}));
    bed.configure(json!({"agentImage": BROKEN}));
    until("it has begun", || !having(&bed, BROKEN).is_empty());
    operator.settle();
    assert_eq!(having(&bed, BROKEN).len(), 1);
    wait_for_rollout(&bed, "Halted", [0, 0, 4, 1, 0]);
}

#[test]
fn a_workspace_whose_reports_are_refused_holds_up_no_other() {
    let bed = bed();
    bed.management.add("Namespace", "broken", json!({}));
    let link = Proxy::start(&bed.management.user("operator"), "");
    let mut command = bed.run_command(&[]);
    command.env("KUBECONFIG", bed.management.kubeconfig_file(&link.api()));
    let (operator, _agents) = (bed.operator_from(command), bed.agents());
    for name in ["broken/first", "a", "b"] {
        bed.import(name, json!({}));
        bed.wait_for(name, "Ready");
    }
    pace(&bed, &operator, json!({"maxConcurrent": 1}));
    link.rule(|call| match call.is_write() && call.path.contains("/namespaces/broken/fleetagents") {
        true => Fault::Refuse(403),
        false => Fault::None,
    });
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    wait_for_rollout(&bed, "Complete", [2, 0, 0, 0, 1]);
    assert_eq!(having(&bed, NEXT_IMAGE), ["a", "b"]);
    assert_eq!(rollout(&bed)["setAsideClusters"], json!([{"cluster": "broken/first", "cause": "FleetAgentRefused"}]));
    link.always(Fault::None);
    wait_for_rollout(&bed, "Complete", [3, 0, 0, 0, 0]);
}

#[test]
fn a_lost_agent_comes_back_as_it_last_ran() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["held", "queued"], &[OFTEN]);
    pace(&bed, &operator, json!({"paused": false}));
    bed.annotate("held", "hold", json!("true"));
    bed.policy(SYSTEM, json!({"env": [{"name": "NEW"}], "rollout": {"paused": true}}));
    until_equal("Paused", || rollout(&bed)["phase"].clone());
    bed.configure(json!({"agentImage": BROKEN}));
    for name in ["held", "queued"] {
        until_equal(BROKEN, || bed.setting(name, "image").0);
        let before = bed.deployment(name);
        bed.downstream.delete("deployments", &format!("{name}/fleet-agent"));
        until("it is repaired", || !["", before.uid()].contains(&bed.deployment(name).uid()));
        assert_eq!(pod_spec(&bed.deployment(name)), pod_spec(&before));
        until_equal(2, || agents.starts(name));
        wait_for_repair_rounds(&bed, name);
        assert_eq!((image(&bed.deployment(name)), bed.wait_for(name, "Held").is_empty()), (IMAGE.to_owned(), false));
    }
    wait_for_rollout(&bed, "Paused", [0, 0, 1, 0, 1]);
    assert_eq!(having(&bed, BROKEN), [""; 0]);
}

#[test]
fn a_hold_keeps_no_fix_from_an_agent_that_is_down() {
    let bed = bed();
    let (_operator, _agents) = running(&bed, &["edge"], &[OFTEN]);
    bed.configure(json!({"agentImage": BROKEN}));
    bed.wait_for("edge", "PodCannotStart");
    bed.annotate("edge", "hold", json!("true"));
    wait_for_repair_rounds(&bed, "edge");
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    bed.wait_for_history("edge", &["Rollout image"; 2]);
}

#[test]
fn nobody_passes_a_canary_that_is_held_paused_or_yet_to_check_in() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["held", "paused", "other"], &[]);
    let own = Enrolment::request(&bed.token("join"), "own", &json!({})).unwrap().wait();
    until("it checks in", || own.check_in(SYSTEM));
    ["held", "paused", &own.cluster].iter().for_each(|name| label(&bed, name, json!({"ring": "canary"})));
    bed.annotate("held", "hold", json!("true"));
    bed.edit("paused", json!({"paused": true}));
    pace(&bed, &operator, json!({"stages": rings(&["canary"])}));
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    until("it has begun", || !having(&bed, NEXT_IMAGE).is_empty());
    operator.settle();
    assert_eq!(having(&bed, NEXT_IMAGE), [own.cluster.trim_start_matches("fleet-default/")]);
    wait_for_rollout(&bed, "Progressing", [0, 1, 1, 0, 2]);

    until("it is through", || own.check_in(SYSTEM) && rollout(&bed)["updated"] == 1);
    let (status, text) = outcome(&mut bed.command(&["rollout", "status", "--timeout=1s"]));
    assert_contains(&text, &["Stage canary waits for fleet-default/held (ByUser), fleet-default/paused (Paused)."]);
    assert_eq!(status, 2);
    bed.annotate("held", "hold", Value::Null);
    wait_for_rollout(&bed, "Progressing", [2, 0, 1, 0, 1]);
    bed.edit("paused", json!({"paused": false}));
    wait_for_rollout(&bed, "Complete", [4, 0, 0, 0, 0]);
}

#[test]
fn the_counts_add_up_and_one_that_never_registered_is_not_updated() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["edge", "held", "invalid"], &[]);
    agents.freeze("never", true);
    bed.import("never", json!({}));
    bed.wait_for("never", "Registering");
    pace(&bed, &operator, json!({}));
    bed.annotate("held", "hold", json!("true"));
    bed.edit("invalid", json!({"agentNamespace": "Not valid"}));
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    until_equal(["edge", "never"], || having(&bed, NEXT_IMAGE));
    wait_for_rollout(&bed, "Complete", [1, 0, 0, 0, 3]);

    let text = succeeds(&mut bed.command(&["rollout", "status", "default"]));
    let aside = ["held: ByUser", "invalid: InvalidCluster", "never: Registering"]
        .map(|it| format!("Set aside: fleet-default/{it}"));
    assert_contains(&text, &["1 updated, 0 changing, 0 waiting, 0 failed, 3 set aside", &aside.join("\n")]);
    assert_eq!(outcome(&mut bed.command(&["rollout", "status", "--strict"])).0, 2);
    assert_contains(&succeeds(&mut bed.management.kubectl(&["get", "agentpolicies", "-A"])), &["ASIDE"]);
    assert_eq!(["", " state=setAside"].map(|it| operator.metric(&format!("rollout_clusters{it}"))), [4.0, 3.0]);

    operator.settle();
    drop(operator);
    let audit = bed.management.audit();
    bed.operator(&[]).settle();
    assert_eq!(audit.writes_to("agentpolicies/status"), []);
}

#[test]
fn a_cluster_that_answers_409_for_good_loses_its_turn() {
    let bed = bed();
    let link = Proxy::start(&bed.downstream.user("operator"), "");
    bed.kubeconfig_secret("a", json!({"value": link.kubeconfig()}));
    bed.add_cluster("a", json!({}));
    let (operator, _agents) = running(&bed, &["b"], &[]);
    bed.wait_for("a", "Ready");
    pace(&bed, &operator, json!({"maxConcurrent": 1, "failureBudget": 1, "timeout": "5s"}));
    link.rule(
        |call| if call.is_write() && call.path.contains("deployments") { Fault::Refuse(409) } else { Fault::None },
    );
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    wait_for_rollout(&bed, "Complete", [1, 0, 0, 1, 0]);
    assert_contains(&rollout(&bed)["failures"].to_string(), &["fleet-default/a", "Timeout"]);
}
