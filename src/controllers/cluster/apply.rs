//! Step 7: sends a plan's dry runs and writes, and enters the change in the history.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize as _;
use serde_json::Value;

use super::reconciler::Reconciler;
use crate::{
    agent::{
        agent_state::{AgentState, ChangeKind},
        compare,
        diff::Diff,
        inputs::Inputs,
        plan::{DryRun, Outcome, Plan},
        probe_pod, report,
        snapshot::Snapshot,
    },
    api::{Kind, Object, ObjectExt, Verb, Write},
    controllers::error::Failure,
    digest::Digest,
    kubernetes::{Client, RequestError, Selector},
    registration::objects,
};

impl Reconciler<'_> {
    pub async fn apply(
        &mut self,
        inputs: &mut Inputs,
        snapshot: &Snapshot,
        diff: &Diff,
        mut plan: Plan,
        now: Timestamp,
    ) -> Result<Outcome, Failure> {
        inputs.record.evidence.note_admitted(diff.admitted);
        self.memory.given.manifests = diff.given_manifests;
        if self.context.options.is_observing {
            return Ok(self.only_log(inputs, diff, plan.outcome, now));
        }
        if let Some(action) = &diff.swap_action
            && !self.advance_swap(inputs, snapshot, action).await?
        {
            plan.outcome.awaits_token = true;
        }
        if plan.needs_token {
            let values = self.import_token_values().await;
            // Our own new token is no reason for another check.
            inputs.sources.import_token = self.import_token_state();
            let values = values?;
            self.downstream.iter_mut().for_each(|downstream| downstream.hide(values.get("token")));
            plan.fill_in(&values);
        }
        let is_news = !(diff.is_in_history || inputs.record.is_underway);
        let has_writes = !(plan.preparation.is_empty() && plan.writes.is_empty());
        let editors = if is_news && has_writes { self.editors(inputs, snapshot, diff).await } else { Vec::new() };
        for (index, write) in plan.preparation.iter().chain(&plan.writes).enumerate() {
            if index == plan.preparation.len() {
                self.rehearse_or_fall_back(&plan).await?;
            }
            let stored = Object::from_json(&self.send(write).await?);
            if let Some(Object::JsonObject(bundle)) = stored.as_ref().filter(|stored| stored.kind() == Kind::Bundle) {
                // Our own write of the Bundle is no reason for another check.
                inputs.sources.bundle = Some((Digest::of_json(&bundle.spec), bundle.is_deleting()));
            } else if let Some((wanted, stored)) = diff.wanted.iter().find(|wanted| wanted.id() == write.id).zip(stored)
            {
                inputs.record.evidence.note_admitted(compare::admitted_digest(wanted, &stored));
            }
            if index == 0 {
                self.record_change(inputs, diff, &plan.outcome, &editors, now);
            }
        }
        if plan.writes.is_empty() {
            self.rehearse_or_fall_back(&plan).await?;
        }
        if snapshot.taken_from.is_some() && has_writes {
            inputs.record.evidence.taken_over = None;
        }
        Ok(plan.outcome)
    }

    /// Returns the object as it was stored. Fleet's kinds are on the management cluster.
    pub async fn send(&self, write: &Write) -> Result<Value, Failure> {
        let Some(downstream) = self.downstream.as_ref().filter(|_| !write.id.kind.is_fleets()) else {
            return Ok(self.context.send(write).await?);
        };
        tracing::debug!("downstream: {write}");
        downstream.client.send(write).await.map_err(|error| downstream.failure(error))
    }

    pub async fn send_all(&self, writes: &[Write]) -> Result<(), Failure> {
        for write in writes {
            self.send(write).await?;
        }
        Ok(())
    }

    async fn rehearse_or_fall_back(&self, plan: &Plan) -> Result<(), Failure> {
        let rehearsal = self.rehearse(plan).await;
        if rehearsal.is_err() {
            self.send_all(plan.fallback.as_slice()).await?;
        }
        rehearsal
    }

    /// Succeeds if each cluster would accept what the plan is about to ask of it.
    pub async fn rehearse(&self, plan: &Plan) -> Result<(), Failure> {
        let (context, Some(downstream)) = (self.context, &self.downstream) else { return Ok(()) };
        // An observer has no right to write on the management cluster, even in a dry run.
        let may_write = !context.options.is_observing;
        for dry_run in &plan.dry_runs {
            if dry_run.write.id.kind != Kind::Bundle {
                try_downstream(&downstream.client, dry_run).await.map_err(|error| downstream.failure(error))?;
            } else if may_write {
                context.client.dry_run(&dry_run.write).await?;
            }
        }
        if plan.gives_up_credential && may_write {
            let namespace = context.caches.namespace_of(&self.cluster);
            for object in objects::sample_grant(&self.cluster, &namespace, &context.options.system_namespace) {
                context.client.dry_run(&Write::create(&object)).await?;
            }
        }
        Ok(())
    }

    /// A change enters the history with its first write, and once only, however many checks it takes.
    fn record_change(
        &mut self,
        inputs: &mut Inputs,
        diff: &Diff,
        outcome: &Outcome,
        editors: &[Option<String>],
        now: Timestamp,
    ) {
        let (Some(reason), restarts) = (diff.main_reason(), diff.kind() >= ChangeKind::Restart) else { return };
        if diff.is_in_history {
            return;
        }
        // A rollback is news of its own, though it is part of the same change.
        let writes_it_back =
            inputs.is_being_returned() && (diff.bundle.is_some() || inputs.sources.bundle_owner.is_none());
        let is_rollback = (outcome.state == AgentState::RolledBack || writes_it_back) && restarts;
        if std::mem::replace(&mut inputs.record.is_underway, true) && !is_rollback {
            return;
        }
        let (metrics, unreported) = (&self.context.telemetry.metrics, &mut self.memory.unreported);
        metrics.count_change(diff.kind().name(), reason.field.name());
        if restarts {
            metrics.census.count_restart(&self.cluster.key);
        }
        // Interim settings come from none of the sources.
        let described = if inputs.interim.is_some() { &[][..] } else { &inputs.desired.described };
        let mut change = report::change(&diff.reasons, diff.is_repair(), described, now);
        change.reasons.iter_mut().zip(editors).for_each(|(reason, editor)| reason.editor.clone_from(editor));
        unreported.push(change);
        unreported.drain(..unreported.len().saturating_sub(report::HISTORY));
    }

    fn only_log(&self, inputs: &Inputs, diff: &Diff, outcome: Outcome, now: Timestamp) -> Outcome {
        if diff.kind() == ChangeKind::None {
            return outcome;
        }
        let outcome = Outcome {
            state: AgentState::Differs,
            pending: diff.kind(),
            has_settings: false,
            expected: None,
            ..outcome
        };
        if !self.memory.last_check.as_ref().is_some_and(|last| last.is_repeated_by(inputs, &outcome)) {
            let change = report::change(&diff.reasons, diff.is_repair(), &inputs.desired.described, now);
            tracing::info!(change = change.kind, "would change {}", report::summary(&change));
        }
        outcome
    }
}

async fn try_downstream(client: &Client, DryRun { write, replaces }: &DryRun) -> Result<(), RequestError> {
    let reply = client.dry_run(write).await;
    let (Err(error), Verb::Create(new), Some(old)) = (&reply, &write.verb, replaces) else { return reply.map(drop) };
    // A quota may have refused the new object only for the room that the old one still takes.
    let is_accepted = match probe_pod::full_quota(&error.to_string()) {
        Some(full) if write.id.kind == Kind::Pod => {
            let quotas = client.list(Selector { namespace: write.id.key.namespace(), ..Selector::default() }).await?;
            let [new, old] = [new, old].map(|pod| Pod::deserialize(pod).unwrap_or_default());
            probe_pod::fits_in_place_of(&new, &old, &quotas, full)
        }
        Some(_) => true,
        // A name is found to be taken only after admission has passed.
        None => error.is_conflict(),
    };
    if is_accepted { Ok(()) } else { reply.map(drop) }
}
