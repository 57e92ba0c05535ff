//! How objects are named.

use std::fmt;

use arcstr::ArcStr;
use serde_json::Value;

use super::{Kind, pool};
use crate::json::JsonExt;

/// A namespace, empty for cluster-wide objects, and a name. One pointer, as caches hold many.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(ArcStr);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, name].join("/").into())
    }

    /// The copy to keep for long.
    pub fn shared(&self) -> Self {
        Self(pool::shared(&self.0))
    }

    pub fn global(name: &str) -> Self {
        Self::new("", name)
    }

    /// Sorts before every other key.
    pub fn lowest() -> Self {
        Self(ArcStr::new())
    }

    pub fn of(object: &Value) -> Self {
        Self::new(object.text("/metadata/namespace"), object.name())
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

impl ObjectId {
    /// The identity of an object that we rendered, or that the client returned: both carry a known kind.
    pub fn of(object: &Value) -> Self {
        let kind = object.text("/kind").parse().expect("objects are stamped with their kind on entry");
        Self { kind, key: Key::of(object) }
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key)
    }
}
