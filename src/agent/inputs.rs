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
    agent_state::{ChangeKind, Hold},
    describe::{self, Described},
    given::Given,
    health,
    settings::Settings,
};
use crate::{
    absences::Absences,
    api::{
        bundle::Delivery,
        cluster::ClusterStatus,
        fleet_agent::{Evidence, Phase, Turn},
        summary::FleetAgentSummary,
        swap::CredentialRecord,
    },
    digest::Digest,
    fleet::version::Version,
    swap::machine::Ongoing,
    time,
};

pub struct Inputs {
    pub desired: Desired,
    pub sources: Sources,
    pub pacing: Pacing,
    /// The agent's last check-in, by the management cluster's clock.
    pub heard_at: Option<Timestamp>,
    pub record: Record,
    /// It follows from the above and the snapshot.
    pub interim: Option<Box<Interim>>,
}

/// What the agent is given [while the wanted settings wait](super::interim).
pub struct Interim {
    pub settings: Settings,
    /// Why they wait, what they would do, and which of the management URL, CA and TLS mode they would change.
    pub hold: Hold,
    pub pending: ChangeKind,
    pub moves: [bool; 3],
    pub is_rollback: bool,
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
    /// Of all that does not come from the Cluster's spec. A rollout paces changes of this.
    pub change: Digest,
    /// Of the part of that which decides the workload. Clusters of one group have the same.
    pub group: Digest,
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
    pub credential: CredentialSources,
    /// The user lets a take-over uninstall workloads.
    pub may_uninstall: bool,
    /// While a take-over waits for BundleDeployments, how many there are.
    pub offered: usize,
}

/// What calls for a new credential. Only the first two concern an imported agent.
#[derive(Default, Hash)]
pub struct CredentialSources {
    /// `None` until an agent that registered itself has a credential in use.
    pub record: Option<CredentialRecord>,
    /// The UID of the account behind the credential in use, if that has reached its age.
    pub aged: Option<String>,
    pub ongoing: Option<Ongoing>,
    /// The Secret that leads to another management cluster.
    pub move_to: Option<String>,
    /// The version of Fleet's controller.
    pub fleet: Option<Version>,
    /// Its Bundle does not reach it.
    pub is_unmanaged: bool,
}

pub struct CredentialInUse {
    pub issued_at: Timestamp,
    pub rotate_at: Option<Timestamp>,
    pub account_uid: String,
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
    pub has_windows: bool,
    /// When the next window opens, while none is open.
    pub closed_until: Option<Timestamp>,
    /// A policy gives it `rollout`.
    pub is_paced: bool,
    /// Its [turn](Inputs::turn) is for the wanted change, which it is to make or to roll back.
    pub has_turn: bool,
    pub is_rolling_back: bool,
    /// Its turn, for whichever change, has failed, or it has this one because it was down.
    pub has_failed_turn: bool,
    /// It has not checked in since we last restarted it, for as long as makes an agent silent.
    pub has_not_returned: bool,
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
    /// When the window that is open closes.
    pub open_until: Option<Timestamp>,
    pub absences: Absences,
    /// No absence of ours explains the time since the last check-in: it was found silent, or is new to us.
    pub is_without_excuse: bool,
    pub doubt: Option<Doubt>,
    /// When a check last found the agent's pod [pending](super::health::ObservedHealth::is_pending).
    pub pending_at: Option<Timestamp>,
    /// A digest of the registration that was granted last.
    pub registration: Option<Digest>,
    pub has_requests: bool,
    pub has_credential_in_use: bool,
    /// `None` until a check-in has followed.
    pub credential: Option<CredentialInUse>,
    /// The agent's BundleDeployment is not ready, or is being applied.
    pub is_applying: bool,
}

/// A check-in that may be an old pod's, or older than it seems.
#[derive(Clone, Copy, Debug)]
pub struct Doubt {
    pub heard_at: Timestamp,
    /// It proves nothing about what began then or later.
    pub about: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub desired: u64,
    pub sources: u64,
    pub pacing: u64,
    pub heard_at: Option<Timestamp>,
}

impl Desired {
    pub fn new(settings: Settings, pull_secrets: Vec<Secret>, server: Option<Digest>) -> Self {
        let described = describe::describe(&settings);
        let given = Given::of(&settings, &described, &pull_secrets, server);
        let [change, group] = describe::shared_digests(&settings, &described);
        let digest = Digest::default();
        let mut desired = Self { settings, described, pull_secrets, server, digest, change, group, given };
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

impl Pacing {
    pub fn set_turn(&mut self, desired: &Desired, turn: Option<&Turn>, stage: usize) {
        // Turns of the first release name all settings.
        let is_wanted = |target: Digest| [desired.change, desired.digest].contains(&target);
        let current = turn.filter(|turn| Digest::parse(&turn.target).is_some_and(is_wanted));
        self.is_rolling_back = current.is_some_and(|turn| turn.phase.is_rollback());
        self.has_turn = current.is_some_and(|turn| !turn.is_void_in(stage)) && !self.is_rolling_back;
        self.has_failed_turn =
            turn.is_some_and(|turn| turn.phase == Phase::Failed) || current.is_some_and(|turn| turn.fix);
    }
}

impl Hash for Desired {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.digest, self.change, self.settings.unknown_version.is_some()).hash(state);
    }
}

impl Inputs {
    pub fn fingerprint(&self) -> Fingerprint {
        let Self { desired, sources, pacing, heard_at, record: _, interim: _ } = self;
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        Fingerprint {
            // The generation is not in the digest of an agent that registered itself.
            desired: hasher.hash_one((desired, *desired.settings.redeploy_generation)),
            sources: hasher.hash_one(sources),
            pacing: hasher.hash_one(pacing),
            heard_at: *heard_at,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.desired.settings
    }

    /// Whether the agent is known to have had these very settings.
    pub fn is_settled(&self) -> bool {
        self.record.report.applied_digest == Some(self.desired.digest)
    }

    /// Whether the management cluster shows an agent that works, and nothing that is happening to it.
    pub fn has_a_quiet_agent(&self) -> bool {
        let Sources { bundle, is_silent, credential, .. } = &self.sources;
        self.record.has_credential_in_use
            && bundle.is_some_and(|(_, is_deleting)| !is_deleting)
            && !(*is_silent || self.turn().is_some())
            && credential.aged.is_none()
            && credential.ongoing.is_none()
    }

    /// Whether the agent has yet to be given the settings that a policy paces.
    pub fn awaits_turn(&self) -> bool {
        let Pacing { is_paced, has_turn, is_released, .. } = self.pacing;
        is_paced && !self.has_had_the_change() && !has_turn && !is_released
    }

    /// Whether anything that the agent has not had comes from its Cluster's own spec.
    pub fn has_had_the_change(&self) -> bool {
        self.is_settled() || self.record.report.shared == Some(self.desired.change)
    }

    /// Whether a rollout waits to hear how the agent does.
    pub fn is_on_trial(&self) -> bool {
        self.turn().is_some_and(|turn| turn.phase != Phase::RolledBack)
    }

    pub fn is_being_returned(&self) -> bool {
        self.interim.as_ref().is_some_and(|interim| interim.is_rollback)
    }

    /// Whether a check-in that we can trust has come after that time.
    pub fn has_checked_in_after(&self, time: Timestamp) -> bool {
        self.heard_at > Some(time) && !self.is_in_doubt_about(time)
    }

    pub fn is_in_doubt_about(&self, time: Timestamp) -> bool {
        self.record.doubt.is_some_and(|doubt| Some(doubt.heard_at) >= self.heard_at && doubt.about <= time)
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
        let (wanted, report) = (self.settings().checkin_period(), &self.record.report);
        if self.is_settled() && self.heard_at > report.changed_at { wanted } else { wanted.max(report.checkin_period) }
    }

    pub fn judge_silence(&mut self, now: Timestamp) {
        self.sources.is_silent = self.silent_at().is_some_and(|time| time <= now);
        self.pacing.has_not_returned = self.sources.is_silent && self.overdue_at().is_some_and(|time| time <= now);
    }

    /// When the agent will count as silent. `None` if it has never checked in.
    pub fn silent_at(&self) -> Option<Timestamp> {
        let (heard_at, patience) = (self.heard_at?, health::patience(self.checkin_period()));
        Some(match self.record.is_without_excuse {
            true => time::after(heard_at, patience),
            false => self.record.absences.after(heard_at, patience),
        })
    }

    /// When it will count as [not having returned](Pacing::has_not_returned), unless it has.
    pub fn overdue_at(&self) -> Option<Timestamp> {
        let restarted_at = self.record.report.restarted_at.filter(|at| self.heard_at <= Some(*at))?;
        Some(time::after(restarted_at, health::patience(self.checkin_period())))
    }
}
