//! What a decision is told about each policy and each Cluster.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::position::{Position, Standing};
use crate::{
    api::{
        Key,
        fleet_agent::{LastTurn, Phase, Turn},
    },
    digest::Digest,
    policy::Pace,
};

pub struct Rollout<'a> {
    pub pace: &'a Pace,
    /// Changes with each edit of the policy.
    pub revision: String,
    /// As in the policy's status.
    pub started_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub key: Key,
    /// An index into the rollouts.
    pub rollout: Option<usize>,
    pub stage: usize,
    /// Within a stage, a lower rank goes first.
    pub rank: u8,
    pub position: Position,
    /// When its next window opens, while none is open.
    pub closed_until: Option<Timestamp>,
    pub turn: Option<Turn>,
    pub last_turn: Option<LastTurn>,
    /// Set by a decision: it is offline, and may follow those that have succeeded without a turn.
    pub is_released: bool,
}

/// The one count that a member is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Updated,
    Changing,
    Waiting,
    Failed,
    SetAside,
}

impl Member {
    pub fn phase(&self) -> Option<Phase> {
        self.turn.as_ref().map(|turn| turn.phase)
    }

    pub fn target(&self) -> String {
        self.position.change.map(|[change, _]| change.to_string()).unwrap_or_default()
    }

    /// Whether the digest names the change that it is to have now. While that is unknown, any may.
    pub fn wants(&self, target: &str) -> bool {
        self.position.change.is_none_or(|names| Digest::parse(target).is_some_and(|it| names.contains(&it)))
    }

    /// Whether it has a turn for a change that has been edited since. While it has no settings, any edit counts.
    pub fn is_stale(&self) -> bool {
        let Position { change, standing, .. } = self.position;
        let has_no_settings = change.is_none() && matches!(standing, Standing::Aside | Standing::Exempt);
        let is_edited = |turn: &Turn| has_no_settings && self.position.not_before > Some(turn.since.0);
        self.turn.as_ref().is_some_and(|turn| !self.wants(&turn.target) || is_edited(turn))
    }

    /// A failure belongs to its change, so another change starts with the whole budget.
    pub fn has_failed(&self) -> bool {
        let has_cause = self.turn.as_ref().is_some_and(|turn| turn.phase == Phase::Failed || turn.cause.is_some());
        has_cause && (!self.is_stale() || self.position.has_failed_to_move)
    }

    /// Why it has failed. Turns of the first release do not tell.
    pub fn cause(&self) -> String {
        self.turn.as_ref().and_then(|turn| turn.cause.clone()).unwrap_or_else(|| self.position.why.to_string())
    }

    pub fn holds_a_place(&self) -> bool {
        self.phase().is_some_and(|phase| !matches!(phase, Phase::Failed | Phase::RolledBack))
    }

    pub fn is_offline(&self) -> bool {
        self.position.is_silent || self.position.is_down
    }

    pub fn is_window_open(&self) -> bool {
        self.closed_until.is_none() || (self.position.is_down && !self.position.is_degraded)
    }

    pub fn count(&self) -> Count {
        match (self.phase(), self.position.standing) {
            _ if self.has_failed() => Count::Failed,
            _ if self.holds_a_place() => Count::Changing,
            (Some(Phase::RolledBack), _) if !self.is_stale() => Count::Waiting,
            (_, Standing::Unknown | Standing::Delayed | Standing::Returned) => Count::Waiting,
            (_, Standing::Waiting) if !self.is_offline() => Count::Waiting,
            (None, Standing::Proven) => Count::Updated,
            _ => Count::SetAside,
        }
    }

    pub fn new_turn(&self, phase: Phase, now: Timestamp) -> Turn {
        let (target, fix) = (self.target(), self.position.is_down || (self.is_stale() && !self.position.is_well));
        Turn { phase, since: Time(now), target, stage: self.stage.try_into().ok(), cause: None, fix, policy: None }
    }

    /// Whether it was given its present change during this rollout, and has no turn any more.
    pub fn has_changed_in(&self, rollout: &Rollout) -> bool {
        let is_of_it =
            |last: &LastTurn| self.wants(&last.target) && rollout.started_at.is_some_and(|at| at <= last.time.0);
        self.turn.is_none() && self.position.has_the_change && self.last_turn.as_ref().is_some_and(is_of_it)
    }
}
