//! Object sets: the labels and annotations by which Fleet finds and prunes what it made.

use serde_json::{Value, json};
use sha1::{Digest as _, Sha1};

use super::keys;
use crate::{
    api::{Key, Kind},
    json::{self, JsonExt},
};

pub const TOKEN_SET: &str = "cluster-group-token";
pub const REGISTRATION_SET: &str = "cluster-registration";
pub const BUNDLE_SET: &str = "fleet-manage-agent";
pub const BOOTSTRAP_SET: &str = "fleet-bootstrap";
pub const BOOTSTRAP_DATA_SET: &str = "fleet-bootstrap-data";

pub struct Owner<'a> {
    pub kind: Kind,
    pub key: &'a Key,
    pub uid: &'a str,
}

pub fn hash(id: &str, owner_gvk: &str, owner_name: &str, owner_namespace: &str) -> String {
    hex::encode(Sha1::digest([id, owner_gvk, owner_name, owner_namespace].concat()))
}

/// Marks an object as a member of a set that has no owner.
pub fn mark(mut object: Value, id: &str) -> Value {
    let marks = json!({"labels": {keys::SET_HASH: hash(id, "", "", "")}, "annotations": {keys::SET_ID: id}});
    json::merge(&mut object, &json!({"metadata": marks}));
    object
}

/// Marks an object as a member of an owner's set.
pub fn mark_owned(mut object: Value, id: &str, owner: &Owner) -> Value {
    let (name, namespace) = (owner.key.name(), owner.key.namespace());
    let gvk = format!("{}/{}, Kind={}", owner.kind.group(), owner.kind.version(), owner.kind);
    let mut marks = json!({
        "labels": {keys::SET_HASH: hash(id, &gvk, name, namespace)},
        "annotations": {
            keys::SET_ID: id,
            keys::SET_OWNER_GVK: gvk,
            keys::SET_OWNER_NAME: name,
            keys::SET_OWNER_NAMESPACE: namespace,
        },
    });
    // Kubernetes refuses owner references across namespaces.
    if namespace.is_empty() || namespace == object.text("/metadata/namespace") {
        let mut reference = owner_reference(owner);
        json::merge(&mut reference, &json!({"controller": false, "blockOwnerDeletion": false}));
        json::set(&mut marks, "/ownerReferences", json!([reference]));
    }
    json::merge(&mut object, &json!({"metadata": marks}));
    object
}

/// Adds the label under which Fleet's clean-up controller deletes an object whose owner is gone.
pub fn managed(mut object: Value) -> Value {
    json::set_path(&mut object, &["metadata", "labels", keys::MANAGED], "true".into());
    object
}

pub fn owner_reference(owner: &Owner) -> Value {
    json!({
        "apiVersion": owner.kind.api_version(),
        "kind": owner.kind.name(),
        "name": owner.key.name(),
        "uid": owner.uid,
    })
}
