//! The diff of an agent that registered itself: its Bundle, and the [swap](crate::swap) of its credential.
//!
//! The two writes that disturb the agent pass the gate: the one that begins a swap, and the one that restarts the
//! agent for it. The steps in between, and the ending, wait for nothing but the agent.

use super::{
    comparison::Comparison,
    result::{Diff, Phase},
    workload,
};
use crate::{
    agent::{
        agent_state::{AgentState, ChangeKind},
        bundle::LiveBundle,
        compare::template,
        endpoint::{ca_digest, public_url},
        field::{Field, Part},
        swapping,
    },
    api::{
        Kind,
        swap::{Purpose, Step, Swap},
    },
    swap::{self, machine::Ongoing},
};

impl Comparison<'_> {
    pub fn bundle_and_swap(&self) -> Diff {
        let mut diff = Diff { is_working: !self.inputs.sources.is_silent, ..self.evidence() };
        if let Some(bundled) = self.bundled().filter(|_| self.bundle_write.is_some()) {
            let wanted = self.wanted_workload();
            workload::explain(&template::differences(&wanted, bundled), &wanted, bundled, false, &mut diff);
        }
        diff.would_restart = diff.has(ChangeKind::Rollout);
        self.name_the_rollback(&mut diff);
        let underway = match &self.inputs.sources.credential.ongoing {
            Some(ongoing) => Some(self.follow_swap(ongoing, &mut diff)),
            None => self.begin_swap(&mut diff),
        };
        // A new pod template goes with the swap's restart, unless it is urgent or that is long in coming.
        let can_wait = diff.has(ChangeKind::Rollout) && self.inputs.interim.is_none() && !diff.is_revert;
        if can_wait && underway == Some(Underway::BeforeRestart) {
            diff.wait = diff.swap_wait.clone().or(diff.endpoint_wait.clone());
            diff.would_restart = !diff.writes.is_empty();
        } else {
            self.write_bundle(&mut diff);
        }
        diff.reasons.sort_by_key(|reason| std::cmp::Reverse(reason.kind));
        diff
    }

    fn bundled(&self) -> Option<&crate::agent::workload::Workload> {
        self.snapshot.bundle.as_ref().and_then(LiveBundle::workload)
    }

    fn begin_swap(&self, diff: &mut Diff) -> Option<Underway> {
        let inputs = self.inputs;
        if let Some((purpose, state)) = swapping::failure(inputs) {
            show(purpose, state, diff);
        }
        // A rotation that is merely due can wait for an agent that is at rest.
        let is_at_rest = diff.is_well && diff.is_working && self.bundle_write.is_none() && !inputs.is_frozen();
        let obstacle = swapping::obstacle(inputs);
        let can_begin = |it: &Swap| it.purpose != Purpose::ScheduledRotation || is_at_rest || obstacle.is_some();
        let wanted = swapping::wanted(inputs, self.now).filter(can_begin)?;
        if obstacle.is_some() || inputs.is_frozen() {
            diff.swap_wait = Some(obstacle.map_or(AgentState::Paused, AgentState::CannotSwap));
            return None;
        }
        self.explain_swap(&wanted, diff);
        diff.moves = [wanted.url.is_some(), wanted.ca.is_some(), false];
        diff.would_restart = true;
        let cluster = Kind::Cluster.id(&self.settings.cluster).with_uid(&inputs.sources.cluster_uid);
        diff.write(Phase::Credential, [swap::objects::begin(&cluster, &wanted)]);
        show(wanted.purpose, AgentState::Swapping(wanted.purpose, wanted.step), diff);
        Some(Underway::BeforeRestart)
    }

    fn follow_swap(&self, ongoing: &Ongoing, diff: &mut Diff) -> Underway {
        let Ongoing { id, swap, facts } = ongoing;
        let is_marked = self.bundled().and_then(|it| it.swap_mark()) == Some(id);
        let (is_wanted, has_restarted) = (swapping::is_still_wanted(swap, self.inputs), is_marked && diff.is_well);
        diff.swap_action = swap::machine::next(ongoing, is_wanted, has_restarted, self.now);
        let owes_restart = ongoing.owes_restart() && !is_marked && self.bundle_write.is_some();
        if owes_restart {
            diff.is_in_history = diff.reasons.is_empty();
            diff.would_restart = true;
            self.explain_swap(swap, diff);
        }
        let state = match facts.is_overdue && !facts.is_silent {
            _ if self.inputs.is_frozen() => AgentState::Paused,
            true => AgentState::SwapStuck(swap.step),
            false => AgentState::Swapping(swap.purpose, swap.step),
        };
        show(swap.purpose, state, diff);
        if swap.step < Step::Restarting && !facts.is_overdue { Underway::BeforeRestart } else { Underway::Later }
    }

    fn explain_swap(&self, swap: &Swap, diff: &mut Diff) {
        let record = self.inputs.sources.credential.record.clone().unwrap_or_default();
        let mut because = |field: Field, detail: String| _ = diff.because(ChangeKind::Reregister, field, detail);
        swap.url.iter().for_each(|url| because(Field::ApiServerUrl, format!("{} -> {}", record.url, public_url(url))));
        swap.ca.iter().for_each(|ca| because(Field::ApiServerCa, format!("{} -> {}", record.ca, ca_digest(ca))));
        match swap.purpose {
            Purpose::Departure => because(Part::ManagementCluster.into(), "the agent moves to another".into()),
            Purpose::ScheduledRotation => because(Part::CredentialAge.into(), super::identity::AGED.into()),
            Purpose::Rotation | Purpose::Move => {}
        }
        if record.generation != *self.settings.redeploy_generation {
            let detail = format!("{} -> {}", record.generation, *self.settings.redeploy_generation);
            because(Field::RedeployAgentGeneration, detail);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Underway {
    BeforeRestart,
    Later,
}

/// Only a move to a new URL or CA keeps the agent from having its settings.
fn show(purpose: Purpose, state: AgentState, diff: &mut Diff) {
    *if purpose == Purpose::Move { &mut diff.endpoint_wait } else { &mut diff.swap_wait } = Some(state);
}
