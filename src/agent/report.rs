//! The FleetAgent's status: what was found, put into conditions and a short history.
//!
//! The same findings must give the same text, or a restart would rewrite every report.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{
    describe::Described,
    health::Health,
    plan::{Hold, Plan, Wait},
    settings::{Settings, Source},
};
use crate::{
    api::cluster::HOLD_ANNOTATION,
    api::fleet_agent::{
        Applied, Change, ChangeReason, DEPLOYED, Details, FleetAgentStatus, HEALTHY, Held, READY, Setting,
    },
    digest::Digest,
    json,
    problem::{Cause, Problem, printable},
};

pub const HISTORY: usize = 10;
const MAX_REASONS: usize = 12;
const MAX_DETAIL_BYTES: usize = 400;
/// Affinities can run to pages. The Cluster has the whole.
const MAX_VALUE_BYTES: usize = 2000;

const NOT_ARRIVED: &str = "The agent did not come back on the new management URL, CA or TLS mode";

pub const UP_TO_DATE: &str = "UpToDate";
pub const APPLYING: &str = "Applying";

/// How much a state calls for attention, most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Troubled,
    Passing,
    Fine,
}

impl Urgency {
    pub fn of(state: &str) -> Self {
        match state {
            READY | UP_TO_DATE | "Skipped" | "Disabled" => Self::Fine,
            APPLYING | "Moving" | "Registering" | "Paused" | "Held" | "Differs" => Self::Passing,
            _ => Self::Troubled,
        }
    }
}

/// How an agent stands against its settings.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    UpToDate,
    Waiting(Wait),
    Failed(Problem),
    /// With `--observe`: there is a change that we do not make.
    Differs,
    /// Another manager has claimed the Cluster.
    Skipped,
    /// `localAgentDisabled`.
    Disabled,
}

impl Standing {
    /// The names are public: they are reasons of the Deployed condition, and metric labels.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::UpToDate => UP_TO_DATE,
            Self::Waiting(Wait::Paused) => "Paused",
            Self::Waiting(Wait::Held(Hold::RepairNotHelping { .. })) => "RepairNotHelping",
            Self::Waiting(Wait::Held(_)) => "Held",
            Self::Waiting(Wait::Moving { .. }) => "Moving",
            Self::Waiting(Wait::RolledBack) => "RolledBack",
            Self::Waiting(Wait::Stranded) => "MoveFailed",
            Self::Waiting(_) => APPLYING,
            Self::Failed(problem) => problem.cause.name(),
            Self::Differs => "Differs",
            Self::Skipped => "Skipped",
            Self::Disabled => "Disabled",
        }
    }

    pub fn message(&self) -> String {
        match self {
            Self::UpToDate => "The agent has its settings.",
            Self::Waiting(wait) => return wait_message(wait),
            Self::Failed(problem) => &problem.message,
            Self::Differs => "The agent differs from its settings.",
            Self::Skipped => "The label fleet.cattle.io/cluster-management gives this Cluster to another manager.",
            Self::Disabled => "bootstrap.localAgentDisabled is set in the fleet-controller ConfigMap.",
        }
        .to_owned()
    }

    pub fn hold(&self) -> Option<Hold> {
        if let Self::Waiting(Wait::Held(hold)) = self { Some(*hold) } else { None }
    }

    pub fn problem(&self) -> Option<&Problem> {
        if let Self::Failed(problem) = self { Some(problem) } else { None }
    }
}

pub fn wait_message(wait: &Wait) -> String {
    match wait {
        Wait::AgentApplying { .. } => "The agent is applying its new Bundle.".to_owned(),
        Wait::Delivery => {
            "Fleet has not passed the new Bundle on to its BundleDeployment. Check that fleet-controller runs."
                .to_owned()
        }
        Wait::Paused => "A change waits, because spec.paused or a Schedule freezes this Cluster.".to_owned(),
        Wait::Kubernetes => "Waiting for Kubernetes to finish with the agent's old pods.".to_owned(),
        Wait::Moving { until } => format!(
            "The agent is trying a new management URL, CA or TLS mode. It has until {}.",
            json::timestamp(*until)
        ),
        Wait::RolledBack => format!(
            "{NOT_ARRIVED}, so it has its old credential again. Correct the value, or raise spec.redeployAgentGeneration to try again."
        ),
        Wait::Stranded => format!(
            "{NOT_ARRIVED}, and its old credential no longer works. Correct the value, or the agent's way to it."
        ),
        Wait::Held(hold) => hold_message(*hold),
    }
}

fn hold_message(hold: Hold) -> String {
    let until = hold.until().map(json::timestamp).unwrap_or_default();
    match hold {
        Hold::RepairsOff => {
            "The agent needs a repair, but the Cluster is paused or has opted out of repairs.".to_owned()
        }
        Hold::RepairNotHelping { .. } => {
            format!("The same repair keeps being needed, so the next waits until {until}. Find what undoes it.")
        }
        Hold::RepairRate { .. } => format!("Many agents need a repair, so this one waits until {until}."),
        Hold::UnknownVersion => "A restart is held until the operator knows this version of Fleet.".to_owned(),
        Hold::ByUser => format!("A restart is held by annotation {HOLD_ANNOTATION} or an AgentPolicy's holdRestarts."),
        Hold::FleetUpgrade { .. } => format!(
            "A restart is held until {until}, or until Fleet's Deployment and its agent image have the same version."
        ),
        Hold::Rollout => {
            "A restart waits for its turn in a paced rollout. The AgentPolicy's status shows its progress.".to_owned()
        }
        Hold::MoveTrial => {
            "A move to a new management URL, CA or TLS mode waits until other agents have arrived there.".to_owned()
        }
        Hold::WorkInProgress { .. } => {
            format!("A restart is held while the agent applies BundleDeployments, at most until {until}.")
        }
    }
}

fn health_message(health: &Health) -> &str {
    match health {
        Health::CheckingIn => "The agent checks in.",
        Health::Registering => "Waiting for the agent to register and check in.",
        Health::APIUnreachable => {
            "The agent does not check in, and its cluster's API does not answer. Check that cluster."
        }
        Health::AgentSilent => {
            "The agent has missed two check-ins. Read its log, and check its way to the management URL."
        }
        Health::PodCannotStart(why) => why,
    }
}

/// What one reconcile has found.
pub struct Findings {
    pub generation: i64,
    pub standing: Standing,
    /// `None` if there is to be no agent of ours.
    pub health: Option<Health>,
    /// `None` while the input is invalid.
    pub details: Option<Details>,
    /// A change has begun, so what was applied before no longer holds.
    pub is_underway: bool,
    /// `None` unless the agent has everything.
    pub applied: Option<Applied>,
}

impl Findings {
    /// The reason of the Ready condition.
    pub fn state(&self) -> &'static str {
        match (&self.standing, &self.health) {
            (Standing::UpToDate, Some(Health::CheckingIn)) => READY,
            (_, Some(health)) if self.is_health_the_news() => health.into(),
            (standing, _) => standing.reason(),
        }
    }

    /// A broken agent matters more than a change that waits.
    fn is_health_the_news(&self) -> bool {
        let is_waiting = Urgency::of(self.standing.reason()) != Urgency::Troubled
            || self.standing.reason() == Cause::UnsupportedVersion.name();
        self.standing == Standing::UpToDate
            || self.health == Some(Health::APIUnreachable)
            || (is_waiting && self.is_unhealthy())
    }

    pub fn is_unhealthy(&self) -> bool {
        !matches!(self.health, None | Some(Health::CheckingIn | Health::Registering))
    }

    pub fn is_troubled(&self) -> bool {
        Urgency::of(self.state()) == Urgency::Troubled
    }

    pub fn conditions(&self, now: Timestamp) -> Vec<Condition> {
        let condition = |of_type: &str, holds: bool, reason: &str, message: &str| Condition {
            type_: of_type.to_owned(),
            status: match self.health {
                None => "Unknown",
                Some(_) if holds => "True",
                Some(_) => "False",
            }
            .to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: Some(self.generation),
            last_transition_time: Time(now),
        };
        let (standing, message) = (&self.standing, self.standing.message());
        let (health, about_health) = match &self.health {
            Some(health) => (health.into(), health_message(health)),
            None => (standing.reason(), message.as_str()),
        };
        let summary = if self.is_health_the_news() { about_health } else { &message };
        vec![
            condition(READY, self.state() == READY, self.state(), summary),
            condition(DEPLOYED, *standing == Standing::UpToDate, standing.reason(), &message),
            condition(HEALTHY, self.health == Some(Health::CheckingIn), health, about_health),
        ]
    }

    /// The new status. `changes` are oldest first.
    pub fn status(&self, old: &FleetAgentStatus, changes: &[Change], now: Timestamp) -> FleetAgentStatus {
        let mut conditions = self.conditions(now);
        for condition in &mut conditions {
            if let Some(before) = old.condition(&condition.type_).filter(|before| before.status == condition.status) {
                condition.last_transition_time = before.last_transition_time.clone();
            }
        }
        let details = self.details.clone().unwrap_or_else(|| old.details.clone());
        let before = old.applied.clone().map(|applied| Applied {
            digest: if self.is_underway { String::new() } else { applied.digest },
            ..applied
        });
        let hold = self
            .standing
            .hold()
            .map(|hold| Held { reason: <&str>::from(hold).to_owned(), until: hold.until().map(Time) });
        let new_changes = changes.iter().rev().map(|change| with_past(change, old, &details.settings));
        FleetAgentStatus {
            observed_generation: self.generation,
            conditions,
            applied: self.applied.clone().or(before),
            changes: new_changes.chain(old.changes.iter().cloned()).take(HISTORY).collect(),
            details,
            hold,
            turn: old.turn.clone(),
        }
    }
}

pub fn settings(described: &[Described]) -> Vec<Setting> {
    let entry = |setting: &Described| Setting {
        name: setting.name.to_owned(),
        value: printable(&setting.value, MAX_VALUE_BYTES),
        source: setting.source.name().to_owned(),
    };
    described.iter().map(entry).collect()
}

pub fn applied(settings: &Settings, described: &[Described], digest: Digest) -> Applied {
    let chosen = described.iter().filter(|setting| setting.source != Source::BuiltIn);
    Applied {
        digest: digest.to_string(),
        image: printable(&settings.image, MAX_VALUE_BYTES),
        version: settings.version.to_string(),
        namespace: settings.namespace.value.clone(),
        sources: chosen.map(|setting| (setting.name.to_owned(), setting.source.name().to_owned())).collect(),
        ..Applied::default()
    }
}

pub fn change(plan: &Plan, described: &[Described], now: Timestamp) -> Change {
    let sources: BTreeMap<&str, &str> = described.iter().map(|setting| (setting.name, setting.source.name())).collect();
    let reasons = plan.reasons.iter().take(MAX_REASONS).map(|reason| ChangeReason {
        field: reason.field.to_owned(),
        detail: printable(&reason.detail, MAX_DETAIL_BYTES),
        old_source: None,
        new_source: sources.get(reason.field).map(|source| (*source).to_owned()),
    });
    Change { time: Time(now), kind: plan.kind().name().to_owned(), repair: plan.is_repair, reasons: reasons.collect() }
}

/// Adds what only the last report knows: each setting's old source and value.
fn with_past(change: &Change, old: &FleetAgentStatus, settings: &[Setting]) -> Change {
    let mut change = change.clone();
    for reason in change.reasons.iter_mut().filter(|reason| reason.new_source.is_some()) {
        let source = |applied: &Applied| applied.sources.get(&reason.field).cloned();
        reason.old_source = old.applied.as_ref().map(|a| source(a).unwrap_or(Source::BuiltIn.name().to_owned()));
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
    format!("{}: {}{sources}", reason.field, reason.detail)
}
