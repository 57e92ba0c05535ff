//! The workload and its pods.
//!
//! A running agent applies its own Bundle, and undoes edits that disagree with it. So a healthy
//! agent is left to apply a change itself, and we push one only when it cannot or does not.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{
    comparison::{AGENT_DEADLINE, Comparison},
    result::{Diff, Phase},
};
use crate::{
    agent::{
        agent_state::{
            AgentState,
            ChangeKind::{Restart, Rollout, Update},
        },
        compare::{
            self,
            template::{self, Differences},
        },
        field::{Field, Part},
        previous,
        snapshot::is_ready,
        state::State,
        workload::Workload,
    },
    api::{Kind, ObjectExt, Write},
    digest::Digest,
    fleet::names,
    time,
};

#[derive(Default)]
pub struct WorkloadChange {
    write: Option<Write>,
    wait: Option<AgentState>,
    /// The pods are about to be replaced, so a restart comes free.
    replaces_pods_soon: bool,
}

pub fn explain(differences: &Differences, wanted: &Workload, live: &Workload, is_damage: bool, diff: &mut Diff) {
    for field in &differences.template {
        let detail = match field {
            Field::Image => format!("{} -> {}", template::first_image(live), template::first_image(wanted)),
            Field::FleetVersion => "this version of the agent has another layout".to_owned(),
            _ => "differs in the pod template".to_owned(),
        };
        diff.because(Rollout, *field, detail).is_damage = is_damage;
    }
    for field in &differences.other {
        diff.because(Update, *field, format!("differs in {}", live.id())).is_damage = is_damage;
    }
}

impl Comparison<'_> {
    pub fn workload(&self, diff: &mut Diff) -> WorkloadChange {
        let change = self.compare_workload(diff);
        if self.is_moving {
            diff.next_workload = Some(self.snapshot.admitted.clone().unwrap_or_else(|| self.wanted_workload()));
            // It cannot be tried before its namespace exists, and a refusal must not skip the plan's fallback.
            let has_namespace = self.snapshot.object(&Kind::Namespace.named("", self.agent.namespace)).is_some();
            let is_late = !has_namespace || !self.snapshot.formers().any(|former| former.is_running());
            diff.late_dry_run = diff.workload_write.clone().filter(|_| is_late);
        }
        change
    }

    fn compare_workload(&self, diff: &mut Diff) -> WorkloadChange {
        if let Some(saved) = self.saved_workload() {
            // It adopts the orphaned pods. Any difference is left to the next diff.
            diff.because(Update, Part::Leftovers, format!("{} is made anew", saved.id()));
            return WorkloadChange { write: Some(Write::create(&saved)), ..WorkloadChange::default() };
        }
        let (mut wanted, is_damage) = (self.wanted_workload(), self.is_damage(self.had_manifests));
        let same_kind = self.agent.workload(wanted.kind);
        let Some(live) = same_kind.or(self.agent.workloads().next()) else {
            if !self.is_moving {
                diff.because(Rollout, Part::Workload, format!("{} is missing", wanted.id())).is_damage = is_damage;
            }
            let write = Some(Write::create(&wanted));
            let has_something_to_lose = self.is_moving || self.agent.credential().is_some();
            diff.workload_write = write.clone().filter(|_| has_something_to_lose);
            diff.wanted.push(wanted.into());
            return WorkloadChange {
                write,
                wait: self.wait_for_delivery().filter(|_| self.is_moving),
                replaces_pods_soon: true,
            };
        };
        if live.is_deleting() {
            return WorkloadChange { wait: Some(AgentState::AwaitingKubernetes), ..WorkloadChange::default() };
        }
        // What a webhook has changed, or would change back, is no difference.
        let stored = live.clone().into();
        if self.is_as_admitted(&wanted.clone().into(), &stored) {
            wanted.spec["template"] = live.template().clone();
        }
        let admitted = self.snapshot.admitted.as_ref();
        let differences = template::differences(admitted.unwrap_or(&wanted), live);
        if differences.template.is_empty() {
            diff.admitted = admitted.and_then(|_| compare::admitted_digest(&wanted.clone().into(), &stored));
        }
        if differences.is_empty() || (is_damage && self.leaves_damage) {
            return WorkloadChange::default();
        }
        if !self.is_moving {
            explain(&differences, &wanted, live, is_damage, diff);
        }
        let mut next = same_kind.map_or_else(|| wanted.clone(), |live| template::merged(&wanted, live));
        if let Some(text) = self.previous.as_ref().filter(|_| self.inputs.sources.bundle_owner.is_none()) {
            next = next.with_annotation(previous::ANNOTATION, text);
        }
        let write = same_kind.map_or_else(|| Some(Write::create(&next)), |live| Write::change(live, &next));
        diff.workload_write.clone_from(&write);
        diff.wanted.push(wanted.into());
        diff.next_workload = (!differences.template.is_empty()).then(|| admitted.cloned().unwrap_or(next));
        let wait = self.wait_for_agent(diff.is_forced());
        let is_stuck = wait == Some(AgentState::Paused) || (wait.is_some() && self.deadline().is_none());
        WorkloadChange { write, wait, replaces_pods_soon: diff.next_workload.is_some() && !is_stuck }
    }

    /// When the agent's time to apply its Bundle ends, unless that has passed.
    fn deadline(&self) -> Option<Timestamp> {
        let stored = || Some(self.snapshot.bundle.as_ref()?.changed_at()?.min(self.now));
        let changed = if self.bundle_write.is_some() { self.now } else { stored()? };
        Some(time::after(changed, AGENT_DEADLINE)).filter(|deadline| *deadline > self.now)
    }

    /// An agent that started on its old Bundle would bring back its old workload.
    fn wait_for_delivery(&self) -> Option<AgentState> {
        let until = self.deadline()?;
        (!self.is_delivered()?).then_some(AgentState::AwaitingAgent { until })
    }

    fn wait_for_agent(&self, is_forced: bool) -> Option<AgentState> {
        if self.is_moving {
            return self.wait_for_delivery();
        }
        if self.inputs.is_frozen() {
            return Some(AgentState::Paused);
        }
        let is_delivered = self.is_delivered().filter(|_| self.can_apply_its_bundle())?;
        match self.deadline() {
            Some(until) if !is_delivered || !(is_forced || self.owes_restart()) => {
                Some(AgentState::AwaitingAgent { until })
            }
            _ => (!is_delivered).then_some(AgentState::AwaitingDelivery),
        }
    }

    fn can_apply_its_bundle(&self) -> bool {
        let Self { snapshot, agent, inputs, .. } = self;
        let has_access = agent.credential().is_some() || agent.previous().is_some();
        has_access && !snapshot.is_credential_revoked && !inputs.sources.is_silent && agent.pods().any(is_ready)
    }

    pub fn template_digest(&self) -> String {
        Digest::of_json(self.agent.workloads().next().map_or(&serde_json::Value::Null, Workload::template)).to_string()
    }

    pub fn owes_restart(&self) -> bool {
        !self.pods_to_replace(&self.agent.state()).is_empty()
    }

    fn pods_to_replace(&self, state: &State) -> Vec<&Pod> {
        let restart = state.step.as_ref().filter(|restart| restart.template == self.template_digest());
        self.agent.pods().filter(|pod| restart.is_some_and(|it| it.pods.iter().any(|uid| uid == pod.uid()))).collect()
    }

    pub fn roll_out(&self, change: &WorkloadChange, diff: &mut Diff) {
        diff.wait.clone_from(&change.wait);
        if change.wait.is_some() {
            return;
        }
        diff.write(Phase::Workload, change.write.clone());
        let Some(live) = self.agent.workload(Kind::StatefulSet) else { return };
        if self.wanted_workload().kind == Kind::StatefulSet {
            self.unstick_stateful_set(live, change, diff);
        } else if !live.is_deleting() {
            if change.write.is_none() {
                diff.because(Update, Part::Workload, format!("{} is superseded", live.id()));
            }
            let service = self.agent.object(Kind::Service, names::AGENT).map(ObjectExt::reference);
            diff.write(Phase::Workload, service.into_iter().chain([live.reference()]).map(Write::delete));
        }
    }

    /// A StatefulSet never replaces a pod that is not ready. Deleting it helps only once the
    /// controller knows the new template, or the same pod would come back.
    fn unstick_stateful_set(&self, live: &Workload, change: &WorkloadChange, diff: &mut Diff) {
        for pod in self.agent.pods().filter(|pod| !is_ready(pod)) {
            if change.write.is_some() || !live.is_observed() {
                diff.wait = Some(AgentState::AwaitingKubernetes);
            } else if pod.label("controller-revision-hash") != live.status().update_revision.as_deref() {
                diff.because(Restart, Part::Pods, format!("{} is stuck on an old template", pod.id()));
                diff.write(Phase::Workload, [Write::delete(pod.reference())]);
            }
        }
    }

    /// Deletes pods: a template annotation would disagree with the Bundle, and a budget can block eviction.
    pub fn restart_pods(&self, state: &State, change: &WorkloadChange, diff: &mut Diff) {
        let pods = self.pods_to_replace(state);
        if pods.is_empty() || change.replaces_pods_soon {
            return;
        }
        if diff.kind() < Restart {
            diff.because(Restart, Part::Pods, "they started before the last change");
        }
        diff.write(Phase::Restart, pods.into_iter().map(|pod| Write::delete(pod.reference())));
    }
}
