//! Fleet's ClusterRegistration: an agent's request for a credential.

use std::collections::BTreeMap;

use arcstr::ArcStr;
use jiff::Timestamp;
use serde_json::Value;

use super::{Key, Kind, RawObject, TROUBLE_ANNOTATION, pool};
use crate::{
    fleet::{keys, names, objectset::Owner},
    json::JsonExt,
    limits,
};

/// Orders requests from the same second: the resourceVersion at which we first saw each.
pub const SEQUENCE_ANNOTATION: &str = "fleet-agent-operator.io/sequence";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub key: Key,
    pub uid: Box<str>,
    pub created: Timestamp,
    pub sequence: u64,
    pub client_id: ArcStr,
    /// The Secret from which the agent collects its credential. Empty without a `clientRandom`.
    pub credential_secret: Box<str>,
    /// The token that the request names, empty if none. Anyone can claim any name.
    pub token: ArcStr,
    /// Only kept until the request has a Cluster.
    pub cluster_labels: BTreeMap<String, String>,
    /// `status.clusterName`, in the same namespace.
    pub cluster: Option<Key>,
    pub owner_uid: Option<ArcStr>,
    pub is_granted: bool,
    /// Its spec was not read.
    pub is_oversized: bool,
    pub trouble: Option<Box<str>>,
}

impl Registration {
    /// `None` for a request that is meant for another manager.
    pub fn from_raw(raw: &RawObject, previous: Option<&Self>) -> Option<Self> {
        if raw.label(keys::CLUSTER_MANAGEMENT).is_some_and(|value| !value.is_empty()) {
            return None;
        }
        let (key, status) = (raw.key(), RawObject::json(&raw.status));
        let is_oversized = status["granted"] != true
            && raw.spec.as_ref().is_some_and(|spec| spec.get().len() > limits::REGISTRATION_BYTES);
        let spec = if is_oversized { Value::Null } else { RawObject::json(&raw.spec) };
        let cluster =
            Some(status.text("/clusterName")).filter(|name| !name.is_empty()).map(|name| key.sibling(name).shared());
        let labels = spec["clusterLabels"].as_object().filter(|_| cluster.is_none()).into_iter().flatten();
        let remembered = previous.filter(|old| &*old.uid == raw.uid()).map(|old| old.sequence);
        let recorded = || raw.annotation(SEQUENCE_ANNOTATION)?.parse().ok().filter(|at| *at < raw.revision());
        let credential_secret = match spec.text("/clientRandom") {
            "" => String::new(),
            random => names::credential_secret(spec.text("/clientID"), random),
        };
        Some(Self {
            uid: raw.uid().into(),
            created: raw.created(),
            sequence: remembered.or_else(recorded).unwrap_or(raw.revision()),
            client_id: pool::shared(spec.text("/clientID")),
            credential_secret: credential_secret.into(),
            token: pool::shared(raw.label(keys::REGISTRATION_TOKEN).unwrap_or_default()),
            cluster_labels: labels.map(|(name, value)| (name.clone(), value.text("").to_owned())).collect(),
            cluster,
            owner_uid: raw.owner(Kind::Cluster).map(|owner| pool::shared(&owner.uid)),
            is_granted: status["granted"] == Value::Bool(true),
            is_oversized,
            trouble: raw.annotation(TROUBLE_ANNOTATION).map(Box::from),
            key,
        })
    }

    /// The workspace and clientID. Requests that share them are reconciled together.
    pub fn client(&self) -> Key {
        self.key.sibling(&self.client_id)
    }

    pub fn order(&self) -> (Timestamp, u64) {
        (self.created, self.sequence)
    }

    pub fn account(&self, cluster_namespace: &str) -> Key {
        Key::new(cluster_namespace, &names::account(self.key.name(), &self.uid))
    }

    pub fn account_secret(&self, cluster_namespace: &str) -> Key {
        Key::new(cluster_namespace, &names::account_secret(self.account(cluster_namespace).name()))
    }

    pub fn as_owner(&self) -> Owner<'_> {
        Owner { kind: Kind::ClusterRegistration, key: &self.key, uid: &self.uid }
    }
}
