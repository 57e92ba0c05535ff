//! The Cluster controller, which keeps each Cluster's agent as its settings say.

mod apply;
mod clocks;
mod credential;
pub mod downstream;
mod editors;
mod fleet_agent;
pub mod forecast;
mod import_token;
mod lifecycle;
mod newcomer;
mod observe;
mod owner;
mod reader;
mod reconciler;
mod removal;
mod report;
mod resolve;
mod revocation;
pub mod secret;
mod self_removal;
mod shortcuts;
mod swap;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use self::reconciler::Reconciler;
use super::{
    bootstrap,
    context::Context,
    error::{Failure, RETRY, Requeue, set_aside},
    failures::{Attempt, Source},
    remedies,
};
use crate::{
    agent::{
        agent_state::AgentState,
        check::Due,
        diff::diff,
        gate::gate,
        inputs::Inputs,
        new_image,
        plan::{Outcome, plan},
        render::render,
    },
    api::{Cluster, ObjectExt},
    rollout::{Position, Standing, Why},
};

impl Reconciler<'_> {
    /// The eight steps. Returns when to reconcile again.
    async fn manage(&mut self) -> Result<Option<Duration>, Failure> {
        let began = Timestamp::now();
        let mut inputs = self.resolve(began).await?; // 1
        self.keep_record(&inputs).await?;
        let due = self.due(&inputs, Instant::now());
        let glanced = match self.memory.last_check.clone().filter(|_| due == Due::Glance) {
            Some(last) => self.glance(&inputs, &last.outcome).await.transpose(),
            None => None,
        };
        if let Some(glanced) = glanced {
            self.remember(&mut inputs, glanced, Due::Glance).map_err(Failure::Transient)?;
        } else if due != Due::Nothing {
            let checked = self.check(&mut inputs).await;
            self.remember(&mut inputs, checked, Due::Check).map_err(Failure::Transient)?;
        }
        self.report(&inputs, began).await.map_err(Failure::Transient) // 8
    }

    async fn check(&mut self, inputs: &mut Inputs) -> Result<Outcome, Failure> {
        self.drop_swap_once_imported(inputs).await?;
        let is_undisturbed = self.memory.last_check.as_ref().is_none_or(|last| last.has_same_sources(inputs));
        if is_undisturbed
            && !self.context.options.is_observing
            && new_image::is_due(inputs, Timestamp::now())
            && let Some(outcome) = self.pass_on_image(inputs).await?
        {
            return Ok(outcome);
        }
        let mut manifests = render(inputs.settings()); // 2
        let snapshot = self.observe(inputs, &mut manifests).await?; // 3
        let now = Timestamp::now();
        let diff = diff(inputs, &manifests, &snapshot, now); // 4
        let hold = gate(inputs, &diff, self.budgets().as_deref_mut(), now); // 5
        let plan = plan(inputs, &snapshot, &diff, hold); // 6
        self.apply(inputs, &snapshot, &diff, plan, now).await // 7
    }

    /// Gives the Cluster what it needs on the management cluster, and then an agent, if it is to have one of ours.
    async fn run(&mut self) -> Requeue {
        self.keep_finalizers().await?;
        if self.cluster.is_shut_out() {
            return self.run_shut_out().await;
        }
        if bootstrap::is_about_to_write(self.context, &self.cluster.key) {
            return Ok(None);
        }
        if self.cluster.is_skipped() || bootstrap::has_disabled_agent(self.context, &self.cluster.key) {
            return self.run_without_agent().await;
        }
        let managed = async {
            self.ensure_namespace().await?;
            self.end_revocation().await?;
            self.keep_namespace().await?;
            self.ensure_client_id().await?;
            self.manage().await
        };
        match set_aside(managed.await)? {
            Ok(requeue) => Ok(requeue),
            Err(problem) => self.report_without_settings(AgentState::Failed(problem)).await,
        }
    }

    /// Reports a failure that has come back for too long. It is still retried with the usual back-off.
    async fn note_outcome(&mut self, result: &Requeue, began: Instant) {
        let (failures, key) = (&self.context.failures, self.cluster.key.clone());
        let attempt = result.as_ref().err().filter(|error| !error.is_not_leading()).map(|error| {
            let downstream = self.downstream.as_ref().filter(|downstream| downstream.has_given(error));
            let problem = downstream.map_or_else(|| remedies::of_management(error), |it| it.explain(error));
            Attempt { began, problem, is_conflict: error.is_stale_view() }
        });
        self.has_failed = result.is_err();
        failures.note(&key, Source::Agent, attempt, Instant::now());
        let is_ours = self.cluster.is_deleting() || !self.cluster.is_skipped();
        if let Some(problem) = failures.lasting(&key, Source::Agent).filter(|_| is_ours) {
            if !self.has_position {
                let (standing, why) = (Standing::Stuck, Why::new(problem.cause.name(), &problem.message));
                let last = self.memory.position.take().filter(|(_, epoch)| *epoch == self.epoch).unwrap_or_default().0;
                self.set_position(Position { standing, why, is_well: false, has_arrived: false, ..last });
            }
            // Either report may be the very write that fails.
            let _ = self.report_failure(problem).await;
        }
    }

    async fn run_without_agent(&mut self) -> Requeue {
        let state = if self.cluster.is_skipped() { AgentState::Skipped } else { AgentState::Disabled };
        let removed = async {
            self.hold_deployments(false).await?;
            self.keep_namespace().await?;
            if state == AgentState::Disabled {
                self.ensure_namespace().await?;
            }
            if !self.context.options.is_observing {
                let removal = self.unwanted().await?;
                self.send_all(&removal.ordered_writes()).await?;
            }
            Ok(())
        };
        match set_aside(removed.await)? {
            Ok(()) => self.report_without_settings(state).await,
            // The conditions of a skipped Cluster are another manager's.
            Err(problem) if state == AgentState::Skipped => {
                tracing::warn!(reason = problem.cause.name(), "{problem}");
                Ok(Some(RETRY))
            }
            Err(problem) => self.report_without_settings(AgentState::Failed(problem)).await,
        }
    }
}

pub async fn reconcile(cluster: Arc<Cluster>, context: Arc<Context>) -> Requeue {
    let (key, mut reconciler) = (cluster.key.clone(), Reconciler::new(&context, cluster));
    let (began, is_deleting) = (Instant::now(), reconciler.cluster.is_deleting());
    let result = if is_deleting { reconciler.finalize().await } else { reconciler.run().await };
    reconciler.note_outcome(&result, began).await;
    if !is_deleting {
        reconciler.keep_memory();
    }
    // It was deleted meanwhile, after which nothing wakes it again.
    if context.caches.clusters.get(&key).is_none() {
        context.forget_cluster(&key);
    }
    result
}
