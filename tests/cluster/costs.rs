//! What the common cases cost the API servers. docs/performance.md depends on these counts.

use crate::support::*;

/// Keeps the repair loop out of the counts.
const NO_REPAIRS: &[&str] = &["--repair-interval=8760h"];

/// The operator's requests, without those that keep its Leases and its watches.
fn requests(audit: &Audit) -> Vec<Request> {
    let is_upkeep = |request: &Request| request.resource == "leases" || request.verb == "watch";
    audit.by("operator").into_iter().filter(|request| !is_upkeep(request)).collect()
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

    let [management, downstream] = audits.each_ref().map(requests);
    assert!(management.len() <= 30 && downstream.len() <= 14, "{management:#?} {downstream:#?}");
}

#[test]
fn a_restart_takes_three_reads_for_each_new_cluster_and_none_downstream() {
    let bed = bed();
    let clusters = names("edge", 4);
    let (mut operator, _agents) = running(&bed, &clusters, NO_REPAIRS);
    assert!(operator.terminate().success());

    let audits = audits(&bed);
    let operator = bed.operator(NO_REPAIRS);
    until_equal(clusters.len() as f64, || operator.metric("agents state=Ready"));
    operator.settle();

    let [management, downstream] = audits.each_ref().map(requests);
    let reads: Vec<&Request> = management.iter().filter(|request| request.verb == "get").collect();
    // The kubeconfig, two Secrets of the import token while that lives, and the ClusterRoles that all agents share.
    assert!(reads.len() <= 3 * clusters.len() + 2, "{reads:#?}");
    assert_untouched(&audits[0]);
    assert_eq!(downstream, []);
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
