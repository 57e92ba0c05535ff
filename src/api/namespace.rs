//! What the cache keeps of a Namespace.

use super::{finalizer::KEEP_LABEL, key::Key, object::ObjectExt};
use crate::fleet::keys;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceMeta {
    pub uid: Box<str>,
    pub is_deleting: bool,
    pub is_kept: bool,
    /// The Cluster for which it was created.
    pub cluster: Option<Key>,
}

impl NamespaceMeta {
    pub fn of(namespace: &impl ObjectExt) -> Self {
        let cluster = namespace.annotation(keys::CLUSTER_NAMESPACE).zip(namespace.annotation(keys::CLUSTER));
        Self {
            uid: namespace.uid().into(),
            is_deleting: namespace.is_deleting(),
            is_kept: namespace.label(KEEP_LABEL).is_some(),
            cluster: cluster
                .filter(|_| namespace.label(keys::MANAGED) == Some("true"))
                .map(|(workspace, name)| Key::new(workspace, name).shared()),
        }
    }
}
