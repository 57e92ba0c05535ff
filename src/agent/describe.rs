//! Settings as people read them: normalised, so that a respelling changes nothing, and free of secrets.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    compare::normalise,
    endpoint::{ca_digest, public_url},
    field::Field,
    settings::{Settings, Source, Sourced, effective_interval},
    workload,
};
use crate::{
    digest::Digest,
    fleet::{image, version::Feature},
    json,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub field: Field,
    pub value: String,
    pub source: Source,
    pub overridden: Vec<(Source, String)>,
}

fn entry<T>(field: Field, setting: &Sourced<T>, show: impl Fn(&T) -> String) -> Described {
    let overridden = setting.overridden.iter().map(|(source, value)| (*source, show(value))).collect();
    Described { field, value: show(setting), source: setting.source, overridden }
}

fn plain<T: ToString>(field: Field, setting: &Sourced<T>) -> Described {
    entry(field, setting, |value| or_none(value.to_string()))
}

fn or_none(text: String) -> String {
    if text.is_empty() { "none".to_owned() } else { text }
}

fn compact(value: Value) -> String {
    or_none(if json::is_empty(&value) { String::new() } else { value.to_string() })
}

fn sorted<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(names.collect::<BTreeSet<_>>()).join(", ")
}

/// Names with a digest for the values, which often hold proxy passwords.
fn env_summary(env: &Value) -> String {
    let names = sorted(workload::variables(env).map(|(name, _)| name));
    if json::is_empty(env) { "none".to_owned() } else { format!("{names} ({})", Digest::of_json(&normalise::env(env))) }
}

/// The settings that have an effect on this agent.
pub fn describe(settings: &Settings) -> Vec<Described> {
    Field::all().filter_map(|field| setting(field, settings)).collect()
}

/// `None` if the setting has no effect on this agent. A setting that is described is part of the stored [`digest`],
/// so a new one must be `None` until someone sets it.
fn setting(field: Field, s: &Settings) -> Option<Described> {
    use Field::*;
    let has = |feature| s.version.has(feature);
    let interval = |setting| entry(field, setting, |value| effective_interval(*value).to_string());
    let pull_policy =
        |policy: &String| if policy.is_empty() { image::default_pull_policy(&s.image) } else { policy }.to_owned();
    let (applies, described) = match field {
        ApiServerUrl => (s.is_imported, entry(field, &s.url, |url| or_none(public_url(url)))),
        ApiServerCa => (s.is_imported, entry(field, &s.ca, |pem| ca_digest(pem))),
        AgentTlsMode => (s.is_imported, plain(field, &s.tls_mode)),
        ClientId => (s.is_imported, entry(field, &s.client_id, |id| Digest::of(id).to_string())),
        RedeployAgentGeneration => (s.is_imported, plain(field, &s.redeploy_generation)),
        Namespace => (true, plain(field, &s.namespace)),
        FleetVersion => (true, plain(field, &s.version)),
        Image => (true, plain(field, &s.image)),
        ImagePullPolicy => (true, entry(field, &s.pull_policy, pull_policy)),
        ImagePullSecrets => (
            has(Feature::PullSecrets),
            entry(field, &s.pull_secrets, |it| or_none(sorted(it.iter().map(String::as_str)))),
        ),
        CheckinInterval => (true, interval(&s.checkin_interval)),
        GarbageCollectionInterval => (s.is_imported, interval(&s.garbage_collection_interval)),
        BundleDeploymentWorkers => (has(Feature::WorkerVariables), plain(field, &s.bundle_deployment_workers)),
        DriftWorkers => (has(Feature::WorkerVariables), plain(field, &s.drift_workers)),
        Replicas => (true, plain(field, &s.replicas)),
        LeaseDuration => (has(Feature::ElectionVariables), plain(field, &s.lease_duration)),
        RetryPeriod => (has(Feature::ElectionVariables), plain(field, &s.retry_period)),
        RenewDeadline => (has(Feature::ElectionVariables), plain(field, &s.renew_deadline)),
        Debug => (true, entry(field, &s.debug, |level| level.map_or("off".into(), |level| format!("level {level}")))),
        SecurityContext => (true, plain(field, &s.security_context)),
        Hardened => (true, plain(field, &s.is_hardened)),
        GvkErrorMapping => (has(Feature::GvkMappingVariable), plain(field, &s.gvk_mapping)),
        CopyResourcesDownstream => (has(Feature::CopyResourcesVariable), plain(field, &s.copy_resources)),
        Tolerations => (true, entry(field, &s.tolerations, |list| compact(normalise::tolerations(list)))),
        Affinity => (true, entry(field, &s.affinity, |affinity| compact(normalise::affinity(affinity)))),
        Resources => (true, entry(field, &s.resources, |resources| compact(normalise::resources(resources)))),
        Env => (true, entry(field, &s.env, env_summary)),
        HostNetwork => (true, plain(field, &s.host_network)),
        PriorityClass => (
            true,
            entry(field, &s.priority_class, |class| {
                compact(class.as_ref().map(|it| normalise::priority(it.value, it.preemption_policy.as_deref())).into())
            }),
        ),
        PodDisruptionBudget => (s.is_imported, entry(field, &s.disruption_budget, |budget| compact(json!(budget)))),
        Part(_) => return None,
    };
    applies.then_some(described)
}

/// Changes whenever anything that the agent is given changes, and only then. FleetAgents store it.
pub fn digest(settings: &Settings, described: &[Described], labels: &BTreeMap<String, String>) -> Digest {
    let values: Vec<_> = described.iter().map(|setting| (setting.field.name(), &setting.value)).collect();
    let labels = settings.is_imported.then_some(labels);
    Digest::of_json(&json!([values, settings.scope(), labels, settings.copied_pull_secrets().len()]))
}
