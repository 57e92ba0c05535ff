//! Dry runs that come before a working agent is stopped or loses anything.
//!
//! Any one write of a plan may be refused for good. So every write after the point of no return, and
//! the pod that is to run in the end, is first shown to the cluster that must accept it.

use serde_json::Value;

use super::{ChangeKind, Comparison, Plan, Step, Target};
use crate::{
    agent::{
        compare::workload,
        observed::{LiveAgent, is_ready},
        probe_pod,
    },
    api::{Kind, Write},
    fleet::names,
    json::JsonExt,
};

#[derive(Clone, Debug)]
pub struct DryRun {
    pub target: Target,
    pub write: Write,
    /// An object that is gone by the time of the real write, and so is no reason to refuse it.
    pub replaces: Option<Value>,
}

/// The dry runs of a plan, and their place among its steps.
#[derive(Clone, Debug, Default)]
pub struct Rehearsal {
    /// How many steps come first. They create what the dry runs need, and harm no agent.
    pub after_steps: usize,
    pub dry_runs: Vec<DryRun>,
    /// Sent if a dry run is refused, to start an agent again that an earlier plan has stopped.
    pub fallback: Option<Step>,
}

fn dry_run(write: Write) -> DryRun {
    DryRun { target: Target::Downstream, write, replaces: None }
}

/// Whether its controller stops the old pod before it makes the new one.
fn stops_first(workload: &Value) -> bool {
    workload["kind"] == "StatefulSet" || workload.text("/spec/strategy/type") == "Recreate"
}

impl Comparison<'_> {
    /// For a namespace move. The steps so far have prepared the new namespace, and the next stops the old agent.
    pub(super) fn rehearse_move(&self, bundle: Option<&Write>, plan: &mut Plan) {
        let wanted = self.wanted_workload();
        let next = self.situation.admitted.unwrap_or(&wanted);
        let is_stopped = !self.live.formers().any(|former| former.is_running());
        // It cannot come before its namespace, and must not skip the fallback.
        let of_workload = plan.workload_dry_run.take_if(|_| is_stopped || self.namespace().is_none());
        let of_pod = Write::Create(probe_pod::of(next));
        let of_bundle = bundle.map(|write| DryRun { target: Target::Management, ..dry_run(write.clone()) });
        let stopped = self.live.formers().flat_map(|former| former.workloads()).next().filter(|_| is_stopped);
        let restart = stopped.and_then(|live| Write::change(live, &workload::scaled(live, workload::replicas(next))));
        plan.rehearsal = Rehearsal {
            after_steps: plan.steps.len(),
            dry_runs: of_workload.into_iter().chain([of_pod]).map(dry_run).chain(of_bundle).collect(),
            fallback: restart.map(|write| Step { target: Target::Downstream, write }),
        };
    }

    /// For a change in place, once all steps are known. `next` is the workload, if its pod template changes.
    pub(super) fn rehearse_change(&self, next: Option<&Value>, plan: &mut Plan) {
        let agent = self.agent;
        let replaces_something = plan.steps.windows(2).any(|pair| is_replacement(&pair[0], &pair[1]));
        let is_disruptive = plan.kind() >= ChangeKind::Restart || replaces_something;
        if plan.steps.is_empty() || !is_disruptive || !agent.pods().any(is_ready) {
            return;
        }
        // Kubernetes admits no pod whose PriorityClass is missing.
        let creates_class =
            |step: &Step| step.write.id().kind == Kind::PriorityClass && self.live.get(&step.write.id()).is_none();
        let hoisted = plan.steps.iter().position(creates_class).inspect(|at| plan.steps[..=*at].rotate_right(1));
        let deletes_pod = |step: &Step| step.write.id().kind == Kind::Pod;
        let first_deletion = plan.steps.iter().position(deletes_pod);
        // An agent without a credential has only its pod to lose, and gets the credential in any case.
        let late = first_deletion.filter(|_| agent.credential().is_none());
        let after_steps = late.unwrap_or(hoisted.iter().count());

        // The first write needs no dry run: if it is refused, nothing has happened.
        let pairs =
            plan.steps[after_steps..].windows(2).filter(|pair| Some(&pair[1].write) != plan.workload_dry_run.as_ref());
        let mut dry_runs: Vec<DryRun> = pairs
            .map(|pair| DryRun {
                target: pair[1].target,
                write: pair[1].write.clone(),
                replaces: self.live.get(&pair[0].write.id()).filter(|_| is_replacement(&pair[0], &pair[1])).cloned(),
            })
            .collect();
        dry_runs.extend(probes(agent, next, first_deletion.is_some()));
        plan.rehearsal = Rehearsal { after_steps, dry_runs, fallback: None };
    }

    pub(super) fn namespace(&self) -> Option<&Value> {
        self.live.get(&Kind::Namespace.named("", self.agent.namespace))
    }

    pub(super) fn rehearse_recreation(&self, live: &Value, copy: Value, plan: &mut Plan) {
        plan.rehearsal.dry_runs.push(DryRun { replaces: Some(live.clone()), ..dry_run(Write::Create(copy)) });
    }
}

fn is_replacement(first: &Step, second: &Step) -> bool {
    matches!(first.write, Write::Delete { .. }) && first.write.id() == second.write.id()
}

/// The pods that will be made: from the new template, and from the present one in place of those that we delete.
fn probes(agent: LiveAgent, next: Option<&Value>, deletes_pods: bool) -> Vec<DryRun> {
    // Without its account the pod has stopped working, and no other is admitted until that is back.
    if agent.get(Kind::ServiceAccount, names::AGENT).is_none() {
        return Vec::new();
    }
    let present = agent.workloads().next();
    let is_superseded = |next: &Value| present.is_some_and(|present| present["kind"] != next["kind"]);
    let rolled = next.map(|next| (next, stops_first(next) || is_superseded(next)));
    let restarted = present.filter(|_| deletes_pods).map(|present| (present, true));
    let probe = |(workload, stops_first): (&Value, bool)| DryRun {
        replaces: agent.pods().next().filter(|_| stops_first).cloned(),
        ..dry_run(Write::Create(probe_pod::of(workload)))
    };
    rolled.into_iter().chain(restarted).map(probe).collect()
}
