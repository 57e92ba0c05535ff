//! A failure that passes is waited out. One that lasts is reported in the server's words, with a remedy that fits.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{import_behind, operator_through};
use crate::support::*;

type Times = Arc<Mutex<Vec<Instant>>>;

/// Puts off the first two calls that have this text, for two seconds each.
fn throttling(part: &'static str, times: Times) -> impl Fn(&Call) -> Fault + Send + Sync {
    move |call| {
        let mut times = times.lock().unwrap();
        times.extend(call.path.contains(part).then(Instant::now));
        if call.path.contains(part) && times.len() <= 2 { Fault::Throttle(2) } else { Fault::None }
    }
}

#[test]
fn retry_after_is_waited_out_by_caches_checks_and_commands() {
    let bed = bed();
    let [of_cache, of_check, of_command]: [Times; 3] = Default::default();
    let management = Proxy::start(&bed.management.user("operator"), "");
    management.rule(throttling("/bundles?", of_cache.clone()));
    let _downstream = import_behind(&bed, "edge", throttling("/kube-system", of_check.clone()));
    let (operator, _agents) = (operator_through(&bed, &management.api(), &[]), bed.agents());
    bed.wait_for("edge", "Ready");
    assert_eq!((operator.metric("errors_total"), bed.events("Unreachable")), (0.0, vec![]));
    drop(operator);
    management.rule(throttling("/fleetagents?", of_command.clone()));
    succeeds(bed.command(&["status"]).env("KUBECONFIG", bed.management.kubeconfig_file(&management.api())));
    for times in [of_cache, of_check, of_command] {
        let times = times.lock().unwrap();
        assert!(times[..3].windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(2)), "{times:?}");
    }
}

#[test]
fn a_long_retry_after_is_reported_and_outlasts_the_check() {
    let bed = bed();
    let proxy = import_behind(&bed, "edge", |_| Fault::Throttle(300));
    let operator = bed.operator(&[OFTEN]);
    assert_contains(&bed.wait_for("edge", "Unreachable"), &["injected", "overloaded"]);
    until("it is checked again", || operator.metric("errors_total class=Unreachable") >= 3.0);
    assert_eq!(proxy.connections(), 1);
}

#[test]
fn a_webhook_that_is_down_on_the_management_cluster_shows_on_each_cluster_that_it_holds_up() {
    let bed = bed();
    let proxy = Proxy::start(&bed.management.user("operator"), "");
    let (operator, _agents) = (operator_through(&bed, &proxy.api(), &[]), bed.agents());
    bed.import("updated", json!({}));
    bed.wait_for("updated", "Ready");
    // A Cluster, a part of the path of the write that fails for it, and whose status can still say so.
    const CASES: [(&str, &str, [bool; 2]); 6] = [
        ("new", "/namespaces?", [true, true]),
        ("updated", "/bundles/", [true, true]),
        ("tokenless", "/serviceaccounts?", [true, true]),
        ("ungranted", "/clusterrolebindings?", [true, true]),
        ("unreported", "/fleetagents", [true, false]),
        ("statusless", "/clusters/statusless/status", [false, true]),
    ];
    proxy.rule(|call| {
        let is_hit = |(name, part, _): &(&str, &str, _)| {
            let is_about_it = [&call.path, &call.body].iter().any(|text| {
                text.contains(&format!("-{name}"))
                    || text.contains(&format!("\"{name}\""))
                    || text.contains(&format!("/{name}/"))
            });
            call.method != "GET" && call.path.contains(part) && is_about_it
        };
        if CASES.iter().any(is_hit) { Fault::webhook_down() } else { Fault::None }
    });
    bed.management.patch("clusters", "fleet-default/updated", json!({"spec": {"hostNetwork": true}}));
    CASES.iter().filter(|(name, ..)| *name != "updated").for_each(|(name, ..)| drop(bed.import(name, json!({}))));
    let shown = |name| {
        let conditions = [bed.cluster(name).condition("Imported").clone(), bed.report(name).condition("Ready").clone()];
        conditions.map(|it| {
            it["status"] == "False"
                && ["guard.example", "Repair that webhook"].iter().all(|part| it.text("/message").contains(part))
        })
    };
    let unshown = || CASES.iter().filter(|(name, _, places)| shown(name) != *places).map(|it| it.0).collect::<Vec<_>>();
    within(Duration::from_secs(60), "each failure is shown", || unshown().is_empty());
    until_equal(6.0, || operator.metric("agents state=ManagementError"));

    // No report flips back while the failures go on.
    let (audit, failures) = (bed.management.audit(), operator.metric("errors_total"));
    until("they fail again", || operator.metric("errors_total") >= failures + 4.0);
    assert!(unshown().is_empty() && audit.writes().len() < 20, "{:?}", audit.writes());
    proxy.always(Fault::None);
    for (name, ..) in CASES {
        bed.wait_for(name, "Ready");
        until_equal([false; 2], || shown(name));
    }
}

#[test]
fn a_cluster_whose_deletion_is_held_up_says_why() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
    let (management, downstream) =
        (Proxy::start(&bed.management.user("operator"), ""), import_behind(&bed, "edge", |_| Fault::None));
    let (operator, _agents) = (operator_through(&bed, &management.api(), &[]), bed.agents());
    bed.wait_for("edge", "Ready");
    downstream.always(Fault::Reply(500, "cluster agent disconnected".to_owned()));
    bed.management.delete("clusters", "fleet-default/edge");
    assert_contains(&bed.wait_for("edge", "Unreachable"), &["cannot be removed yet", "agent disconnected"]);

    management.rule(|call| {
        if call.is_write() && call.body.contains("finalizers") { Fault::webhook_down() } else { Fault::None }
    });
    downstream.always(Fault::None);
    within(Duration::from_secs(60), "the failure is shown", || {
        let conditions =
            [bed.cluster("edge").condition("Imported").clone(), bed.report("edge").condition("Ready").clone()];
        conditions.iter().all(|it| it.text("/message").contains("guard.example"))
    });
    management.always(Fault::None);
    until("it is gone", || bed.cluster("edge").is_null());
    until_equal(0.0, || operator.metric("agents"));
    assert!(bed.deployment("edge").is_null());
}

#[test]
fn a_refusal_whose_words_differ_each_time_does_not_wake_us_for_ever() {
    let bed = bed();
    let (proxy, count) = (Proxy::start(&bed.management.user("operator"), ""), Arc::new(AtomicUsize::new(0)));
    let counted = count.clone();
    proxy.rule(move |call| {
        let is_hit = call.is_write() && (call.path.contains("/namespaces?") || call.path.contains("/serviceaccounts?"));
        let message = is_hit.then(|| format!("denied, request {}", counted.fetch_add(1, Relaxed)));
        message.map_or(Fault::None, |it| Fault::Reply(403, json!({"kind": "Status", "message": it}).to_string()))
    });
    let operator = operator_through(&bed, &proxy.api(), &[]);
    bed.import("edge", json!({}));
    bed.management.add("ClusterRegistrationToken", "fleet-default/join", json!({"spec": {}}));
    assert_contains(&bed.wait_for("edge", "ManagementError"), &["denied, request"]);
    until("the token says so", || bed.management.get(TOKENS, "fleet-default/join").to_string().contains("denied"));
    operator.settle();
    assert!(count.load(Relaxed) <= 12, "{count:?}");
}

#[test]
fn an_answer_in_kubernetess_place_is_quoted_and_leads_to_no_write() {
    let bed = bed();
    let proxy = import_behind(&bed, "edge", |_| Fault::None);
    let (_operator, _agents) = running(&bed, NONE, &[OFTEN]);
    bed.wait_for("edge", "Ready");
    let (audit, reply) = (bed.downstream.audit(), |code, text: &str| Fault::Reply(code, text.to_owned()));
    let not_found = json!({"kind": "Status", "code": 404, "message": "no such cluster", "details": {"name": "c-1"}});
    let page = "<html><head><title>502 Bad Gateway</title></head></html>";
    for (part, fault, state, words) in [
        ("/", Fault::rancher_forbids(), "Unauthorized", ["clusters.management.cattle.io", "such as Rancher's"]),
        (
            "/",
            reply(500, "cluster agent disconnected"),
            "Unreachable",
            ["agent disconnected", "is connected to the proxy"],
        ),
        ("/", reply(502, page), "Unreachable", [": 502 Bad Gateway.", "is connected to the proxy"]),
        ("/deployments/", reply(404, &not_found.to_string()), "Unreachable", ["Deployment", "no such cluster"]),
        ("/configmaps/", reply(404, "404 page not found"), "Unreachable", ["ConfigMap", "404 page not found"]),
        (
            "/pods?",
            reply(200, r#"{"metadata": {}, "items": []}"#),
            "Unreachable",
            ["list pods", "not from a Kubernetes"],
        ),
    ] {
        proxy.rule(move |call| if call.path.contains(part) { fault.clone() } else { Fault::None });
        until(words[0], || bed.report("edge").condition("Ready").text("/message").contains(words[0]));
        assert_contains(&bed.wait_for("edge", state), &words);
    }
    proxy.always(Fault::None);
    bed.wait_for_history("edge", &[]);
    assert_untouched(&audit);
}

#[test]
fn each_kind_of_refusal_by_a_downstream_cluster_has_its_own_remedy() {
    let bed = bed();
    // It hangs up on the API server.
    let webhook = Proxy::start(&bed.downstream, "/unused");
    let rules =
        json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}]);
    let only_in = |namespace| json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
    bed.downstream.add("ValidatingWebhookConfiguration", "guard", json!({"webhooks": [{
        "name": "guard.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 1,
        "clientConfig": {"url": webhook.api().server.replace("http:", "https:")}, "rules": rules, "namespaceSelector": only_in("hooked"),
    }]}));
    let constraints = json!({"resourceRules": rules, "namespaceSelector": only_in("denied")});
    let validation = json!({"expression": "false", "message": "you cannot do that here"});
    bed.downstream.add(
        "ValidatingAdmissionPolicy",
        "guard",
        json!({"spec": {"matchConstraints": constraints, "validations": [validation]}}),
    );
    let binding = json!({"spec": {"policyName": "guard", "validationActions": ["Deny"]}});
    bed.downstream.add("ValidatingAdmissionPolicyBinding", "guard", binding);
    ["hooked", "denied", "ending"].iter().for_each(|name| drop(bed.downstream.add("Namespace", name, json!({}))));
    bed.downstream.add("ConfigMap", "ending/stuck", json!({"metadata": {"finalizers": ["example.com/stuck"]}}));
    bed.downstream.delete("namespaces", "ending");
    for namespace in ["hooked", "denied", "ending"] {
        let sample = json!({"kind": "ConfigMap", "metadata": {"namespace": namespace, "name": "sample"}});
        until("it refuses", || bed.downstream.dry_run(sample.clone()).is_err());
        bed.import(namespace, json!({}));
    }
    let _operator = bed.operator(&[]);
    assert_contains(&bed.wait_for("hooked", "Rejected"), &["guard.example.com", "Repair that webhook"]);
    assert_contains(&bed.wait_for("denied", "Rejected"), &["you cannot do that here", "admission policy"]);
    assert_contains(&bed.wait_for("ending", "Rejected"), &["being terminated", "finalizers"]);
}
