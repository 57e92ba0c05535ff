//! Fleet's Bundle and BundleDeployment, as far as they deliver the agent.

use arcstr::ArcStr;
use serde::Deserialize;

use super::{Key, RawObject, pool};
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
    pub agent_namespace: ArcStr,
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
            cluster: key.sibling(cluster).shared(),
            spec: Digest::of_json(&spec),
            agent_namespace: pool::shared(spec.text("/defaultNamespace")),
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
    /// The agent has content that it has not finished applying.
    pub is_applying: bool,
    pub is_ready: bool,
}

impl BundleDeployment {
    /// `None` unless it is being applied, or may belong to an agent's Bundle.
    pub fn from_raw(raw: &RawObject) -> Option<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Spec {
            #[serde(rename = "deploymentID")]
            deployment_id: Option<String>,
            paused: bool,
            off_schedule: bool,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Status {
            #[serde(rename = "appliedDeploymentID")]
            applied_id: Option<String>,
            ready: bool,
        }
        let (spec, status): (Spec, Status) = (RawObject::lenient(&raw.spec), RawObject::lenient(&raw.status));
        let is_frozen = spec.paused || spec.off_schedule;
        let is_applying = spec.deployment_id != status.applied_id && !is_frozen;
        if !is_applying && !raw.metadata.name.as_ref()?.starts_with(names::AGENT) {
            return None;
        }
        let manifest_id = spec.deployment_id.unwrap_or_default().split(':').next().unwrap_or_default().into();
        Some(Self { manifest_id, is_frozen, is_applying, is_ready: status.ready })
    }
}
