//! Our fields of a Cluster's status. They are written for Fleet and Rancher to read, and for Fleet
//! to resume from without a re-import.

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{
    endpoint::normalised_url,
    settings::{Settings, Source},
};
use crate::{
    api::cluster::Cluster,
    fleet::{config::Config, hashes, schemas, version::Feature},
    json::{self, JsonExt, or_null},
    problem::{Cause, Problem},
};

/// Fields that only an import changes, and that the CRD of every Fleet keeps.
const IMPORT_FIELDS: [&str; 5] =
    ["agentDeployedGeneration", "agentConfigChanged", "apiServerURL", "apiServerCAHash", "agent"];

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
    /// The `redeployAgentGeneration` for which it has been redeployed, even if another change waits.
    pub served_generation: Option<i64>,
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
        // Only a whole import writes the first, because Fleet and we take it as the sign of one.
        if let Some(served) = progress.served_generation.filter(|_| !current["agentDeployedGeneration"].is_null()) {
            fields.insert("agentDeployedGeneration".into(), served.into());
        }
        fields
            .extend(progress.deployed.into_iter().flat_map(|(settings, config)| deployed(settings, config, &current)));
    }
    fields.retain(|name, value| differs(&current[name], value));

    let steps =
        [("Processed", progress.processed), ("Imported", progress.imported), ("Reconciled", progress.reconciled)];
    let mut conditions = current.items("/conditions").to_vec();
    // Harvester's upgrade waits for the time on Imported, which Fleet moves with each import.
    let import_fields = if progress.deployed.is_some() { &IMPORT_FIELDS[..] } else { &["agentDeployedGeneration"] };
    let has_imported = import_fields.iter().any(|name| fields.contains_key(*name));
    for (name, problem) in steps {
        set_condition(&mut conditions, name, problem, has_imported && name == "Imported", now);
    }
    if conditions != current.items("/conditions") {
        fields.insert("conditions".into(), conditions.into());
    }
    (!fields.is_empty()).then(|| cluster.guarded(json!({"status": fields})))
}

/// Whether the status says that the agent has what the spec asks for, and this URL unless it is empty.
pub fn is_recorded_as_imported(cluster: &Cluster, url: &str) -> bool {
    let (current, Ok(spec)) = (cluster.status(), cluster.spec()) else { return false };
    current["agentDeployedGeneration"] == spec["redeployAgentGeneration"].as_i64().unwrap_or_default()
        && current["agentConfigChanged"] != true
        && (url.is_empty() || normalised_url(url) == normalised_url(current.text("/apiServerURL")))
        && !into_fields(spec_hashes(&spec, &current)).iter().any(|(name, hash)| differs(&current[name], hash))
}

/// Whether a problem turns Imported False, which Rancher shows as an error. Fleet does not contact a
/// cluster whose agent has its settings, so it never fails over merely being unable to.
pub fn fails_the_import(problem: &Problem, has_its_settings: bool) -> bool {
    !(has_its_settings && matches!(problem.cause, Cause::Unreachable | Cause::Unauthorized | Cause::SecretMissing))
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
fn set_condition(conditions: &mut Vec<Value>, name: &str, problem: Option<&Problem>, is_news: bool, now: Timestamp) {
    let wanted = json::without_nulls(json!({
        "type": name,
        "status": if problem.is_some() { "False" } else { "True" },
        "reason": problem.map(|_| "Error"),
        "message": problem.map(|problem| &problem.message),
        "lastUpdateTime": json::timestamp(now),
    }));
    match conditions.iter_mut().find(|condition| condition["type"] == name) {
        Some(current) if !is_news && ["/status", "/message"].iter().all(|at| current.text(at) == wanted.text(at)) => {}
        Some(current) => *current = wanted,
        None => conditions.push(wanted),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{agent::tests::simulation::Input, api::RawObject};

    fn cluster(spec: &Value, status: &Value) -> Cluster {
        Cluster::from_raw(
            &RawObject::from_value(&json!({"metadata": {}, "spec": spec, "status": status})).unwrap(),
            None,
        )
    }

    /// Brings the status up to date for an agent that has everything. Returns whether that took a patch.
    fn report(input: &Input, status: &mut Value, second: i64) -> bool {
        let (settings, config) = (input.resolve(None).unwrap(), Config::default());
        let progress = Progress { deployed: Some((&settings, &config)), ..Progress::default() };
        let patch = patch(&cluster(&input.spec, status), progress, Timestamp::from_second(second).unwrap());
        patch.inspect(|patch| json::merge(status, &patch["status"])).is_some()
    }

    #[test]
    fn the_time_on_imported_moves_with_a_served_generation_and_not_otherwise() {
        let (mut input, mut status) = (Input::default(), json!({}));
        assert!(report(&input, &mut status, 1) && !report(&input, &mut status, 2));
        input.spec["redeployAgentGeneration"] = 1.into();
        report(&input, &mut status, 3);
        let times = status.items("/conditions").iter().map(|it| it.time("/lastUpdateTime").unwrap().as_second());
        assert_eq!(times.collect::<Vec<_>>(), [1, 3, 1]);
    }

    #[test]
    fn being_out_of_reach_fails_an_import_only_while_a_change_waits() {
        let (input, mut status) = (Input::default(), json!({}));
        report(&input, &mut status, 1);
        let is_imported = |change: Value, url| {
            let mut spec = input.spec.clone();
            json::merge(&mut spec, &change);
            is_recorded_as_imported(&cluster(&spec, &status), url)
        };
        assert!(is_imported(json!({}), "https://localhost:1/") && is_imported(json!({}), ""));
        assert!(!is_imported(json!({}), "https://localhost:2") && !is_imported(json!({"hostNetwork": true}), ""));
        assert!(!is_imported(json!({"redeployAgentGeneration": 1}), ""));

        let fails = |cause, has_its_settings| fails_the_import(&Problem::new(cause, "a", "b", "c"), has_its_settings);
        assert!(!fails(Cause::Unreachable, true) && fails(Cause::Unreachable, false));
        assert!(fails(Cause::SecretNotAllowed, true) && fails(Cause::Conflict, true));
    }
}
