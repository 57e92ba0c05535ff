//! The agent's workload. Its pod template equals Fleet's for the same version, or adoption would roll it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::patch;
use crate::{
    agent::{
        settings::Settings,
        workload::{self, Workload},
    },
    api::Kind,
    fleet::{
        hashes,
        names::{self, OS_LABEL},
        tuning::{COPY_RESOURCES_VARIABLE, GVK_MAPPING_VARIABLE},
        version::Feature,
    },
    json::{JsonExt, or_null, without_nulls},
};

const REGISTER_CONTAINER: &str = names::AGENT_CONTAINERS[1];
const STATUS_CONTAINER: &str = names::AGENT_CONTAINERS[2];

pub fn pod_labels() -> BTreeMap<String, String> {
    [("app".to_owned(), names::AGENT.to_owned())].into()
}

/// The pod template before any patch.
pub fn template(settings: &Settings) -> Value {
    let mut metadata = json!({"labels": pod_labels()});
    if settings.version.has(Feature::NullCreationTimestamp) {
        metadata["creationTimestamp"] = Value::Null;
    }
    json!({"metadata": metadata, "spec": pod_spec(settings)})
}

pub fn workload(settings: &Settings, kind: Kind) -> Workload {
    let has = |feature| settings.version.has(feature);
    let replicas = json!(has(Feature::AgentTuning).then_some(*settings.replicas));
    let (template, additions, replicas) = match (&settings.kept_workload, &*settings.pod_template) {
        (Some(kept), _) => (kept.template().clone(), patch::additions(kept), kept.spec["replicas"].clone()),
        (None, Some(patch)) => {
            let patched = patch.apply(&template(settings));
            (patched.clone(), patch::additions_in(&patched), replicas)
        }
        (None, None) => (template(settings), Value::Null, replicas),
    };
    let has_host_network = template["spec"]["hostNetwork"] == true;
    let mut spec =
        without_nulls(json!({"replicas": replicas, "selector": {"matchLabels": pod_labels()}, "template": template}));
    if kind == Kind::StatefulSet {
        spec["serviceName"] = names::AGENT.into();
        spec["updateStrategy"] = json!({});
    } else if has_host_network && has(Feature::RecreateOnHostNetwork) {
        // Two pods on one node's network would fight over their ports.
        spec["strategy"] = json!({"type": "Recreate"});
    } else {
        spec["strategy"] = json!({});
    }
    patch::with_additions(Workload::new(kind, &settings.key(names::AGENT), spec), &additions)
}

fn pod_spec(settings: &Settings) -> Value {
    let is_split = settings.version.has(Feature::SplitContainers);
    let volumes = &[("kube", "/.kube"), ("tmp", "/tmp")][..if is_split { 1 } else { 2 }];
    let mut containers = vec![container(settings, names::AGENT, None, main_env(settings))];
    containers[0]["volumeMounts"] =
        volumes.iter().map(|(name, path)| json!({"name": name, "mountPath": path})).collect();
    let mut init_containers = Vec::new();
    if is_split {
        let status_env = vec![namespace_variable(), variable("CHECKIN_INTERVAL", *settings.checkin_interval)];
        containers.push(container(settings, STATUS_CONTAINER, Some("clusterstatus"), status_env));
        init_containers.push(container(settings, REGISTER_CONTAINER, Some("register"), vec![namespace_variable()]));
    }
    let seccomp = settings.is_hardened.then(|| json!({"type": "RuntimeDefault"}));
    let security_context =
        without_nulls(json!({"runAsNonRoot": true, "runAsUser": 1000, "runAsGroup": 1000, "seccompProfile": seccomp}));
    without_nulls(json!({
        "serviceAccountName": names::AGENT,
        "hostNetwork": or_null(*settings.host_network),
        // Whatever the affinity and tolerations say: the image does not run on Windows.
        "nodeSelector": {OS_LABEL: "linux"},
        "affinity": *settings.affinity,
        "tolerations": tolerations(settings),
        "priorityClassName": settings.priority_class.is_some().then_some(names::PRIORITY_CLASS),
        "imagePullSecrets": or_null(settings.pull_secrets.iter().map(|name| json!({"name": name})).collect::<Value>()),
        "securityContext": settings.security_context.then_some(security_context),
        "volumes": volumes.iter().map(|(name, _)| json!({"name": name, "emptyDir": {}})).collect::<Value>(),
        "initContainers": or_null(init_containers),
        "containers": containers,
    }))
}

fn tolerations(settings: &Settings) -> Vec<Value> {
    let always = [("node.cloudprovider.kubernetes.io/uninitialized", "true"), ("cattle.io/os", "linux")]
        .map(|(key, value)| json!({"key": key, "operator": "Equal", "value": value, "effect": "NoSchedule"}));
    let own = settings.tolerations.items("");
    let own =
        if settings.version.has(Feature::SortedTolerations) { hashes::sorted_tolerations(own) } else { own.to_vec() };
    always.into_iter().chain(own).collect()
}

fn container(settings: &Settings, name: &str, subcommand: Option<&str>, mut env: Vec<Value>) -> Value {
    let mut command: Vec<String> = ["fleetagent"].into_iter().chain(subcommand).map(str::to_owned).collect();
    if let Some(level) = *settings.debug {
        command.extend(["--debug".to_owned(), "--debug-level".to_owned(), level.to_string()]);
    }
    env.extend_from_slice(settings.env.items(""));
    let security_context = json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "privileged": false,
        "capabilities": {"drop": ["ALL"]},
    });
    without_nulls(json!({
        "name": name,
        "image": *settings.image,
        "imagePullPolicy": or_null(settings.pull_policy.as_str()),
        "command": command,
        "env": env,
        "resources": *settings.resources,
        "securityContext": settings.security_context.then_some(security_context),
    }))
}

fn main_env(settings: &Settings) -> Vec<Value> {
    let has = |feature| settings.version.has(feature);
    let mut env = Vec::new();
    if has(Feature::WorkerVariables) {
        env.push(variable("BUNDLEDEPLOYMENT_RECONCILER_WORKERS", &*settings.bundle_deployment_workers));
        env.push(variable("DRIFT_RECONCILER_WORKERS", &*settings.drift_workers));
    }
    env.extend([namespace_variable(), variable("AGENT_SCOPE", settings.scope())]);
    if !has(Feature::SplitContainers) {
        env.push(variable("CHECKIN_INTERVAL", *settings.checkin_interval));
    }
    if has(Feature::ElectionVariables) {
        env.push(variable("CATTLE_ELECTION_LEASE_DURATION", *settings.lease_duration));
        env.push(variable("CATTLE_ELECTION_RETRY_PERIOD", *settings.retry_period));
        env.push(variable("CATTLE_ELECTION_RENEW_DEADLINE", *settings.renew_deadline));
    }
    if has(Feature::CopyResourcesVariable) {
        env.push(variable(COPY_RESOURCES_VARIABLE, *settings.copy_resources));
    }
    let cluster_sets_mapping = workload::variables(&settings.env).any(|(name, _)| name == GVK_MAPPING_VARIABLE);
    if has(Feature::GvkMappingVariable) && !settings.gvk_mapping.is_empty() && !cluster_sets_mapping {
        env.push(variable(GVK_MAPPING_VARIABLE, &*settings.gvk_mapping));
    }
    env
}

fn variable(name: &str, value: impl ToString) -> Value {
    without_nulls(json!({"name": name, "value": or_null(value.to_string())}))
}

fn namespace_variable() -> Value {
    json!({"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}})
}
