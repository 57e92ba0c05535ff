//! An account, role, binding or Secret that belongs to a token or a registration on the management cluster.

use serde_json::json;
use uuid::Uuid;

use super::{
    key::{Key, ObjectId},
    kind::Kind,
    marks,
    object::{Object, ObjectExt},
    write::Write,
};
use crate::{
    digest::Digest,
    fleet::{keys, objectset},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The API server makes every UID a UUID, which takes a quarter of its text's memory.
    pub uid: Uuid,
    pub owner: ObjectId,
    /// Of the rules, subjects and role, so that an edit shows without a read.
    pub grants: Digest,
    pub is_pinned: bool,
}

impl Member {
    /// `None` for an object of any other set.
    pub fn of(object: &Object) -> Option<Self> {
        let grants = match object {
            Object::Role(role) => Digest::of_fields(&role.rules),
            Object::RoleBinding(it) => Digest::of_json(&json!([it.subjects, it.role_ref])),
            Object::ClusterRoleBinding(it) => Digest::of_json(&json!([it.subjects, it.role_ref])),
            _ => Digest::default(),
        };
        Some(Self { grants, ..Self::of_metadata(object)? })
    }

    /// The write that deletes it, unless the user has pinned it.
    pub fn removal(&self, id: ObjectId) -> Option<Write> {
        (!self.is_pinned).then(|| Write::delete(id.with_uid(self.uid)))
    }

    pub fn of_metadata(object: &impl ObjectExt) -> Option<Self> {
        let kind = match object.annotation(keys::SET_ID)? {
            objectset::TOKEN_SET => Kind::ClusterRegistrationToken,
            objectset::REGISTRATION_SET => Kind::ClusterRegistration,
            _ => return None,
        };
        let owner = Key::new(object.annotation(keys::SET_OWNER_NAMESPACE)?, object.annotation(keys::SET_OWNER_NAME)?);
        let (uid, is_pinned) = (object.uid().parse().unwrap_or_default(), marks::is_pinned(object));
        Some(Self { uid, owner: kind.id(&owner.shared()), grants: Digest::default(), is_pinned })
    }
}
