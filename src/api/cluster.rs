//! Fleet's Cluster.

use std::{collections::BTreeMap, time::Instant};

use arcstr::ArcStr;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{Key, Kind, RawObject, pool};
use crate::{
    fleet::{
        gojson::{self, Field, Presence::IfNotEmpty, Presence::IfSet, Type},
        keys, names,
        objectset::Owner,
        schemas,
    },
    json::JsonExt,
};

pub const HOLD_ANNOTATION: &str = "fleet-agent-operator.io/hold";
pub const REPAIR_ANNOTATION: &str = "fleet-agent-operator.io/repair";
const FINALIZER: &str = "fleet-agent-operator.io/remove-agent";

/// The fields of the spec that concern the agent.
pub const SPEC_FIELDS: &[Field] = &[
    Field("clientID", IfNotEmpty, &Type::Text),
    Field("kubeConfigSecret", IfNotEmpty, &Type::Text),
    Field("kubeConfigSecretNamespace", IfNotEmpty, &Type::Text),
    Field("agentNamespace", IfNotEmpty, &Type::Text),
    Field("privateRepoURL", IfNotEmpty, &Type::Text),
    Field("redeployAgentGeneration", IfNotEmpty, &Type::Integer),
    Field("paused", IfNotEmpty, &Type::Bool),
    Field("hostNetwork", IfNotEmpty, &Type::Bool),
    Field("agentEnvVars", IfNotEmpty, &schemas::ENV),
    Field("agentTolerations", IfSet, &schemas::TOLERATIONS),
    Field("agentAffinity", IfSet, &schemas::AFFINITY),
    Field("agentResources", IfSet, &schemas::RESOURCES),
    Field("agentPullSecrets", IfSet, &schemas::SECRET_NAMES),
    Field("agentSchedulingCustomization", IfSet, &schemas::SCHEDULING),
];

/// Status fields that Fleet's main controller owns. They are most of a Cluster's size.
const FOREIGN_STATUS: [&str; 3] = ["summary", "resourceCounts", "display"];

#[derive(Clone, Debug)]
pub struct Cluster {
    pub key: Key,
    pub uid: ArcStr,
    pub revision: u64,
    pub generation: i64,
    pub created: Timestamp,
    pub deleted: Option<Timestamp>,
    pub is_deleting: bool,
    pub has_our_finalizer: bool,
    pub is_held: bool,
    pub has_repairs_off: bool,
    pub labels: BTreeMap<String, String>,
    /// The token that a self-registered Cluster is bound to.
    pub registered_token: Option<ArcStr>,
    pub client_id: ArcStr,
    /// Set for imported Clusters, absent for self-registered ones.
    pub kubeconfig_secret: Option<Key>,
    /// `status.namespace`, empty until it is assigned. The agent can write it, so it is only a claim.
    pub namespace: Box<str>,
    pub check_in: Option<CheckIn>,
    // Compact JSON, which takes a tenth of the memory of a parsed tree.
    spec: Result<Box<str>, Box<str>>,
    status: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckIn {
    /// By the agent's clock.
    pub last_seen: Timestamp,
    /// By our clock, if we were watching when it arrived.
    pub witnessed: Option<Instant>,
    latest: Timestamp,
}

/// The write that puts our finalizer on a live Cluster or takes it off, if one is needed.
pub fn set_finalizer(live: &Value, is_wanted: bool) -> Option<super::Write> {
    let (ours, mut list): (Vec<Value>, _) =
        live.items("/metadata/finalizers").iter().cloned().partition(|name| name == FINALIZER);
    list.extend(is_wanted.then(|| FINALIZER.into()));
    let mut wanted = live.clone();
    crate::json::set(&mut wanted, "/metadata/finalizers", list.into());
    super::Write::change(live, &wanted).filter(|_| ours.is_empty() == is_wanted)
}

impl CheckIn {
    /// When the agent was last heard from, free of its clock's error where we know better.
    pub fn heard_at(&self, now: Timestamp) -> Timestamp {
        self.witnessed.and_then(|at| now.checked_sub(at.elapsed()).ok()).unwrap_or(self.last_seen)
    }
}

impl Cluster {
    pub fn from_raw(raw: &RawObject, previous: Option<&Self>) -> Self {
        let key = raw.key();
        let spec = RawObject::json(&raw.spec);
        let mut status = RawObject::json(&raw.status);
        if let Value::Object(fields) = &mut status {
            fields.retain(|name, _| !FOREIGN_STATUS.contains(&name.as_str()));
        }
        let previous = previous.filter(|old| *old.uid == *raw.uid());
        let check_in = status.time("/agent/lastSeen").map(|last_seen| match previous.and_then(|old| old.check_in) {
            // Fleet's main controller can write an old check-in back.
            Some(old) if last_seen <= old.last_seen || last_seen == old.latest => CheckIn { last_seen, ..old },
            _ => CheckIn { last_seen, witnessed: previous.map(|_| Instant::now()), latest: last_seen },
        });
        let secret_namespace = Some(spec.text("/kubeConfigSecretNamespace")).filter(|name| !name.is_empty());
        let kubeconfig_secret = Some(spec.text("/kubeConfigSecret"))
            .filter(|name| !name.is_empty())
            .map(|name| Key::new(secret_namespace.unwrap_or(key.namespace()), name).shared());
        let known: Map<String, Value> =
            SPEC_FIELDS.iter().map(|field| (field.0.to_owned(), spec[field.0].clone())).collect();
        let canonical = gojson::canonical(&known.into(), &Type::Struct(SPEC_FIELDS));
        Self {
            uid: pool::shared(raw.uid()),
            revision: raw.revision(),
            generation: raw.metadata.generation.unwrap_or_default(),
            created: raw.created(),
            deleted: raw.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            is_deleting: raw.is_deleting(),
            has_our_finalizer: raw.metadata.finalizers.iter().flatten().any(|name| name == FINALIZER),
            is_held: raw.annotation(HOLD_ANNOTATION) == Some("true"),
            has_repairs_off: raw.annotation(REPAIR_ANNOTATION) == Some("false"),
            labels: raw.metadata.labels.clone().unwrap_or_default(),
            registered_token: raw.annotation(keys::REGISTERED_TOKEN).map(pool::shared),
            client_id: pool::shared(spec.text("/clientID")),
            kubeconfig_secret,
            namespace: status.text("/namespace").into(),
            check_in,
            spec: canonical.map(|spec| spec.to_string().into()).map_err(|e| e.under("spec").to_string().into()),
            status: status.to_string().into(),
            key,
        }
    }

    /// The spec as Go would decode it, or the field that does not decode.
    pub fn spec(&self) -> Result<Value, &str> {
        self.spec.as_deref().map(|text| serde_json::from_str(text).unwrap_or_default()).map_err(|error| &**error)
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.status).unwrap_or_default()
    }

    /// Whether the Cluster is on its way out, or another manager has claimed it.
    pub fn is_skipped(&self) -> bool {
        self.is_deleting || self.labels.get(keys::CLUSTER_MANAGEMENT).is_some_and(|value| !value.is_empty())
    }

    /// The name for the namespace that holds this Cluster's BundleDeployments and its agent's account.
    pub fn default_namespace(&self) -> String {
        // A Cluster's name may have a dot, and a namespace's may not. The hash keeps it unique.
        names::cluster_namespace(self.key.namespace(), self.key.name()).replace('.', "-")
    }

    pub fn import_token(&self) -> Key {
        self.key.sibling(&names::import_token(self.key.name()))
    }

    pub fn bundle(&self) -> Key {
        self.key.sibling(&names::agent_bundle(self.key.name()))
    }

    pub fn as_owner(&self) -> Owner<'_> {
        Owner { kind: Kind::Cluster, key: &self.key, uid: &self.uid }
    }

    /// A patch that fails if the Cluster has changed since it was read.
    pub fn guarded(&self, mut patch: Value) -> Value {
        crate::json::merge(&mut patch, &json!({"metadata": {"resourceVersion": self.revision.to_string()}}));
        patch
    }

    /// Of Clusters that claim the same thing, the smallest keeps it.
    pub fn seniority(&self) -> (Timestamp, &Key) {
        (self.created, &self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_in_that_is_written_back_is_no_new_one() {
        let seen = |second, previous: Option<&Cluster>| {
            let status = json!({"agent": {"lastSeen": Timestamp::from_second(second).unwrap()}});
            Cluster::from_raw(&RawObject::from_value(&json!({"metadata": {}, "status": status})).unwrap(), previous)
        };
        let is_witnessed = |history: &[i64]| {
            let cluster = history.iter().fold(None, |previous, second| Some(seen(*second, previous.as_ref())));
            cluster.unwrap().check_in.unwrap().witnessed.is_some()
        };
        assert!(!is_witnessed(&[5, 4, 5]) && is_witnessed(&[5, 4, 6]));
        assert!(is_witnessed(&[999, 4, 5]), "the agent's clock was corrected");
    }
}
