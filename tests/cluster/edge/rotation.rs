//! New credentials on the same route.

use std::time::Duration;

use jiff::Timestamp;

use super::*;

#[test]
fn a_rotation_costs_one_restart_keeps_the_sites_own_url_and_shows_its_credential_to_nobody_else() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop", "depot"]);
    // Fleet would also send a Bundle for `shop` to this one.
    let display_name = json!({"metadata": {"labels": {"management.cattle.io/cluster-display-name": "shop"}}});
    sites.agents.freeze("depot", true);
    bed.management.patch("clusters", &key("depot"), display_name);
    bed.configure(json!({"apiServerURL": closed_port()}));
    let (old, other) = (credential(&bed, "shop"), credential(&bed, "depot"));

    sites.swap("shop", "Ready", 1, || {
        sites.agents.freeze("shop", true);
        rotate(&bed, "shop");
        let is_the_credential = |it: &Value| it.name().starts_with("agent-credential-");
        let sent =
            until("it is sent", || bed.management.list("bundledeployments", "").into_iter().find(is_the_credential));
        assert_eq!(sent.namespace(), old.cluster_namespace);
        assert_contains(&bed.wait_for("shop", "Rotating"), &["Waiting for"]);
        until("it shows", || succeeds(&mut bed.command(&["status"])).contains("(Shipping)"));
        assert_eq!(operator.metric("swapping_agents step=Shipping"), 1.0);

        for secret in [sent.key(), key(sent.name()), key("way-back-shop")] {
            assert_eq!(other.api.try_get("secrets", &secret).unwrap_err().status, 403);
        }
        let kinds = ["bundles", "bundledeployments", "clusters", "fleetagents", "events", TOKENS];
        let open = json!(kinds.map(|kind| bed.management.list(kind, ""))).to_string() + &operator.log();
        let tokens = bed.management.list("secrets", "?fieldSelector=type%3Dkubernetes.io/service-account-token");
        assert_eq!(tokens.len(), 5, "the join token, the way back, and three credentials");
        assert!(
            tokens.iter().map(|it| it.secret("token")).all(|it| !open.contains(&it) && !open.contains(&base64(it)))
        );
        assert_eq!(bed.management.list("bundledeployments", "").into_iter().filter(is_the_credential).count(), 1);
        let requests = bed.management.list("clusterregistrations", "");
        let randoms =
            requests.iter().filter(|it| it.text("/spec/clientID") == "shop").map(|it| it.text("/spec/clientRandom"));
        let [first, issued] = Vec::from_iter(randoms)[..] else { panic!("{requests:?}") };
        assert_eq!(first, issued, "or an old Fleet would, after a hand-back, revoke the first");
        assert!(old.works(), "until the new one has been used");
        sites.agents.freeze("shop", false);
    });
    until("the old credential is revoked", || !old.works());
    assert_eq!(credential(&bed, "shop").api.server, bed.management.server);
    assert_eq!(bed.history("shop")[1..], ["Reregister redeployAgentGeneration"]);
    assert_eq!(operator.metric("swaps_total purpose=Rotation result=Arrived"), 1.0);
    assert_eq!(bed.cluster("shop").at("/metadata/annotations")["fleet.cattle.io/registered-token"], "join");

    // Neither a restart of the operator nor the loss of the Bundle restarts it again.
    let template = bed.bundled_workload("shop")["spec"].clone();
    drop(operator);
    bed.management.delete("bundles", &key("fleet-agent-shop"));
    let _operator = bed.operator(&[]);
    until_equal(template, || bed.bundled_workload("shop")["spec"].clone());
}

#[test]
fn the_first_generation_that_is_seen_counts_as_served() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let _sites = Sites::join(&bed, &["shop"]);
    drop(operator);
    bed.annotate("shop", "credential", Value::Null);
    bed.management.patch("clusters", &key("shop"), json!({"spec": {"redeployAgentGeneration": 7}}));
    let (status, text) = outcome(&mut bed.command(&["rotate", "shop"]));
    assert!(status == 1 && text.contains("has not seen its agent"), "{text}");

    let (management, operator) = (bed.management.audit(), bed.operator(&[]));
    until_equal(7, || bed.credential_record("shop")["generation"].clone());
    operator.settle();
    assert_eq!([management.writes_to(TOKENS), management.writes_to("bundles")].concat(), []);
    assert_contains(
        &succeeds(&mut bed.command(&["rotate", "--all", "--dry-run"])),
        &["shop: rotation requested (dry run)"],
    );
    assert_eq!(
        (bed.cluster("shop")["spec"]["redeployAgentGeneration"].clone(), outcome(&mut bed.command(&["rotate"])).0),
        (json!(7), 1)
    );
}

#[test]
fn an_agent_that_cannot_be_swapped_says_why_and_is_rotated_once_it_can() {
    let bed = bed();
    bed.configure(json!({"agentImage": "rancher/fleet-agent:v0.12.0"}));
    let operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop"]);
    until_equal("TooOld", || bed.report("shop").text("/status/credential/cannotSwap/reason").to_owned());
    assert_contains(
        &succeeds(&mut bed.command(&["status"])),
        &["Cannot be rotated or moved: fleet-default/shop", "v0.12.1"],
    );
    assert_eq!(
        (outcome(&mut bed.command(&["rotate", "shop"])).0, operator.metric("unswappable_agents reason=TooOld")),
        (1, 1.0)
    );
    bed.edit("shop", json!({"redeployAgentGeneration": 1}));
    assert_contains(&bed.wait_for("shop", "CannotSwap"), &["too old"]);
    sites.swap("shop", "Ready", 2, || bed.configure(json!({"agentImage": IMAGE})));
}

#[test]
fn credentials_of_both_kinds_are_rotated_at_their_age_once_no_hold_or_window_is_in_the_way() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop"]);
    bed.import("hub", json!({}));
    bed.wait_for_history("hub", &[]);
    until("it is at rest", || bed.has_applied_its_bundle("hub"));
    let (names, last_year) = (["shop", "hub"], Timestamp::now() - Duration::from_hours(24 * 365));
    let old = names.map(|name| (credential(&bed, name), sites.agents.starts(name)));
    let hold = |name| bed.report(name).text("/status/hold/reason").to_owned();

    bed.policy(WORKSPACE, json!({"rotateCredentialsAfter": "720h", "holdRestarts": true}));
    until("the time shows", || names.iter().all(|name| bed.report(name).at("/status/credential/rotateAt").is_string()));
    bed.management.list("clusterregistrations", "").into_iter().for_each(|it| bed.management.backdate(it, last_year));
    until_equal(["ByUser"; 2], || names.map(hold));
    assert!(operator.metric("oldest_credential_age_seconds") > 3e7);
    let tomorrow = format!("0 {} * * *", (Timestamp::now() + Duration::from_hours(12)).strftime("%-H"));
    bed.policy(WORKSPACE, json!({"holdRestarts": null, "windows": [{"schedule": tomorrow, "duration": "1h"}]}));
    until_equal(["Window"; 2], || names.map(hold));
    assert_eq!(bed.swap_leftovers(), NONE);

    bed.policy(WORKSPACE, json!({"windows": null}));
    for (name, (old, starts)) in names.into_iter().zip(old) {
        until("the old credential is revoked", || !old.works());
        bed.wait_for(name, "Ready");
        assert_eq!(
            (&bed.history(name)[1..], sites.agents.starts(name)),
            (&["Reregister credentialAge".to_owned()][..], starts + 1)
        );
    }
    until_equal(NONE, || bed.swap_leftovers());
    assert!(operator.metric("oldest_credential_age_seconds") < 3600.0);
}

#[test]
fn an_imported_agent_that_gets_no_new_credential_at_its_age_goes_back_to_the_old_one() {
    let bed = bed();
    let (_operator, _agents) = running(&bed, &["hub"], &["--move-deadline=3s"]);
    let (old, sample) = (
        credential(&bed, "hub"),
        json!({"kind": "ClusterRegistration", "metadata": {"namespace": WORKSPACE, "generateName": "request-"}}),
    );
    let _denial = deny(&bed.management, "has(object.metadata.generateName) && request.operation == 'CREATE'", sample);
    bed.policy(WORKSPACE, json!({"rotateCredentialsAfter": "1s"}));
    assert_contains(&bed.wait_for("hub", "RolledBack"), &["new credential"]);
    until("it has the old one", || credential(&bed, "hub").api.token == old.api.token && old.works());
}

#[test]
fn a_site_that_is_offline_for_a_year_at_any_step_is_in_touch_when_it_returns() {
    let bed = bed();
    bed.configure(json!({"agentCheckinInterval": "2s"}));
    bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
    let operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop"]);
    let stay_away = |at_step: &str| {
        until_equal(at_step, || step(&bed, "shop"));
        bed.wait_for("shop", "AgentSilent");
        for resource in ["clusterregistrations", TOKENS] {
            for object in bed.management.list(resource, "").into_iter().filter(|it| it.name() != "join") {
                let created: Timestamp = object.text("/metadata/creationTimestamp").parse().unwrap();
                bed.management.backdate(object, created - Duration::from_hours(24 * 365));
            }
        }
        operator.settle();
        assert!(step(&bed, "shop") == at_step && bed.management.has(TOKENS, &key("way-back-shop")));
        sites.agents.freeze("shop", false);
    };
    sites.swap("shop", "Ready", 1, || {
        sites.agents.freeze("shop", true);
        bed.configure(json!({"apiServerURL": bed.other_url()}));
        stay_away("TestingRoute");
    });
    sites.swap("shop", "Ready", 1, || {
        sites.agents.freeze("shop", true);
        rotate(&bed, "shop");
        stay_away("Shipping");
    });
    // The new route dies meanwhile, so it needs the way back too.
    sites.swap("shop", "RolledBack", 1, || {
        let relay = move_up_to_the_restart(&bed, &sites.agents, "shop");
        sites.agents.freeze("shop", true);
        relay.lead_to(&closed_port());
        bed.annotate("shop", "hold", Value::Null);
        stay_away("Restarting");
    });
    assert_eq!(credential(&bed, "shop").api.server, bed.other_url());
}

#[test]
fn a_crashing_image_does_not_stop_the_pod_that_works_which_then_applies_the_revert() {
    let bed = bed();
    let _operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop"]);
    bed.import("hub", json!({}));
    bed.wait_for_history("hub", &[]);
    until("it is at rest", || bed.has_applied_its_bundle("hub"));
    assert!(bed.deployment("hub").at("/spec/minReadySeconds").is_null(), "it comes only with a change");
    let names = ["shop", "hub"];
    let working = names.map(|name| pod_uids(&bed, name));

    bed.configure(json!({"agentImage": "rancher/crashing:v0.16.1"}));
    for name in names {
        until("the new pod has crashed", || {
            bed.pods(name).iter().any(|pod| pod.condition("Ready")["status"] == "False")
        });
        assert_eq!(bed.deployment(name).at("/spec/minReadySeconds"), 60);
    }
    bed.configure(json!({"agentImage": IMAGE}));
    until_equal(working, || names.map(|name| pod_uids(&bed, name)));
    sites.assert_workloads_kept();
}
