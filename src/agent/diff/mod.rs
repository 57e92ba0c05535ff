//! Desired against observed: which fields differ, whether through a new setting or through damage, and the smallest
//! write that removes each difference.
//!
//! A diff is a function of live objects only. So after a crash the next one is the rest of the last.

mod comparison;
mod evidence;
mod identity;
mod leftovers;
mod moves;
mod recreation;
mod result;
mod support;
mod swap;
mod workload;

use jiff::Timestamp;

use self::comparison::{AGENT_DEADLINE, Comparison, EndpointMove};
pub use self::{
    leftovers::removal,
    result::{Diff, Phase},
    support::priority_class_is_contested,
};
use super::{
    agent_state::{AgentState, ChangeKind},
    field::{Field, Part},
    inputs::Inputs,
    previous,
    render::{self, Manifests},
    snapshot::{Snapshot, is_ready},
};
use crate::{
    api::{Kind, Write},
    time,
};

pub fn diff(inputs: &Inputs, manifests: &Manifests, snapshot: &Snapshot, now: Timestamp) -> Diff {
    let mut comparison = Comparison::new(inputs, manifests, snapshot, now);
    if !snapshot.is_downstream {
        return comparison.bundle_and_swap();
    }
    comparison.follow_endpoint_move();
    let whole = comparison.of_all_parts();
    let has_damage = whole.reasons.iter().any(|reason| reason.is_damage);
    let has_other_work = !whole.is_only_damage() || whole.has_begun;
    if !(inputs.pacing.are_repairs_off && has_damage && has_other_work) || whole.is_forced() {
        return whole;
    }
    // The new settings go ahead, and leave the damage as it is.
    let rest = Comparison { leaves_damage: true, ..comparison }.of_all_parts();
    let left = whole.reasons.iter().filter(|reason| reason.is_damage && !rest.reasons.contains(reason));
    Diff { unrepaired: left.map(|reason| reason.kind).max().unwrap_or_default(), ..rest }
}

/// For a snapshot of the Bundle and the workload alone, whose agent is to apply the difference itself.
pub fn of_the_workload(inputs: &Inputs, manifests: &Manifests, snapshot: &Snapshot, now: Timestamp) -> Diff {
    let comparison = Comparison::new(inputs, manifests, snapshot, now);
    let wait = Some(AgentState::AwaitingAgent { until: time::after(now, AGENT_DEADLINE) });
    let mut diff = Diff { wait, bundle: comparison.bundle_write.clone(), ..Diff::default() };
    comparison.workload(&mut diff);
    diff
}

/// The write whose dry run gives [`Snapshot::admitted`], if the diff depends on that.
pub fn admission_dry_run(inputs: &Inputs, manifests: &Manifests, snapshot: &Snapshot, now: Timestamp) -> Option<Write> {
    let (comparison, mut diff) = (Comparison::new(inputs, manifests, snapshot, now), Diff::default());
    if !comparison.is_frozen_in_a_move() {
        comparison.workload(&mut diff);
    }
    diff.workload_write.filter(|_| diff.late_dry_run.is_none())
}

/// Whether the diff depends on [`Snapshot::is_previous_dead`].
pub fn may_roll_back(inputs: &Inputs, snapshot: &Snapshot, now: Timestamp) -> bool {
    moves::progress(inputs, snapshot, now) == EndpointMove::Returning
}

impl Comparison<'_> {
    fn of_all_parts(&self) -> Diff {
        let mut diff = self.evidence();
        if self.is_frozen_in_a_move() {
            self.explain_identity(&mut diff);
            return Diff { wait: Some(AgentState::Paused), ..diff };
        }
        self.support(&mut diff);
        self.explain_identity(&mut diff);
        let change = self.workload(&mut diff);
        self.explain_age(&mut diff);
        self.assess_disturbance(&mut diff);

        // These depend on the reasons so far: the ConfigMap records the restart that they call for.
        let state = self.write_config_map(&mut diff);
        self.reregister(&mut diff);
        self.roll_back(&mut diff);
        if self.snapshot.object(&Kind::Namespace.named("", self.agent.namespace)).is_none() {
            diff.write(Phase::Namespace, [Write::upsert(&self.marked(render::namespace(&self.settings)))]);
        }
        if self.stop_former_agents(&mut diff) {
            self.write_bundle(&mut diff);
            self.roll_out(&change, &mut diff);
            self.renew_the_way_back(&mut diff);
        } else {
            diff.writes.retain(|(phase, _)| *phase != Phase::Removal);
        }
        self.restart_pods(&state, &change, &mut diff);
        self.remove_leftovers(&state, &mut diff);
        self.recreate(&mut diff);

        // In a new place everything is missing, which is no news.
        let is_a_new_place = |field| matches!(field, Field::Part(Part::Agent) | Field::Namespace);
        if diff.reasons.iter().any(|reason| is_a_new_place(reason.field)) {
            diff.reasons.retain(|reason| is_a_new_place(reason.field));
        }
        self.classify(&mut diff);
        diff.serves_generation = state.generation == Some(*self.settings.redeploy_generation);
        diff.moves = self.moves(&diff);
        self.name_the_rollback(&mut diff);
        diff.endpoint_wait = self.wait_for_endpoint(&state, &diff);
        diff
    }

    fn name_the_rollback(&self, diff: &mut Diff) {
        if self.inputs.is_being_returned() && diff.has(ChangeKind::Rollout) && !diff.is_only_damage() {
            diff.because(ChangeKind::Rollout, Part::Rollback, "the rollout has failed");
            diff.reasons.rotate_right(1);
        }
    }

    /// The Bundle is a reason of its own only when no other difference accounts for it.
    fn write_bundle(&self, diff: &mut Diff) {
        if let Some(write) = self.bundle_write.as_ref().filter(|_| diff.reasons.is_empty()) {
            let state = if self.snapshot.bundle.is_some() { "differs" } else { "is missing" };
            diff.because(ChangeKind::Update, Part::Bundle, format!("{} {state}", write.id));
        }
        diff.write(Phase::Bundle, self.bundle_write.clone());
    }

    /// For a change that leaves the workload and the Bundle as they are, such as a new management URL.
    fn renew_the_way_back(&self, diff: &mut Diff) {
        let text = self.previous.as_deref().filter(|_| diff.reasons.iter().any(|reason| !reason.is_damage));
        let write = text.and_then(|text| previous::replacement(self.inputs, self.snapshot, text));
        let write = write.filter(|write| diff.writes.iter().all(|(_, other)| other.id != write.id));
        diff.write(Phase::Bundle, write);
    }

    /// What the gate needs to know: whether the change would restart an agent that works.
    fn assess_disturbance(&self, diff: &mut Diff) {
        let (current, sources) = (self.current(), &self.inputs.sources);
        // Once the Bundle has a change, the agent applies it whatever we hold.
        let is_rollout_ours = self.bundle_write.is_some() || self.had_manifests || self.managed_bundle().is_none();
        let restarts = diff.needs_restart() || (diff.has(ChangeKind::Rollout) && is_rollout_ours);
        diff.has_begun = self.owes_restart()
            || matches!(self.endpoint_move, EndpointMove::Trying { .. } | EndpointMove::Returning)
            || (self.is_moving && !current.is_running());
        diff.would_restart = restarts && !diff.has_begun && current.credential().is_some();
        diff.is_working = current.credential().is_some() && current.pods().any(is_ready) && !sources.is_silent;
        diff.was_installed = self.inputs.record.status.agent_deployed_generation.is_some() && !self.is_moving;
        (diff.is_namespace_move, diff.bundle) = (self.is_moving, self.bundle_write.clone());
    }
}
