//! Pure rules for changes that concern many clusters: where each stands, who goes next, and how far it has come.
//!
//! A turn is recorded on the FleetAgent before the change begins, and stays until the agent has proved itself or is
//! rolled back. So a restart of the operator forgets neither a place in use nor a failure.

mod admission;
mod member;
mod position;
mod progress;
#[cfg(test)]
mod tests;
mod trial;
mod turns;

use jiff::Timestamp;

pub use self::{
    member::{Member, Rollout},
    position::{Position, Standing, Why},
    progress::completion,
};
use crate::{absences::Absences, api::agent_policy::RolloutStatus};

pub struct Decision {
    /// One for each rollout.
    pub progress: Vec<RolloutStatus>,
    /// When to decide again if nothing happens.
    pub next: Option<Timestamp>,
}

/// Brings the members' turns up to date. Those of one rank take their turns in the order of `members`.
pub fn decide(rollouts: &[Rollout], members: &mut [Member], absences: &Absences, now: Timestamp) -> Decision {
    let rollout_of = |member: &Member| member.rollout.map(|index| &rollouts[index]);
    turns::end_corrected_rollbacks(members);
    for member in members.iter_mut() {
        turns::advance(member, rollout_of(member), absences, now);
    }
    let mut trials = trial::Trials::of(members);
    let mut groups: Vec<Vec<&mut Member>> = (0..=rollouts.len()).map(|_| Vec::new()).collect();
    members.iter_mut().for_each(|member| groups[member.rollout.unwrap_or(rollouts.len())].push(member));
    let mut progress = Vec::new();
    for (rollout, group) in rollouts.iter().zip(&mut groups) {
        admission::admit(rollout, group, &mut trials, now);
        progress.push(progress::status(rollout, group));
    }
    admission::admit_unpaced(&mut groups[rollouts.len()], &mut trials, now);

    let times = members.iter().flat_map(|it| [turns::deadline(it, rollout_of(it), absences), it.closed_until]);
    Decision { progress, next: times.flatten().filter(|time| *time > now).min() }
}
