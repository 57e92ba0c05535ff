//! A write as data, so that pure code can decide on it and a thin layer can send or print it.

use std::fmt;

use serde_json::Value;

use super::ObjectId;
use crate::json::{self, JsonExt};

#[derive(Clone, PartialEq)]
pub enum Write {
    Create(Value),
    /// A create that becomes a patch if the object turns out to exist.
    Upsert(Value),
    /// A JSON merge patch.
    Patch(ObjectId, Value),
    PatchStatus(ObjectId, Value),
    /// The UID keeps a stale view from deleting a successor.
    Delete {
        id: ObjectId,
        uid: String,
        resource_version: Option<String>,
        propagation: Propagation,
    },
}

/// What becomes of a deleted object's dependents.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
pub enum Propagation {
    Background,
    Orphan,
}

impl Write {
    /// The patch from `live` to `wanted`, which fails if the object has changed since it was read.
    pub fn change(live: &Value, wanted: &Value) -> Option<Self> {
        let mut patch = json::merge_patch(live, wanted)?;
        json::set(&mut patch, "/metadata/resourceVersion", live.at("/metadata/resourceVersion").clone());
        Some(Self::Patch(ObjectId::of(live), patch))
    }

    pub fn delete(live: &Value) -> Self {
        Self::delete_by_uid(ObjectId::of(live), live.uid())
    }

    pub fn delete_by_uid(id: ObjectId, uid: &str) -> Self {
        Self::Delete { id, uid: uid.to_owned(), resource_version: None, propagation: Propagation::Background }
    }

    pub fn with_propagation(mut self, chosen: Propagation) -> Self {
        if let Self::Delete { propagation, .. } = &mut self {
            *propagation = chosen;
        }
        self
    }

    pub fn id(&self) -> ObjectId {
        match self {
            Self::Create(object) | Self::Upsert(object) => ObjectId::of(object),
            Self::Patch(id, _) | Self::PatchStatus(id, _) | Self::Delete { id, .. } => id.clone(),
        }
    }

    pub fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) | Self::Upsert(_) => "create",
            Self::Patch(..) | Self::PatchStatus(..) => "patch",
            Self::Delete { .. } => "delete",
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb(), self.id())
    }
}

/// Bodies hold secrets, so even debug output leaves them out.
impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
