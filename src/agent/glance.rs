//! A glance: one or two reads of the agent's cluster in place of a whole check.
//!
//! It never calls for a write. It either finds what the last check [expects](Expected), or is followed by a check.

use super::{
    agent_state::AgentState,
    compare::template,
    health::{self, ObservedHealth},
    inputs::Inputs,
    plan::{Expected, Outcome},
    render,
    snapshot::{LiveAgent, is_ready},
};
use crate::api::Kind;

/// Whether the pods must be read too, because the Deployment has its template and cannot tell why they are not ready.
pub fn needs_pods(inputs: &Inputs, agent: LiveAgent) -> bool {
    has_wanted_template(inputs, agent) && !agent.workloads().all(|live| live.has_only_ready_pods())
}

fn has_wanted_template(inputs: &Inputs, agent: LiveAgent) -> bool {
    let wanted = render::workload::workload(inputs.settings(), Kind::Deployment);
    let live = agent.workload(Kind::Deployment).filter(|live| live.metadata.deletion_timestamp.is_none());
    live.is_some_and(|live| template::differences(&wanted, live).is_empty())
}

/// How the agent stands now. `None` if it takes a whole check to tell.
pub fn outcome(inputs: &Inputs, last: &Outcome, agent: LiveAgent) -> Option<Outcome> {
    let is_awaited = matches!(last.state, AgentState::AwaitingAgent { .. });
    match last.expected? {
        unchanged @ Expected::Unchanged { .. } => (Expected::unchanged(agent) == Some(unchanged)).then(|| last.clone()),
        Expected::NewPod if !has_wanted_template(inputs, agent) => {
            agent.workloads().next().filter(|_| is_awaited).map(|_| last.clone())
        }
        Expected::NewPod if health::pod_trouble(agent).is_some() => None,
        Expected::NewPod if last.health.is_registering => Some(last.clone()),
        Expected::NewPod => {
            let is_starting = needs_pods(inputs, agent);
            let has_ready_pod = !is_starting || agent.pods().any(is_ready);
            Some(Outcome {
                health: ObservedHealth { is_starting, has_ready_pod, ..ObservedHealth::default() },
                has_settings: true,
                notes: last.notes.clone(),
                expected: is_starting.then_some(Expected::NewPod),
                ..Outcome::default()
            })
        }
    }
}
