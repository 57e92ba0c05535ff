//! The agent's workload. Its pod template equals Fleet's for the same version, or adoption would roll it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    agent::{
        field::{Field, Part},
        settings::Settings,
        workload::{self, Workload},
    },
    api::Kind,
    fleet::{
        hashes, names,
        tuning::{COPY_RESOURCES_VARIABLE, GVK_MAPPING_VARIABLE},
        version::Feature,
    },
    json::{JsonExt, or_null, without_nulls},
};

pub const OS_LABEL: &str = "kubernetes.io/os";
const REGISTER_CONTAINER: &str = "fleet-agent-register";
const STATUS_CONTAINER: &str = "fleet-agent-clusterstatus";
/// Any other container or volume was injected by someone else, and is left alone.
pub const CONTAINER_NAMES: [&str; 3] = [names::AGENT, REGISTER_CONTAINER, STATUS_CONTAINER];
pub const VOLUME_NAMES: [&str; 2] = ["kube", "tmp"];

/// Where a field shows in the pod template.
#[derive(Clone, Copy)]
pub enum Place {
    /// A key of the pod's spec.
    Pod(&'static str),
    /// A key of each container of ours.
    Container(&'static str),
    /// A variable of ours. Any other belongs to [`Field::Env`].
    Variable(&'static str),
}

/// What is listed here is compared and repaired, and must be rendered below.
pub fn places() -> impl Iterator<Item = (Field, Place)> {
    use {Field::*, Place::*};
    let of = |field| -> &[Place] {
        match field {
            HostNetwork => &[Pod("hostNetwork")],
            Affinity => &[Pod("affinity")],
            Tolerations => &[Pod("tolerations")],
            PriorityClass => &[Pod("priorityClassName")],
            ImagePullSecrets => &[Pod("imagePullSecrets")],
            SecurityContext => &[Pod("securityContext"), Container("securityContext")],
            Image => &[Container("image")],
            ImagePullPolicy => &[Container("imagePullPolicy")],
            Debug => &[Container("command")],
            Resources => &[Container("resources")],
            Namespace => &[Variable("AGENT_SCOPE")],
            CheckinInterval => &[Variable("CHECKIN_INTERVAL")],
            BundleDeploymentWorkers => &[Variable("BUNDLEDEPLOYMENT_RECONCILER_WORKERS")],
            DriftWorkers => &[Variable("DRIFT_RECONCILER_WORKERS")],
            LeaseDuration => &[Variable("CATTLE_ELECTION_LEASE_DURATION")],
            RetryPeriod => &[Variable("CATTLE_ELECTION_RETRY_PERIOD")],
            RenewDeadline => &[Variable("CATTLE_ELECTION_RENEW_DEADLINE")],
            GvkErrorMapping => &[Variable(GVK_MAPPING_VARIABLE)],
            CopyResourcesDownstream => &[Variable(COPY_RESOURCES_VARIABLE)],
            Part(self::Part::ServiceAccount) => &[Pod("serviceAccountName")],
            Part(self::Part::NodeSelector) => &[Pod("nodeSelector")],
            Part(self::Part::Volumes) => &[Pod("volumes"), Container("volumeMounts")],
            Part(self::Part::Containers) => &[Container("name")],
            // These show through other fields, or outside the pod template.
            FleetVersion | Hardened | Env | Replicas | PodDisruptionBudget | Part(_) => &[],
            ApiServerUrl | ApiServerCa | AgentTlsMode | ClientId => &[],
            RedeployAgentGeneration | GarbageCollectionInterval => &[],
        }
    };
    Field::all().flat_map(move |field| of(field).iter().map(move |place| (field, *place)))
}

pub fn pod_labels() -> BTreeMap<String, String> {
    [("app".to_owned(), names::AGENT.to_owned())].into()
}

pub fn workload(settings: &Settings, kind: Kind) -> Workload {
    let has = |feature| settings.version.has(feature);
    let mut metadata = json!({"labels": pod_labels()});
    if has(Feature::NullCreationTimestamp) {
        metadata["creationTimestamp"] = Value::Null;
    }
    let mut spec = without_nulls(json!({
        "replicas": has(Feature::AgentTuning).then_some(*settings.replicas),
        "selector": {"matchLabels": pod_labels()},
        "template": {"metadata": metadata, "spec": pod_spec(settings)},
    }));
    if kind == Kind::StatefulSet {
        spec["serviceName"] = names::AGENT.into();
        spec["updateStrategy"] = json!({});
    } else if *settings.host_network && has(Feature::RecreateOnHostNetwork) {
        // Two pods on one node's network would fight over their ports.
        spec["strategy"] = json!({"type": "Recreate"});
    } else {
        spec["strategy"] = json!({});
    }
    Workload::new(kind, &settings.key(names::AGENT), spec)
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
