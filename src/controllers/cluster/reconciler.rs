//! What the steps of one reconcile share. Each step's file adds its methods.

use std::{sync::Arc, time::Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::MutexGuard;

use super::downstream::Downstream;
use crate::{
    agent::{
        agent_state::AgentState,
        check::{Check, Due},
        gate::Budgets,
        inputs::{Doubt, Inputs},
        plan::Outcome,
        report::report,
        swapping,
    },
    api::{Cluster, ObjectExt, Write, fleet_agent::READY},
    controllers::{
        context::Context,
        error::{Failure, set_aside},
        memory::Memory,
    },
    kubernetes::RequestError,
    rollout::Position,
};

pub struct Reconciler<'a> {
    pub context: &'a Context,
    pub cluster: Arc<Cluster>,
    pub memory: Memory,
    /// Both as they were before any input was read.
    pub epoch: u64,
    last_edit: Timestamp,
    /// The Cluster's namespace, once that exists.
    pub namespace: Option<String>,
    /// The kubeconfig Secret, if this reconcile has read it and not used it yet.
    pub fresh_secret: Option<Secret>,
    /// Until then the Secret is expected to get a URL and CA, and the agent keeps its own.
    pub secret_due: Option<Timestamp>,
    /// Set once an imported cluster has answered.
    pub downstream: Option<Downstream>,
    /// The steps have ended in an error, and only that is left to report.
    pub has_failed: bool,
    /// This reconcile has found where the Cluster stands in a rollout.
    pub has_position: bool,
}

impl<'a> Reconciler<'a> {
    pub fn new(context: &'a Context, cluster: Arc<Cluster>) -> Self {
        let (epoch, memory) = (context.memories.epoch(&cluster), context.memories.recall(&cluster));
        Self {
            context,
            cluster,
            memory,
            epoch,
            last_edit: context.memories.last_edit(),
            namespace: None,
            fresh_secret: None,
            secret_due: None,
            downstream: None,
            has_failed: false,
            has_position: false,
        }
    }

    pub fn set_position(&mut self, position: Position) {
        if position.change.is_some() {
            self.memory.known_edit = self.last_edit;
        }
        (self.memory.position, self.has_position) = (Some((position, self.epoch)), true);
    }

    /// Keeps the memory for the next reconcile, and wakes those whom its news concern.
    pub fn keep_memory(self) {
        let Self { context, cluster, memory, .. } = self;
        let (memories, key, rival) = (&context.memories, &cluster.key, memory.rival.clone());
        let (site, position) = memories.peek(key, |old| Some((old.site, old.position.clone()))).unwrap_or_default();
        let (has_advanced, has_moved) = (memory.position != position, memory.site != site);
        memories.keep(key, memory);
        if has_advanced {
            context.wake_rollouts();
        }
        if has_moved {
            memories.blocked_by(key).iter().for_each(|blocked| context.runners.clusters.wake(blocked));
        }
        // We must know where the other Cluster leads, and it may not have been checked since we started.
        let is_assumed = |rival: &_| memories.peek(rival, |it| Some(it.last_check.as_ref()?.is_assumed)) == Some(true);
        rival.filter(is_assumed).inspect(|rival| context.runners.clusters.wake(rival));
    }

    /// Writes to the Cluster, and goes on with the result.
    pub async fn update_cluster(&mut self, write: &Write) -> Result<(), RequestError> {
        self.context.send(write).await?;
        let stored = self.context.caches.clusters.get(&self.cluster.key);
        self.cluster = stored.filter(|new| new.uid() == self.cluster.uid()).unwrap_or_else(|| self.cluster.clone());
        Ok(())
    }

    /// An observer makes no change, so it books none.
    pub fn budgets(&self) -> Option<MutexGuard<'_, Budgets>> {
        (!self.context.options.is_observing).then(|| self.context.budgets.lock())
    }

    pub fn due(&mut self, inputs: &Inputs, instant: Instant) -> Due {
        let record = &inputs.record;
        // After a restart, a FleetAgent that says what we would say spares the agent's cluster a check.
        if self.memory.last_check.is_none()
            && record.report.ready_reason == READY
            && inputs.has_a_quiet_agent()
            && swapping::wanted(inputs, Timestamp::MIN).is_none()
            && report(inputs, &Outcome::up_to_date()).is_detailed_in(&record.report)
        {
            self.memory.last_check = Some(Check::assumed(inputs, instant));
        }
        self.memory.last_check.as_mut().map_or(Due::Check, |last| {
            // A Cluster that is blocked by this one must know where this one's kubeconfig leads.
            let is_asked_for = last.is_assumed && !self.context.memories.blocked_by(&self.cluster.key).is_empty();
            if is_asked_for { Due::Check } else { last.due(inputs, instant) }
        })
    }

    /// Keeps the outcome of a check or a glance, for the report and for the next reconciles.
    pub fn remember(
        &mut self,
        inputs: &mut Inputs,
        checked: Result<Outcome, Failure>,
        of: Due,
    ) -> Result<(), RequestError> {
        let outcome = set_aside(checked).map(|outcome| outcome.unwrap_or_else(Outcome::failed));
        let is_complete = |it: &Outcome| it.has_settings || it.interim.as_ref().is_some_and(|it| it.is_complete);
        inputs.record.is_underway &= !outcome.as_ref().is_ok_and(is_complete);
        self.memory.underway = inputs.record.is_underway.then_some(inputs.desired.digest);
        self.memory.evidence = inputs.record.evidence.boxed();
        if outcome.is_err() {
            // It may have made some of its writes, which no glance would show.
            self.memory.last_check.iter_mut().for_each(|last| last.expire(Instant::now()));
        }
        let outcome = outcome?;
        if let Some((heard_at, about)) = inputs.heard_at.zip(outcome.health.overlap_since) {
            self.memory.doubt = Some(Box::new(Doubt { heard_at, about }));
        }
        if outcome.health.is_pending || outcome.health.available_at.is_some() {
            self.memory.pending_at = Some(Timestamp::now());
        }
        if let AgentState::Failed(problem) = &outcome.state {
            self.context.telemetry.metrics.count_error(problem.cause.name());
        }
        let last = self.memory.last_check.take();
        let check = Check::new(inputs, outcome, last.as_ref(), Timestamp::now(), Instant::now());
        self.memory.last_check = Some(match last.filter(|_| of == Due::Glance) {
            Some(last) => check.following(&last, inputs),
            None => check,
        });
        Ok(())
    }
}
