//! Our fields of a Cluster's status. They are written for Fleet and Rancher to read, and for Fleet
//! to resume from without a re-import.

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::settings::{Settings, Source};
use crate::{
    api::cluster::Cluster,
    fleet::{config::Config, hashes, schemas, version::Feature},
    json::{self, JsonExt, or_null},
    problem::Problem,
};

/// The state of Fleet's three steps.
#[derive(Clone, Copy, Default)]
pub struct Progress<'a> {
    /// The cluster namespace, once it exists.
    pub namespace: Option<&'a str>,
    /// Why the cluster namespace cannot be made.
    pub processed: Option<&'a Problem>,
    /// Why the agent cannot be deployed.
    pub imported: Option<&'a Problem>,
    /// Why the Bundle cannot be written.
    pub reconciled: Option<&'a Problem>,
    /// What an imported agent has, once it has everything.
    pub deployed: Option<(&'a Settings, &'a Config)>,
    /// The local Cluster is to have no agent.
    pub has_no_agent: bool,
}

/// The merge patch that brings the status up to date, if it is not.
pub fn patch(cluster: &Cluster, progress: Progress, now: Timestamp) -> Option<Value> {
    let current = cluster.status();
    let mut fields = Map::new();
    if let Some(namespace) = progress.namespace {
        fields.insert("namespace".into(), namespace.into());
    }
    if progress.has_no_agent {
        let agent = Some(current["agent"].clone())
            .filter(|agent| agent.text("/namespace").is_empty() && cluster.check_in.is_none());
        let cleared = json!({"agent": agent, "agentDeployedGeneration": null, "agentConfigChanged": null});
        fields.extend(into_fields(cleared));
    } else if let Some(spec) = cluster.spec().ok().filter(|_| !cluster.is_skipped()) {
        let hashes = into_fields(spec_hashes(&spec, &current));
        // Should Fleet resume now, this flag makes it finish the change.
        if cluster.kubeconfig_secret.is_some() && hashes.iter().any(|(name, hash)| differs(&current[name], hash)) {
            fields.insert("agentConfigChanged".into(), true.into());
        }
        fields.extend(hashes);
        fields
            .extend(progress.deployed.into_iter().flat_map(|(settings, config)| deployed(settings, config, &current)));
    }
    fields.retain(|name, value| differs(&current[name], value));

    let steps =
        [("Processed", progress.processed), ("Imported", progress.imported), ("Reconciled", progress.reconciled)];
    let mut conditions = current.items("/conditions").to_vec();
    for (name, problem) in steps {
        set_condition(&mut conditions, name, problem, now);
    }
    if conditions != current.items("/conditions") {
        fields.insert("conditions".into(), conditions.into());
    }
    (!fields.is_empty()).then(|| cluster.guarded(json!({"status": fields})))
}

fn into_fields(object: Value) -> Map<String, Value> {
    if let Value::Object(fields) = object { fields } else { Map::new() }
}

fn differs(current: &Value, wanted: &Value) -> bool {
    current != wanted && !(json::is_empty(current) && json::is_empty(wanted))
}

fn spec_hashes(spec: &Value, current: &Value) -> Value {
    let hash = |field: &str, of| hashes::spec_field(&spec[field], of);
    // Fleet sometimes stores the hash of the sorted list, and would only flip it back.
    let sorted =
        hashes::spec_field(&hashes::sorted_tolerations(spec.items("/agentTolerations")).into(), &schemas::TOLERATIONS);
    let stored_sorted = sorted.filter(|hash| hash == current.text("/agentTolerationsHash"));
    json!({
        "agentEnvVarsHash": hash("agentEnvVars", &schemas::ENV),
        "agentTolerationsHash": stored_sorted.or_else(|| hash("agentTolerations", &schemas::TOLERATIONS)),
        "agentAffinityHash": hash("agentAffinity", &schemas::AFFINITY),
        "agentResourcesHash": hash("agentResources", &schemas::RESOURCES),
        "agentSchedulingCustomizationHash": hash("agentSchedulingCustomization", &schemas::SCHEDULING),
        "agentPrivateRepoURL": spec["privateRepoURL"],
        "agentHostNetwork": or_null(spec["hostNetwork"].clone()),
    })
}

fn deployed(settings: &Settings, config: &Config, current: &Value) -> Map<String, Value> {
    let mut fields = into_fields(json!({
        "agentConfigChanged": null,
        "agentDeployedGeneration": *settings.redeploy_generation,
        "agentMigrated": true,
        "agentNamespaceMigrated": true,
        "cattleNamespaceMigrated": true,
        "agentTLSMode": settings.tls_mode.to_string(),
    }));
    if settings.url.source != Source::Deployed || current["apiServerURL"].is_null() {
        let ca =
            if settings.ca.is_empty() { config.api_server_ca.as_ref().map(|_| "") } else { Some(settings.ca.as_str()) };
        fields.insert("apiServerURL".into(), settings.url.as_str().into());
        fields.insert("apiServerCAHash".into(), hashes::api_server_ca(ca.map(str::as_bytes)).into());
    }
    if settings.version.has(Feature::GarbageCollectionStatus) {
        fields.insert("garbageCollectionInterval".into(), settings.garbage_collection_interval.to_string().into());
    }
    if current.text("/agent/namespace") != *settings.namespace {
        fields.insert("agent".into(), json!({"namespace": *settings.namespace, "lastSeen": null}));
    }
    fields
}

/// Conditions in Fleet's style. Those of its other controllers keep their place.
fn set_condition(conditions: &mut Vec<Value>, name: &str, problem: Option<&Problem>, now: Timestamp) {
    let wanted = json::without_nulls(json!({
        "type": name,
        "status": if problem.is_some() { "False" } else { "True" },
        "reason": problem.map(|_| "Error"),
        "message": problem.map(|problem| &problem.message),
        "lastUpdateTime": json::timestamp(now),
    }));
    match conditions.iter_mut().find(|condition| condition["type"] == name) {
        Some(current) if ["/status", "/message"].iter().all(|field| current.text(field) == wanted.text(field)) => {}
        Some(current) => *current = wanted,
        None => conditions.push(wanted),
    }
}
