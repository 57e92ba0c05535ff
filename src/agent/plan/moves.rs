//! Moving an agent to another management URL, CA or TLS mode, and back if it does not arrive.
//!
//! Only the agent can tell whether an address works from where it is. So it tries the new one while
//! its old credential is kept. On the way back the bootstrap Secret stays, and the agent itself falls
//! forward to it if the old credential has stopped working meanwhile.

use jiff::Timestamp;

use super::{ChangeKind, Comparison, Plan, Situation, Wait};
use crate::{
    agent::{
        endpoint::{Endpoint, ca_digest, normalised_url},
        observed::{Access, LiveAgent},
        render,
        settings::{Settings, Source},
        state::{Move, State},
    },
    api::Write,
    digest::Digest,
    fleet::names,
    json::{JsonExt, timestamp},
};

pub const ROLLBACK: &str = "rollback";
const MOVING_FIELDS: [&str; 3] = ["apiServerURL", "apiServerCA", "agentTLSMode"];

pub fn endpoint_digest(settings: &Settings) -> Digest {
    Move::destination(&settings.url, &ca_digest(&settings.ca), &settings.tls_mode.to_string())
}

/// How the agent stands in a move to the endpoint that is wanted now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Journey {
    None,
    Trying {
        until: Timestamp,
    },
    /// The deadline has passed, and there is no way back.
    Stranded,
    /// It is about to get its old credential back.
    Returning,
    Returned,
}

fn current_move(situation: &Situation, agent: LiveAgent) -> Option<Move> {
    let state = agent.state();
    let is_served = state.generation == Some(*situation.settings.redeploy_generation);
    state.r#move.filter(|record| is_served && record.to == endpoint_digest(situation.settings).to_string())
}

/// Whether the next plan depends on [`Situation::is_previous_dead`].
pub fn may_roll_back(situation: &Situation) -> bool {
    let agent = situation.live.map(|live| live.agent(&situation.settings.namespace));
    agent
        .is_some_and(|agent| journey(&Situation { is_previous_dead: false, ..*situation }, agent) == Journey::Returning)
}

pub(super) fn journey(situation: &Situation, agent: LiveAgent) -> Journey {
    let Some(record) = current_move(situation, agent) else { return Journey::None };
    let since: Timestamp = record.since.parse().unwrap_or_default();
    let until = since.min(situation.now).checked_add(situation.move_deadline).unwrap_or(Timestamp::MAX);
    let old_token = agent.credential().map(|credential| Digest::of(credential.token).to_string() == record.credential);
    let can_return = agent.previous().is_some() && !situation.is_previous_dead;
    let is_on_old_endpoint = agent.access().is_some_and(|a| leads_elsewhere(&a, situation.settings));
    match (record.is_rolled_back, old_token) {
        // It may have had to register again since it came back.
        (true, _) if is_on_old_endpoint => Journey::Returned,
        (true, Some(true)) => Journey::Returned,
        (true, Some(false)) => Journey::None,
        (false, _) if situation.now < until => Journey::Trying { until },
        (false, Some(_)) => Journey::None,
        (_, None) if can_return => Journey::Returning,
        (_, None) => Journey::Stranded,
    }
}

fn leads_elsewhere(access: &Access, settings: &Settings) -> bool {
    let Endpoint { url, ca } = &access.endpoint;
    normalised_url(url) != normalised_url(&settings.url) || (!ca.is_empty() && ca_digest(ca) != ca_digest(&settings.ca))
}

/// The settings with the old endpoint, which a rolled-back agent keeps while all else goes on changing.
pub(super) fn rolled_back(situation: &Situation, agent: LiveAgent) -> Option<Settings> {
    let bootstrap = agent.bootstrap().filter(|bootstrap| leads_elsewhere(bootstrap, situation.settings));
    let (record, access) = (current_move(situation, agent)?, agent.credential().or(bootstrap).or(agent.previous())?);
    let mut settings = situation.settings.clone();
    (settings.url.value, settings.ca.value) = (access.endpoint.url, access.endpoint.ca);
    settings.tls_mode.value = record.tls_mode.parse().unwrap_or(*settings.tls_mode);
    Some(settings)
}

impl Comparison<'_> {
    fn is_starting_a_move(&self, plan: &Plan) -> bool {
        plan.reasons.iter().any(|reason| reason.kind == ChangeKind::Reregister && MOVING_FIELDS.contains(&reason.field))
    }

    /// Whether the move follows a value that the whole fleet shares.
    pub(super) fn is_shared_move(&self, plan: &Plan) -> bool {
        let settings = self.settings();
        let sources =
            MOVING_FIELDS.into_iter().zip([settings.url.source, settings.ca.source, settings.tls_mode.source]);
        let has_changed = |field| plan.reasons.iter().any(|r| r.kind == ChangeKind::Reregister && r.field == field);
        sources.into_iter().any(|(field, source)| source != Source::Secret && has_changed(field))
    }

    /// Brings the record of the move up to date, for a write of the ConfigMap. `before` is as it was read.
    pub(super) fn record_move(&self, before: &State, state: &mut State, plan: &Plan) {
        let (since, to) = (timestamp(self.situation.now), endpoint_digest(self.settings()).to_string());
        // While an earlier move is under way, the way back is still that one's.
        let under_way = before.r#move.clone().filter(|record| {
            let current = self.agent.credential().map(|credential| Digest::of(credential.token).to_string());
            !record.is_rolled_back && current.is_none_or(|current| current == record.credential)
        });
        if matches!(self.journey, Journey::Returning | Journey::Returned) {
            if let Some(record) = &mut state.r#move {
                record.is_rolled_back = true;
                state.ca.clone_from(&record.ca);
            }
        } else if self.is_starting_a_move(plan) {
            let fresh =
                self.agent.credential().filter(|_| !self.situation.is_credential_revoked).map(|credential| Move {
                    credential: Digest::of(credential.token).to_string(),
                    tls_mode: self.start_config().text("/agentTLSMode").to_owned(),
                    ca: before.ca.clone(),
                    ..Move::default()
                });
            state.r#move = under_way.or(fresh).map(|record| Move { to, since, ..record });
        } else if self.journey == Journey::None {
            // A forced redeploy starts the move's time anew.
            state.r#move = under_way.filter(|record| record.to == to).map(|record| Move { since, ..record });
        }
    }

    pub(super) fn roll_back(&self, plan: &mut Plan) {
        if let Some(previous) = self.agent.previous().filter(|_| self.journey == Journey::Returning) {
            plan.downstream([Write::Create(self.marked(render::secret_copy(
                self.settings(),
                names::AGENT,
                previous.secret,
            )))]);
        }
    }

    /// Whether there is a record of a move that is over or no longer wanted.
    pub(super) fn is_move_over(&self, state: &State) -> bool {
        state.r#move.is_some() && matches!(self.journey, Journey::None | Journey::Trying { .. })
    }

    pub(super) fn wait_for_move(&self, state: &State, plan: &Plan) -> Option<Wait> {
        match self.journey {
            Journey::Returning | Journey::Returned => Some(Wait::RolledBack),
            journey
                if state.r#move.is_some()
                    && (self.is_starting_a_move(plan)
                        || (journey == Journey::None && plan.has(ChangeKind::Reregister))) =>
            {
                let until = self.situation.now.checked_add(self.situation.move_deadline).unwrap_or(Timestamp::MAX);
                Some(Wait::Moving { until })
            }
            Journey::Trying { until } if plan.has(ChangeKind::Reregister) || !self.has_checked_in() => {
                Some(Wait::Moving { until })
            }
            Journey::Stranded => Some(Wait::Stranded),
            Journey::Trying { .. } | Journey::None => None,
        }
    }
}
