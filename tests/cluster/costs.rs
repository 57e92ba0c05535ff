//! What the common cases cost the API servers. docs/performance.md depends on these counts.

use std::time::Duration;

use crate::support::*;

/// Keeps the repair loop out of the counts.
const NO_REPAIRS: &[&str] = &["--repair-interval=8760h"];

/// The operator's requests, without those that keep its Leases and its watches.
fn requests(audit: &Audit) -> Vec<Request> {
    let is_upkeep = |request: &Request| request.resource == "leases" || request.verb == "watch";
    audit.by("operator").into_iter().filter(|request| !is_upkeep(request)).collect()
}

/// Without those that serve the whole fleet: for the ConfigMap's editor, the shared roles and the signing key.
fn requests_for_the_cluster(audit: &Audit) -> Vec<Request> {
    let is_shared = |request: &Request| {
        ["fleet-controller", "fleet-bundle-deployment", "fleet-content"].contains(&&*request.name)
            || request.name.starts_with("import-token")
            || request.resource == "tokenreviews"
    };
    requests(audit).into_iter().filter(|request| !is_shared(request)).collect()
}

fn audits(bed: &Bed) -> [Audit; 2] {
    [bed.management.audit(), bed.downstream.audit()]
}

#[test]
fn an_import_takes_30_management_requests_and_14_downstream() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["first"], NO_REPAIRS);
    drop(agents);
    let audits = audits(&bed);

    // The test plays the agent one step at a time, so that no step races with the operator's answer to the last.
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Registering");
    operator.settle();
    let credential = Enrolment::as_agent(&bed.downstream, "edge").unwrap().wait();
    operator.settle();
    let reconciles = || operator.metric("reconcile_duration_seconds_count controller=agent");
    let before = reconciles();
    until("the operator has heard that the credential is in use", || credential.works() && reconciles() > before);
    operator.settle();
    bed.downstream.apply(credential.to_secret("edge"));
    assert!(credential.check_in("edge"));
    bed.wait_for("edge", "Ready");
    operator.settle();

    let [all, downstream] = audits.each_ref().map(requests);
    // Each of the two new tokens is reviewed, unless another has been just before.
    let management = all.iter().filter(|request| request.resource != "tokenreviews").count();
    assert!(management <= 30 && all.len() <= 32 && downstream.len() <= 14, "{all:#?} {downstream:#?}");
}

#[test]
fn a_restart_takes_no_request_for_a_cluster() {
    let bed = bed();
    let clusters = names("edge", 6);
    let (mut operator, _agents) = running(&bed, &clusters, NO_REPAIRS);
    assert!(operator.terminate().success());

    let audits = audits(&bed);
    let operator = bed.operator(NO_REPAIRS);
    until_equal(clusters.len() as f64, || operator.metric("agents state=Ready"));
    operator.settle();

    let [management, downstream] = audits.each_ref().map(requests);
    let reads: Vec<&Request> = management.iter().filter(|request| request.verb == "get").collect();
    // Two Secrets of the oldest token, and the ClusterRoles that all agents share.
    assert!(reads.len() <= 4, "{reads:#?}");
    // The rest are lists, and checks of our own rights.
    assert!(management.len() <= 43, "{management:#?}");
    assert_untouched(&audits[0]);
    assert_eq!(downstream, []);
}

#[test]
fn an_image_change_takes_11_requests() {
    let bed = bed();
    let (operator, _agents, _delivery) = with_deploying_agents(&bed, &["edge"], NO_REPAIRS);
    let audits = audits(&bed);
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    bed.wait_for_history("edge", &["Rollout image"]);
    operator.settle();

    let line = |it: &Request| format!("{}{} {}", if it.is_dry_run { "try " } else { "" }, it.verb, it.resource);
    let [management, downstream] =
        audits.each_ref().map(requests_for_the_cluster).map(|all| all.iter().map(line).collect::<Vec<_>>());
    let status = "patch fleetagents/status";
    assert_eq!(management, ["get bundles", "patch bundles", "get fleetagents", status, "create events", status]);
    let before = ["get deployments", "get secrets", "try patch deployments", "try create pods"];
    assert_eq!(downstream, [&before[..], &["get deployments"]].concat());
    assert_eq!(image(&bed.deployment("edge")), NEXT_IMAGE);
    assert_eq!(bed.report("edge").text("/status/applied/image"), NEXT_IMAGE);
}

#[test]
fn six_intervals_take_up_to_five_glances_of_2_requests_and_a_check_of_17() {
    let bed = bed();
    let _running = running(&bed, &["edge"], &["--repair-interval=2s"]);
    let is_start = |request: &Request| request.name == "kube-system";
    let audits = audits(&bed);
    let [management, downstream] = until("two checks have begun", || {
        let all = audits.each_ref().map(requests_for_the_cluster);
        let starts: Vec<_> = all[1].iter().filter(|request| is_start(request)).map(|it| it.received).collect();
        let span = *starts.first()?..*starts.get(1)?;
        Some(all.map(|all| all.into_iter().filter(|it| span.contains(&it.received)).collect::<Vec<_>>()))
    });
    let (check, glances) = downstream.split_at(16);
    assert_eq!(check.iter().filter(|request| request.resource == "pods").count(), 1);
    // On a busy machine the looks themselves take long enough to leave no time for the last ones.
    let glances: Vec<&str> = glances.iter().map(|request| &*request.resource).collect();
    assert!((3..=5).any(|count| glances == ["deployments", "secrets"].repeat(count)), "{glances:?}");
    assert_eq!(management.iter().map(|it| &*it.resource).collect::<Vec<_>>(), ["bundles"]);
}

#[test]
fn a_check_of_a_healthy_agent_takes_two_round_trips_on_one_connection() {
    let bed = bed();
    let relay = Relay::start(&bed.downstream.user("operator"));
    bed.kubeconfig_secret("edge", json!({"value": relay.api.kubeconfig().to_string()}));
    bed.add_cluster("edge", json!({}));
    let (operator, _agents) = running(&bed, NONE, NO_REPAIRS);
    bed.wait_for("edge", "Ready");
    operator.settle();

    relay.set_round_trip(Duration::from_secs(1));
    let (connections, audit) = (relay.connections(), bed.downstream.audit());
    let edit = json!({"stringData": {"unrelated": "x"}});
    operator.shrugs_off(1, || bed.management.patch("secrets", "fleet-default/edge-kubeconfig", edit));
    let arrivals: Vec<_> = requests(&audit).iter().map(|request| request.received).collect();
    assert_eq!((arrivals.len(), relay.connections() - connections), (16, 1));
    // A request that waited for the reply to another would arrive a whole round trip after it.
    let [first, last] = [arrivals[1..].iter().min(), arrivals[1..].iter().max()].map(Option::unwrap);
    assert!(last.duration_since(*first).as_secs() < 1, "{arrivals:?}");
}

#[test]
fn a_check_in_takes_no_request() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], NO_REPAIRS);
    let credential = credential(&bed, "edge");
    let reconciles = || operator.metric("reconcile_duration_seconds_count controller=agent");

    // The first may coincide with a last look at the new pod.
    until_equal([[], []], || {
        let (audits, before) = (audits(&bed), reconciles());
        until("the operator hears a check-in", || credential.check_in("edge") && reconciles() > before);
        operator.settle();
        audits.each_ref().map(requests)
    });
}
