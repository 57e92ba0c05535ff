//! What the tests share beyond the test bed.

pub use bed::*;
pub use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_fleet-agent-operator");
pub const NEXT_IMAGE: &str = "rancher/fleet-agent:v0.16.2";

pub const TOKENS: &str = "clusterregistrationtokens";
pub const NONE: &[&str] = &[];
/// A whole check then comes about once a second.
pub const OFTEN: &str = "--repair-interval=150ms";
pub const FENCE: &str = "cattle-fleet-system/fleet-agentmanagement-lock";
pub const DENIAL: &str = "not on this cluster";

pub fn bed() -> Bed {
    Bed::new(BINARY)
}

/// An operator, and these Clusters with working agents.
pub fn running(bed: &Bed, clusters: &[impl AsRef<str>], arguments: &[&str]) -> (Operator, Kubelet) {
    let (operator, agents) = (bed.operator(arguments), bed.agents());
    clusters.iter().for_each(|cluster| drop(bed.import(cluster.as_ref(), json!({}))));
    clusters.iter().for_each(|cluster| drop(bed.wait_for(cluster.as_ref(), "Ready")));
    operator.settle();
    (operator, agents)
}

/// Like [`running`], with agents that have applied their Bundles and go on doing so.
pub fn with_deploying_agents(bed: &Bed, clusters: &[&str], arguments: &[&str]) -> (Operator, Kubelet, Delivery) {
    let (operator, agents) = (bed.operator(arguments), Kubelet::deploying(&bed.downstream));
    let delivery = Delivery::start(&bed.management);
    clusters.iter().for_each(|cluster| drop(bed.import(cluster, json!({}))));
    clusters.iter().for_each(|cluster| drop(bed.wait_for(cluster, "Ready")));
    until_equal(clusters.len(), || {
        bed.management.list("bundledeployments", "").iter().filter(|it| it.at("/status/ready") == true).count()
    });
    operator.settle();
    (operator, agents, delivery)
}

pub fn pod_spec(workload: &Value) -> &Value {
    workload.at("/spec/template/spec")
}

pub fn image(workload: &Value) -> String {
    pod_spec(workload).text("/containers/0/image").to_owned()
}

pub fn credential(bed: &Bed, namespace: &str) -> Credential {
    Credential::from_secret(&until("the agent has a credential", || {
        bed.downstream.try_get("secrets", &format!("{namespace}/fleet-agent")).ok()
    }))
}

#[track_caller]
pub fn assert_untouched(audit: &Audit) {
    assert_eq!(audit.writes(), []);
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Waits until the operator has checked the agent twice more. It needs a short `--repair-interval`.
pub fn wait_for_repair_rounds(bed: &Bed, namespace: &str) {
    let audit = bed.downstream.audit();
    let is_a_look = |request: &&Request| request.resource == "namespaces" && request.name == namespace;
    until("the agent is checked again", || audit.all().iter().filter(is_a_look).count() >= 3);
}

/// A policy outlives its object for a moment, and must not reach the next test. So dropping this waits for its end.
#[must_use]
pub struct Denial {
    api: Api,
    sample: Value,
}

impl Denial {
    fn is_in_force(&self) -> bool {
        self.api.dry_run(self.sample.clone()).is_err_and(|no| no.message.contains(DENIAL))
    }
}

impl Drop for Denial {
    fn drop(&mut self) {
        self.api.delete("validatingadmissionpolicybindings", &resource_of(self.sample.text("/kind")));
        until("the policy has ended", || !self.is_in_force());
    }
}

/// Makes a cluster refuse the writes to the sample's kind for which `condition` holds, as it must for creating
/// the sample.
pub fn deny(api: &Api, condition: &str, sample: Value) -> Denial {
    let name = resource_of(sample.text("/kind"));
    let rules =
        json!([{"apiGroups": ["*"], "apiVersions": ["*"], "resources": [name], "operations": ["CREATE", "UPDATE"]}]);
    let validation = json!({"expression": format!("!({condition})"), "message": DENIAL});
    let spec = json!({"matchConstraints": {"resourceRules": rules}, "validations": [validation]});
    api.add("ValidatingAdmissionPolicy", &name, json!({"spec": spec}));
    api.add(
        "ValidatingAdmissionPolicyBinding",
        &name,
        json!({"spec": {"policyName": name, "validationActions": ["Deny"]}}),
    );
    let denial = Denial { api: api.clone(), sample };
    until("the policy is in force", || denial.is_in_force());
    denial
}

/// Runs a command to its end. Returns its exit status, and its output followed by its errors.
pub fn outcome(command: &mut std::process::Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
pub fn succeeds(command: &mut std::process::Command) -> String {
    let (status, text) = outcome(command);
    assert_eq!(status, 0, "{text}");
    text
}

/// The path of a new file with this text.
pub fn file(content: impl ToString) -> String {
    let path = scratch_dir("file").join("file");
    std::fs::write(&path, content.to_string()).unwrap();
    path.display().to_string()
}

pub fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}

/// Removes every trace of the operator, which leaves an agent as Fleet leaves it.
pub fn disown(bed: &Bed, name: &str) {
    bed.management.delete("fleetagents", &format!("{WORKSPACE}/{name}"));
    let config = json!({"clientID": bed.cluster(name)["spec"]["clientID"], "agentTLSMode": "strict", "agentCheckinInterval": "0s", "bootstrap": {}});
    let annotations = json!({"fleet-agent-operator.io/state": null, "objectset.rio.cattle.io/applied": "H4sI"});
    let patch = json!({"metadata": {"annotations": annotations}, "data": {"config": config.to_string()}});
    bed.downstream.patch("configmaps", &format!("{name}/fleet-agent"), patch);
}

pub fn pod_uids(bed: &Bed, namespace: &str) -> Vec<String> {
    bed.pods(namespace).iter().map(|pod| pod.uid().to_owned()).collect()
}

/// The bearer token in a ClusterRegistrationToken's values.
pub fn published_token(bed: &Bed, name: &str) -> Option<String> {
    let secret = bed.management.try_get("secrets", &format!("{WORKSPACE}/{name}")).ok()?;
    Some(yaml(&secret.secret("values")).text("/token").to_owned())
}

pub fn fence_holder(bed: &Bed) -> String {
    bed.management.get("leases", FENCE).text("/spec/holderIdentity").to_owned()
}

/// What Fleet's chart installs for bootstrap.
pub fn install_fleet_with_bootstrap(bed: &Bed) {
    bed.management.add("ServiceAccount", "cattle-fleet-system/fleet-controller-bootstrap", json!({}));
    bed.management.add(
        "ClusterRoleBinding",
        "bootstrap",
        json!({
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "namespace": SYSTEM, "name": "fleet-controller-bootstrap"}],
        }),
    );
    bed.fleet_deployment("v0.16.1", json!({}), json!([{"key": "control-plane", "operator": "Exists"}]));
    bed.configure(json!({"bootstrap": {"namespace": "fleet-local", "agentNamespace": LOCAL_AGENT, "clusterLabels": {"tier": "hub"}}}));
}
