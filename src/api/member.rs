//! An object that belongs to a token or a registration on the management cluster.

use serde_json::{Value, json};
use uuid::Uuid;

use super::{Key, Kind, ObjectId, RawObject};
use crate::{
    digest::Digest,
    fleet::{keys, objectset},
    json,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The API server makes every UID a UUID, which takes a quarter of its text's memory.
    pub uid: Uuid,
    pub owner: ObjectId,
    /// Of the rules, subjects and role, so that an edit shows without a read.
    pub grants: Digest,
    /// The user has exempted it from pruning.
    pub is_pinned: bool,
}

impl Member {
    /// `None` for an object of any other set.
    pub fn from_raw(raw: &RawObject) -> Option<Self> {
        let kind = match raw.annotation(keys::SET_ID)? {
            objectset::TOKEN_SET => Kind::ClusterRegistrationToken,
            objectset::REGISTRATION_SET => Kind::ClusterRegistration,
            _ => return None,
        };
        let owner = Key::new(raw.annotation(keys::SET_OWNER_NAMESPACE)?, raw.annotation(keys::SET_OWNER_NAME)?);
        let [rules, subjects, role] = [&raw.rules, &raw.subjects, &raw.role_ref].map(RawObject::json);
        Some(Self {
            uid: raw.uid().parse().unwrap_or_default(),
            owner: kind.id(&owner.shared()),
            grants: grants(&json!({"rules": rules, "subjects": subjects, "roleRef": role})),
            is_pinned: raw.label(keys::SET_PRUNE) == Some("false"),
        })
    }
}

pub fn grants(object: &Value) -> Digest {
    Digest::of_json(&["rules", "subjects", "roleRef"].map(|field| json::or_null(object[field].clone())).into())
}
