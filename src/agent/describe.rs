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
    api::Key,
    digest::Digest,
    fleet::{image, version::Feature},
    json,
    policy::pod_template::PodTemplate,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub field: Field,
    pub value: String,
    pub source: Source,
    pub overridden: Vec<(Source, String)>,
    /// One for each of those sources that is a policy, in their order.
    policies: Vec<Key>,
}

impl Described {
    /// Each source with its policy and its value. The one that wins is first.
    pub fn candidates(&self) -> impl Iterator<Item = (Source, Option<&Key>, &str)> {
        let (mut policies, others) = (self.policies.iter(), self.overridden.iter().map(|(at, value)| (*at, value)));
        let all = [(self.source, &self.value)].into_iter().chain(others);
        all.map(move |(source, value)| (source, source.is_policy().then(|| policies.next()).flatten(), value.as_str()))
    }

    pub fn policy(&self) -> Option<&Key> {
        self.policies.first().filter(|_| self.source.is_policy())
    }
}

fn entry<T>(field: Field, setting: &Sourced<T>, show: impl Fn(&T) -> String) -> Described {
    let overridden = setting.overridden.iter().map(|(source, value)| (*source, show(value))).collect();
    Described { field, value: show(setting), source: setting.source, overridden, policies: Vec::new() }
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

/// The fields that it patches, with a digest for their values.
fn patch_summary(patch: &Option<PodTemplate>) -> String {
    let Some(PodTemplate(patch)) = patch else { return "none".to_owned() };
    let fields = ["metadata", "spec"].iter().filter_map(|part| patch[part].as_object()).flat_map(|part| part.keys());
    format!("{} ({})", or_none(sorted(fields.map(String::as_str))), Digest::of_json(patch))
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
        ApiServerUrl => (s.is_imported || s.follows_endpoint, entry(field, &s.url, |url| or_none(public_url(url)))),
        ApiServerCa => (s.is_imported || s.follows_endpoint, entry(field, &s.ca, |pem| ca_digest(pem))),
        AgentTlsMode => (s.is_imported, plain(field, &s.tls_mode)),
        ClientId => (s.is_imported, entry(field, &s.client_id, |id| Digest::of(id).to_string())),
        RedeployAgentGeneration => (s.is_imported, plain(field, &s.redeploy_generation)),
        Namespace => (true, plain(field, &s.namespace)),
        FleetVersion => (true, plain(field, &s.version)),
        Image => (true, plain(field, &s.image)),
        ImagePullPolicy => (true, entry(field, &s.pull_policy, pull_policy)),
        ImagePullSecrets => (
            has(Feature::PullSecrets) || !s.pull_secrets.is_empty(),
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
        Field::PodTemplate => (s.pod_template.is_some(), entry(field, &s.pod_template, patch_summary)),
        Part(_) => return None,
    };
    let policies = s.policies.iter().filter(|(of, _)| *of == field).map(|(_, policy)| policy.clone());
    applies.then(|| Described { policies: policies.collect(), ..described })
}

/// Changes whenever anything that the agent is given changes, and only then. FleetAgents store it.
pub fn digest(settings: &Settings, described: &[Described], labels: &BTreeMap<String, String>) -> Digest {
    let values: Vec<_> = described.iter().map(|setting| (setting.field.name(), &setting.value)).collect();
    let labels = settings.is_imported.then_some(labels);
    Digest::of_json(&json!([values, settings.scope(), labels, settings.copied_pull_secrets().len()]))
}

/// Digests of what sources other than the Cluster's spec say: of all settings, and of those of the workload alone.
/// An edit of the spec changes neither, even if it overrides a value.
pub fn shared_digests(settings: &Settings, described: &[Described]) -> [Digest; 2] {
    use Field::*;
    let shared = described.iter().filter_map(|setting| {
        let is_shared = |(source, ..): &(Source, _, _)| ![Source::Cluster, Source::BuiltIn].contains(source);
        let under_the_clusters = setting.candidates().find(is_shared).map(|(.., value)| value);
        let value = match setting.field {
            ClientId | RedeployAgentGeneration | Namespace | HostNetwork | PriorityClass | PodDisruptionBudget => None,
            Tolerations | Resources | Env | ImagePullSecrets => under_the_clusters.filter(|value| *value != "none"),
            Image | Affinity => under_the_clusters,
            _ => Some(&*setting.value),
        };
        Some((setting.field, value?))
    });
    let (outside, inside): (Vec<_>, Vec<_>) = shared
        .partition(|(field, _)| [ApiServerUrl, ApiServerCa, AgentTlsMode, GarbageCollectionInterval].contains(field));
    let digest = |values: Vec<(Field, &str)>, more: &str| {
        Digest::of_fields(&(values.into_iter().map(|(field, value)| (field.name(), value)).collect::<Vec<_>>(), more))
    };
    let of_workload = digest(inside, &settings.default_registry);
    [digest(outside, &of_workload.to_string()), of_workload]
}
