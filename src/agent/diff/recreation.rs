//! A forced redeploy of the local agent makes its workload anew.
//!
//! Harvester's upgrade forces one, and then waits without a deadline for a newer `creationTimestamp`.
//! The workload is deleted with its pods orphaned, and created again from a copy, so that it keeps what
//! others added. The copy is in a Secret, which also records that the work is not done.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::{
    comparison::Comparison,
    result::{Diff, Phase},
};
use crate::{
    agent::{
        agent_state::{AgentState, ChangeKind},
        field::Part,
        workload::{KINDS, Workload},
    },
    api::{ObjectExt, SecretExt, Write, secret},
    fleet::names,
};

impl Comparison<'_> {
    fn copy_secret(&self) -> Option<&Secret> {
        self.agent.secret(names::WORKLOAD_COPY).filter(|_| self.settings.is_local)
    }

    fn save_copy(&self, live: &Workload, phase: Phase, diff: &mut Diff) {
        let (key, copy) = (self.settings.key(names::WORKLOAD_COPY), json!(live.without_history()).to_string());
        diff.write(phase, self.converge(secret::new(&key, "Opaque", [("uid", live.uid()), ("workload", &copy)])));
        diff.recreated = Some(live.clone());
    }

    /// The workload to create, if the old one has gone and we have its copy.
    pub fn saved_workload(&self) -> Option<Workload> {
        let saved: Workload = serde_json::from_str(&self.copy_secret()?.entry("workload")).ok()?;
        let is_the_agent = KINDS.contains(&saved.kind) && saved.key() == self.settings.key(names::AGENT);
        (is_the_agent && self.agent.workloads().next().is_none()).then_some(saved)
    }

    /// A diff that begins the work, or changes the workload, leaves the rest to the next.
    pub fn recreate(&self, diff: &mut Diff) {
        let live = self.agent.workloads().next();
        // In these two states the workload stays as it is until someone else acts, so they are not waited out.
        let passing_wait =
            diff.wait.clone().filter(|it| !matches!(it, AgentState::Paused | AgentState::AwaitingDelivery));
        let is_due = self.settings.is_local && diff.is_forced() && !self.is_moving;
        if let Some(live) = live.filter(|live| is_due && !live.is_deleting()) {
            diff.wait = passing_wait.or(Some(AgentState::AwaitingKubernetes));
            return self.save_copy(live, Phase::WorkloadCopy, diff);
        }
        let Some(secret) = self.copy_secret() else { return };
        let Some(live) = live.filter(|live| live.uid() == secret.entry("uid")) else {
            diff.because(ChangeKind::Update, Part::Leftovers, "the workload is new, so its copy goes");
            // A workload that is only now created from the copy has not been compared yet.
            diff.wait = diff.wait.take().or(live.is_none().then_some(AgentState::AwaitingKubernetes));
            return diff.write(Phase::Recreation, [Write::delete(secret.reference())]);
        };
        // Timestamps have whole seconds, and the new one must be later.
        let is_too_young = self.now.duration_since(live.created()).abs() < SignedDuration::from_secs(1);
        let is_changing = passing_wait.is_some() || diff.writes.iter().any(|(_, write)| write.id == live.id());
        if !(live.is_deleting() || is_too_young || is_changing) {
            diff.because(ChangeKind::Update, Part::Leftovers, format!("{} is made anew", live.id()));
            self.save_copy(live, Phase::Recreation, diff);
            diff.write(Phase::Recreation, [Write::delete(live.reference()).orphaning()]);
        }
        diff.wait = passing_wait.or(Some(AgentState::AwaitingKubernetes));
    }
}
