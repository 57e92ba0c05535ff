//! Our fields of a Cluster's status. They are written for Fleet and Rancher to read, and for Fleet
//! to resume from without a re-import.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    endpoint::normalised_url,
    settings::{Settings, Source},
};
use crate::{
    api::{
        Cluster,
        cluster::{AgentStatus, ClusterSpec, ClusterStatus, FleetCondition},
    },
    fleet::{config::Config, gojson, hashes, schemas, version::Feature},
    json::{self, JsonExt},
    problem::{Cause, Problem},
    time,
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
    /// The `redeployAgentGeneration` for which it has been redeployed, even if another change waits.
    pub served_generation: Option<i64>,
    /// The local Cluster is to have no agent.
    pub has_no_agent: bool,
}

impl<'a> Progress<'a> {
    /// Puts a problem on the condition where Fleet's users look for it.
    pub fn failed(cluster: &Cluster, problem: &'a Problem, has_its_settings: bool) -> Self {
        let imported = (cluster.is_imported() && fails_the_import(problem, has_its_settings)).then_some(problem);
        Self { imported, reconciled: (!cluster.is_imported()).then_some(problem), ..Self::default() }
    }
}

/// The merge patch that brings the status up to date, if it is not.
pub fn patch(cluster: &Cluster, progress: Progress, now: Timestamp) -> Option<Value> {
    json::merge_patch(&cluster.status().to_json(), &wanted(cluster, progress, now).to_json())
}

pub fn wanted(cluster: &Cluster, progress: Progress, now: Timestamp) -> ClusterStatus {
    let (old, mut new) = (cluster.status(), cluster.status());
    new.namespace = progress.namespace.unwrap_or(&old.namespace).to_owned();
    if progress.has_no_agent {
        (new.agent, new.agent_deployed_generation, new.agent_config_changed) = Default::default();
    } else if let Some(spec) = cluster.spec().ok().filter(|_| !cluster.is_skipped()) {
        // Should Fleet resume now, this flag makes it finish the change.
        new.agent_config_changed |= record_spec(&mut new, spec) && cluster.is_imported();
        // Fleet and we take a generation in the status as the sign of an import, so only a whole import adds one.
        new.agent_deployed_generation =
            old.agent_deployed_generation.map(|it| progress.served_generation.unwrap_or(it));
        progress.deployed.inspect(|(settings, config)| record_import(&mut new, settings, config));
    }
    // Harvester's upgrade waits for the time on Imported, which Fleet moves with each import. Only an import changes
    // these fields, and the CRD of every Fleet keeps them.
    let import = |it: &ClusterStatus| {
        (it.agent_config_changed, it.api_server_url.clone(), it.api_server_ca_hash.clone(), it.agent.clone())
    };
    let has_imported = new.agent_deployed_generation != old.agent_deployed_generation
        || (progress.deployed.is_some() && import(&new) != import(&old));
    for (name, problem) in
        [("Processed", progress.processed), ("Imported", progress.imported), ("Reconciled", progress.reconciled)]
    {
        set_condition(&mut new.conditions, name, problem, has_imported && name == "Imported", now);
    }
    new
}

/// Whether the status says that the agent has what the spec asks for, and this URL unless it is empty.
pub fn is_recorded_as_imported(cluster: &Cluster, url: &str) -> bool {
    let (mut status, Ok(spec)) = (cluster.status(), cluster.spec()) else { return false };
    status.agent_deployed_generation == Some(spec.redeploy_agent_generation.unwrap_or_default())
        && !status.agent_config_changed
        && (url.is_empty() || normalised_url(url) == normalised_url(&status.api_server_url))
        && !record_spec(&mut status, spec)
}

/// Whether the status says that the agent has the priority class and budget that the spec asks for.
pub fn records_its_scheduling(cluster: &Cluster) -> bool {
    let (old, mut new, Ok(spec)) = (cluster.status(), cluster.status(), cluster.spec()) else { return false };
    record_spec(&mut new, spec);
    old.agent_deployed_generation.is_some()
        && !old.agent_config_changed
        && old.agent_scheduling_customization_hash == new.agent_scheduling_customization_hash
}

/// Whether a problem turns Imported False, which Rancher shows as an error. Fleet does not contact a
/// cluster whose agent has its settings, so it never fails over merely being unable to.
pub fn fails_the_import(problem: &Problem, has_its_settings: bool) -> bool {
    !(has_its_settings && matches!(problem.cause, Cause::Unreachable | Cause::Unauthorized | Cause::SecretMissing))
}

/// Sets the fields by which Fleet tells that the spec has changed. Returns whether it has.
fn record_spec(status: &mut ClusterStatus, spec: ClusterSpec) -> bool {
    let old = status.clone();
    let hash = |value: Option<Value>, of| value.and_then(|value| hashes::spec_field(&value, of)).unwrap_or_default();
    let scheduling = gojson::canonical(&json!(spec.agent_scheduling_customization), &schemas::SCHEDULING).ok();
    // Fleet sometimes stores the hash of the sorted list, and would only flip it back.
    let sorted = spec.agent_tolerations.as_ref().map(|list| hashes::sorted_tolerations(list.items("")).into());
    if old.agent_tolerations_hash != hash(sorted, &schemas::TOLERATIONS) {
        status.agent_tolerations_hash = hash(spec.agent_tolerations, &schemas::TOLERATIONS);
    }
    status.agent_env_vars_hash = hash(spec.agent_env_vars, &schemas::ENV);
    status.agent_affinity_hash = hash(spec.agent_affinity, &schemas::AFFINITY);
    status.agent_resources_hash = hash(spec.agent_resources, &schemas::RESOURCES);
    status.agent_scheduling_customization_hash =
        hash(spec.agent_scheduling_customization.and(scheduling), &schemas::SCHEDULING);
    status.agent_private_repo_url = spec.private_repo_url;
    status.agent_host_network = spec.host_network == Some(true);
    *status != old
}

fn record_import(status: &mut ClusterStatus, settings: &Settings, config: &Config) {
    status.agent_config_changed = false;
    status.agent_deployed_generation = Some(*settings.redeploy_generation);
    (status.agent_migrated, status.agent_namespace_migrated, status.cattle_namespace_migrated) = (true, true, true);
    status.agent_tls_mode = settings.tls_mode.to_string();
    if settings.url.source != Source::Deployed || status.api_server_url.is_empty() {
        let has_ca = !settings.ca.is_empty() || config.api_server_ca.is_some();
        status.api_server_url.clone_from(&settings.url);
        status.api_server_ca_hash = hashes::api_server_ca(has_ca.then(|| settings.ca.as_bytes()));
    }
    if settings.version.has(Feature::GarbageCollectionStatus) {
        status.garbage_collection_interval = settings.garbage_collection_interval.to_string();
    }
    if status.agent.namespace != *settings.namespace {
        status.agent = AgentStatus { namespace: settings.namespace.value.clone(), last_seen: None };
    }
}

/// Conditions in Fleet's style. Those of its other controllers keep their place.
fn set_condition(
    conditions: &mut Vec<FleetCondition>,
    name: &str,
    problem: Option<&Problem>,
    is_news: bool,
    now: Timestamp,
) {
    let other = [Some(("lastUpdateTime", time::format(now))), problem.map(|_| ("reason", "Error".to_owned()))];
    let wanted = FleetCondition {
        r#type: name.to_owned(),
        status: if problem.is_some() { "False" } else { "True" }.to_owned(),
        message: problem.map(|problem| problem.message.clone()),
        other: other.into_iter().flatten().map(|(key, value)| (key.to_owned(), value.into())).collect(),
    };
    let said = |it: &FleetCondition| (it.status.clone(), it.message.clone().unwrap_or_default());
    match conditions.iter_mut().find(|condition| condition.r#type == name) {
        Some(current) if !is_news && said(current) == said(&wanted) => {}
        Some(current) => *current = wanted,
        None => conditions.push(wanted),
    }
}
