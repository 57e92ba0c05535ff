//! The live objects of a downstream cluster, and what they say about an agent.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde_json::Value;

use super::{
    compare::workload,
    endpoint::Endpoint,
    render::{OWN_SECRETS, PREVIOUS_CREDENTIAL},
    state::State,
};
use crate::{
    api::{Key, Kind, ObjectId},
    fleet::{keys, names},
    json::{JsonExt, decode_base64},
    yaml,
};

#[derive(Clone, Default)]
pub struct Observed {
    objects: BTreeMap<ObjectId, Value>,
    /// Other namespaces that hold this Cluster's agent, from before a move.
    pub former_namespaces: Vec<String>,
}

impl Observed {
    pub fn insert(&mut self, object: Value) {
        self.objects.insert(ObjectId::of(&object), object);
    }

    pub fn get(&self, id: &ObjectId) -> Option<&Value> {
        self.objects.get(id)
    }

    #[cfg(test)]
    pub fn remove(&mut self, id: &ObjectId) -> Option<Value> {
        self.objects.remove(id)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |(id, _)| id.kind == kind).map(|(_, object)| object)
    }

    pub fn agent<'a>(&'a self, namespace: &'a str) -> LiveAgent<'a> {
        LiveAgent { observed: self, namespace }
    }

    pub fn formers(&self) -> impl Iterator<Item = LiveAgent<'_>> {
        self.former_namespaces.iter().map(|namespace| self.agent(namespace))
    }

    /// The management URL and CA that the agent has, wherever it lives.
    pub fn deployed_endpoint(&self, namespace: &str) -> Option<Endpoint> {
        let mut agents = std::iter::once(self.agent(namespace)).chain(self.formers());
        let access = agents.find_map(|agent| agent.access().or(agent.previous()))?;
        Some(access.endpoint).filter(|endpoint| !endpoint.url.is_empty())
    }
}

/// The agent's objects in one namespace.
#[derive(Clone, Copy)]
pub struct LiveAgent<'a> {
    observed: &'a Observed,
    pub namespace: &'a str,
}

impl<'a> LiveAgent<'a> {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&'a Value> {
        self.observed.get(&kind.named(self.namespace, name))
    }

    fn all(&self, kind: Kind) -> impl Iterator<Item = &'a Value> + use<'a> {
        let namespace = self.namespace;
        self.observed.all(kind).filter(move |object| object.text("/metadata/namespace") == namespace)
    }

    pub fn config_map(&self) -> Option<&'a Value> {
        self.get(Kind::ConfigMap, names::AGENT)
    }

    /// The content of the ConfigMap, `null` if it is missing or unreadable.
    pub fn config(&self) -> Value {
        self.config_map().and_then(|map| yaml::parse(map.text("/data/config")).ok()).unwrap_or_default()
    }

    pub fn state(&self) -> State {
        self.config_map().map(State::of).unwrap_or_default()
    }

    /// Usually one. There are two while a StatefulSet gives way to a Deployment.
    pub fn workloads(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        let agent = *self;
        [Kind::Deployment, Kind::StatefulSet].into_iter().filter_map(move |kind| agent.get(kind, names::AGENT))
    }

    pub fn is_running(&self) -> bool {
        self.workloads().any(|live| workload::replicas(live) > 0)
    }

    /// Every pod, also those that are ending.
    pub fn all_pods(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        self.all(Kind::Pod).filter(|pod| !matches!(pod.text("/status/phase"), "Failed" | "Succeeded"))
    }

    pub fn pods(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        self.all_pods().filter(|pod| !pod.is_deleting())
    }

    /// The pull Secrets that an agent manager copied here.
    pub fn copied_secrets(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        self.all(Kind::Secret).filter(|secret| !OWN_SECRETS.contains(&secret.name()) && is_prunable(secret))
    }

    pub fn credential(&self) -> Option<Access<'a>> {
        self.get(Kind::Secret, names::AGENT).map(Access::from_credential)
    }

    pub fn previous(&self) -> Option<Access<'a>> {
        self.get(Kind::Secret, PREVIOUS_CREDENTIAL).map(Access::from_credential)
    }

    pub fn bootstrap(&self) -> Option<Access<'a>> {
        self.get(Kind::Secret, names::BOOTSTRAP_SECRET).map(Access::from_bootstrap)
    }

    /// What the agent would start with.
    pub fn access(&self) -> Option<Access<'a>> {
        self.credential().or(self.bootstrap())
    }

    /// Whether the agent here is that Cluster's. Another Cluster's agent is never ours to remove.
    pub fn belongs_to(&self, cluster: &Key, client_id: &str) -> bool {
        let has_its_id = !client_id.is_empty() && self.config()["clientID"] == client_id;
        has_its_id || self.credential().is_some_and(|credential| credential.cluster.as_ref() == Some(cluster))
    }
}

/// Whether an agent manager made the object, and no user has pinned it.
pub fn is_prunable(object: &Value) -> bool {
    object.annotation(keys::SET_ID).starts_with(names::BOOTSTRAP_SECRET) && object.label(keys::SET_PRUNE) != "false"
}

pub fn is_ready(pod: &Value) -> bool {
    pod.items("/status/conditions").iter().any(|c| c["type"] == "Ready" && c["status"] == "True")
}

/// A way into the management cluster: the agent's credential, or the bootstrap Secret that gets one.
pub struct Access<'a> {
    pub secret: &'a Value,
    pub endpoint: Endpoint,
    pub token: String,
    /// The Cluster that a credential was issued for.
    pub cluster: Option<Key>,
}

/// The ServiceAccount behind a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub secret: Key,
    pub uid: String,
}

impl<'a> Access<'a> {
    fn from_credential(secret: &'a Value) -> Self {
        let kubeconfig = yaml::parse(&secret.secret_text("kubeconfig")).unwrap_or_default();
        let server = &kubeconfig["clusters"][0]["cluster"];
        Self {
            secret,
            endpoint: Endpoint {
                url: server.text("/server").to_owned(),
                ca: decode_base64(server.text("/certificate-authority-data")),
            },
            token: kubeconfig["users"][0].text("/user/token").to_owned(),
            cluster: Some(Key::new(&secret.secret_text("clusterNamespace"), &secret.secret_text("clusterName"))),
        }
    }

    fn from_bootstrap(secret: &'a Value) -> Self {
        Self { secret, endpoint: Endpoint::of_secret(secret), token: secret.secret_text("token"), cluster: None }
    }

    pub fn account(&self) -> Option<Account> {
        Account::of(&self.token)
    }
}

impl Account {
    /// Reads the token's own claims. They are not verified, and only tell where to look.
    pub fn of(token: &str) -> Option<Self> {
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let claims = crate::json::parse(payload);
        let claim = |name: &str| claims[format!("kubernetes.io/serviceaccount/{name}")].as_str();
        let (namespace, secret) = (claim("namespace")?, claim("secret.name")?);
        let uid = claim("service-account.uid")?.to_owned();
        (names::is_dns_label(namespace) && names::is_dns_subdomain(secret))
            .then(|| Self { secret: Key::new(namespace, secret), uid })
    }
}
