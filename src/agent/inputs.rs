//! Everything that `diff` and `gate` are told about an agent, besides the snapshot of its cluster.
//!
//! The [`Fingerprint`] of these very inputs decides whether the cluster must be observed again. A field that is
//! added to [`Sources`] or [`Pacing`] is part of it with no further step, and so is a described setting.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher as _, BuildHasherDefault, DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::{
    describe::{self, Described},
    given::Given,
    health,
    settings::Settings,
};
use crate::{
    api::{
        bundle::Delivery,
        cluster::ClusterStatus,
        fleet_agent::{Evidence, Turn},
        summary::FleetAgentSummary,
    },
    digest::Digest,
};

pub struct Inputs {
    pub desired: Desired,
    pub sources: Sources,
    pub pacing: Pacing,
    /// The agent's last check-in, by its own clock.
    pub last_seen: Option<Timestamp>,
    pub record: Record,
}

/// What the agent is to be given.
pub struct Desired {
    pub settings: Settings,
    pub described: Vec<Described>,
    /// The Secrets to copy, in the order of [`Settings::copied_pull_secrets`].
    pub pull_secrets: Vec<Secret>,
    /// Of the URL in the kubeconfig.
    pub server: Option<Digest>,
    /// Changes whenever the agent must get something else, or is somewhere else. A respelling does not change it.
    pub digest: Digest,
    /// What the agent will have had, once it has these.
    pub given: Given,
}

/// What the management cluster shows of the agent's surroundings. Any change calls for a new snapshot.
#[derive(Default, Hash)]
pub struct Sources {
    pub cluster_uid: String,
    pub is_paused: bool,
    pub is_silent: bool,
    /// How long an agent has to come back on a new management endpoint.
    pub move_deadline: Duration,
    /// The UID of the Cluster's workspace, which owns the Bundle. `None` with `manageAgent: false`.
    pub bundle_owner: Option<Box<str>>,
    /// A digest of the Bundle's spec, and whether it is being deleted.
    pub bundle: Option<(Digest, bool)>,
    pub kubeconfig_revision: u64,
    pub may_target_management: bool,
    /// Its UID, and whether its values are ready.
    pub import_token: Option<(String, bool)>,
    /// The signing key that was last found dead.
    pub dead_signing_key: Option<Digest>,
    /// How often the credential in use has vanished.
    pub credentials_lost: u32,
    /// The namespace from which the agent checks in, if that is not the wanted one.
    pub stray_namespace: Option<String>,
    /// Of the Cluster whose agent is in the way: its generation, and where it leads.
    pub rival: Option<(i64, Option<Digest>)>,
}

/// What can hold a change. It matters only while there is one.
#[derive(Clone, Default, Hash)]
pub struct Pacing {
    /// What the agent's BundleDeployment says.
    pub delivery: Option<Delivery>,
    pub are_repairs_off: bool,
    pub repair_interval: Duration,
    pub is_held_by_user: bool,
    /// Since when Fleet's Deployment and its agent image have differed in version.
    pub upgrade_since: Option<Timestamp>,
    /// Under a paced rollout, a digest of what a Cluster with no settings of its own would get.
    pub shared: Option<Digest>,
    /// It has a [turn](Inputs::turn).
    pub has_turn: bool,
    pub has_soaked: bool,
    /// It is offline, and may change without a turn.
    pub is_released: bool,
    /// It is applying other BundleDeployments than its own.
    pub is_busy: bool,
    /// How long that can hold a restart.
    pub hold_deadline: Duration,
}

/// What earlier reconciles have written or remembered. It follows from our own work, so it is no part of the
/// fingerprint: each report would call for another snapshot.
#[derive(Default)]
pub struct Record {
    pub status: ClusterStatus,
    /// The FleetAgent, or the default if the Cluster has none.
    pub report: Arc<FleetAgentSummary>,
    pub evidence: Evidence,
    /// Only the parts that are still wanted.
    pub given: Given,
    /// The change to these settings is in the history, and is not complete.
    pub is_underway: bool,
    /// When work in progress stops holding the change.
    pub work_deadline: Option<Timestamp>,
    /// The last check-in, free of the error of the agent's clock where we know better.
    pub heard_at: Option<Timestamp>,
    /// A digest of the registration that was granted last.
    pub registration: Option<Digest>,
    pub has_requests: bool,
    pub has_credential_in_use: bool,
    /// The agent's BundleDeployment is not ready, or is being applied.
    pub is_applying: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub desired_and_sources: u64,
    pub pacing: u64,
    pub last_seen: Option<Timestamp>,
}

impl Desired {
    pub fn new(settings: Settings, pull_secrets: Vec<Secret>, server: Option<Digest>) -> Self {
        let described = describe::describe(&settings);
        let given = Given::of(&settings, &described, &pull_secrets, server);
        let mut desired = Self { settings, described, pull_secrets, server, digest: Digest::default(), given };
        desired.digest = desired.digest_with(&desired.settings.labels);
        desired
    }

    /// The digest if the Cluster had these labels.
    pub fn digest_with(&self, labels: &BTreeMap<String, String>) -> Digest {
        let pulled: Vec<_> = self.pull_secrets.iter().map(|secret| (&secret.type_, &secret.data)).collect();
        let of_settings = describe::digest(&self.settings, &self.described, labels).to_string();
        Digest::of_json(&json!([of_settings, self.server.map(|digest| digest.to_string()), pulled]))
    }
}

impl Hash for Desired {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.digest, self.settings.unknown_version.is_some()).hash(state);
    }
}

impl Inputs {
    pub fn fingerprint(&self) -> Fingerprint {
        let Self { desired, sources, pacing, last_seen, record: _ } = self;
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        Fingerprint {
            desired_and_sources: hasher.hash_one((desired, sources)),
            pacing: hasher.hash_one(pacing),
            last_seen: *last_seen,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.desired.settings
    }

    /// Whether the agent is known to have had these very settings.
    pub fn is_settled(&self) -> bool {
        self.record.report.applied_digest == Some(self.desired.digest)
    }

    /// Whether the agent has yet to be given the settings that it shares with a paced workspace.
    pub fn awaits_turn(&self) -> bool {
        let Pacing { shared, has_turn, is_released, .. } = self.pacing;
        shared.is_some() && !self.is_settled() && self.record.report.shared != shared && !has_turn && !is_released
    }

    /// Whether new content cannot reach the agent through its Bundle.
    pub fn is_frozen(&self) -> bool {
        self.sources.is_paused || self.pacing.delivery.as_ref().is_some_and(|delivery| delivery.is_frozen)
    }

    pub fn turn(&self) -> Option<&Turn> {
        self.record.report.turn.as_deref()
    }

    /// An agent keeps a longer interval until it has the shorter one, and has checked in since.
    pub fn checkin_period(&self) -> Duration {
        let (wanted, Record { report, heard_at, .. }) = (self.settings().checkin_period(), &self.record);
        if self.is_settled() && *heard_at > report.changed_at { wanted } else { wanted.max(report.checkin_period) }
    }

    /// When the agent will count as silent. `None` if it has never checked in.
    pub fn silent_at(&self) -> Option<Timestamp> {
        Some(health::silent_at(self.record.heard_at?, self.checkin_period()))
    }
}
