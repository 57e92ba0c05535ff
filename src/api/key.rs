//! How objects are named.

use std::fmt;

use arcstr::ArcStr;
use kube::api::ObjectMeta;

use super::{kind::Kind, pool};

/// A namespace, empty for cluster-wide objects, and a name. One pointer, as caches hold many.
/// The default sorts before every other key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(ArcStr);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, name].join("/").into())
    }

    /// The same key from the pool of names, for keeping in a cache.
    pub fn shared(&self) -> Self {
        Self(pool::shared(&self.0))
    }

    pub fn global(name: &str) -> Self {
        Self::new("", name)
    }

    /// For a new object of this name.
    pub fn metadata(&self) -> ObjectMeta {
        let namespace = Some(self.namespace().to_owned()).filter(|namespace| !namespace.is_empty());
        ObjectMeta { name: Some(self.name().to_owned()), namespace, ..ObjectMeta::default() }
    }

    /// Another name in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self::new(self.namespace(), name)
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.strip_prefix('/').unwrap_or(&self.0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId {
    pub kind: Kind,
    pub key: Key,
}

impl Kind {
    pub fn id(self, key: &Key) -> ObjectId {
        ObjectId { kind: self, key: key.clone() }
    }

    pub fn named(self, namespace: &str, name: &str) -> ObjectId {
        ObjectId { kind: self, key: Key::new(namespace, name) }
    }
}

/// One object, told by its UID from any other that has had its name.
#[derive(Clone)]
pub struct Reference {
    pub id: ObjectId,
    pub uid: String,
}

impl ObjectId {
    pub fn with_uid(self, uid: impl ToString) -> Reference {
        Reference { id: self, uid: uid.to_string() }
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key)
    }
}
