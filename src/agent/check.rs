//! The last check of an agent, and when the next is due.
//!
//! A check is the steps from `observe` to `apply`. It costs requests to the agent's cluster, so a reconcile repeats
//! the last outcome for as long as the inputs have the same fingerprint and no timer has run out. When only a timer
//! has, a [glance](super::glance) may do.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{
    agent_state::{AgentState, Hold},
    health::ObservedHealth,
    inputs::{CredentialSources, Fingerprint, Inputs},
    plan::{Expected, Outcome},
};
use crate::{digest::Digest, time};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_mins(10);
/// A pod that cannot start shows it within about this time.
const POD_START: Duration = Duration::from_secs(15);
/// From an agent's request for a credential to well after its first check-in.
const REGISTRATION: Duration = Duration::from_secs(60);
/// An agent at rest gets a whole check once in so many intervals, and a glance in the others.
const INTERVALS_PER_CHECK: u32 = 6;

/// What a reconcile has to find out about the agent's cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Due {
    Nothing,
    Glance,
    Check,
}

#[derive(Clone, Debug)]
pub struct Check {
    pub outcome: Outcome,
    fingerprint: Fingerprint,
    desired: Digest,
    /// `None` for an agent that we cannot reach and that waits for nothing: watches show all there is to see.
    pub due: Option<Instant>,
    /// Until then a glance will do.
    glances_until: Option<Instant>,
    /// How many checks in a row have ended like this one.
    repeats: u32,
    /// The agent had not asked for a credential yet.
    awaits_request: bool,
    /// No pod has had other settings, with which it could have registered just as it was replaced.
    has_first_settings: bool,
    /// After a restart, the FleetAgent's word stands in for a check.
    pub is_assumed: bool,
}

/// The time between two looks at an agent at rest. It varies a little, so that a fleet does not stay in step.
fn interval(inputs: &Inputs) -> Option<Duration> {
    inputs.settings().is_imported.then(|| inputs.pacing.repair_interval.mul_f64(rand::random_range(0.95..=1.0)))
}

impl Check {
    /// `now` is by the wall clock and `instant` by the steady one, which a timer can trust.
    pub fn new(inputs: &Inputs, outcome: Outcome, last: Option<&Self>, now: Timestamp, instant: Instant) -> Self {
        let fingerprint = inputs.fingerprint();
        let repeats =
            last.filter(|last| last.is_repeated_by(inputs, &outcome)).map_or(0, |last| last.repeats.saturating_add(1));
        let growing = |first, limit| Some(time::jittered(time::backoff(first, repeats, limit)));
        let left = |until: Timestamp| Some(time::until(until, now).unwrap_or_default());
        let (Outcome { health, .. }, is_imported) = (&outcome, inputs.settings().is_imported);
        let delay = match outcome.state {
            _ if outcome.awaits_token => growing(Duration::from_millis(250), Duration::from_secs(30)),
            AgentState::Failed(_) | AgentState::AwaitingDelivery => growing(FIRST_RETRY, LAST_RETRY),
            // One look shows both that the agent has applied its Bundle and that the new pod starts.
            AgentState::AwaitingAgent { until } if outcome.expected.is_some() => {
                growing(POD_START, LAST_RETRY).min(left(until))
            }
            AgentState::AwaitingAgent { until } => growing(FIRST_RETRY, LAST_RETRY).min(left(until)),
            AgentState::Moving { until } | AgentState::Rotating { until } => {
                growing(POD_START, LAST_RETRY).min(left(until))
            }
            AgentState::AwaitingKubernetes => growing(Duration::from_millis(250), Duration::from_secs(30)),
            _ if inputs.is_on_trial() && is_imported && (outcome.has_settings || !outcome.is_well) => {
                growing(Duration::from_millis(500), Duration::from_secs(30))
            }
            AgentState::Held(_) if !outcome.has_settings && outcome.interim.is_none() => None,
            _ if health.is_starting || health.is_registering => growing(POD_START, LAST_RETRY),
            _ if inputs.pacing.is_paced && is_imported && !health.is_proven => growing(FIRST_RETRY, LAST_RETRY),
            _ => None,
        };
        let delay = delay.into_iter().chain(outcome.state.hold().and_then(Hold::until).and_then(left)).min();
        let due = delay.into_iter().chain(interval(inputs)).min().and_then(|delay| instant.checked_add(delay));
        // The limit lies halfway between two looks, because their times vary.
        let half = inputs.pacing.repair_interval / 2;
        let (limit, deadline) = match (outcome.expected, &outcome.state) {
            (None, _) => (Duration::ZERO, None),
            (Some(Expected::Unchanged { .. }), _) => (half.saturating_mul(2 * INTERVALS_PER_CHECK - 1), delay),
            (Some(Expected::NewPod), AgentState::AwaitingAgent { until }) => (half, left(*until)),
            (Some(Expected::NewPod), _) => (half, None),
        };
        Self {
            outcome,
            fingerprint,
            desired: inputs.desired.digest,
            due,
            glances_until: instant.checked_add(deadline.map_or(limit, |deadline| deadline.min(limit))),
            repeats,
            awaits_request: !inputs.record.has_requests,
            has_first_settings: last.map_or(!inputs.record.has_requests, |last| {
                last.has_first_settings && last.desired == inputs.desired.digest
            }),
            is_assumed: false,
        }
    }

    /// For one whose outcome is from a glance. That puts off no whole check, unless the agent has made progress.
    pub fn following(mut self, last: &Self, inputs: &Inputs) -> Self {
        if self.repeats > 0 {
            let latest = last.glances_until.and_then(|until| until.checked_add(inputs.pacing.repair_interval / 2));
            self.glances_until = self.glances_until.min(last.glances_until);
            self.due = self.due.into_iter().chain(latest).min();
        }
        self
    }

    /// Calls for a whole check.
    pub fn expire(&mut self, instant: Instant) {
        (self.due, self.glances_until) = (Some(instant), None);
    }

    pub fn has_same_sources(&self, inputs: &Inputs) -> bool {
        self.fingerprint.sources == inputs.fingerprint().sources
    }

    /// The real checks after a restart are spread over a whole interval.
    pub fn assumed(inputs: &Inputs, instant: Instant) -> Self {
        let due = interval(inputs).and_then(|interval| instant.checked_add(interval.mul_f64(rand::random())));
        Self { due, is_assumed: true, ..Self::new(inputs, Outcome::up_to_date(), None, Timestamp::MIN, instant) }
    }

    pub fn is_repeated_by(&self, inputs: &Inputs, next: &Outcome) -> bool {
        let gist = |outcome: &Outcome| (outcome.state.reason(), outcome.pending);
        self.desired == inputs.desired.digest && gist(&self.outcome) == gist(next)
    }

    pub fn due(&mut self, inputs: &Inputs, instant: Instant) -> Due {
        self.follow_registration(inputs, instant);
        match () {
            () if !self.has_same_inputs(inputs) => Due::Check,
            () if self.due.is_none_or(|due| due > instant) => Due::Nothing,
            () if self.glances_until > Some(instant) => Due::Glance,
            () => Due::Check,
        }
    }

    fn has_same_inputs(&self, inputs: &Inputs) -> bool {
        let (old, new) = (self.fingerprint, inputs.fingerprint());
        let Outcome { state, health, has_leftovers, is_well, expected, .. } = &self.outcome;
        let awaits_proof = (inputs.is_on_trial() || inputs.pacing.is_paced) && !is_well && state.problem().is_none();
        // Once the Bundle has a change, no hold stops it, and its delivery is no news.
        let is_on_its_way = *expected == Some(Expected::NewPod) && !inputs.is_frozen();
        let awaits_change = inputs.turn().is_some() || (state.is_waiting() && !is_on_its_way) || awaits_proof;
        let CredentialSources { aged, ongoing, .. } = &inputs.sources.credential;
        let awaits_proof = awaits_proof || ongoing.is_some() || (aged.is_some() && !is_well);
        let awaits_check_in = *has_leftovers || health.is_registering || health.pod_trouble.is_some() || awaits_proof;
        (old.desired, old.sources) == (new.desired, new.sources)
            && (old.pacing == new.pacing || !awaits_change)
            && (old.heard_at == new.heard_at || !awaits_check_in)
    }

    /// The management cluster sees a new agent register, which says all that a check would.
    fn follow_registration(&mut self, inputs: &Inputs, instant: Instant) {
        let Outcome { has_settings, health, has_leftovers, is_well, .. } = &mut self.outcome;
        let is_special = inputs.is_on_trial() || inputs.sources.credential.aged.is_some();
        if !*has_settings || !health.is_registering || *has_leftovers || is_special {
            return;
        }
        if inputs.record.has_requests {
            self.glances_until = None;
        }
        if self.has_first_settings && inputs.heard_at > self.fingerprint.heard_at && inputs.record.has_credential_in_use
        {
            (*health, *is_well) = (ObservedHealth::proven(), true);
            self.due = interval(inputs).and_then(|interval| instant.checked_add(interval));
        } else if self.awaits_request && inputs.record.has_requests && health.pod_trouble.is_none() {
            // Its pod has started, which is what the next check was to find out.
            self.due = instant.checked_add(inputs.pacing.repair_interval.min(REGISTRATION));
            self.awaits_request = false;
        }
    }
}
