//! What the tests share beyond the test bed.

pub use bed::*;
pub use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_fleet-agent-operator");
pub const NEXT_IMAGE: &str = "rancher/fleet-agent:v0.16.2";

pub const TOKENS: &str = "clusterregistrationtokens";
pub const NONE: &[&str] = &[];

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

/// Waits until the operator has looked at the agent twice more. It needs a short `--repair-interval`.
pub fn wait_for_repair_rounds(bed: &Bed, namespace: &str) {
    let audit = bed.downstream.audit();
    let is_a_look = |request: &&Request| request.resource == "namespaces" && request.name == namespace;
    until("the agent is checked again", || audit.all().iter().filter(is_a_look).count() >= 3);
}

/// Makes the downstream cluster refuse Deployments in the namespace for which `rule` does not hold.
pub fn restrict_deployments(bed: &Bed, namespace: &str, rule: &str, refused_patch: Value) {
    let rules = json!([{"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["deployments"], "operations": ["CREATE", "UPDATE"]}]);
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
    bed.downstream.add(
        "ValidatingAdmissionPolicy",
        namespace,
        json!({"spec": {
            "matchConstraints": {"resourceRules": rules, "namespaceSelector": selector},
            "validations": [{"expression": rule, "message": "not on this cluster"}],
        }}),
    );
    bed.downstream.add(
        "ValidatingAdmissionPolicyBinding",
        namespace,
        json!({"spec": {"policyName": namespace, "validationActions": ["Deny"]}}),
    );
    let probe = format!("{namespace}/fleet-agent?dryRun=All");
    until("the policy is in force", || bed.downstream.try_patch("deployments", &probe, refused_patch.clone()).is_err());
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
