//! Moves to a new URL or CA.

use super::*;

#[test]
fn a_site_follows_the_url_and_the_ca_only_by_policy_and_gets_a_new_image_with_the_same_restart() {
    let bed = Bed::dedicated(BINARY, None);
    let (old_ca, new_ca) = (bed.management.first_ca(), bed.management.next_ca());
    bed.configure(json!({"apiServerCA": base64(&old_ca)}));
    let _operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop"]);
    let lag = || bed.report("shop")["status"]["oldEndpoint"].clone();
    bed.annotate("shop", "hold", json!("true"));
    bed.configure(json!({"apiServerURL": bed.other_url(), "agentImage": NEXT_IMAGE}));
    until_equal("NeedsHand", lag);
    bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
    until_equal("Moving", lag);
    bed.wait_for("shop", "Held");
    assert_contains(&outcome(&mut bed.command(&["plan"])).1, &["Reregister", "apiServerURL"]);
    assert_eq!(bed.swap_leftovers(), NONE);

    sites.swap("shop", "Ready", 1, || bed.annotate("shop", "hold", Value::Null));
    assert_eq!(
        (credential(&bed, "shop").api.server, image(&bed.deployment("shop"))),
        (bed.other_url(), NEXT_IMAGE.to_owned())
    );
    assert_eq!(bed.history("shop")[1..], ["Reregister apiServerURL image"]);

    // The rotation of the CA, as the manual has it.
    sites.swap("shop", "Ready", 1, || bed.configure(json!({"apiServerCA": base64(old_ca + &new_ca)})));
    assert!(lag().is_null());
    bed.management.switch_ca();
    sites.swap("shop", "Ready", 1, || bed.configure(json!({"apiServerCA": base64(&new_ca)})));
    assert_eq!(credential(&bed, "shop").api.ca, new_ca);
}

#[test]
fn a_silent_server_and_a_wrong_ca_are_found_without_a_restart_and_a_rotation_keeps_the_old_route() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
    let operator = bed.operator(&["--move-deadline=3s"]);
    let sites = Sites::join(&bed, &["shop"]);
    let (silent, old) = (Proxy::start(&bed.management, ""), credential(&bed, "shop"));
    silent.always(Fault::Hang);
    sites.swap("shop", "RouteFailed", 0, || bed.configure(json!({"apiServerURL": silent.api().server})));
    assert!(silent.connections() > 0);
    let wrong_ca = json!({"apiServerURL": bed.management.server, "apiServerCA": base64(unrelated_ca())});
    sites.swap("shop", "RouteFailed", 0, || bed.configure(wrong_ca));

    rotate(&bed, "shop");
    until("the old credential is revoked", || !old.works());
    bed.wait_for("shop", "RouteFailed");
    assert_eq!((credential(&bed, "shop").api.ca, operator.metric("swaps_total result=RouteFailed")), (old.api.ca, 3.0));
}

#[test]
fn a_closed_port_is_tried_by_three_sites_and_a_paced_move_goes_by_stages() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
    let (operator, names) = (bed.operator(&[SHORT_DEADLINE]), names("shop", 4));
    let sites = Sites::join(&bed, &names);
    let states = || {
        let mut states =
            Vec::from_iter(names.iter().map(|it| bed.report(it).condition("Ready").text("/reason").to_owned()));
        states.sort();
        states
    };
    bed.configure(json!({"apiServerURL": closed_port()}));
    until_equal(["Held", "RouteFailed", "RouteFailed", "RouteFailed"], states);
    bed.configure(json!({"apiServerURL": bed.management.server}));
    until_equal(["Ready"; 4], states);
    assert_eq!(operator.metric("swaps_total"), 3.0);

    bed.management.patch("clusters", &key("shop3"), json!({"metadata": {"labels": {"ring": "canary"}}}));
    let stages = json!([{"name": "canary", "selector": {"matchLabels": {"ring": "canary"}}}]);
    bed.policy(WORKSPACE, json!({"rollout": {"stages": stages, "maxConcurrent": 2}}));
    succeeds(&mut bed.command(&["rollout", "status", "--timeout=1m"]));
    sites.agents.freeze("shop3", true);
    bed.configure(json!({"apiServerURL": bed.other_url()}));
    until_equal(["Held", "Held", "Held", "Moving"], states);
    until_equal("TestingRoute", || step(&bed, "shop3"));
    sites.agents.freeze("shop3", false);
    succeeds(&mut bed.command(&["rollout", "status", "--timeout=4m"]));
    assert!(names.iter().all(|it| credential(&bed, it).api.server == bed.other_url() && sites.agents.starts(it) == 3));
    sites.assert_workloads_kept();
}

#[test]
fn a_move_is_called_off_until_its_credential_is_sent_and_seen_through_after_that() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
    let _operator = bed.operator(&[]);
    let sites = Sites::join(&bed, &["shop"]);
    sites.swap("shop", "Ready", 0, || {
        bed.configure(json!({"apiServerURL": closed_port()}));
        until("the test runs", || !bed.downstream.list("jobs", "").is_empty());
        bed.configure(json!({"apiServerURL": bed.management.server}));
    });
    let _relay = move_up_to_the_restart(&bed, &sites.agents, "shop");
    bed.configure(json!({"apiServerURL": bed.management.server}));
    bed.annotate("shop", "hold", Value::Null);
    until_equal(4, || sites.agents.starts("shop"));
    until("it is back", || {
        bed.credential_record("shop")["url"] == *bed.management.server && bed.swap_leftovers().is_empty()
    });
    assert_eq!(credential(&bed, "shop").api.server, bed.management.server);
}

/// Has the agent run Helm again on the Bundle that holds its credential.
fn apply_again(bed: &Bed) {
    let sent =
        bed.management.list("bundledeployments", "").into_iter().find(|it| it.name().starts_with("agent-credential"));
    let key = sent.unwrap().key();
    bed.management.set_status("bundledeployments", &key, json!({"appliedDeploymentID": null}));
    until("it is applied", || {
        bed.management.get("bundledeployments", &key).at("/status/appliedDeploymentID").is_string()
    });
}

#[test]
fn an_agent_falls_back_whether_or_not_it_names_its_token_and_helm_does_not_undo_that() {
    for image in [IMAGE, "rancher/fleet-agent:v0.13.15"] {
        let bed = bed();
        bed.configure(json!({"agentImage": image}));
        let _operator = bed.operator(&[]);
        let sites = Sites::join(&bed, &["shop"]);
        let (old, route) = (credential(&bed, "shop"), || credential(&bed, "shop").api.server);
        sites.swap("shop", "RolledBack", 2, || {
            let relay = move_up_to_the_restart(&bed, &sites.agents, "shop");
            // The way back registers no other Cluster.
            let way_back = yaml(&bed.management.get("secrets", &key("way-back-shop")).secret("values"));
            let values = json!({"apiServerURL": bed.management.server});
            let stranger = Enrolment::request(&merged(way_back, values), "stranger", &json!({})).unwrap();
            until("it is refused or served otherwise", || {
                let request = bed.management.get("clusterregistrations", &stranger.request.key());
                request.at("/status/granted") == true || request.at("/metadata/annotations").is_object()
            });
            assert!(stranger.collect().is_none());

            relay.lead_to(&closed_port());
            bed.downstream.delete("pods", &bed.pods("shop")[0].key());
            until("it has fallen back", || route() == bed.management.server && !old.works());
            apply_again(&bed);
            assert_eq!(route(), bed.management.server);

            // As if that restart had cut Helm off before it had marked its work as done.
            let marker = bed
                .downstream
                .list("configmaps", "shop")
                .into_iter()
                .find(|it| it.name().starts_with("agent-credential"));
            bed.downstream.delete("configmaps", &marker.unwrap().key());
            apply_again(&bed);
            assert!(route() == relay.api.server && bed.management.has(TOKENS, &key("way-back-shop")));
            bed.annotate("shop", "hold", Value::Null);
        });
        assert_eq!(route(), bed.management.server);
    }
}

fn merged(mut object: Value, changes: Value) -> Value {
    merge(&mut object, changes);
    object
}
