//! Fleet's ClusterRegistration: an agent's request for a credential.

use std::collections::BTreeMap;

use arcstr::ArcStr;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{
    custom::{Custom, Spec},
    key::{Key, Reference},
    kind::Kind,
    marks::TROUBLE_ANNOTATION,
    object::ObjectExt,
    pool,
};
use crate::{
    fleet::{keys, names},
    json, limits,
};

/// Orders requests from the same second: the resourceVersion at which we first saw each.
pub const SEQUENCE_ANNOTATION: &str = "fleet-agent-operator.io/sequence";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
    /// It says that an operator has made it, to ship its credential. Its owner shows whether that is true.
    pub is_issued: bool,
    /// Its spec is past the limit, and is ignored.
    pub is_oversized: bool,
    pub trouble: Option<Box<str>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    #[serde(rename = "clientID")]
    client_id: String,
    client_random: String,
    cluster_labels: BTreeMap<String, String>,
}

/// Anyone with a token writes it, so the labels of an oversized one are dropped as it is decoded.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Value")]
pub struct RegistrationSpec {
    request: Request,
    is_oversized: bool,
}

impl Spec for RegistrationSpec {
    const KIND: Kind = Kind::ClusterRegistration;
}

impl From<Value> for RegistrationSpec {
    fn from(mut spec: Value) -> Self {
        let is_oversized = spec.to_string().len() > limits::REGISTRATION_BYTES;
        if is_oversized {
            json::set(&mut spec, &["clusterLabels"], Value::Null);
        }
        // Go reads a label of `null` as empty.
        let labels = spec.get_mut("clusterLabels").and_then(Value::as_object_mut).into_iter().flatten();
        labels.for_each(|(_, label)| *label = label.as_str().unwrap_or_default().into());
        Self { request: serde_json::from_value(spec).unwrap_or_default(), is_oversized }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RegistrationStatus {
    cluster_name: String,
    granted: bool,
}

impl Registration {
    /// `None` for a request that is meant for another manager.
    pub fn of(stored: Custom<RegistrationSpec, RegistrationStatus>) -> Option<Self> {
        let is_issued = match stored.label(keys::CLUSTER_MANAGEMENT) {
            None | Some("") => false,
            Some(super::OPERATOR) => true,
            Some(_) => return None,
        };
        let (key, status) = (stored.key().shared(), &stored.status);
        let is_oversized = stored.spec.is_oversized && !status.granted;
        let request = if is_oversized { Request::default() } else { stored.spec.request.clone() };
        let cluster = (!status.cluster_name.is_empty()).then(|| key.sibling(&status.cluster_name).shared());
        let sequence = stored.annotation(SEQUENCE_ANNOTATION).and_then(|text| text.parse().ok());
        let credential_secret = match request.client_random.as_str() {
            "" => String::new(),
            random => names::credential_secret(&request.client_id, random),
        };
        Some(Self {
            uid: stored.uid().into(),
            created: stored.created(),
            sequence: sequence.unwrap_or(u64::MAX).min(stored.revision()),
            client_id: pool::shared(&request.client_id),
            credential_secret: credential_secret.into(),
            token: pool::shared(stored.label(keys::REGISTRATION_TOKEN).unwrap_or_default()),
            cluster_labels: if cluster.is_none() { request.cluster_labels } else { BTreeMap::new() },
            cluster,
            owner_uid: stored.owner(Kind::Cluster).map(|owner| pool::shared(&owner.uid)),
            is_granted: status.granted,
            is_issued,
            is_oversized,
            trouble: stored.annotation(TROUBLE_ANNOTATION).map(Box::from),
            key,
        })
    }

    pub fn carry_over(&mut self, old: &Self) {
        if self.uid == old.uid {
            self.sequence = old.sequence;
        }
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

    pub fn reference(&self) -> Reference {
        Kind::ClusterRegistration.id(&self.key).with_uid(&self.uid)
    }
}
