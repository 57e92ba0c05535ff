//! A custom resource, decoded so that one malformed object cannot fail a list, and with it every reconcile.

use std::borrow::Cow;

use kube::{Resource, api::ObjectMeta, core::NamespaceResourceScope};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use super::kind::Kind;
use crate::json;

/// The spec of a custom resource, which tells its kind.
pub trait Spec: DeserializeOwned + Default {
    const KIND: Kind;
}

#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "S: Spec, T: DeserializeOwned + Default")]
pub struct Custom<S, T> {
    pub metadata: ObjectMeta,
    #[serde(default, deserialize_with = "lenient")]
    pub spec: S,
    #[serde(default, deserialize_with = "lenient")]
    pub status: T,
}

/// The default in place of what does not decode. Fleet's CRDs allow `null` in many fields, where it means absent.
pub fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(serde_json::from_value(json::without_nulls(Value::deserialize(deserializer)?)).unwrap_or_default())
}

impl<S: Spec, T> Custom<S, T> {
    /// `#[resource(inherit)]` calls this by name, and could not choose between `Resource` and `ObjectExt`.
    pub fn kind((): &()) -> Cow<'_, str> {
        S::KIND.name().into()
    }
}

impl<S: Spec, T> Resource for Custom<S, T> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        S::KIND.name().into()
    }

    fn group((): &()) -> Cow<'_, str> {
        S::KIND.group().into()
    }

    fn version((): &()) -> Cow<'_, str> {
        S::KIND.version().into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        S::KIND.plural().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Metadata to keep for long, with these annotations alone.
pub fn slim(mut metadata: ObjectMeta, annotations: &[&str]) -> ObjectMeta {
    metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| annotations.contains(&key.as_str())));
    metadata.annotations.take_if(|kept| kept.is_empty());
    ObjectMeta { owner_references: None, managed_fields: None, ..metadata }
}
