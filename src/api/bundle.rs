//! Fleet's Bundle and BundleDeployment, as far as they deliver the agent.

use arcstr::ArcStr;
use serde::Deserialize;
use serde_json::Value;

use super::{
    custom::{Custom, Spec},
    key::Key,
    kind::Kind,
    object::ObjectExt,
    pool,
};
use crate::{
    digest::Digest,
    fleet::{keys, names, objectset},
    json::JsonExt,
};

/// A Bundle can be large, so its spec is cut down as it is decoded.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Value")]
pub struct BundleSpec {
    digest: Digest,
    first_target: String,
    default_namespace: ArcStr,
}

impl Spec for BundleSpec {
    const KIND: Kind = Kind::Bundle;
}

impl From<Value> for BundleSpec {
    fn from(spec: Value) -> Self {
        Self {
            digest: Digest::of_json(&spec),
            first_target: spec.text("/targets/0/clusterName").to_owned(),
            default_namespace: pool::shared(spec.text("/defaultNamespace")),
        }
    }
}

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
    pub fn of(bundle: Custom<BundleSpec, ()>) -> Option<Self> {
        bundle.annotation(keys::SET_ID).filter(|set| *set == objectset::BUNDLE_SET)?;
        // A long name is shortened, so the target names the Cluster better, unless it was edited.
        let target = &bundle.spec.first_target;
        let from_name = bundle.name().strip_prefix(names::AGENT)?.strip_prefix('-')?;
        let cluster = if names::agent_bundle(target) == bundle.name() { target } else { from_name };
        Some(Self {
            uid: bundle.uid().into(),
            cluster: bundle.key().sibling(cluster).shared(),
            is_deleting: bundle.is_deleting(),
            spec: bundle.spec.digest,
            agent_namespace: bundle.spec.default_namespace,
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentSpec {
    #[serde(rename = "deploymentID")]
    deployment_id: Option<String>,
    paused: bool,
    off_schedule: bool,
}

impl Spec for DeploymentSpec {
    const KIND: Kind = Kind::BundleDeployment;
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeploymentStatus {
    #[serde(rename = "appliedDeploymentID")]
    applied_id: Option<String>,
    ready: bool,
}

/// What Fleet's controller has passed on to an agent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Delivery {
    /// Identifies the content that the agent is told to apply.
    pub manifest_id: Box<str>,
    /// A pause or a Schedule keeps new content from reaching the agent.
    pub is_frozen: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BundleDeployment {
    pub delivery: Delivery,
    /// The agent has content that it has not finished applying.
    pub is_applying: bool,
    pub is_ready: bool,
}

impl BundleDeployment {
    /// `None` unless it is being applied, or may belong to an agent's Bundle.
    pub fn of(deployment: Custom<DeploymentSpec, DeploymentStatus>) -> Option<Self> {
        let Custom { spec, status, .. } = &deployment;
        let is_frozen = spec.paused || spec.off_schedule;
        let is_applying = spec.deployment_id != status.applied_id && !is_frozen;
        let manifest_id = spec.deployment_id.as_deref().and_then(|id| id.split(':').next()).unwrap_or_default().into();
        let kept = Self { delivery: Delivery { manifest_id, is_frozen }, is_applying, is_ready: status.ready };
        (is_applying || deployment.name().starts_with(names::AGENT)).then_some(kept)
    }
}
