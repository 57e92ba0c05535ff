//! Reasons to leave a change for later, and which changes each of them applies to.

use jiff::Timestamp;

use super::{ChangeKind, LEFTOVERS, NOT_INSTALLED, Plan, identity::FORCED};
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
#[derive(Clone, Copy)]
pub(super) struct Exposure {
    /// The plan would start to replace the agent's pod. A change that has begun is seen through.
    pub would_restart: bool,
    pub is_working: bool,
}

impl Hold {
    pub fn until(self) -> Option<Timestamp> {
        match self {
            Self::RepairNotHelping { until, .. }
            | Self::RepairRate { until }
            | Self::FleetUpgrade { until }
            | Self::WorkInProgress { until } => Some(until),
            Self::RepairsOff | Self::ByUser | Self::Rollout | Self::MoveTrial => None,
        }
    }

    pub(super) fn applies(self, plan: &Plan, agent: Exposure) -> bool {
        let is_urgent = |field| {
            matches!(field, FORCED | NOT_INSTALLED | "credential" | "workload" | "config" | "rbac" | "serviceAccount")
        };
        let can_wait = agent.would_restart && !plan.reasons.iter().any(|reason| is_urgent(reason.field));
        match self {
            Self::RepairsOff | Self::RepairRate { .. } => plan.is_repair,
            Self::RepairNotHelping { field, .. } => plan.is_repair && plan.main_field().map(Digest::of) == Some(field),
            Self::ByUser | Self::Rollout => can_wait,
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

    /// Whether the plan puts back what the agent had, and serves no new wish.
    pub(super) fn repairs(&self, is_settled: bool) -> bool {
        let is_forced = self.reasons.iter().any(|reason| reason.field == FORCED);
        match self.main_field() {
            None | Some("bundle") => false,
            Some(field) => {
                !is_forced && (is_settled || (field == "credential" && self.kind() == ChangeKind::Reregister))
            }
        }
    }
}
