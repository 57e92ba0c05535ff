//! One look at an agent: survey it, and send the plan's writes in their order.

use jiff::Timestamp;
use serde_json::Value;

use super::{
    dry_runs, import_token,
    inputs::Inputs,
    link::{Link, PATIENCE},
    memory::{Memory, Verdict},
    survey::Survey,
};
use crate::{
    agent::{
        plan::{ChangeKind, Hold, Plan, Step, Target, Wait},
        report::{self, Standing},
    },
    controllers::{
        Context,
        context::{Failure, settle},
    },
    digest::Digest,
    problem::Cause,
    runtime::{error::RequestError, queue::Slot},
};

pub struct Visit<'a, 'b> {
    pub inputs: &'a mut Inputs<'b>,
    pub memory: &'a mut Memory,
    pub slot: &'a mut Slot,
    /// The change for these settings is already in the history.
    pub is_recorded: bool,
    /// A digest of the Bundle, which our own write replaces.
    pub bundle: Option<Digest>,
}

impl Visit<'_, '_> {
    pub async fn run(&mut self) -> Result<Verdict, RequestError> {
        let mut verdict = match settle(self.converge().await)? {
            Ok(plan) => self.verdict(plan),
            Err(problem) => {
                self.inputs.context.telemetry.metrics.count_error(problem.cause.name());
                let is_unreachable = problem.cause == Cause::Unreachable;
                let mut verdict = Verdict::from(Standing::Failed(problem));
                verdict.sighting.is_unreachable = is_unreachable;
                verdict
            }
        };
        verdict.is_underway = self.is_recorded && verdict.standing != Standing::UpToDate;
        Ok(verdict)
    }

    fn verdict(&self, plan: Plan) -> Verdict {
        let standing = match plan.wait {
            _ if self.inputs.context.options.is_observing && plan.kind() > ChangeKind::None => Standing::Differs,
            Some(wait) => Standing::Waiting(wait),
            None => Standing::UpToDate,
        };
        let pending = if standing == Standing::UpToDate { ChangeKind::None } else { plan.kind() };
        let Plan { sighting, has_leftovers, is_shared_move, serves_generation: has_served_generation, notes, .. } =
            plan;
        Verdict {
            standing,
            sighting,
            has_leftovers,
            is_shared_move,
            has_served_generation,
            is_underway: false,
            pending,
            notes,
        }
    }

    async fn converge(&mut self) -> Result<Plan, Failure> {
        let context = self.inputs.context;
        let mut link = Link::open(self.inputs, self.slot).await?;
        let (survey, mut plan) = Survey::take(self.inputs, link.as_mut(), self.memory, self.slot).await?;
        if context.options.is_observing {
            self.log_what_would_change(&plan);
            return Ok(plan);
        }
        self.pace_repair(&mut plan);
        if plan.needs_token {
            let token = import_token::values(context, self.inputs.cluster, self.slot).await?;
            link.iter_mut().for_each(|link| link.explainer.hide(token.get("token")));
            plan = survey.plan(self.inputs, Some(&token));
        }
        let (preparation, rest) = plan.steps.split_at(plan.rehearsal.after_steps);
        self.send_all(preparation, &plan, link.as_ref(), true).await?;
        if let Some(link) = &link {
            let outcome = dry_runs::send(context, self.inputs.cluster, &plan, link, self.slot).await;
            if let (Err(_), Some(step)) = (&outcome, &plan.rehearsal.fallback) {
                send(context, step, Some(link), self.slot).await?;
            }
            outcome?;
        }
        self.send_all(rest, &plan, link.as_ref(), preparation.is_empty()).await?;
        if survey.taken_from.is_some() && !plan.steps.is_empty() {
            self.inputs.evidence.taken_over = None;
        }
        Ok(plan)
    }

    /// The change enters the history with its first write, which is among these if `is_first`.
    async fn send_all(
        &mut self,
        steps: &[Step],
        plan: &Plan,
        link: Option<&Link>,
        is_first: bool,
    ) -> Result<(), Failure> {
        for (index, step) in steps.iter().enumerate() {
            let stored = send(self.inputs.context, step, link, self.slot).await?;
            if step.target == Target::Management {
                self.bundle = Some(Digest::of_json(&stored["spec"]));
            } else {
                self.inputs.evidence.note_admitted(plan.admitted_as(&stored));
            }
            if is_first && index == 0 {
                self.record(plan);
            }
        }
        Ok(())
    }

    fn pace_repair(&mut self, plan: &mut Plan) {
        let context = self.inputs.context;
        let booked = self.memory.repair_booked_for.take();
        if plan.is_repair && !plan.steps.is_empty() && !self.is_recorded {
            let until = booked.unwrap_or_else(|| context.agents.book_repair(context.options.repairs_per_minute));
            if until > Timestamp::now() {
                self.memory.repair_booked_for = Some(until);
                plan.hold(Hold::RepairRate { until });
            }
        }
    }

    fn record(&mut self, plan: &Plan) {
        let Some(field) = plan.main_field() else { return };
        // A rollback is news of its own, though it is part of the same change.
        let is_rollback = plan.wait == Some(Wait::RolledBack) && plan.kind() >= ChangeKind::Restart;
        if std::mem::replace(&mut self.is_recorded, true) && !is_rollback {
            return;
        }
        let metrics = &self.inputs.context.telemetry.metrics;
        metrics.count_change(plan.kind().name(), field);
        if plan.kind() >= ChangeKind::Restart {
            metrics.census.count_restart(&self.inputs.cluster.key);
        }
        self.memory.remember(report::change(plan, &self.inputs.described, Timestamp::now()));
    }

    fn log_what_would_change(&self, plan: &Plan) {
        let was_pending = self.memory.last.as_ref().map(|last| (last.signs.wanted, last.verdict.pending));
        if plan.kind() > ChangeKind::None && was_pending != Some((self.inputs.digest, plan.kind())) {
            let change = report::change(plan, &self.inputs.described, Timestamp::now());
            tracing::info!(change = change.kind, "would change {}", report::summary(&change));
        }
    }
}

/// Returns the object as it was stored.
pub async fn send(context: &Context, step: &Step, link: Option<&Link>, slot: &mut Slot) -> Result<Value, Failure> {
    let Step { target, write } = step;
    let Some(link) = link.filter(|_| *target == Target::Downstream) else {
        return Ok(context.send(write).await?);
    };
    tracing::debug!("downstream: {write}");
    slot.lend(PATIENCE, link.client.send(write)).await.map_err(|error| link.failure(error))
}
