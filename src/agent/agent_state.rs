//! Where an agent stands. Conditions, Events, metrics and the commands' output all come from this one state.

use jiff::Timestamp;

use super::field::Field;
use crate::{
    api::{cluster::HOLD_ANNOTATION, fleet_agent::READY},
    problem::Problem,
    time,
};

pub const UP_TO_DATE: &str = "UpToDate";
pub const APPLYING: &str = "Applying";
pub const MOVING: &str = "Moving";
pub const MOVE_FAILED: &str = "MoveFailed";

#[derive(Clone, Debug, Default, PartialEq)]
pub enum AgentState {
    #[default]
    UpToDate,
    /// The agent applies its own Bundle. If it has not by then, we do.
    AwaitingAgent {
        until: Timestamp,
    },
    /// Fleet has not yet passed the Bundle on, so the agent would undo a direct change.
    AwaitingDelivery,
    /// Kubernetes is about to finish something, such as stopping the agent in its old namespace.
    AwaitingKubernetes,
    /// `spec.paused` or a Schedule freezes the Cluster's BundleDeployments.
    Paused,
    /// The agent is trying a new management endpoint. If it has not arrived by then, it goes back.
    Moving {
        until: Timestamp,
    },
    /// It did not arrive, and has its old credential again.
    RolledBack,
    /// It did not arrive, and its old credential no longer works.
    MoveFailed,
    /// A change has not begun.
    Held(Hold),
    Failed(Problem),
    /// With `--observe`: there is a change that we do not make.
    Differs,
    /// Another manager has claimed the Cluster.
    Skipped,
    /// `localAgentDisabled`.
    Disabled,
}

/// Why a change is left for later. The names are public: they appear in reports and metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Hold {
    /// The Cluster is paused, or has opted out of repairs.
    RepairsOff,
    /// The same repair has been made several times in a row.
    RepairNotHelping {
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
    /// The change has failed, and its policy rolls it back.
    RolledBack,
    /// None of its policy's windows is open.
    Window {
        until: Timestamp,
    },
    /// The agent would apply its Bundle whenever it is back, which may be outside its windows.
    OutOfTouch,
    /// A policy paces this change, and it is not this cluster's turn.
    Rollout,
    /// A few agents try a new management URL, CA or TLS mode before the rest.
    MoveTrial,
    /// The agent is applying a BundleDeployment.
    WorkInProgress {
        until: Timestamp,
    },
}

/// In rising order of disruption. The names are public.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
pub enum ChangeKind {
    #[default]
    None,
    /// Objects around the agent change, and its pod stays.
    Update,
    /// The pod is replaced so that it reads its settings again.
    Restart,
    /// The pod template changes.
    Rollout,
    /// The agent gets a new credential.
    Reregister,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    pub kind: ChangeKind,
    pub field: Field,
    pub detail: String,
    /// The agent had this as we want it, and has lost it. Otherwise we want something new.
    pub is_damage: bool,
}

/// How much a state calls for attention, most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Troubled,
    Passing,
    Fine,
}

impl Urgency {
    /// By the reason of a condition, which is all that a command sees.
    pub fn of(reason: &str) -> Self {
        match reason {
            READY | UP_TO_DATE | "Skipped" | "Disabled" => Self::Fine,
            APPLYING | MOVING | "Registering" | "Paused" | "Held" | "Differs" => Self::Passing,
            _ => Self::Troubled,
        }
    }
}

impl AgentState {
    /// The names are public: they are reasons of the Deployed condition, and metric labels.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::UpToDate => UP_TO_DATE,
            Self::AwaitingAgent { .. } | Self::AwaitingDelivery | Self::AwaitingKubernetes => APPLYING,
            Self::Paused => "Paused",
            Self::Moving { .. } => MOVING,
            Self::RolledBack => "RolledBack",
            Self::MoveFailed => MOVE_FAILED,
            Self::Held(Hold::RepairNotHelping { .. }) => "RepairNotHelping",
            Self::Held(_) => "Held",
            Self::Failed(problem) => problem.cause.name(),
            Self::Differs => "Differs",
            Self::Skipped => "Skipped",
            Self::Disabled => "Disabled",
        }
    }

    pub fn message(&self) -> String {
        const NOT_ARRIVED: &str = "The agent did not come back on the new management URL, CA or TLS mode";
        match self {
            Self::UpToDate => "The agent has its settings.".into(),
            Self::AwaitingAgent { .. } => "The agent is applying its new Bundle.".into(),
            Self::AwaitingDelivery => {
                "Fleet has not passed the new Bundle on to its BundleDeployment. Check that fleet-controller runs."
                    .into()
            }
            Self::AwaitingKubernetes => "Waiting for Kubernetes to finish with the agent's old pods.".into(),
            Self::Paused => "A change waits, because spec.paused or a Schedule freezes this Cluster.".into(),
            Self::Moving { until } => format!(
                "The agent is trying a new management URL, CA or TLS mode. It has until {}.",
                time::format(*until)
            ),
            Self::RolledBack => format!(
                "{NOT_ARRIVED}, so it has its old credential again. Correct the value, or raise \
                spec.redeployAgentGeneration to try again."
            ),
            Self::MoveFailed => format!(
                "{NOT_ARRIVED}, and its old credential no longer works. Correct the value, or the agent's way to it."
            ),
            Self::Held(hold) => hold.message(),
            Self::Failed(problem) => problem.message.clone(),
            Self::Differs => "The agent differs from its settings.".into(),
            Self::Skipped => {
                "The label fleet.cattle.io/cluster-management gives this Cluster to another manager.".into()
            }
            Self::Disabled => "bootstrap.localAgentDisabled is set in the fleet-controller ConfigMap.".into(),
        }
    }

    pub fn hold(&self) -> Option<Hold> {
        if let Self::Held(hold) = self { Some(*hold) } else { None }
    }

    pub fn problem(&self) -> Option<&Problem> {
        if let Self::Failed(problem) = self { Some(problem) } else { None }
    }

    /// Whether a change waits for something.
    pub fn is_waiting(&self) -> bool {
        !matches!(self, Self::UpToDate | Self::Failed(_) | Self::Differs | Self::Skipped | Self::Disabled)
    }
}

impl Hold {
    pub fn until(self) -> Option<Timestamp> {
        match self {
            Self::RepairNotHelping { until }
            | Self::RepairRate { until }
            | Self::FleetUpgrade { until }
            | Self::Window { until }
            | Self::WorkInProgress { until } => Some(until),
            Self::RepairsOff | Self::UnknownVersion | Self::ByUser | Self::Rollout | Self::MoveTrial => None,
            Self::RolledBack | Self::OutOfTouch => None,
        }
    }

    fn message(self) -> String {
        let until = self.until().map(time::format).unwrap_or_default();
        match self {
            Self::RepairsOff => {
                "The agent needs a repair, but the Cluster is paused or has opted out of repairs.".into()
            }
            Self::RepairNotHelping { .. } => {
                format!("The same repair keeps being needed, so the next waits until {until}. Find what undoes it.")
            }
            Self::RepairRate { .. } => format!("Many agents need a repair, so this one waits until {until}."),
            Self::UnknownVersion => "A restart is held until the operator knows this version of Fleet.".into(),
            Self::ByUser => {
                format!("A restart is held by annotation {HOLD_ANNOTATION} or an AgentPolicy's holdRestarts.")
            }
            Self::FleetUpgrade { .. } => format!(
                "A restart is held until {until}, or until Fleet's Deployment and its agent image have the same version."
            ),
            Self::RolledBack => {
                "The rollout of this change has failed, so the agent keeps what it last ran well with. Correct the \
                change, or edit the AgentPolicy to try it again."
                    .into()
            }
            Self::Window { .. } => format!("A restart waits for the next window, which opens at {until}."),
            Self::OutOfTouch => {
                "A restart waits until the agent checks in, or it might begin outside the agent's windows.".into()
            }
            Self::Rollout => {
                "A restart waits for its turn in a paced rollout. The AgentPolicy's status shows its progress.".into()
            }
            Self::MoveTrial => {
                "A move to a new management URL, CA or TLS mode waits until other agents have arrived there.".into()
            }
            Self::WorkInProgress { .. } => {
                format!("A restart is held while the agent applies BundleDeployments, at most until {until}.")
            }
        }
    }
}

impl ChangeKind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
