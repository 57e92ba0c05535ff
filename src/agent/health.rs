//! Whether an agent is doing its job, and if not, which of three things is wrong.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::observed::{LiveAgent, is_ready};
use crate::{json::JsonExt, problem::printable};

/// The agent's first check-in comes this long after its start, however short the interval.
const FIRST_CHECK_IN: Duration = Duration::from_secs(15);
pub const DEFAULT_CHECK_IN_PERIOD: Duration = Duration::from_secs(15 * 60);
/// Waiting reasons that every pod passes through.
const ROUTINE_WAITS: [&str; 3] = ["", "ContainerCreating", "PodInitializing"];

/// The names are public: they are reasons of the Healthy condition, and metric labels.
#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Health {
    CheckingIn,
    /// It has been told to register, and has not checked in since.
    Registering,
    /// Check-ins have stopped, and the cluster's API does not answer us either.
    APIUnreachable,
    /// Check-ins have stopped, with no cause in sight.
    AgentSilent,
    PodCannotStart(String),
}

/// When an agent that was last heard from at `heard_at` counts as silent: after two missed check-ins.
pub fn silent_at(heard_at: Timestamp, period: Duration) -> Timestamp {
    heard_at.checked_add(period.saturating_mul(2) + period.min(FIRST_CHECK_IN)).unwrap_or(Timestamp::MAX)
}

/// What the last look at the cluster showed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sighting {
    pub is_unreachable: bool,
    pub pod_trouble: Option<String>,
    /// The agent has no credential, or has not checked in with the one it has.
    pub is_registering: bool,
    /// A pod is on its way, and may yet fail.
    pub is_starting: bool,
    /// Only pods with the current settings run, and the agent has checked in since the newest began.
    pub is_proven: bool,
}

/// `is_silent` is `None` for an agent that has never checked in.
pub fn assess(sighting: &Sighting, is_silent: Option<bool>) -> Health {
    match (&sighting.pod_trouble, is_silent) {
        (_, Some(true)) if sighting.is_unreachable => Health::APIUnreachable,
        (Some(trouble), _) => Health::PodCannotStart(trouble.clone()),
        (None, None) => Health::Registering,
        (None, _) if sighting.is_registering => Health::Registering,
        (None, Some(true)) => Health::AgentSilent,
        (None, Some(false)) => Health::CheckingIn,
    }
}

/// Why a pod of the agent cannot start, in Kubernetes's own words.
pub fn pod_trouble(agent: LiveAgent) -> Option<String> {
    let not_created = agent.workloads().find_map(|workload| {
        let failure = find_condition(workload, "ReplicaFailure", "True")?;
        // The message names a pod with a random suffix, which would make every report differ.
        let message = failure.text("/message");
        Some((failure.text("/reason"), message.split_once(" is forbidden: ").map_or(message, |(_, why)| why)))
    });
    let (reason, message) = agent.pods().filter(|pod| !is_ready(pod)).find_map(why_stuck).or(not_created)?;
    Some(printable(format!("{reason}: {message}").trim_end_matches([':', ' ']), 600))
}

fn why_stuck(pod: &Value) -> Option<(&str, &str)> {
    let containers = pod.items("/status/initContainerStatuses").iter().chain(pod.items("/status/containerStatuses"));
    let mut waits = containers.map(|container| container.at("/state/waiting"));
    let cause = waits.find(|wait| !ROUTINE_WAITS.contains(&wait.text("/reason")));
    let cause = cause.or(find_condition(pod, "PodScheduled", "False"))?;
    Some((cause.text("/reason"), cause.text("/message")))
}

fn find_condition<'a>(object: &'a Value, of_type: &str, status: &str) -> Option<&'a Value> {
    object.items("/status/conditions").iter().find(|c| c["type"] == of_type && c["status"] == status)
}
