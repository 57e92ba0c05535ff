//! The workload and its pods.
//!
//! A running agent applies its own Bundle, and undoes edits that disagree with it. So a healthy
//! agent is left to apply a change itself, and we push one only when it cannot or does not.

use std::time::Duration;

use serde_json::Value;

use super::{
    ChangeKind::{Restart, Rollout, Update},
    Comparison, LEFTOVERS, Plan, Wait,
};
use crate::{
    agent::{
        admitted, bundle,
        compare::workload::{self, Differences},
        observed::is_ready,
        state::State,
    },
    api::{Kind, ObjectId, Write},
    fleet::names,
    json::{self, JsonExt},
};

/// Fleet passes a Bundle on in about a second, and the agent's Helm upgrade takes a few more.
const AGENT_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct WorkloadChange {
    write: Option<Write>,
    wait: Option<Wait>,
    /// The pods are about to be replaced, so a restart comes free.
    replaces_pods_soon: bool,
    /// The workload as it will be, if its pod template changes.
    pub with_new_pods: Option<Value>,
}

pub(super) fn explain(differences: &Differences, wanted: &Value, live: &Value, plan: &mut Plan) {
    for field in &differences.template {
        let detail = match *field {
            "image" => format!("{} -> {}", workload::first_image(live), workload::first_image(wanted)),
            "fleetVersion" => "this version of the agent has another layout".to_owned(),
            _ => "differs in the pod template".to_owned(),
        };
        plan.because(Rollout, field, detail);
    }
    for field in &differences.other {
        plan.because(Update, field, format!("differs in {}", ObjectId::of(live)));
    }
}

impl Comparison<'_> {
    pub(super) fn wanted_workload(&self) -> Value {
        self.marked(self.objects.iter().find(|object| bundle::is_workload(object)).cloned().unwrap_or_default())
    }

    pub(super) fn rollout(&self, is_bundle_changing: bool, plan: &mut Plan) -> WorkloadChange {
        if let Some(saved) = self.saved_workload() {
            // It adopts the orphaned pods. Any difference is left to the next plan.
            plan.because(Update, LEFTOVERS, format!("{} is made anew", ObjectId::of(&saved)));
            return WorkloadChange { write: Some(Write::Create(saved)), ..WorkloadChange::default() };
        }
        let mut wanted = self.wanted_workload();
        let same_kind = self.live.get(&ObjectId::of(&wanted));
        let Some(live) = same_kind.or(self.agent.workloads().next()) else {
            if !self.is_moving() {
                plan.because(Rollout, "workload", format!("{} is missing", ObjectId::of(&wanted)));
            }
            plan.wanted.push(wanted.clone());
            let write = Write::Create(wanted);
            let has_something_to_lose = self.is_moving() || self.agent.credential().is_some();
            plan.workload_dry_run = has_something_to_lose.then(|| write.clone());
            let wait = self.is_moving().then(|| self.wait_for_delivery(is_bundle_changing)).flatten();
            return WorkloadChange { write: Some(write), wait, replaces_pods_soon: true, with_new_pods: None };
        };
        if live.is_deleting() {
            return WorkloadChange { wait: Some(Wait::Kubernetes), ..WorkloadChange::default() };
        }
        // What a webhook has changed, or would change back, is no difference.
        if self.is_as_admitted(&wanted, live) {
            json::set(&mut wanted, "/spec/template", live.at("/spec/template").clone());
        }
        let differences = workload::differences(self.situation.admitted.unwrap_or(&wanted), live);
        if differences.template.is_empty() {
            plan.admitted = self.situation.admitted.and_then(|_| admitted::digest(&wanted, live));
        }
        if differences.is_empty() {
            return WorkloadChange::default();
        }
        if !self.is_moving() {
            explain(&differences, &wanted, live, plan);
        }
        let next = same_kind.map_or_else(|| wanted.clone(), |live| workload::merged(&wanted, live));
        let write = same_kind.map_or_else(|| Some(Write::Create(next.clone())), |live| Write::change(live, &next));
        plan.workload_dry_run.clone_from(&write);
        plan.wanted.push(wanted);
        let wait = self.wait_for_agent(is_bundle_changing, plan.is_forced());
        let is_stuck = wait == Some(Wait::Paused) || (wait.is_some() && self.deadline(is_bundle_changing).is_none());
        let with_new_pods =
            (!differences.template.is_empty()).then(|| self.situation.admitted.cloned().unwrap_or(next));
        WorkloadChange { write, wait, replaces_pods_soon: with_new_pods.is_some() && !is_stuck, with_new_pods }
    }

    /// When the agent's time to apply its Bundle ends, unless that has passed.
    fn deadline(&self, is_bundle_changing: bool) -> Option<jiff::Timestamp> {
        let now = self.situation.now;
        let changed = if is_bundle_changing { now } else { self.situation.bundle?.changed_at()?.min(now) };
        changed.checked_add(AGENT_DEADLINE).ok().filter(|deadline| *deadline > now)
    }

    /// `None` if nothing delivers the Bundle to the agent, or its content is not ours to keep.
    fn is_delivered(&self, is_bundle_changing: bool) -> Option<bool> {
        let Self { situation, .. } = self;
        let bundle = situation.bundle.filter(|live| situation.bundle_owner.is_some() && !live.object.is_deleting())?;
        let delivered = &situation.bundle_deployment?.manifest_id;
        Some(!is_bundle_changing && **delivered == bundle.manifest_id())
    }

    /// An agent that started on its old Bundle would bring back its old workload.
    fn wait_for_delivery(&self, is_bundle_changing: bool) -> Option<Wait> {
        let until = self.deadline(is_bundle_changing)?;
        (!self.is_delivered(is_bundle_changing)?).then_some(Wait::AgentApplying { until })
    }

    fn wait_for_agent(&self, is_bundle_changing: bool, is_forced: bool) -> Option<Wait> {
        if self.is_moving() {
            return self.wait_for_delivery(is_bundle_changing);
        }
        if self.situation.is_frozen() {
            return Some(Wait::Paused);
        }
        let is_delivered = self.is_delivered(is_bundle_changing).filter(|_| self.can_apply_its_bundle())?;
        match self.deadline(is_bundle_changing) {
            Some(until) if !is_delivered || !(is_forced || self.owes_restart()) => Some(Wait::AgentApplying { until }),
            _ if !is_delivered => Some(Wait::Delivery),
            _ => None,
        }
    }

    fn can_apply_its_bundle(&self) -> bool {
        let Self { situation, agent, .. } = self;
        let has_access = agent.credential().is_some() || agent.previous().is_some();
        has_access && !situation.is_credential_revoked && !situation.is_silent && agent.pods().any(is_ready)
    }

    pub(super) fn owes_restart(&self) -> bool {
        !self.pods_to_replace(&self.agent.state()).is_empty()
    }

    fn pods_to_replace(&self, state: &State) -> Vec<&Value> {
        let Some(step) = state.step.as_ref().filter(|step| step.template == self.template_digest()) else {
            return Vec::new();
        };
        self.agent.pods().filter(|pod| step.pods.iter().any(|uid| uid == pod.uid())).collect()
    }

    pub(super) fn roll_out(&self, change: &WorkloadChange, plan: &mut Plan) {
        plan.wait = change.wait;
        if change.wait.is_some() {
            return;
        }
        plan.downstream(change.write.clone());
        let kind = ObjectId::of(&self.wanted_workload()).kind;
        if kind == Kind::StatefulSet {
            return self.unstick_stateful_set(change, plan);
        }
        if let Some(superseded) = self.agent.get(Kind::StatefulSet, names::AGENT).filter(|live| !live.is_deleting()) {
            if change.write.is_none() {
                plan.because(Update, "workload", format!("{} is superseded", ObjectId::of(superseded)));
            }
            let service = self.agent.get(Kind::Service, names::AGENT);
            plan.downstream(service.into_iter().chain([superseded]).map(Write::delete));
        }
    }

    /// A StatefulSet never replaces a pod that is not ready. Deleting it helps only once the
    /// controller knows the new template, or the same pod would come back.
    fn unstick_stateful_set(&self, change: &WorkloadChange, plan: &mut Plan) {
        let Some(live) = self.agent.get(Kind::StatefulSet, names::AGENT) else { return };
        let unready: Vec<&Value> = self.agent.pods().filter(|pod| !is_ready(pod)).collect();
        if change.write.is_some() || live.at("/status/observedGeneration") != live.at("/metadata/generation") {
            plan.wait = (!unready.is_empty()).then_some(Wait::Kubernetes);
            return;
        }
        for pod in unready {
            if pod.label("controller-revision-hash") != live.text("/status/updateRevision") {
                plan.because(Restart, "pods", format!("{} is stuck on an old template", ObjectId::of(pod)));
                plan.downstream([Write::delete(pod)]);
            }
        }
    }

    /// Deletes pods: a template annotation would disagree with the Bundle, and a budget can block eviction.
    pub(super) fn restart_pods(&self, state: &State, change: &WorkloadChange, plan: &mut Plan) {
        let pods = self.pods_to_replace(state);
        if pods.is_empty() || change.replaces_pods_soon {
            return;
        }
        if plan.kind() < Restart {
            plan.because(Restart, "pods", "they started before the last change");
        }
        plan.downstream(pods.into_iter().map(Write::delete));
    }
}
