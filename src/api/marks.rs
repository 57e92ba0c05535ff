//! The labels, annotations and owner references by which Fleet finds and prunes what it made.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::{key::Reference, object::ObjectExt};
use crate::fleet::{keys, objectset};

/// Why a token or a registration is stuck, as their status has no room for it. It also keeps a
/// restart from repeating the Event.
pub const TROUBLE_ANNOTATION: &str = "fleet-agent-operator.io/trouble";

/// Marks an object as a member of a set that has no owner.
pub fn in_set<K: ObjectExt>(object: K, set: &str) -> K {
    object.with_label(keys::SET_HASH, &objectset::hash(set, "", "", "")).with_annotation(keys::SET_ID, set)
}

/// Marks an object as a member of an owner's set.
pub fn in_owned_set<K: ObjectExt>(mut object: K, set: &str, owner: &Reference) -> K {
    let (kind, name, namespace) = (owner.id.kind, owner.id.key.name(), owner.id.key.namespace());
    let gvk = format!("{}/{}, Kind={kind}", kind.group(), kind.version());
    // Kubernetes refuses owner references across namespaces.
    if namespace.is_empty() || namespace == object.namespace() {
        let (controller, block_owner_deletion) = (Some(false), Some(false));
        object = owned_by(object, OwnerReference { controller, block_owner_deletion, ..owner_reference(owner) });
    }
    object
        .with_label(keys::SET_HASH, &objectset::hash(set, &gvk, name, namespace))
        .with_annotation(keys::SET_ID, set)
        .with_annotation(keys::SET_OWNER_GVK, &gvk)
        .with_annotation(keys::SET_OWNER_NAME, name)
        .with_annotation(keys::SET_OWNER_NAMESPACE, namespace)
}

/// Adds the label under which Fleet's clean-up controller deletes an object whose owner is gone.
pub fn managed<K: ObjectExt>(object: K) -> K {
    object.with_label(keys::MANAGED, "true")
}

/// Whether the user has exempted the object from pruning.
pub fn is_pinned(object: &impl ObjectExt) -> bool {
    object.label(keys::SET_PRUNE) == Some("false")
}

pub fn owned_by<K: ObjectExt>(mut object: K, owner: OwnerReference) -> K {
    object.metadata_mut().owner_references = Some(vec![owner]);
    object
}

pub fn owner_reference(Reference { id, uid }: &Reference) -> OwnerReference {
    OwnerReference {
        api_version: id.kind.api_version().to_owned(),
        kind: id.kind.name().to_owned(),
        name: id.key.name().to_owned(),
        uid: uid.clone(),
        ..OwnerReference::default()
    }
}

/// `live` with the marks of `wanted`. Fleet's record of what it last applied goes, since it would no longer be true.
pub fn adopted<K: ObjectExt + Clone>(live: &K, wanted: &K) -> K {
    let (mut adopted, wanted) = (live.clone(), wanted.metadata().clone());
    let metadata = adopted.metadata_mut();
    for (own, marks) in [(&mut metadata.labels, wanted.labels), (&mut metadata.annotations, wanted.annotations)] {
        own.get_or_insert_default().extend(marks.into_iter().flatten());
        own.iter_mut().for_each(|own| drop(own.remove(keys::SET_APPLIED)));
    }
    metadata.owner_references = wanted.owner_references.or(metadata.owner_references.take());
    adopted
}
