//! The FleetAgent's status: an agent's state and health, put into conditions and a short history.
//!
//! The same outcome must give the same text, or a restart would rewrite every FleetAgent.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{
    agent_state::{AgentState, Hold, Obstacle, Reason, Urgency},
    describe::Described,
    health::{self, Health},
    inputs::Inputs,
    plan::Outcome,
    settings::Source,
    swapping,
};
use crate::{
    api::{
        fleet_agent::{
            AVAILABLE, Applied, CannotSwap, Change, ChangeReason, CredentialStatus, DEPLOYED, Details,
            FleetAgentStatus, HEALTHY, Held, READY, Setting, SwapStatus,
        },
        summary::FleetAgentSummary,
    },
    digest::Digest,
    problem::{Cause, printable},
    swap::machine::Ongoing,
    time,
};

pub const HISTORY: usize = 10;
const MAX_REASONS: usize = 12;
const MAX_DETAIL_BYTES: usize = 400;
/// Affinities can run to pages. The Cluster has the whole.
const MAX_VALUE_BYTES: usize = 2000;
const BY_HAND: &str = "The management URL or CA has changed since this agent registered itself. Set \
    moveSelfRegistered in an AgentPolicy to move it. Install it again with the values of its token if that fails.";

/// What one reconcile has to say.
#[derive(Default)]
pub struct Report {
    pub state: AgentState,
    /// `None` if there is to be no agent of ours.
    pub health: Option<Health>,
    /// As [`health::is_available`] says.
    pub is_available: bool,
    /// `None` while the input is invalid.
    pub details: Option<Details>,
    /// A change has begun, so what was applied before no longer holds.
    pub is_underway: bool,
    /// `None` unless the agent has its settings.
    pub applied: Option<Applied>,
    /// `None` while the input is invalid. The inner one is `None` for an agent that has no credential.
    pub credential: Option<Option<CredentialStatus>>,
    /// In a rollback, the image and the version that replace those of the last applied settings.
    pub returned: Option<(String, String)>,
}

/// Stands for the settings of an agent that is rolled back. No wanted ones have it, so the change is still pending.
fn returned_digest(image: &str) -> Digest {
    Digest::of(format!("rolled back to {image}"))
}

pub fn report(inputs: &Inputs, outcome: &Outcome) -> Report {
    let (settings, described, last) = (inputs.settings(), &inputs.desired.described, &inputs.record.report);
    let registration = inputs.record.registration.filter(|_| !settings.is_imported);
    let record = inputs.sources.credential.record.as_ref().filter(|_| !settings.is_imported);
    // An agent that registered itself keeps the endpoint that there was when it did.
    let keeps_its_endpoint = match settings.is_imported {
        true => !outcome.has_settings,
        false => registration.is_some() && last.registration.is_none_or(|last| Some(last) == registration),
    };
    let wanted = swapping::endpoint(settings);
    let endpoint = match record {
        Some(record) => (record.url.clone(), record.ca.clone()),
        None if keeps_its_endpoint && !last.applied_url.is_empty() => {
            (last.applied_url.to_string(), last.applied_ca.to_string())
        }
        None => wanted.clone(),
    };
    let is_behind = !settings.url.is_empty() && endpoint != wanted;
    let obstacle = swapping::obstacle(inputs);
    let is_moved =
        settings.is_imported || (settings.follows_endpoint && obstacle.is_none() && !outcome.has_failed_to_move);
    let by_hand = (is_behind && !settings.is_imported && !settings.follows_endpoint).then(|| BY_HAND.to_owned());
    let setting = |setting: &Described| Setting {
        name: setting.field.name().to_owned(),
        value: printable(&setting.value, MAX_VALUE_BYTES),
        source: setting.source.name().to_owned(),
        policy: setting.policy().map(ToString::to_string),
    };
    let details = Details {
        settings: described.iter().map(setting).collect(),
        notes: settings.notes.iter().chain(&outcome.notes).cloned().chain(by_hand).collect(),
        old_endpoint: is_behind.then(|| if is_moved { "Moving" } else { "NeedsHand" }.to_owned()),
        evidence: inputs.record.evidence.clone(),
    };
    let chosen = details.settings.iter().filter(|setting| setting.source != Source::BuiltIn.name());
    let applied = outcome.has_settings.then(|| Applied {
        digest: inputs.desired.digest.to_string(),
        image: printable(&settings.image, MAX_VALUE_BYTES),
        version: settings.version.to_string(),
        namespace: settings.namespace.value.clone(),
        api_server_url: endpoint.0,
        api_server_ca: endpoint.1,
        registration: registration.map(|digest| digest.to_string()),
        shared: inputs.pacing.is_paced.then(|| inputs.desired.change.to_string()),
        checkin_seconds: inputs.checkin_period().as_secs().try_into().unwrap_or_default(),
        sources: chosen.map(|setting| (setting.name.clone(), setting.source.clone())).collect(),
    });
    // With the last known image it has all that we can give it, but not what Fleet asks for.
    let has_all_it_can = matches!(outcome.state, AgentState::UpToDate | AgentState::Held(Hold::UnknownVersion));
    let unknown_version = settings.unknown_version.clone().filter(|_| has_all_it_can);
    let is_unreachable = outcome.state.problem().is_some_and(|problem| problem.cause == Cause::Unreachable);
    let is_silent = inputs.heard_at.map(|_| inputs.sources.is_silent);
    let returns_to = outcome.interim.as_ref().and_then(|interim| interim.returns_to.as_deref());
    Report {
        state: unknown_version.map_or_else(|| outcome.state.clone(), AgentState::Failed),
        health: Some(health::assess(&outcome.health, is_unreachable, is_silent)),
        is_available: health::is_available(&outcome.health, is_silent),
        details: Some(details),
        is_underway: inputs.record.is_underway,
        applied,
        credential: Some(credential(inputs, obstacle)),
        returned: returns_to.map(|(image, version)| (printable(image, MAX_VALUE_BYTES), version.to_string())),
    }
}

fn credential(inputs: &Inputs, obstacle: Option<Obstacle>) -> Option<CredentialStatus> {
    let (in_use, name) = (inputs.record.credential.as_ref(), str::to_owned);
    let swap = inputs.sources.credential.ongoing.as_ref().map(|Ongoing { swap, .. }| SwapStatus {
        purpose: name(swap.purpose.into()),
        step: name(swap.step.into()),
        since: Time(time::whole_seconds(swap.since)),
    });
    let status = CredentialStatus {
        issued_at: in_use.map(|it| Time(it.issued_at)),
        rotate_at: in_use.and_then(|it| it.rotate_at).map(|at| Time(time::whole_seconds(at))),
        swap,
        cannot_swap: obstacle.map(|it| CannotSwap { reason: name(it.into()), message: name(it.message()) }),
    };
    Some(status).filter(|status| *status != CredentialStatus::default())
}

impl Report {
    /// The reason of the Ready condition.
    pub fn ready_reason(&self) -> &'static str {
        match (&self.state, &self.health) {
            (AgentState::UpToDate, Some(Health::CheckingIn)) => READY,
            (_, Some(health)) if self.is_health_the_news() => health.into(),
            (state, _) => state.reason(),
        }
    }

    /// A broken agent matters more than a change that waits.
    fn is_health_the_news(&self) -> bool {
        let reason = self.state.reason();
        let is_waiting = Urgency::of(reason) != Urgency::Troubled || reason == Cause::UnsupportedVersion.name();
        self.state == AgentState::UpToDate
            || self.health == Some(Health::APIUnreachable)
            || (is_waiting && self.is_unhealthy())
    }

    pub fn is_unhealthy(&self) -> bool {
        !matches!(self.health, None | Some(Health::CheckingIn | Health::Registering))
    }

    pub fn has_its_details_in(&self, stored: &FleetAgentSummary) -> bool {
        self.details.as_ref().is_none_or(|details| stored.details == Digest::of_fields(details))
    }

    /// Whether the FleetAgent has this report's details and applied settings already.
    pub fn is_detailed_in(&self, stored: &FleetAgentSummary) -> bool {
        self.has_its_details_in(stored)
            && self.applied.as_ref().is_none_or(|applied| stored.applied == Digest::of_fields(applied))
            && self.returned.as_ref().is_none_or(|(image, _)| stored.applied_digest == Some(returned_digest(image)))
    }

    pub fn has_its_credential_in(&self, stored: &FleetAgentSummary) -> bool {
        self.credential.as_ref().is_none_or(|credential| stored.credential == Digest::of_fields(credential))
    }

    /// Each keeps its `lastTransitionTime` from `stored` while its status stays the same.
    pub fn conditions(&self, generation: i64, stored: &FleetAgentSummary, now: Timestamp) -> Vec<Condition> {
        let (state, message) = (&self.state, self.state.message());
        let (health, about_health) =
            self.health.as_ref().map_or((state.reason(), &*message), |it| (it.into(), it.message()));
        let summary = if self.is_health_the_news() { about_health } else { &message };
        let (available, about_availability) = if self.is_available {
            (Health::CheckingIn.into(), Health::CheckingIn.message())
        } else {
            (health, about_health)
        };
        let facts = [
            (READY, self.ready_reason() == READY, self.ready_reason(), summary),
            (DEPLOYED, *state == AgentState::UpToDate, state.reason(), &message),
            (HEALTHY, self.health == Some(Health::CheckingIn), health, about_health),
            (AVAILABLE, self.is_available, available, about_availability),
        ];
        let conditions =
            facts.into_iter().zip(&stored.transitions).map(|((type_, holds, reason, message), (was, since))| {
                let is_known = self.health.is_some() || state.is_shut_out();
                let status = if !is_known {
                    "Unknown"
                } else if holds {
                    "True"
                } else {
                    "False"
                };
                Condition {
                    type_: type_.to_owned(),
                    status: status.to_owned(),
                    reason: reason.to_owned(),
                    message: message.to_owned(),
                    observed_generation: Some(generation),
                    last_transition_time: Time(if was == status { *since } else { now }),
                }
            });
        conditions.collect()
    }

    /// The new status, but for its conditions. `changes` are oldest first.
    pub fn status(&self, old: &FleetAgentStatus, changes: &[Change]) -> FleetAgentStatus {
        let mut details = self.details.clone().unwrap_or_else(|| old.details.clone());
        details.old_endpoint.take_if(|_| self.state.is_shut_out());
        let mut before = old.applied.clone();
        before.iter_mut().filter(|_| self.is_underway).for_each(|applied| applied.digest.clear());
        if let Some((image, version)) = self.returned.clone() {
            let digest = returned_digest(&image).to_string();
            before = Some(Applied { digest, image, version, shared: None, ..before.unwrap_or_default() });
        }
        let held = |hold: Hold| Held { reason: <&str>::from(hold).to_owned(), until: hold.until().map(Time) };
        let new_changes = changes.iter().rev().map(|change| with_past(change, old, &details.settings));
        FleetAgentStatus {
            applied: self.applied.clone().or(before),
            changes: new_changes.chain(old.changes.iter().cloned()).take(HISTORY).collect(),
            details,
            credential: self.credential.clone().unwrap_or_else(|| old.credential.clone()),
            hold: self.state.hold().map(held),
            ..old.clone()
        }
    }
}

/// An entry of the history. `reasons` have the weightiest first.
pub fn change(reasons: &[Reason], repair: bool, described: &[Described], now: Timestamp) -> Change {
    let entry = |reason: &Reason| ChangeReason {
        field: reason.field.name().to_owned(),
        detail: printable(&reason.detail, MAX_DETAIL_BYTES),
        old_source: None,
        new_source: described.iter().find(|it| it.field == reason.field).map(|it| it.source.name().to_owned()),
        editor: None,
    };
    let kind = reasons.iter().map(|reason| reason.kind).max().unwrap_or_default().name().to_owned();
    Change { time: Time(now), kind, repair, reasons: reasons.iter().take(MAX_REASONS).map(entry).collect() }
}

/// Adds what only the last report knows: each setting's old source and value.
fn with_past(change: &Change, old: &FleetAgentStatus, settings: &[Setting]) -> Change {
    let mut change = change.clone();
    for reason in change.reasons.iter_mut().filter(|reason| reason.new_source.is_some()) {
        let source = |applied: &Applied| applied.sources.get(&reason.field).cloned();
        reason.old_source = old.applied.as_ref().map(|a| source(a).unwrap_or(Source::BuiltIn.name().to_owned()));
        // A value that takes over from a stronger source does so by an edit of that one, which leaves no trace.
        let [was, is] = [&reason.old_source, &reason.new_source].map(|it| it.as_ref()?.parse::<Source>().ok());
        reason.editor.take_if(|_| !change.repair && was.is_some() && was < is);
        let [before, after] =
            [&old.details.settings[..], settings].map(|list| list.iter().find(|s| s.name == reason.field));
        if let Some((before, after)) = before.zip(after).filter(|(before, after)| before.value != after.value) {
            let [before, after] = [before, after].map(|setting| printable(&setting.value, MAX_DETAIL_BYTES / 2));
            reason.detail = format!("{before} -> {after}");
        }
    }
    change
}

/// A change in one line, for Events and commands.
pub fn summary(change: &Change) -> String {
    change.reasons.iter().map(reason_summary).collect::<Vec<_>>().join("; ")
}

pub fn reason_summary(reason: &ChangeReason) -> String {
    let sources = match (&reason.old_source, &reason.new_source) {
        (Some(old), Some(new)) if old != new => format!(" (from {new}, was {old})"),
        (_, Some(new)) => format!(" (from {new})"),
        _ => String::new(),
    };
    let editor = reason.editor.as_ref().map(|editor| format!(", edited by {editor}")).unwrap_or_default();
    format!("{}: {}{sources}{editor}", reason.field, reason.detail)
}
