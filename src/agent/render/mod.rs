//! Builds the agent's objects from its settings, for the downstream cluster and the Bundle alike.

mod workload;

use std::collections::BTreeMap;

use serde_json::{Value, json};

pub use self::workload::{CONTAINER_NAMES, OS_LABEL, VOLUME_NAMES, workload};
use super::settings::Settings;
use crate::{
    api::{Key, Kind},
    fleet::{duration::GoDuration, goyaml, names, version::Feature},
    json::{self, JsonExt, or_null, without_nulls},
};

/// Holds the old credential from a re-registration until the agent is back.
pub const PREVIOUS_CREDENTIAL: &str = "fleet-agent-previous";
/// Holds the local agent's workload while it is made anew.
pub const WORKLOAD_COPY: &str = "fleet-agent-workload";
/// No pull Secret may have one of these names.
pub const OWN_SECRETS: [&str; 4] = [names::AGENT, names::BOOTSTRAP_SECRET, PREVIOUS_CREDENTIAL, WORKLOAD_COPY];

/// The entries of an import token's `values`, with which an agent asks for its credential.
pub type TokenValues = BTreeMap<String, String>;

fn pod_labels() -> Value {
    json!({"app": names::AGENT})
}

/// The objects that the agent also applies to itself, in the order of Fleet's Bundle.
pub fn bundled(settings: &Settings, workload_kind: Kind) -> Vec<Value> {
    let role = names::agent_role(&settings.namespace);
    let mut objects = vec![
        Kind::ClusterRole.object(
            &Key::global(&role),
            json!({"rules": [
                {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]},
                {"nonResourceURLs": ["*"], "verbs": ["*"]},
            ]}),
        ),
        Kind::ClusterRoleBinding.object(
            &Key::global(&names::agent_role_binding(&settings.namespace)),
            json!({
                "roleRef": {"apiGroup": Kind::ClusterRole.group(), "kind": "ClusterRole", "name": role},
                "subjects": [{"kind": "ServiceAccount", "name": names::AGENT, "namespace": *settings.namespace}],
            }),
        ),
        Kind::ServiceAccount.object(&settings.key(names::AGENT), json!({})),
        Kind::ServiceAccount.object(&settings.key("default"), json!({"automountServiceAccountToken": false})),
    ];
    if workload_kind == Kind::StatefulSet {
        let spec = json!({"type": "ClusterIP", "clusterIP": "None", "selector": pod_labels()});
        objects.push(Kind::Service.object(&settings.key(names::AGENT), json!({"spec": spec})));
    }
    objects.push(workload(settings, workload_kind));
    objects.push(Kind::NetworkPolicy.object(
        &settings.key(names::NETWORK_POLICY),
        json!({"spec": {"podSelector": {}, "ingress": [{}], "egress": [{}], "policyTypes": ["Ingress", "Egress"]}}),
    ));
    objects
}

/// Up to v0.11 Fleet makes the agent a StatefulSet, which never replaces a pod that is not ready. We make
/// one only where Fleet's chart has, or where Rancher's dashboard and Harvester look for one.
pub fn first_workload_kind(settings: &Settings) -> Kind {
    let is_expected = !settings.is_imported || settings.is_ranchers;
    if is_expected && settings.version.has(Feature::SplitContainers) { Kind::StatefulSet } else { Kind::Deployment }
}

/// What a first installation creates, but for Secrets.
pub fn manifests(settings: &Settings) -> Vec<Value> {
    let bundled = bundled(settings, first_workload_kind(settings));
    let own =
        [Some(namespace(settings)), Some(config_map(settings)), priority_class(settings), disruption_budget(settings)];
    own.into_iter().flatten().filter(|_| settings.is_imported).chain(bundled).collect()
}

pub fn namespace(settings: &Settings) -> Value {
    Kind::Namespace.object(&Key::global(&settings.namespace), json!({}))
}

pub fn config_map(settings: &Settings) -> Value {
    let interval = Some(*settings.garbage_collection_interval).filter(|interval| *interval != GoDuration::ZERO);
    let config = without_nulls(json!({
        // Even when empty: some agents write into this map, and crash for good if it is missing.
        "labels": settings.labels,
        "clientID": or_null(settings.client_id.as_str()),
        "agentTLSMode": settings.tls_mode.to_string(),
        "garbageCollectionInterval": interval.map(|interval| interval.to_string()),
    }));
    Kind::ConfigMap.object(&settings.key(names::AGENT), json!({"data": {"config": goyaml::flow(&config)}}))
}

pub fn bootstrap_secret(settings: &Settings, token: &TokenValues) -> Value {
    let endpoint = [("apiServerURL", settings.url.as_str()), ("apiServerCA", settings.ca.as_str())];
    let entries = token.iter().map(|(key, value)| (key.as_str(), value.as_str())).chain(endpoint);
    let fields = json!({"type": "Opaque", "data": json::secret_data(entries)});
    Kind::Secret.object(&settings.key(names::BOOTSTRAP_SECRET), fields)
}

/// A copy of a Secret under a name in the agent's namespace.
pub fn secret_copy(settings: &Settings, name: &str, original: &Value) -> Value {
    let secret_type = Some(original.text("/type")).filter(|given| !given.is_empty()).unwrap_or("Opaque");
    Kind::Secret.object(&settings.key(name), json!({"type": secret_type, "data": original["data"]}))
}

pub fn priority_class(settings: &Settings) -> Option<Value> {
    let class = Some(&*settings.priority_class).filter(|class| !class.is_null())?;
    let fields = json!({
        "value": class["value"].as_i64().unwrap_or_default(),
        "preemptionPolicy": or_null(class["preemptionPolicy"].clone()),
        "description": "Priority class for Fleet Agent",
    });
    Some(Kind::PriorityClass.object(&Key::global(names::PRIORITY_CLASS), fields))
}

pub fn disruption_budget(settings: &Settings) -> Option<Value> {
    let mut spec = Some(settings.disruption_budget.value.clone()).filter(|budget| !budget.is_null())?;
    json::set(&mut spec, "/selector/matchLabels", pod_labels());
    Some(Kind::PodDisruptionBudget.object(&settings.key(names::DISRUPTION_BUDGET), json!({"spec": spec})))
}
