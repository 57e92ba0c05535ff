//! A forced redeploy of the local agent makes its workload anew.
//!
//! Harvester's upgrade forces one, and then waits without a deadline for a newer `creationTimestamp`.
//! The workload is deleted with its pods orphaned, and created again from a copy, so that it keeps what
//! others added. The copy is in a Secret, which also records that the work is not done.

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{ChangeKind, Comparison, LEFTOVERS, Plan, Wait};
use crate::{
    agent::{bundle::is_workload, compare, render::WORKLOAD_COPY},
    api::{Kind, ObjectId, Propagation, Write},
    fleet::names,
    json::{self, JsonExt},
};

/// What the API server would not take back, or sets by itself.
fn without_history(live: &Value) -> Value {
    let kept = ["labels", "annotations", "ownerReferences", "finalizers"];
    let metadata: Value = kept.into_iter().map(|field| (field, live["metadata"][field].clone())).collect();
    let id = ObjectId::of(live);
    id.kind.object(&id.key, json!({"metadata": metadata, "spec": live["spec"]}))
}

impl Comparison<'_> {
    fn copy_secret(&self) -> Option<&Value> {
        self.agent.get(Kind::Secret, WORKLOAD_COPY).filter(|_| self.settings().is_local)
    }

    fn save_copy(&self, live: &Value, plan: &mut Plan) {
        let data = json::secret_data([("uid", live.uid()), ("workload", &without_history(live).to_string())]);
        let fields = json!({"type": "Opaque", "data": data});
        let secret = self.marked(Kind::Secret.object(&self.settings().key(WORKLOAD_COPY), fields));
        plan.downstream(compare::converge(&secret, self.copy_secret()));
    }

    /// The workload to create, if the old one has gone and we have its copy.
    pub(super) fn saved_workload(&self) -> Option<Value> {
        let saved = json::parse(self.copy_secret()?.secret_text("workload"));
        let is_the_agent = is_workload(&saved) && ObjectId::of(&saved).key == self.settings().key(names::AGENT);
        (is_the_agent && self.agent.workloads().next().is_none()).then_some(saved)
    }

    /// Comes before the ConfigMap records the redeploy as served, so that a crash cannot lose it.
    pub(super) fn begin_recreation(&self, plan: &mut Plan) -> bool {
        let is_due = self.settings().is_local && plan.is_forced() && !self.is_moving();
        let live = self.agent.workloads().next().filter(|live| is_due && !live.is_deleting());
        live.inspect(|live| self.save_copy(live, plan)).is_some()
    }

    /// Comes last. A plan that has just begun the work, or changes the workload, leaves the rest to the next.
    pub(super) fn continue_recreation(&self, has_just_begun: bool, plan: &mut Plan) {
        let live = self.agent.workloads().next();
        if let Some(live) = live.filter(|_| has_just_begun) {
            plan.wait = plan.wait.filter(|wait| !is_lasting(*wait)).or(Some(Wait::Kubernetes));
            return self.rehearse_recreation(live, without_history(live), plan);
        }
        let Some(secret) = self.copy_secret() else { return };
        let Some(live) = live.filter(|live| live.uid() == secret.secret_text("uid")) else {
            plan.because(ChangeKind::Update, LEFTOVERS, "the workload is new, so its copy goes");
            // A workload that is only now created from the copy has not been compared yet.
            plan.wait = plan.wait.or(live.is_none().then_some(Wait::Kubernetes));
            return plan.downstream([Write::delete(secret)]);
        };
        // Timestamps have whole seconds, and the new one must be later.
        let age = live.time("/metadata/creationTimestamp").map(|created| self.situation.now.duration_since(created));
        let is_too_young = age.is_some_and(|age| age.abs() < SignedDuration::from_secs(1));
        let is_changing = plan.wait.is_some_and(|wait| !is_lasting(wait))
            || plan.steps.iter().any(|step| step.write.id() == ObjectId::of(live));
        if !(live.is_deleting() || is_too_young || is_changing) {
            plan.because(ChangeKind::Update, LEFTOVERS, format!("{} is made anew", ObjectId::of(live)));
            self.rehearse_recreation(live, without_history(live), plan);
            self.save_copy(live, plan);
            plan.downstream([Write::delete(live).with_propagation(Propagation::Orphan)]);
        }
        plan.wait = plan.wait.filter(|wait| !is_lasting(*wait)).or(Some(Wait::Kubernetes));
    }
}

/// Whether the workload will stay as it is until someone else acts.
fn is_lasting(wait: Wait) -> bool {
    matches!(wait, Wait::Paused | Wait::Delivery)
}
