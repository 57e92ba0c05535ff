//! Fleet's Bundle and BundleDeployment, as far as they deliver the agent.

use serde::Deserialize;

use super::{Key, RawObject};
use crate::{
    digest::Digest,
    fleet::{keys, names, objectset},
    json::JsonExt,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentBundle {
    pub uid: Box<str>,
    pub cluster: Key,
    pub spec: Digest,
    pub agent_namespace: Box<str>,
    pub is_deleting: bool,
}

impl AgentBundle {
    /// `None` for any other Bundle.
    pub fn from_raw(raw: &RawObject) -> Option<Self> {
        if raw.annotation(keys::SET_ID) != Some(objectset::BUNDLE_SET) {
            return None;
        }
        let (key, spec) = (raw.key(), RawObject::json(&raw.spec));
        // A long name is shortened, so the target is the better witness unless it was edited.
        let target = spec["targets"][0].text("/clusterName");
        let from_name = key.name().strip_prefix(names::AGENT)?.strip_prefix('-')?;
        let cluster = if names::agent_bundle(target) == key.name() { target } else { from_name };
        Some(Self {
            uid: raw.uid().into(),
            cluster: key.sibling(cluster),
            spec: Digest::of_json(&spec),
            agent_namespace: spec.text("/defaultNamespace").into(),
            is_deleting: raw.is_deleting(),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BundleDeployment {
    /// Identifies the content that the agent is told to apply.
    pub manifest_id: Box<str>,
    /// A pause or a Schedule keeps new content from reaching the agent.
    pub is_frozen: bool,
}

impl BundleDeployment {
    /// `None` unless it may belong to an agent's Bundle.
    pub fn from_raw(raw: &RawObject) -> Option<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Spec {
            #[serde(rename = "deploymentID")]
            deployment_id: Option<String>,
            paused: bool,
            off_schedule: bool,
        }
        if !raw.metadata.name.as_ref()?.starts_with(names::AGENT) {
            return None;
        }
        let spec: Spec = RawObject::lenient(&raw.spec);
        let deployment_id = spec.deployment_id.unwrap_or_default();
        Some(Self {
            manifest_id: deployment_id.split(':').next().unwrap_or_default().into(),
            is_frozen: spec.paused || spec.off_schedule,
        })
    }
}
