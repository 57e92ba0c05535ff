//! An agent's state, as far as a rollout cares.

use std::{fmt, time::Duration};

use arcstr::ArcStr;
use jiff::Timestamp;

use crate::{
    agent::{
        agent_state::{AgentState, Hold},
        health::Health,
        inputs::Inputs,
        plan::Outcome,
        swapping,
    },
    digest::Digest,
    problem::{Cause, printable},
};

const MAX_DETAIL_BYTES: usize = 200;

/// Where a cluster stands, as its last reconcile found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    /// It has not been reconciled since the settings changed.
    #[default]
    Unknown,
    /// Its change waits for a turn or a window.
    Waiting,
    /// Its change waits a little for something else.
    Delayed,
    /// It cannot change for now.
    Aside,
    /// Its reconciles keep failing, so its change may have begun or not.
    Stuck,
    /// It has no agent of ours.
    Exempt,
    Changing,
    /// It has its settings, and has checked in with them.
    Proven,
    Failing,
    /// In a rollback, it is well with what it had before.
    Returned,
}

/// A reason, as in a condition, and perhaps a server's words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Why(pub &'static str, pub ArcStr);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub standing: Standing,
    pub why: Why,
    /// The digests of its paced settings and of all its settings, unless its input is invalid.
    pub change: Option<[Digest; 2]>,
    /// The same for all Clusters whose workloads share their paced settings.
    pub group: Digest,
    /// It has been given its paced settings, and has not been rolled back.
    pub has_the_change: bool,
    pub is_well: bool,
    pub is_down: bool,
    /// Only some of its replicas are down, so it keeps to its windows.
    pub is_degraded: bool,
    pub is_silent: bool,
    /// A user holds or has paused it.
    pub is_held: bool,
    /// It was checked after its soak.
    pub has_soaked: bool,
    /// It waits for a turn, and not only for a window or for other agents to try an endpoint.
    pub is_paced: bool,
    pub changes_pod: bool,

    /// The wanted management URL, CA and TLS mode, and which of them it waits to be given.
    pub endpoint: [Digest; 3],
    pub moves: [bool; 3],
    pub has_arrived: bool,
    pub has_failed_to_move: bool,

    /// Its turn's time starts no earlier.
    pub not_before: Option<Timestamp>,
    /// Its check-in period, if a check-in is all that it owes.
    pub owed_check_in: Duration,
    /// We do not learn when its pod starts, so its time always includes the wait for that check-in.
    pub is_self_registered: bool,
}

impl Position {
    pub fn new(inputs: &Inputs, outcome: &Outcome) -> Self {
        let (Outcome { state, health, .. }, is_self_registered) = (outcome, !inputs.settings().is_imported);
        let is_silent = inputs.heard_at.is_none() || inputs.sources.is_silent;
        let is_well = outcome.is_well && !(is_self_registered && inputs.record.is_applying);
        let is_running = outcome.has_settings && !health.is_starting;
        let is_of_unknown_version = inputs.settings().unknown_version.is_some();
        let [url, ca, tls_mode] = inputs.settings().endpoint_parts();
        let is_there = if is_self_registered { swapping::has_arrived(inputs) } else { !health.is_registering };
        let held_until = state.hold().filter(|hold| !matches!(hold, Hold::Window { .. })).and_then(Hold::until);
        let why = match (state, &health.pod_trouble) {
            (AgentState::Failed(problem), _) => Why::new(problem.cause.name(), &problem.message),
            _ if outcome.has_failed_to_move => Why::new(state.reason(), &state.message()),
            (_, Some(trouble)) => Why::new("PodCannotStart", trouble),
            _ if inputs.heard_at.is_none() => Why::new(Health::Registering.into(), ""),
            _ if is_silent => Why::new(Health::AgentSilent.into(), ""),
            (AgentState::UpToDate, _) if is_of_unknown_version => Why::new(Cause::UnsupportedVersion.name(), ""),
            (AgentState::UpToDate, _) => Why::new("NotCheckedIn", ""),
            (AgentState::Held(hold), _) => Why::new(hold.into(), ""),
            _ => Why::new(state.reason(), ""),
        };
        Self {
            standing: standing(inputs, outcome, is_well),
            why,
            change: Some([inputs.desired.change, inputs.desired.digest]),
            group: inputs.desired.group,
            has_the_change: (outcome.has_settings || inputs.has_had_the_change()) && !inputs.is_being_returned(),
            is_well,
            is_down: outcome.is_down,
            is_degraded: health.is_degraded,
            is_silent,
            is_held: inputs.pacing.is_held_by_user || inputs.is_frozen(),
            has_soaked: inputs.pacing.has_soaked,
            is_paced: inputs.pacing.is_paced && !inputs.has_had_the_change(),
            changes_pod: outcome.changes_pod,
            // Nothing tells which TLS mode an agent that registered itself has.
            endpoint: [url, ca, if is_self_registered { Digest::default() } else { tls_mode }],
            moves: outcome.moves,
            has_arrived: !is_silent && outcome.has_settings && is_there,
            has_failed_to_move: outcome.has_failed_to_move,
            not_before: held_until.max(health.available_at),
            owed_check_in: if is_self_registered || is_running { inputs.checkin_period() } else { Duration::ZERO },
            is_self_registered,
        }
    }

    /// For a Cluster of which nothing more is known.
    pub fn only(standing: Standing, why: Why) -> Self {
        Self { standing, why, ..Self::default() }
    }
}

fn standing(inputs: &Inputs, outcome: &Outcome, is_well: bool) -> Standing {
    let (Outcome { state, health, .. }, has_turn) = (outcome, inputs.pacing.has_turn);
    let with_its_settings = match (&health.pod_trouble, is_well) {
        (Some(_), _) => Standing::Failing,
        // It has all that we can give it, but not what Fleet asks for.
        (None, _) if !has_turn && inputs.settings().unknown_version.is_some() => Standing::Aside,
        // A soak starts over if the agent falls silent.
        (None, true) if !(has_turn && inputs.sources.is_silent) => Standing::Proven,
        (None, _) => Standing::Changing,
    };
    match state {
        _ if inputs.pacing.is_rolling_back => match is_well && outcome.interim.as_ref().is_none_or(|it| it.is_complete)
        {
            true => Standing::Returned,
            false => Standing::Changing,
        },
        AgentState::Failed(it) if has_turn && matches!(it.cause, Cause::Rejected | Cause::ManagementError) => {
            Standing::Failing
        }
        // A change that has begun keeps its turn, and runs into the timeout.
        AgentState::Failed(_) | AgentState::Paused if has_turn && inputs.record.is_underway => Standing::Changing,
        // Without its turn it would wait, get another, and fail again.
        AgentState::Failed(problem) if has_turn && problem.cause != Cause::Unreachable => Standing::Stuck,
        _ if outcome.has_settings => with_its_settings,
        AgentState::RolledBack | AgentState::MoveFailed | AgentState::RouteFailed => Standing::Failing,
        AgentState::Held(Hold::MoveTrial) => Standing::Waiting,
        // What waits is the Cluster's own edit, or a repair.
        AgentState::Held(_) | AgentState::Paused if inputs.has_had_the_change() => with_its_settings,
        AgentState::Held(Hold::Rollout | Hold::Window { .. }) => Standing::Waiting,
        AgentState::Held(Hold::FleetUpgrade { .. } | Hold::WorkInProgress { .. }) => Standing::Delayed,
        AgentState::UpToDate | AgentState::Moving { .. } | AgentState::AwaitingAgent { .. } => Standing::Changing,
        AgentState::AwaitingDelivery | AgentState::AwaitingKubernetes => Standing::Changing,
        AgentState::Rotating { .. } | AgentState::Swapping(..) | AgentState::SwapStuck(_) => Standing::Changing,
        // We cannot look at it, but it has checked in since its last change, and needs none now.
        AgentState::Failed(_) if inputs.is_settled() && inputs.turn().is_none() && is_back(inputs) => Standing::Proven,
        AgentState::Held(_) | AgentState::Paused | AgentState::Failed(_) | AgentState::Differs => Standing::Aside,
        AgentState::CannotSwap(_) => Standing::Aside,
        AgentState::Skipped | AgentState::Disabled | AgentState::Moved => Standing::Exempt,
        AgentState::Revoking | AgentState::Revoked { .. } | AgentState::Removing { .. } => Standing::Exempt,
    }
}

fn is_back(inputs: &Inputs) -> bool {
    inputs.has_checked_in_after(inputs.record.report.restarted_at.unwrap_or(Timestamp::MIN))
}

impl Why {
    pub fn new(reason: &'static str, detail: &str) -> Self {
        Self(reason, printable(detail, MAX_DETAIL_BYTES).into())
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.1.is_empty() { f.write_str(self.0) } else { write!(f, "{}: {}", self.0, self.1) }
    }
}
