//! What Fleet's own agent management would do to an agent if it resumed now.

use super::{
    bundle::LiveBundle,
    compare::workload,
    plan::{ChangeKind, Plan, Reason},
    render,
    resolve::{Inputs, Installation, resolve},
    settings::{Settings, Source},
    status::{self, Progress},
};
use crate::{
    api::{Kind, cluster::Cluster},
    fleet::{duration::GoDuration, hashes, tuning::Tuning, version::Feature},
    json::JsonExt,
    problem::Problem,
};

/// `settings` are ours.
pub fn plan(
    installation: Installation,
    cluster: &Cluster,
    settings: &Settings,
    bundle: Option<&LiveBundle>,
) -> Result<Plan, Problem> {
    let mut plan = Plan::default();
    let mut because = |kind, field, detail: &str| plan.reasons.push(Reason { kind, field, detail: detail.to_owned() });
    if settings.is_imported {
        for (field, detail) in causes_of_an_import(installation, cluster, settings) {
            because(ChangeKind::Reregister, field, &format!("Fleet deletes and imports the agent again, as {detail}"));
        }
    }

    // Fleet knows nothing of our flags and policies.
    let installation = Installation { process: &Tuning::default(), ..installation };
    let fleets = resolve(Inputs::new(installation, cluster, [None; 2]))?;
    let kind = if fleets.version.has(Feature::SplitContainers) { Kind::StatefulSet } else { Kind::Deployment };
    if let Some(bundled) = bundle.and_then(LiveBundle::workload).filter(|_| !installation.config.leave_bundles_alone) {
        if bundled["kind"] != kind.name() {
            because(ChangeKind::Rollout, "workload", &format!("Fleet {} makes it a {kind}", *fleets.version));
        }
        for field in workload::differences(&render::workload(&fleets, kind), bundled).template {
            because(ChangeKind::Rollout, field, "Fleet drops what its own settings do not have");
        }
    }
    Ok(plan)
}

fn causes_of_an_import(
    installation: Installation,
    cluster: &Cluster,
    settings: &Settings,
) -> Vec<(&'static str, &'static str)> {
    let (config, status) = (installation.config, cluster.status());
    let pending = status::patch(cluster, Progress::default(), jiff::Timestamp::now()).unwrap_or_default();
    let is_flagged = [&status, &pending["status"]].iter().any(|status| status["agentConfigChanged"] == true);
    let is_migrated =
        ["agentMigrated", "agentNamespaceMigrated", "cattleNamespaceMigrated"].iter().all(|flag| status[flag] == true);

    let overrides = |source| source == Source::Secret && settings.version.has(Feature::SecretAwareConfigCheck);
    let is_checked = !config.api_server_url.is_empty() || overrides(settings.url.source);
    let ca = hashes::api_server_ca(config.api_server_ca.as_ref().map(String::as_bytes));
    let interval = status.text("/garbageCollectionInterval").parse().unwrap_or(GoDuration::ZERO);
    let differs = "the status differs from the ConfigMap";
    let causes = [
        (!is_migrated, "agent", "it is not recorded as imported"),
        (is_flagged, "agentConfigChanged", "a change is not complete"),
        (
            is_migrated && status["agentDeployedGeneration"] != *settings.redeploy_generation,
            "redeployAgentGeneration",
            "that generation has not been served",
        ),
        (
            is_migrated && !settings.scope().is_empty() && status.text("/agent/namespace") != settings.scope(),
            "namespace",
            "the agent has not moved yet",
        ),
        (
            is_checked && !overrides(settings.url.source) && status.text("/apiServerURL") != config.api_server_url,
            "apiServerURL",
            differs,
        ),
        (is_checked && !overrides(settings.ca.source) && status.text("/apiServerCAHash") != ca, "apiServerCA", differs),
        (is_checked && status.text("/agentTLSMode") != config.agent_tls_mode, "agentTLSMode", differs),
        (is_checked && interval != *settings.garbage_collection_interval, "garbageCollectionInterval", differs),
    ];
    causes
        .into_iter()
        .filter(|(holds, field, _)| *holds && (is_migrated || *field == "agent"))
        .map(|(_, field, why)| (field, why))
        .collect()
}
