//! Fleet's Bundle and BundleDeployment, as far as they deliver the agent and our errands.

use arcstr::ArcStr;
use serde::Deserialize;
use serde_json::Value;
use strum::IntoEnumIterator as _;

use super::{
    custom::{Custom, Spec},
    finalizer::Finalizer,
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

/// On a Cluster, its own UID. Our errands target it, since a name can match other Clusters too.
pub const UID_LABEL: &str = "fleet-agent-operator.io/uid";

/// What we ask of an agent through a Bundle other than its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter)]
pub enum Errand {
    RouteTest,
    Credential,
    Removal,
}

impl Errand {
    /// None begins with `fleet-agent`, which an agent takes for its own Bundle.
    pub fn chart(self) -> &'static str {
        match self {
            Self::RouteTest => "agent-route-test",
            Self::Credential => "agent-credential",
            Self::Removal => "agent-removal",
        }
    }

    pub fn bundle(self, id: &str) -> String {
        format!("{}-{id}", self.chart())
    }

    /// By the name of a Bundle or BundleDeployment.
    pub fn of(name: &str) -> Option<Self> {
        let (chart, id) = name.rsplit_once('-')?;
        let is_an_id = id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        Self::iter().find(|errand| is_an_id && errand.chart() == chart)
    }
}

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
    pub is_errand: bool,
}

impl AgentBundle {
    /// `None` unless it is an agent's own, or an errand.
    pub fn of(bundle: Custom<BundleSpec, ()>) -> Option<Self> {
        let target = &bundle.spec.first_target;
        let cluster = match bundle.annotation(keys::SET_ID)? {
            objectset::ERRAND_SET => target,
            // A long name is shortened, so the target names the Cluster better, unless it was edited.
            objectset::BUNDLE_SET if names::agent_bundle(target) == bundle.name() => target,
            objectset::BUNDLE_SET => bundle.name().strip_prefix(names::AGENT)?.strip_prefix('-')?,
            _ => return None,
        };
        Some(Self {
            uid: bundle.uid().into(),
            cluster: bundle.key().sibling(cluster).shared(),
            is_deleting: bundle.is_deleting(),
            is_errand: Errand::of(bundle.name()).is_some(),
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
    release: String,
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
    /// The agent has installed the content. It also calls content applied that Helm has refused.
    pub is_installed: bool,
    pub is_errand: bool,
    /// It has our finalizer.
    pub is_held: bool,
}

impl BundleDeployment {
    /// `None` unless it is being applied, is held, or may belong to one of our Bundles.
    pub fn of(deployment: Custom<DeploymentSpec, DeploymentStatus>) -> Option<Self> {
        let Custom { spec, status, .. } = &deployment;
        let is_frozen = spec.paused || spec.off_schedule;
        let is_applying = spec.deployment_id != status.applied_id && !is_frozen;
        let manifest_id = spec.deployment_id.as_deref().and_then(|id| id.split(':').next()).unwrap_or_default().into();
        let kept = Self {
            delivery: Delivery { manifest_id, is_frozen },
            is_applying,
            is_ready: status.ready,
            is_installed: spec.deployment_id == status.applied_id && (status.ready || !status.release.is_empty()),
            is_errand: Errand::of(deployment.name()).is_some(),
            is_held: Finalizer::Revocation.is_on(&deployment),
        };
        (is_applying || kept.is_errand || kept.is_held || deployment.name().starts_with(names::AGENT)).then_some(kept)
    }
}
