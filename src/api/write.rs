//! A write as data, so that pure code can decide on it and a thin layer can send or print it.

use std::fmt;

use kube::api::{DeleteParams, Preconditions, PropagationPolicy};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    key::{ObjectId, Reference},
    object::ObjectExt,
};
use crate::json;

#[derive(Clone, PartialEq)]
pub struct Write {
    pub id: ObjectId,
    pub verb: Verb,
}

#[derive(Clone, PartialEq)]
pub enum Verb {
    Create(Value),
    /// A create that becomes a patch if the object turns out to exist.
    Upsert(Value),
    /// A JSON merge patch.
    Patch(Value),
    PatchStatus(Value),
    Delete(DeleteParams),
}

impl Write {
    pub fn create(object: &(impl ObjectExt + Serialize)) -> Self {
        Self { id: object.id(), verb: Verb::Create(json!(object)) }
    }

    pub fn upsert(object: &(impl ObjectExt + Serialize)) -> Self {
        Self { id: object.id(), verb: Verb::Upsert(json!(object)) }
    }

    /// The patch from `live` to `wanted`, which fails if the object has changed since it was read.
    pub fn change<K: ObjectExt + Serialize>(live: &K, wanted: &K) -> Option<Self> {
        Some(Self::patch(live.reference(), json::merge_patch(&json!(live), &json!(wanted))?).at(live.revision()))
    }

    /// Like every write to a [`Reference`], it names the UID, so that a stale view cannot change a successor.
    pub fn patch(Reference { id, uid }: Reference, mut patch: Value) -> Self {
        patch["metadata"]["uid"] = uid.into();
        Self { id, verb: Verb::Patch(patch) }
    }

    /// The API server ignores a UID here, so only [`Write::at`] keeps it from changing a successor.
    pub fn patch_status(id: ObjectId, status: impl Serialize) -> Self {
        Self { id, verb: Verb::PatchStatus(json!({"status": status})) }
    }

    pub fn delete(Reference { id, uid }: Reference) -> Self {
        let preconditions = Preconditions { uid: Some(uid), resource_version: None };
        Self { id, verb: Verb::Delete(DeleteParams::background().preconditions(preconditions)) }
    }

    /// Makes it fail with a conflict unless the object is still at this resourceVersion, which replaces a patch's UID.
    pub fn at(mut self, revision: u64) -> Self {
        let revision = revision.to_string();
        match &mut self.verb {
            Verb::Create(_) | Verb::Upsert(_) => {}
            // Another UID would be refused as invalid, which is not tried again as a conflict is.
            Verb::Patch(patch) | Verb::PatchStatus(patch) => {
                patch["metadata"]["resourceVersion"] = revision.into();
                json::set(patch, &["metadata", "uid"], Value::Null);
            }
            Verb::Delete(params) => params.preconditions.get_or_insert_default().resource_version = Some(revision),
        }
        self
    }

    /// Makes a delete leave the object's dependents alone.
    pub fn orphaning(mut self) -> Self {
        if let Verb::Delete(params) = &mut self.verb {
            params.propagation_policy = Some(PropagationPolicy::Orphan);
        }
        self
    }

    pub fn verb_name(&self) -> &'static str {
        match self.verb {
            Verb::Create(_) | Verb::Upsert(_) => "create",
            Verb::Patch(_) | Verb::PatchStatus(_) => "patch",
            Verb::Delete(_) => "delete",
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb_name(), self.id)
    }
}

/// Bodies hold secrets, so even debug output leaves them out.
impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
