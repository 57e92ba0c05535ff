//! What `observe` has found: the live objects, and what they say about an agent.

use std::{collections::BTreeMap, time::Duration};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine as _};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use serde::Deserialize;
use serde_json::Value;

use super::{
    bundle::LiveBundle,
    endpoint::{Endpoint, ca_digest},
    state::{Move, State},
    workload::{KINDS, Workload},
};
use crate::{
    api::{Key, Kind, Object, ObjectExt, ObjectId, SecretExt, Variant, marks},
    fleet::{keys, names},
    json::JsonExt,
    yaml,
};

#[derive(Clone, Default)]
pub struct Snapshot {
    pub bundle: Option<LiveBundle>,
    /// We could see the agent's cluster. If not, all below is empty.
    pub is_downstream: bool,
    objects: BTreeMap<ObjectId, Object>,
    /// Other namespaces that hold this Cluster's agent, from before a move.
    pub former_namespaces: Vec<String>,
    /// The agent answers to the management cluster at this URL, and we are to take it.
    pub taken_from: Option<String>,
    /// The management cluster no longer accepts the agent's credential.
    pub is_credential_revoked: bool,
    /// The bootstrap Secret does not hold the Cluster's current import token, or that is refused.
    pub is_bootstrap_stale: bool,
    /// The credential that was set aside is known not to work any more.
    pub is_previous_dead: bool,
    /// The wanted workload as the cluster would store it, after its admission webhooks.
    pub admitted: Option<Workload>,
    /// How far the cluster's clock is ahead of ours.
    pub clock_offset: SignedDuration,
    /// During a move, how long a new pod may have to wait for the last one's Lease.
    pub lease_wait: Duration,
}

impl Snapshot {
    pub fn of_bundle(bundle: Option<LiveBundle>) -> Self {
        Self { bundle, ..Self::default() }
    }

    /// A time in one of the cluster's objects, by our clock.
    pub fn our_time(&self, theirs: Timestamp) -> Timestamp {
        theirs.checked_sub(self.clock_offset).unwrap_or(theirs)
    }

    pub fn insert(&mut self, object: impl Into<Object>) {
        let object = object.into();
        self.objects.insert(object.id(), object);
    }

    pub fn object(&self, id: &ObjectId) -> Option<&Object> {
        self.objects.get(id)
    }

    pub fn get<K: Variant>(&self, id: &ObjectId) -> Option<&K> {
        K::of(self.object(id)?)
    }

    pub fn all<'a, K: Variant + 'a>(&'a self) -> impl Iterator<Item = &'a K> {
        self.objects.values().filter_map(K::of)
    }

    pub fn agent<'a>(&'a self, namespace: &'a str) -> LiveAgent<'a> {
        LiveAgent { snapshot: self, namespace }
    }

    pub fn formers(&self) -> impl Iterator<Item = LiveAgent<'_>> {
        self.former_namespaces.iter().map(|namespace| self.agent(namespace))
    }

    /// The agent in a namespace, and then in its former ones.
    pub fn agents<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = LiveAgent<'a>> {
        std::iter::once(self.agent(namespace)).chain(self.formers())
    }

    /// The management URL and CA that the agent has, wherever it lives, unless it is about to leave them.
    pub fn deployed_endpoint(&self, namespace: &str) -> Option<Endpoint> {
        let access = self.agents(namespace).find_map(|agent| agent.access().or(agent.previous()))?;
        Some(access.endpoint).filter(|endpoint| !endpoint.url.is_empty() && !self.agent(namespace).is_leaving(endpoint))
    }
}

/// The agent's objects in one namespace.
#[derive(Clone, Copy)]
pub struct LiveAgent<'a> {
    snapshot: &'a Snapshot,
    pub namespace: &'a str,
}

/// The key `config` of the agent's ConfigMap.
#[derive(Default)]
pub struct AgentConfig {
    pub client_id: String,
    pub tls_mode: String,
    pub garbage_collection_interval: String,
    pub labels: Value,
}

impl<'a> LiveAgent<'a> {
    pub fn object(&self, kind: Kind, name: &str) -> Option<&'a Object> {
        self.snapshot.object(&kind.named(self.namespace, name))
    }

    pub fn secret(&self, name: &str) -> Option<&'a Secret> {
        Secret::of(self.object(Kind::Secret, name)?)
    }

    pub fn config_map(&self) -> Option<&'a ConfigMap> {
        ConfigMap::of(self.object(Kind::ConfigMap, names::AGENT)?)
    }

    /// Empty where it is missing or unreadable.
    pub fn config(&self) -> AgentConfig {
        let config =
            self.config_map().and_then(|map| yaml::parse(map.data.as_ref()?.get("config")?).ok()).unwrap_or_default();
        let [client_id, tls_mode, garbage_collection_interval] =
            ["/clientID", "/agentTLSMode", "/garbageCollectionInterval"].map(|field| config.text(field).to_owned());
        AgentConfig { client_id, tls_mode, garbage_collection_interval, labels: config.at("/labels").clone() }
    }

    pub fn state(&self) -> State {
        self.config_map().map(State::of).unwrap_or_default()
    }

    pub fn workload(&self, kind: Kind) -> Option<&'a Workload> {
        Workload::of(self.object(kind, names::AGENT)?)
    }

    /// Usually one. There are two while a StatefulSet gives way to a Deployment.
    pub fn workloads(self) -> impl Iterator<Item = &'a Workload> {
        KINDS.into_iter().filter_map(move |kind| self.workload(kind))
    }

    pub fn is_running(&self) -> bool {
        self.workloads().any(|live| live.replicas() > 0)
    }

    /// Every pod, also those that are ending.
    pub fn all_pods(self) -> impl Iterator<Item = &'a Pod> {
        let has_ended =
            |pod: &Pod| matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Failed" | "Succeeded"));
        self.snapshot.all::<Pod>().filter(move |pod| pod.namespace() == self.namespace && !has_ended(pod))
    }

    pub fn pods(self) -> impl Iterator<Item = &'a Pod> {
        self.all_pods().filter(|pod| !pod.is_deleting())
    }

    /// The pull Secrets that an agent manager copied here.
    pub fn copied_secrets(self) -> impl Iterator<Item = &'a Secret> {
        let secrets = self.snapshot.all::<Secret>().filter(move |secret| secret.namespace() == self.namespace);
        secrets.filter(|secret| !names::AGENT_SECRETS.contains(&secret.name()) && is_prunable(*secret))
    }

    pub fn credential(&self) -> Option<Access<'a>> {
        self.secret(names::AGENT).map(Access::from_credential)
    }

    pub fn previous(&self) -> Option<Access<'a>> {
        self.secret(names::PREVIOUS_CREDENTIAL).map(Access::from_credential)
    }

    pub fn bootstrap(&self) -> Option<Access<'a>> {
        let secret = self.secret(names::BOOTSTRAP_SECRET)?;
        Some(Access { secret, endpoint: Endpoint::of_secret(secret), token: secret.entry("token"), cluster: None })
    }

    /// What the agent would start with.
    pub fn access(&self) -> Option<Access<'a>> {
        self.credential().or_else(|| self.bootstrap())
    }

    /// Whether a move to another endpoint was interrupted before the credential was set aside. Finished with this
    /// endpoint, it would restart the agent for nothing.
    fn is_leaving(&self, Endpoint { url, ca }: &Endpoint) -> bool {
        let State { step, r#move, .. } = self.state();
        let to_set_aside = step.and_then(|restart| restart.credential);
        let here = Move::destination(url, &ca_digest(ca), &self.config().tls_mode).to_string();
        self.secret(names::AGENT).is_some_and(|credential| to_set_aside.as_deref() == Some(credential.uid()))
            && r#move.is_some_and(|record| !record.is_rolled_back && record.to != here)
    }

    /// Whether the agent here is that Cluster's. Another Cluster's agent is never ours to remove.
    pub fn belongs_to(&self, cluster: &Key, client_id: &str) -> bool {
        let has_its_id = !client_id.is_empty() && self.config().client_id == client_id;
        has_its_id || self.credential().is_some_and(|credential| credential.cluster.as_ref() == Some(cluster))
    }
}

/// Whether an agent manager made the object, and no user has pinned it.
pub fn is_prunable(object: &impl ObjectExt) -> bool {
    object.annotation(keys::SET_ID).is_some_and(|set| set.starts_with(names::BOOTSTRAP_SECRET))
        && !marks::is_pinned(object)
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// A way into the management cluster: the agent's credential, or the bootstrap Secret that gets one.
pub struct Access<'a> {
    pub secret: &'a Secret,
    pub endpoint: Endpoint,
    pub token: String,
    /// The Cluster that a credential was issued for.
    pub cluster: Option<Key>,
}

impl<'a> Access<'a> {
    fn from_credential(secret: &'a Secret) -> Self {
        let kubeconfig = yaml::parse(&secret.entry("kubeconfig")).unwrap_or_default();
        let ca = BASE64_STANDARD.decode(kubeconfig.text("/clusters/0/cluster/certificate-authority-data"));
        let url = kubeconfig.text("/clusters/0/cluster/server").to_owned();
        Self {
            secret,
            endpoint: Endpoint { url, ca: String::from_utf8_lossy(&ca.unwrap_or_default()).into_owned() },
            token: kubeconfig.text("/users/0/user/token").to_owned(),
            cluster: Some(Key::new(&secret.entry("clusterNamespace"), &secret.entry("clusterName"))),
        }
    }
}

/// The ServiceAccount behind a token, by the token's own claims. They are not verified, and only tell where to look.
#[derive(Deserialize)]
pub struct Account {
    #[serde(rename = "kubernetes.io/serviceaccount/namespace")]
    namespace: String,
    #[serde(rename = "kubernetes.io/serviceaccount/secret.name")]
    secret: String,
    #[serde(rename = "kubernetes.io/serviceaccount/service-account.uid")]
    pub uid: String,
}

impl Account {
    pub fn of(token: &str) -> Option<Self> {
        let claims: Self =
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
        (names::is_dns_label(&claims.namespace) && names::is_dns_subdomain(&claims.secret)).then_some(claims)
    }

    pub fn secret(&self) -> Key {
        Key::new(&self.namespace, &self.secret)
    }
}
