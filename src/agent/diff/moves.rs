//! Moving an agent to another management URL, CA or TLS mode, and back if it does not arrive.
//!
//! Only the agent can tell whether an address works from where it is. So it tries the new one while
//! its old credential is kept. On the way back the bootstrap Secret stays, and the agent itself falls
//! forward to it if the old credential has stopped working meanwhile.

use jiff::Timestamp;

use super::{
    comparison::{Comparison, EndpointMove},
    result::{Diff, Phase},
};
use crate::{
    agent::{
        agent_state::{AgentState, ChangeKind, MOVE_FAILED, Reason},
        endpoint::{Endpoint, ca_digest, normalised_url},
        field::Field,
        health,
        inputs::Inputs,
        render,
        settings::Settings,
        snapshot::{Access, LiveAgent, Snapshot},
        state::{Move, State},
    },
    digest::Digest,
    fleet::names,
    time,
};

const MOVING_FIELDS: [Field; 3] = [Field::ApiServerUrl, Field::ApiServerCa, Field::AgentTlsMode];

/// The record of a move to the endpoint that is wanted now.
fn current_move(settings: &Settings, agent: LiveAgent) -> Option<Move> {
    let state = agent.state();
    let is_served = state.generation == Some(*settings.redeploy_generation);
    state.r#move.filter(|record| is_served && record.to == settings.endpoint_digest().to_string())
}

pub fn progress(inputs: &Inputs, snapshot: &Snapshot, now: Timestamp) -> EndpointMove {
    let (settings, agent) = (inputs.settings(), snapshot.agent(&inputs.settings().namespace));
    let Some(record) = current_move(settings, agent) else { return EndpointMove::None };
    let until = deadline(inputs, snapshot, now.min(record.since.parse().unwrap_or_default()), now);
    let old_token = agent.credential().map(|credential| Digest::of(credential.token).to_string() == record.credential);
    let can_return = agent.previous().is_some() && !snapshot.is_previous_dead;
    let is_on_old_endpoint = agent.access().is_some_and(|a| leads_elsewhere(&a, settings));
    match (record.is_rolled_back, old_token) {
        // It may have had to register again since it came back.
        (true, _) if is_on_old_endpoint => EndpointMove::Returned,
        (true, Some(true)) => EndpointMove::Returned,
        (true, Some(false)) => EndpointMove::None,
        (false, _) if now < until => EndpointMove::Trying { until },
        (false, Some(_)) => EndpointMove::None,
        (_, None) if can_return => EndpointMove::Returning,
        (_, None) => EndpointMove::Failed,
    }
}

/// It counts only time in which the agent could have registered: we were there to answer, its container had started,
/// and it had its Lease.
fn deadline(inputs: &Inputs, snapshot: &Snapshot, since: Timestamp, now: Timestamp) -> Timestamp {
    let span = inputs.sources.move_deadline.saturating_add(snapshot.lease_wait);
    if inputs.record.report.deployed_reason == MOVE_FAILED {
        return time::after(since, span);
    }
    let agent = snapshot.agent(&inputs.settings().namespace);
    // The old pod keeps its Lease until the new one counts as available.
    let is_pending =
        health::is_pending(agent) || health::available_at(agent).is_some_and(|at| snapshot.our_time(at) > now);
    let pending_at = if is_pending { Some(now) } else { inputs.record.pending_at };
    inputs.record.absences.after(pending_at.unwrap_or(since).max(since), span)
}

fn leads_elsewhere(access: &Access, settings: &Settings) -> bool {
    let Endpoint { url, ca } = &access.endpoint;
    normalised_url(url) != normalised_url(&settings.url) || (!ca.is_empty() && ca_digest(ca) != ca_digest(&settings.ca))
}

impl Comparison<'_> {
    /// A rolled-back agent keeps the old endpoint, while all else goes on changing.
    pub fn follow_endpoint_move(&mut self) {
        self.endpoint_move = progress(self.inputs, self.snapshot, self.now);
        let (agent, wanted) = (self.agent, self.inputs.settings());
        let is_back = matches!(self.endpoint_move, EndpointMove::Returning | EndpointMove::Returned);
        let Some(record) = current_move(wanted, agent).filter(|_| is_back) else { return };
        let bootstrap = agent.bootstrap().filter(|bootstrap| leads_elsewhere(bootstrap, wanted));
        let Some(access) = agent.credential().or(bootstrap).or(agent.previous()) else { return };
        let settings = self.settings.to_mut();
        (settings.url.value, settings.ca.value) = (access.endpoint.url, access.endpoint.ca);
        settings.tls_mode.value = record.tls_mode.parse().unwrap_or(*wanted.tls_mode);
    }

    fn is_starting_a_move(&self, diff: &Diff) -> bool {
        let is_a_move = |it: &Reason| it.kind == ChangeKind::Reregister && MOVING_FIELDS.contains(&it.field);
        // Nobody watches a scheduled rotation, so it gets the same way back.
        diff.reasons.iter().any(is_a_move) || diff.begins_a_scheduled_rotation()
    }

    /// For [`Diff::moves`].
    pub fn moves(&self, diff: &Diff) -> [bool; 3] {
        let is_new = |reason: &&Reason| reason.kind == ChangeKind::Reregister && !reason.is_damage;
        MOVING_FIELDS.map(|field| diff.reasons.iter().filter(is_new).any(|reason| reason.field == field))
    }

    /// Brings the record of the move up to date, for a write of the ConfigMap. `before` is as it was read.
    pub fn record_move(&self, before: &State, state: &mut State, diff: &Diff) {
        let (since, to) = (time::format(self.now), self.settings.endpoint_digest().to_string());
        // While an earlier move is under way, the way back is still that one's.
        let under_way = before.r#move.clone().filter(|record| {
            let current = self.agent.credential().map(|credential| Digest::of(credential.token).to_string());
            !record.is_rolled_back && current.is_none_or(|current| current == record.credential)
        });
        if matches!(self.endpoint_move, EndpointMove::Returning | EndpointMove::Returned) {
            if let Some(record) = &mut state.r#move {
                record.is_rolled_back = true;
                state.ca.clone_from(&record.ca);
            }
        } else if self.is_starting_a_move(diff) {
            let fresh =
                self.agent.credential().filter(|_| !self.snapshot.is_credential_revoked).map(|credential| Move {
                    credential: Digest::of(credential.token).to_string(),
                    tls_mode: self.start_config().tls_mode,
                    ca: before.ca.clone(),
                    ..Move::default()
                });
            state.r#move = under_way.or(fresh).map(|record| Move {
                to,
                since,
                is_rotation: diff.begins_a_scheduled_rotation(),
                ..record
            });
        } else if self.endpoint_move == EndpointMove::None {
            // A forced redeploy starts the move's time anew.
            state.r#move = under_way.filter(|record| record.to == to).map(|record| Move { since, ..record });
        }
    }

    pub fn roll_back(&self, diff: &mut Diff) {
        if let Some(previous) = self.agent.previous().filter(|_| self.endpoint_move == EndpointMove::Returning) {
            diff.write(
                Phase::Credential,
                self.converge(render::secret_copy(&self.settings, names::AGENT, previous.secret)),
            );
        }
    }

    /// Whether there is a record of a move that is over or no longer wanted.
    pub fn is_move_over(&self, state: &State) -> bool {
        state.r#move.is_some() && matches!(self.endpoint_move, EndpointMove::None | EndpointMove::Trying { .. })
    }

    pub fn wait_for_endpoint(&self, state: &State, diff: &Diff) -> Option<AgentState> {
        let is_rotation = state.r#move.as_ref().is_some_and(|record| record.is_rotation);
        let trying =
            |until| Some(if is_rotation { AgentState::Rotating { until } } else { AgentState::Moving { until } });
        match self.endpoint_move {
            EndpointMove::Returning | EndpointMove::Returned => Some(AgentState::RolledBack),
            progress
                if state.r#move.is_some()
                    && (self.is_starting_a_move(diff)
                        || (progress == EndpointMove::None && diff.has(ChangeKind::Reregister))) =>
            {
                trying(time::after(self.now, self.inputs.sources.move_deadline))
            }
            EndpointMove::Trying { until } if diff.has(ChangeKind::Reregister) || !self.has_checked_in() => {
                trying(until)
            }
            EndpointMove::Failed => Some(AgentState::MoveFailed),
            EndpointMove::Trying { .. } | EndpointMove::None => None,
        }
    }
}
