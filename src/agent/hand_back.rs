//! What Fleet's own agent management would do to an agent if it resumed now.

use jiff::Timestamp;

use super::{
    agent_state::ChangeKind,
    bundle::LiveBundle,
    cluster_status::{self, Progress},
    compare::template,
    diff::Diff,
    field::{Field, Part},
    installation::Installation,
    render::workload::workload,
    resolve::{Origins, resolve},
    settings::{Settings, Source},
};
use crate::{
    api::{Cluster, Kind},
    fleet::{duration::GoDuration, hashes, tuning::Tuning, version::Feature},
    problem::Problem,
};

/// `settings` are ours.
pub fn diff(
    installation: Installation,
    cluster: &Cluster,
    settings: &Settings,
    bundle: Option<&LiveBundle>,
) -> Result<Diff, Problem> {
    let mut diff = Diff::default();
    if settings.is_imported {
        for (field, detail) in causes_of_an_import(installation, cluster, settings) {
            diff.because(
                ChangeKind::Reregister,
                field,
                format!("Fleet deletes and imports the agent again, as {detail}"),
            );
        }
    }

    // Fleet knows nothing of our flags and policies.
    let installation = Installation { process: &Tuning::default(), ..installation };
    let fleets = resolve(Origins::new(installation, cluster, &Default::default()))?;
    let kind = if fleets.version.has(Feature::SplitContainers) { Kind::StatefulSet } else { Kind::Deployment };
    if let Some(bundled) = bundle.and_then(LiveBundle::workload).filter(|_| !installation.config.leave_bundles_alone) {
        if bundled.kind != kind {
            diff.because(ChangeKind::Rollout, Part::Workload, format!("Fleet {} makes it a {kind}", *fleets.version));
        }
        if bundled.swap_mark().is_some() {
            diff.because(ChangeKind::Rollout, Part::Pods, "Fleet drops the annotation that has restarted the agent");
        }
        for field in template::differences(&workload(&fleets, kind), bundled).template {
            diff.because(ChangeKind::Rollout, field, "Fleet drops what its own settings do not have");
        }
    }
    Ok(diff)
}

fn causes_of_an_import(
    installation: Installation,
    cluster: &Cluster,
    settings: &Settings,
) -> Vec<(Field, &'static str)> {
    let (config, status) = (installation.config, cluster.status());
    let is_flagged = cluster_status::wanted(cluster, Progress::default(), Timestamp::MIN).agent_config_changed;
    let is_migrated = status.agent_migrated && status.agent_namespace_migrated && status.cattle_namespace_migrated;

    // A policy may have pinned the agent to another version than Fleet's.
    let version = installation.version().map_or(*settings.version, |version| *version);
    let overrides = |source| source == Source::Secret && version.has(Feature::SecretAwareConfigCheck);
    let is_checked = !config.api_server_url.is_empty() || overrides(settings.url.source);
    let ca = hashes::api_server_ca(config.api_server_ca.as_ref().map(String::as_bytes));
    let interval = status.garbage_collection_interval.parse().unwrap_or(GoDuration::ZERO);
    let differs = "the status differs from the ConfigMap";
    if !is_migrated {
        return vec![(Part::Agent.into(), "it is not recorded as imported")];
    }
    let is_served = status.agent_deployed_generation == Some(*settings.redeploy_generation);
    let has_moved = settings.scope().is_empty() || status.agent.namespace == settings.scope();
    let has_url = overrides(settings.url.source) || status.api_server_url == config.api_server_url;
    let has_ca = overrides(settings.ca.source) || status.api_server_ca_hash == ca;
    let causes = [
        (is_flagged, Part::AgentConfigChanged.into(), "a change is not complete"),
        (!is_served, Field::RedeployAgentGeneration, "that generation has not been served"),
        (!has_moved, Field::Namespace, "the agent has not moved yet"),
        (is_checked && !has_url, Field::ApiServerUrl, differs),
        (is_checked && !has_ca, Field::ApiServerCa, differs),
        (is_checked && status.agent_tls_mode != config.agent_tls_mode, Field::AgentTlsMode, differs),
        (is_checked && interval != *settings.garbage_collection_interval, Field::GarbageCollectionInterval, differs),
    ];
    causes.into_iter().filter_map(|(holds, field, why)| holds.then_some((field, why))).collect()
}
