//! Settings as people read them: normalised, so that a respelling changes nothing, and free of secrets.

use serde_json::{Value, json};

use super::{
    compare::normalise,
    endpoint::{ca_digest, public_url},
    settings::{Settings, Source, Sourced, effective_interval},
};
use crate::{
    digest::Digest,
    fleet::{image, version::Feature},
    json::{self, JsonExt},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
    pub overridden: Vec<(Source, String)>,
}

fn entry<T>(name: &'static str, setting: &Sourced<T>, show: impl Fn(&T) -> String) -> Described {
    let overridden = setting.overridden.iter().map(|(source, value)| (*source, show(value))).collect();
    Described { name, value: show(setting), source: setting.source, overridden }
}

fn plain<T: ToString>(name: &'static str, setting: &Sourced<T>) -> Described {
    entry(name, setting, |value| or_none(value.to_string()))
}

fn or_none(text: String) -> String {
    if text.is_empty() { "none".to_owned() } else { text }
}

fn compact(value: Value) -> String {
    or_none(if json::is_empty(&value) { String::new() } else { value.to_string() })
}

/// Names with a digest for the values, which often hold proxy passwords.
fn env_summary(env: &Value) -> String {
    let mut names: Vec<&str> = env.items("").iter().map(|variable| variable.text("/name")).collect();
    names.sort_unstable();
    names.dedup();
    if names.is_empty() {
        return "none".to_owned();
    }
    format!("{} ({})", names.join(", "), Digest::of_json(&normalise::env(env)))
}

/// The settings that have an effect on this agent.
pub fn describe(settings: &Settings) -> Vec<Described> {
    let s = settings;
    let has = |feature| s.version.has(feature);
    let pull_policy = |policy: &String| match policy.as_str() {
        "" => image::default_pull_policy(&s.image).to_owned(),
        given => given.to_owned(),
    };
    let sorted_names = |names: &Vec<String>| {
        or_none(
            names.iter().cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(", "),
        )
    };
    let interval = |name, setting| entry(name, setting, |value| effective_interval(*value).to_string());
    let priority = |class: &Value| compact(if class.is_null() { Value::Null } else { normalise::priority(class) });
    let candidates = [
        (s.is_imported, entry("apiServerURL", &s.url, |url| or_none(public_url(url)))),
        (s.is_imported, entry("apiServerCA", &s.ca, |pem| ca_digest(pem))),
        (s.is_imported, plain("agentTLSMode", &s.tls_mode)),
        (s.is_imported, entry("clientID", &s.client_id, |id| Digest::of(id).to_string())),
        (s.is_imported, plain("redeployAgentGeneration", &s.redeploy_generation)),
        (true, plain("namespace", &s.namespace)),
        (true, plain("fleetVersion", &s.version)),
        (true, plain("image", &s.image)),
        (true, entry("imagePullPolicy", &s.pull_policy, pull_policy)),
        (has(Feature::PullSecrets), entry("imagePullSecrets", &s.pull_secrets, sorted_names)),
        (true, interval("checkinInterval", &s.checkin_interval)),
        (s.is_imported, interval("garbageCollectionInterval", &s.garbage_collection_interval)),
        (has(Feature::WorkerVariables), plain("bundleDeploymentWorkers", &s.bundle_deployment_workers)),
        (has(Feature::WorkerVariables), plain("driftWorkers", &s.drift_workers)),
        (true, plain("replicas", &s.replicas)),
        (has(Feature::ElectionVariables), plain("leaseDuration", &s.lease_duration)),
        (has(Feature::ElectionVariables), plain("retryPeriod", &s.retry_period)),
        (has(Feature::ElectionVariables), plain("renewDeadline", &s.renew_deadline)),
        (true, entry("debug", &s.debug, |level| level.map_or("off".to_owned(), |level| format!("level {level}")))),
        (true, plain("securityContext", &s.security_context)),
        (true, plain("hardened", &s.is_hardened)),
        (has(Feature::GvkMappingVariable), plain("gvkErrorMapping", &s.gvk_mapping)),
        (has(Feature::CopyResourcesVariable), plain("copyResourcesDownstream", &s.copy_resources)),
        (true, entry("tolerations", &s.tolerations, |list| compact(normalise::tolerations(list)))),
        (true, entry("affinity", &s.affinity, |affinity| compact(normalise::affinity(affinity)))),
        (true, entry("resources", &s.resources, |resources| compact(normalise::resources(resources)))),
        (true, entry("env", &s.env, env_summary)),
        (true, plain("hostNetwork", &s.host_network)),
        (true, entry("priorityClass", &s.priority_class, priority)),
        (s.is_imported, entry("podDisruptionBudget", &s.disruption_budget, |budget| compact(budget.clone()))),
    ];
    candidates.into_iter().filter_map(|(applies, described)| applies.then_some(described)).collect()
}

/// Changes whenever anything that the agent is given changes, and only then.
pub fn digest(settings: &Settings, described: &[Described]) -> Digest {
    let values: Vec<_> = described.iter().map(|setting| (setting.name, &setting.value)).collect();
    let labels = settings.is_imported.then_some(&settings.labels);
    Digest::of_json(&json!([values, settings.scope(), labels, settings.copied_pull_secrets().len()]))
}
