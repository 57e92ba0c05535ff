//! An agent's state, as far as a rollout cares.

use std::time::Duration;

use crate::{
    agent::{
        agent_state::{AgentState, Hold},
        inputs::Inputs,
        plan::Outcome,
    },
    api::fleet_agent::Phase,
    digest::Digest,
    problem::Cause,
    time,
};

/// Where a cluster stands, as its last reconcile found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// It has not been reconciled since the settings changed.
    #[default]
    Unknown,
    Waiting {
        is_paced: bool,
        is_moving: bool,
        is_offline: bool,
    },
    /// Its change waits a little for something else.
    Delayed,
    /// It cannot change for now.
    Aside,
    Changing,
    /// It has its settings, and has checked in with them.
    Proven,
    Failing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub stage: Stage,
    /// Of all its settings.
    pub target: Digest,
    pub endpoint: Digest,
    /// It works on that endpoint.
    pub has_arrived: bool,
    /// It was checked after its soak.
    pub has_soaked: bool,
    /// Added to the timeout, for an agent whose next check-in we can only wait for.
    pub grace: Duration,
}

impl Position {
    pub fn new(inputs: &Inputs, outcome: &Outcome) -> Self {
        let (Outcome { state, health, .. }, is_imported) = (outcome, inputs.settings().is_imported);
        let is_heard = inputs.last_seen.is_some() && !inputs.sources.is_silent;
        let is_proven =
            is_heard && if is_imported { health.is_proven } else { has_proved_itself(inputs, health.is_proven) };
        let has_turn = inputs.pacing.has_turn;
        let stage = match state {
            AgentState::Held(Hold::Rollout | Hold::MoveTrial) => Stage::Waiting {
                is_paced: inputs.awaits_turn(),
                is_moving: outcome.is_shared_move,
                is_offline: !is_heard,
            },
            AgentState::Held(Hold::FleetUpgrade { .. } | Hold::WorkInProgress { .. }) => Stage::Delayed,
            AgentState::Failed(it) if has_turn && matches!(it.cause, Cause::Rejected | Cause::ManagementError) => {
                Stage::Failing
            }
            // A change that has begun keeps its turn, and runs into the timeout.
            AgentState::Failed(_) | AgentState::Paused if has_turn && inputs.record.is_underway => Stage::Changing,
            AgentState::RolledBack | AgentState::MoveFailed => Stage::Failing,
            _ if outcome.has_settings && health.pod_trouble.is_some() => Stage::Failing,
            _ if outcome.has_settings && is_proven => Stage::Proven,
            _ if outcome.has_settings => Stage::Changing,
            AgentState::UpToDate | AgentState::Moving { .. } | AgentState::AwaitingAgent { .. } => Stage::Changing,
            AgentState::AwaitingDelivery | AgentState::AwaitingKubernetes => Stage::Changing,
            AgentState::Held(_) | AgentState::Paused | AgentState::Failed(_) => Stage::Aside,
            AgentState::Differs | AgentState::Skipped | AgentState::Disabled => Stage::Aside,
        };
        Self {
            stage,
            target: inputs.desired.digest,
            endpoint: inputs.settings().endpoint_digest(),
            has_arrived: is_imported && is_heard && outcome.has_settings && !health.is_registering,
            has_soaked: inputs.pacing.has_soaked,
            grace: if is_imported { Duration::ZERO } else { inputs.checkin_period() },
        }
    }
}

/// For an agent that we cannot reach: it has applied its Bundle, and checked in since its turn began.
fn has_proved_itself(inputs: &Inputs, is_delivered: bool) -> bool {
    let has_arrived = inputs.turn().is_none_or(|turn| {
        let has_checked_in = match turn.phase {
            Phase::Admitted => false,
            Phase::Soaking => true,
            Phase::Changing | Phase::Failed => {
                inputs.record.heard_at > Some(time::after(turn.since.0, Duration::from_secs(1)))
            }
        };
        has_checked_in && is_delivered && turn.target == inputs.desired.digest.to_string()
    });
    has_arrived && !inputs.record.is_applying
}
