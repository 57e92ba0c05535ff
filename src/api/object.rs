//! What all objects have in common, and one type for lists of objects of several kinds.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, Namespace, Pod, Secret, Service, ServiceAccount},
        networking::v1::NetworkPolicy,
        policy::v1::PodDisruptionBudget,
        rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
        scheduling::v1::PriorityClass,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    key::{Key, ObjectId, Reference},
    kind::Kind,
};

/// Reads metadata. A text that is absent reads as empty.
pub trait ObjectExt {
    fn kind(&self) -> Kind;
    fn metadata(&self) -> &ObjectMeta;
    fn metadata_mut(&mut self) -> &mut ObjectMeta;

    fn name(&self) -> &str {
        self.metadata().name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.metadata().namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.metadata().uid.as_deref().unwrap_or_default()
    }

    fn key(&self) -> Key {
        Key::new(self.namespace(), self.name())
    }

    fn id(&self) -> ObjectId {
        self.kind().id(&self.key())
    }

    fn reference(&self) -> Reference {
        self.id().with_uid(self.uid())
    }

    /// The resourceVersion. Kubernetes lets clients order those of one kind as integers.
    fn revision(&self) -> u64 {
        self.metadata().resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    fn generation(&self) -> i64 {
        self.metadata().generation.unwrap_or_default()
    }

    fn created(&self) -> Timestamp {
        self.metadata().creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default()
    }

    fn deleted(&self) -> Option<Timestamp> {
        self.metadata().deletion_timestamp.as_ref().map(|time| time.0)
    }

    fn is_deleting(&self) -> bool {
        self.deleted().is_some()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.metadata().labels.as_ref()?.get(key).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata().annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn owner(&self, kind: Kind) -> Option<&OwnerReference> {
        self.metadata().owner_references.iter().flatten().find(|owner| owner.kind == kind.name())
    }

    fn with_label(mut self, key: &str, value: &str) -> Self
    where
        Self: Sized,
    {
        self.metadata_mut().labels.get_or_insert_default().insert(key.to_owned(), value.to_owned());
        self
    }

    fn with_annotation(mut self, key: &str, value: &str) -> Self
    where
        Self: Sized,
    {
        self.metadata_mut().annotations.get_or_insert_default().insert(key.to_owned(), value.to_owned());
        self
    }
}

impl<K: Resource<DynamicType = ()>> ObjectExt for K {
    fn kind(&self) -> Kind {
        Kind::of::<K>()
    }

    fn metadata(&self) -> &ObjectMeta {
        self.meta()
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        self.meta_mut()
    }
}

/// An object whose spec must keep fields that we do not know: a workload, or one of Fleet's that we write.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JsonObject {
    api_version: String,
    pub kind: Kind,
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Value,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub status: Value,
}

impl JsonObject {
    pub fn new(kind: Kind, key: &Key, spec: Value) -> Self {
        Self { api_version: kind.api_version().to_owned(), kind, metadata: key.metadata(), spec, status: Value::Null }
    }
}

impl ObjectExt for JsonObject {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// A type that an [`Object`] can hold.
pub trait Variant: ObjectExt + Into<Object> {
    fn of(object: &Object) -> Option<&Self>;
}

macro_rules! objects {
    ($($typed:ident),*) => {
        objects!(@all $($typed,)* JsonObject);

        impl Object {
            /// `None` if it is not an object of a kind that we know.
            pub fn from_json(value: &Value) -> Option<Self> {
                match Kind::deserialize(&value["kind"]).ok()? {
                    $(Kind::$typed => $typed::deserialize(value).map(Self::from).ok(),)*
                    _ => JsonObject::deserialize(value).map(Self::from).ok(),
                }
            }
        }
    };
    (@all $($variant:ident),*) => {
        #[derive(Clone, PartialEq, Serialize)]
        #[serde(untagged)]
        #[allow(clippy::enum_variant_names)]
        pub enum Object {
            $($variant(Box<$variant>),)*
        }

        impl ObjectExt for Object {
            fn kind(&self) -> Kind {
                match self { $(Self::$variant(object) => ObjectExt::kind(&**object),)* }
            }

            fn metadata(&self) -> &ObjectMeta {
                match self { $(Self::$variant(object) => &object.metadata,)* }
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                match self { $(Self::$variant(object) => &mut object.metadata,)* }
            }
        }

        $(impl From<$variant> for Object {
            fn from(object: $variant) -> Self {
                Self::$variant(Box::new(object))
            }
        }

        impl Variant for $variant {
            fn of(object: &Object) -> Option<&Self> {
                if let Object::$variant(object) = object { Some(object) } else { None }
            }
        })*
    };
}

objects! {
    Namespace, ConfigMap, Secret, ServiceAccount, Service, Pod, Role, RoleBinding, ClusterRole, ClusterRoleBinding,
    NetworkPolicy, PodDisruptionBudget, PriorityClass
}

/// It may be a Secret, so even debug output only names it.
impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id())
    }
}
