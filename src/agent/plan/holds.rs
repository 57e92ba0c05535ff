//! Reasons to leave a change for later, and which changes each of them applies to.

use jiff::Timestamp;

use super::{ChangeKind, LEFTOVERS, NOT_INSTALLED, Plan, Wait, identity::FORCED};
use crate::digest::Digest;

/// The names are public: they appear in reports and metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Hold {
    /// The Cluster is paused, or has opted out of repairs.
    RepairsOff,
    /// The same repair has been made several times in a row.
    RepairNotHelping {
        field: Digest,
        until: Timestamp,
    },
    RepairRate {
        until: Timestamp,
    },
    /// We do not know the ConfigMap's Fleet.
    UnknownVersion,
    /// By an annotation or a policy.
    ByUser,
    /// Fleet's Deployment and its agent image differ in version, so more changes are on their way.
    FleetUpgrade {
        until: Timestamp,
    },
    /// A policy paces this change, and it is not this cluster's turn.
    Rollout,
    /// A few agents try a new management URL, CA or TLS mode before the rest.
    MoveTrial,
    /// The agent is applying a BundleDeployment.
    WorkInProgress {
        until: Timestamp,
    },
}

/// How an agent is doing, as far as holds care.
#[derive(Clone, Copy, Default)]
pub(super) struct Exposure {
    /// The plan would start to replace the agent's pod. A change that has begun is seen through.
    pub would_restart: bool,
    pub is_working: bool,
    /// It has lost a part that it had, whatever else has changed since.
    pub is_damaged: bool,
    pub has_begun: bool,
    pub is_frozen: bool,
}

impl Hold {
    pub fn until(self) -> Option<Timestamp> {
        match self {
            Self::RepairNotHelping { until, .. }
            | Self::RepairRate { until }
            | Self::FleetUpgrade { until }
            | Self::WorkInProgress { until } => Some(until),
            Self::RepairsOff | Self::UnknownVersion | Self::ByUser | Self::Rollout | Self::MoveTrial => None,
        }
    }

    pub(super) fn applies(self, plan: &Plan, agent: Exposure) -> bool {
        let can_wait = agent.would_restart && !plan.is_forced() && !plan.restores_a_vital_part();
        match self {
            Self::RepairsOff => !agent.has_begun && (plan.is_repair || (agent.is_damaged && !plan.is_forced())),
            Self::RepairRate { .. } => plan.is_repair,
            Self::RepairNotHelping { field, .. } => plan.is_repair && plan.main_field().map(Digest::of) == Some(field),
            Self::ByUser | Self::Rollout => can_wait,
            Self::UnknownVersion => can_wait && agent.is_working && !plan.is_repair,
            Self::MoveTrial => can_wait && agent.is_working && plan.is_shared_move,
            Self::FleetUpgrade { .. } | Self::WorkInProgress { .. } => can_wait && agent.is_working,
        }
    }
}

impl Plan {
    /// The weightiest reason, other than tidying up.
    pub fn main_field(&self) -> Option<&'static str> {
        self.reasons.iter().map(|reason| reason.field).find(|field| *field != LEFTOVERS)
    }

    pub(super) fn is_forced(&self) -> bool {
        self.reasons.iter().any(|reason| reason.field == FORCED)
    }

    pub(super) fn restores_a_vital_part(&self) -> bool {
        let vital = [NOT_INSTALLED, "credential", "workload", "config", "rbac", "serviceAccount"];
        self.reasons.iter().any(|reason| vital.contains(&reason.field))
    }

    pub(super) fn hold_if_need_be(&mut self, holds: &[Hold], agent: Exposure) {
        let Some(hold) = holds.iter().find(|hold| hold.applies(self, agent)) else { return };
        self.hold(*hold);
        // It could not use a turn, and would later apply its Bundle without one.
        if *hold == Hold::Rollout && agent.is_frozen {
            self.wait = Some(Wait::Paused);
        }
    }

    /// Whether the plan puts back what the agent had, and serves no new wish.
    pub(super) fn repairs(&self, is_settled: bool) -> bool {
        match self.main_field() {
            None | Some("bundle") => false,
            Some(field) => {
                !self.is_forced() && (is_settled || (field == "credential" && self.kind() == ChangeKind::Reregister))
            }
        }
    }
}
