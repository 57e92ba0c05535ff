//! The objects around the agent's workload.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1::{ConfigMap, Namespace, Secret, Service, ServiceAccount, ServiceSpec},
    networking::v1::{NetworkPolicy, NetworkPolicySpec},
    policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    rbac::v1::{ClusterRole, PolicyRule},
    scheduling::v1::PriorityClass,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::json;

use super::workload::{pod_labels, workload};
use crate::{
    agent::{settings::Settings, workload::KINDS},
    api::{Key, Kind, Object, ObjectExt, rbac, secret},
    digest::Digest,
    fleet::{duration::GoDuration, goyaml, names, version::Feature},
    json::{or_null, without_nulls},
};

/// The objects that the agent also applies to itself, in the order of Fleet's Bundle. For a version that came as a
/// StatefulSet there are both kinds of workload, since an agent keeps the kind that it has.
pub struct Manifests(Vec<Object>);

impl Manifests {
    pub fn with_workload(&self, kind: Kind) -> Vec<Object> {
        let belongs = |object: &&Object| match object.kind() {
            Kind::Service => kind == Kind::StatefulSet,
            other => other == kind || !KINDS.contains(&other),
        };
        self.0.iter().filter(belongs).cloned().collect()
    }

    pub fn digest(&self) -> Digest {
        Digest::of_fields(&self.0)
    }
}

pub fn render(settings: &Settings) -> Manifests {
    let (role, own) = (Key::global(&names::agent_role(&settings.namespace)), settings.key(names::AGENT));
    let any_url =
        PolicyRule { non_resource_urls: Some(vec!["*".into()]), verbs: vec!["*".into()], ..Default::default() };
    let rules = Some(vec![rbac::rule("*", &["*"], &["*"]), any_url]);
    let binding = Key::global(&names::agent_role_binding(&settings.namespace));
    let default_account = ServiceAccount {
        metadata: settings.key("default").metadata(),
        automount_service_account_token: Some(false),
        ..Default::default()
    };
    let mut objects = vec![
        ClusterRole { metadata: role.metadata(), rules, ..Default::default() }.into(),
        rbac::binding(&binding, Kind::ClusterRole, role.name(), std::slice::from_ref(&own)),
        rbac::account(&own).into(),
        default_account.into(),
    ];
    if settings.version.has(Feature::SplitContainers) {
        let (type_, cluster_ip) = (Some("ClusterIP".into()), Some("None".into()));
        let spec = Some(ServiceSpec { type_, cluster_ip, selector: Some(pod_labels()), ..Default::default() });
        objects.push(Service { metadata: own.metadata(), spec, status: None }.into());
        objects.push(workload(settings, Kind::StatefulSet).into());
    }
    let allow_all = NetworkPolicySpec {
        pod_selector: Some(LabelSelector::default()),
        ingress: Some(vec![Default::default()]),
        egress: Some(vec![Default::default()]),
        policy_types: Some(vec!["Ingress".into(), "Egress".into()]),
    };
    objects.push(workload(settings, Kind::Deployment).into());
    objects
        .push(NetworkPolicy { metadata: settings.key(names::NETWORK_POLICY).metadata(), spec: Some(allow_all) }.into());
    Manifests(objects)
}

/// Up to v0.11 Fleet makes the agent a StatefulSet, which never replaces a pod that is not ready. We make
/// one only where Fleet's chart has, or where Rancher's dashboard and Harvester look for one.
pub fn first_workload_kind(settings: &Settings) -> Kind {
    let is_expected = !settings.is_imported || settings.is_ranchers;
    if is_expected && settings.version.has(Feature::SplitContainers) { Kind::StatefulSet } else { Kind::Deployment }
}

/// What a first installation creates, but for Secrets.
pub fn first_installation(settings: &Settings) -> Vec<Object> {
    let own = [
        Some(namespace(settings).into()),
        Some(config_map(settings).into()),
        priority_class(settings).map(Object::from),
        disruption_budget(settings).map(Object::from),
    ];
    let bundled = render(settings).with_workload(first_workload_kind(settings));
    own.into_iter().flatten().filter(|_| settings.is_imported).chain(bundled).collect()
}

pub fn namespace(settings: &Settings) -> Namespace {
    Namespace { metadata: Key::global(&settings.namespace).metadata(), ..Default::default() }
}

pub fn config_map(settings: &Settings) -> ConfigMap {
    let interval = Some(*settings.garbage_collection_interval).filter(|interval| *interval != GoDuration::ZERO);
    let config = without_nulls(json!({
        // Even when empty: some agents write into this map, and crash for good if it is missing.
        "labels": settings.labels,
        "clientID": or_null(settings.client_id.as_str()),
        "agentTLSMode": settings.tls_mode.to_string(),
        "garbageCollectionInterval": interval.map(|interval| interval.to_string()),
    }));
    let data = Some([("config".to_owned(), goyaml::flow(&config))].into());
    ConfigMap { metadata: settings.key(names::AGENT).metadata(), data, ..Default::default() }
}

/// `token` has the entries of an import token's `values`, with which an agent asks for its credential.
pub fn bootstrap_secret(settings: &Settings, token: &BTreeMap<String, String>) -> Secret {
    let endpoint = [("apiServerURL", settings.url.as_str()), ("apiServerCA", settings.ca.as_str())];
    let entries = token.iter().map(|(key, value)| (key.as_str(), value.as_str())).chain(endpoint);
    secret::new(&settings.key(names::BOOTSTRAP_SECRET), "Opaque", entries)
}

/// A copy of a Secret under a name in the agent's namespace.
pub fn secret_copy(settings: &Settings, name: &str, original: &Secret) -> Secret {
    let type_ = original.type_.as_deref().filter(|given| !given.is_empty()).unwrap_or("Opaque");
    Secret { data: original.data.clone(), ..secret::new(&settings.key(name), type_, []) }
}

pub fn priority_class(settings: &Settings) -> Option<PriorityClass> {
    let priority = settings.priority_class.as_ref()?;
    Some(PriorityClass {
        metadata: Key::global(names::PRIORITY_CLASS).metadata(),
        value: priority.value.try_into().unwrap_or_default(),
        preemption_policy: priority.preemption_policy.clone().filter(|policy| !policy.is_empty()),
        description: Some("Priority class for Fleet Agent".to_owned()),
        global_default: None,
    })
}

pub fn disruption_budget(settings: &Settings) -> Option<PodDisruptionBudget> {
    let selector = Some(LabelSelector { match_labels: Some(pod_labels()), match_expressions: None });
    let spec = Some(PodDisruptionBudgetSpec { selector, ..settings.disruption_budget.value.clone()? });
    Some(PodDisruptionBudget { metadata: settings.key(names::DISRUPTION_BUDGET).metadata(), spec, status: None })
}
