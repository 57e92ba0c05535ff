//! Fleet is kept out only while the operator can do its job.

use crate::support::*;

const UNKNOWN_IMAGE: &str = "rancher/fleet-agent:v0.17.0";
const TAKEOVER: &str = "--takeover";

fn fleet_takes_the_fence(bed: &Bed) {
    let spec = json!({"holderIdentity": "fleet-controller-7d9", "leaseDurationSeconds": 2});
    bed.management.apply(
        json!({"kind": "Lease", "metadata": {"namespace": SYSTEM, "name": "fleet-agentmanagement-lock"}, "spec": spec}),
    );
}

/// Waits until the operator has considered the fence a few more times.
fn wait_for_elections(bed: &Bed) {
    let audit = bed.management.audit();
    until("it looks again", || audit.all().iter().filter(|it| it.name == "fleet-agentmanagement-lock").count() >= 3);
}

#[test]
fn without_its_crds_it_leaves_the_lease_to_fleet_and_says_what_is_missing() {
    let bed = Bed::dedicated(BINARY, None);
    let name = "agentpolicies.fleet-agent-operator.io";
    let mut crd = bed.management.get("customresourcedefinitions", name);
    crd["metadata"] = json!({"name": name});
    let remove = || {
        bed.management.delete("customresourcedefinitions", name);
        until("it is gone", || !bed.management.has("customresourcedefinitions", name));
    };
    remove();
    fleet_takes_the_fence(&bed);
    bed.import("edge", json!({}));
    let operator = Operator::start(bed.run_command(&[TAKEOVER]));
    until("it says what is missing", || operator.http.text("/readyz").is_err_and(|no| no.message.contains(name)));
    wait_for_elections(&bed);
    assert_eq!((fence_holder(&bed).as_str(), operator.metric("leader")), ("fleet-controller-7d9", 0.0));

    bed.management.install(&[crd]);
    bed.wait_for("edge", "Registering");
    remove();
    until_equal((String::new(), 0.0), || (fence_holder(&bed), operator.metric("leader")));
}

#[test]
fn a_right_that_is_missing_is_named_and_the_lease_is_not_taken() {
    let bed = bed();
    let proxy = Proxy::start(&bed.management.user("operator"), "");
    proxy.rule(|call| if call.path.contains("/rolebindings") { Fault::Refuse(403) } else { Fault::None });
    let mut command = bed.run_command(&[TAKEOVER]);
    command.env("KUBECONFIG", bed.management.kubeconfig_file(&proxy.api()));
    let operator = Operator::start(command);
    until("it is named", || operator.http.text("/readyz").is_err_and(|no| no.message.contains("rolebindings")));
    let refusal = json!({"kind": "SelfSubjectAccessReview", "status": {"allowed": false}}).to_string();
    proxy.rule(
        move |call| {
            if call.body.contains(r#""verb":"create""#) { Fault::Reply(201, refusal.clone()) } else { Fault::None }
        },
    );
    until("so is a right to write", || {
        operator.http.text("/readyz").is_err_and(|no| no.message.contains("create secrets"))
    });
    assert_eq!((fence_holder(&bed).as_str(), operator.metric("leader")), ("", 0.0));
}

#[test]
fn under_an_unknown_fleet_running_agents_are_held_and_others_get_the_last_known_image() {
    let bed = bed();
    let (operator, agents) = running(&bed, &["held", "lost", "forced"], &[]);
    drop(operator);
    bed.configure(json!({"agentImage": UNKNOWN_IMAGE, "agentWorkers": {"drift": "7"}}));
    bed.fleet_deployment("v0.17.0", json!({}), Value::Null);
    let (downstream, operator) = (bed.downstream.audit(), bed.operator(&[OFTEN, TAKEOVER]));
    bed.import("new", json!({"privateRepoURL": "private.example"}));
    bed.downstream.delete("deployments", "lost/fleet-agent");
    bed.edit("forced", json!({"redeployAgentGeneration": 1}));
    until_equal([1, 2, 2], || ["new", "lost", "forced"].map(|name| agents.starts(name)));
    until_equal(1, || bed.cluster("forced")["status"]["agentDeployedGeneration"].clone());
    assert_eq!(image(&bed.deployment("new")), format!("private.example/{IMAGE}"));
    for name in ["held", "lost", "forced"] {
        assert_eq!([bed.deployment(name), bed.bundled_workload(name)].map(|it| image(&it)), [IMAGE; 2]);
        assert_eq!(bed.cluster(name).condition("Imported")["status"], "True");
    }
    until_equal(4.0, || operator.metric("troubled_agents state=UnsupportedVersion"));
    assert!(credential(&bed, "new").works() && downstream.writes_to("held").is_empty());

    // Without the record on the Lease, as after an upgrade of the operator, the reports tell the image.
    drop(operator);
    bed.management.delete("leases", FENCE);
    let _operator = bed.operator(&[TAKEOVER]);
    bed.import("later", json!({}));
    until_equal(IMAGE, || image(&bed.deployment("later")));
}

#[test]
fn the_last_known_image_outlives_a_restart_even_with_no_cluster() {
    let bed = bed();
    bed.operator(&[]).settle();
    bed.configure(json!({"agentImage": UNKNOWN_IMAGE}));
    let _operator = bed.operator(&[]);
    bed.import("edge", json!({}));
    until_equal(IMAGE, || image(&bed.deployment("edge")));
}

#[test]
fn with_no_known_image_fleet_gets_its_lease() {
    let bed = bed();
    bed.configure(json!({"agentImage": UNKNOWN_IMAGE}));
    bed.management.add(
        "Lease",
        FENCE,
        json!({"spec": {"holderIdentity": "fleet-agent-operator", "leaseDurationSeconds": 1800}}),
    );
    let operator = Operator::start(bed.run_command(&[TAKEOVER]));
    until_equal((String::new(), 1.0), || (fence_holder(&bed), operator.metric("handed_back")));
    assert_contains(&operator.log(), &["no earlier agent image is known", "v0.17.0"]);
}

#[test]
fn an_unknown_fleet_that_has_managed_the_agents_keeps_them_across_its_restart() {
    let bed = bed();
    drop(running(&bed, &["edge"], &[]));
    bed.configure(json!({"agentImage": UNKNOWN_IMAGE}));
    fleet_takes_the_fence(&bed);
    bed.management.delete("leases", "cattle-fleet-system/fleet-agent-operator");
    let operator = Operator::start(bed.run_command(&[TAKEOVER]));
    operator.wait_for_log("Fleet already manages the agents");
    bed.management.patch("leases", FENCE, json!({"spec": {"holderIdentity": ""}}));
    operator.wait_for_log("no earlier agent image is known");
    assert_eq!(fence_holder(&bed), "");
}

#[test]
fn an_unknown_fleet_whose_config_cannot_be_read_gets_its_lease() {
    let bed = bed();
    let operator = bed.operator(&[]);
    bed.fleet_deployment("v0.17.0", json!({}), Value::Null);
    bed.configure(json!({"agentImage": {"repository": "rancher/fleet-agent", "tag": "v0.17.0"}}));
    until_equal((String::new(), 1.0), || (fence_holder(&bed), operator.metric("handed_back")));
}

#[test]
fn with_hand_back_fleet_gets_its_lease_until_the_version_is_known_again() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
    let (operator, _agents) = running(&bed, &["edge"], &[TAKEOVER, "--on-unknown-version=hand-back"]);
    let downstream = bed.downstream.audit();
    bed.configure(json!({"agentImage": UNKNOWN_IMAGE}));
    until_equal((String::new(), 1.0), || (fence_holder(&bed), operator.metric("handed_back")));
    assert!(bed.cluster("edge").at("/metadata/finalizers").is_null() && operator.http.text("/readyz").is_ok());
    fleet_takes_the_fence(&bed);
    wait_for_elections(&bed);
    assert_eq!((fence_holder(&bed).as_str(), operator.metric("leader")), ("fleet-controller-7d9", 0.0));

    bed.configure(json!({"agentImage": IMAGE}));
    until_equal([1.0, 0.0], || ["agents state=Ready", "handed_back"].map(|name| operator.metric(name)));
    assert_untouched(&downstream);
}
