//! Step 8: writes the Cluster's status, the FleetAgent, Events and gauges. What is unchanged costs no request.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::reconciler::Reconciler;
use crate::{
    absences::Absences,
    agent::{
        agent_state::{AgentState, ChangeKind, Urgency},
        cluster_status::{self, Progress},
        given::Given,
        health,
        inputs::Inputs,
        plan::Outcome,
        report::{self, Report},
        swapping,
    },
    api::{ObjectExt, Write},
    controllers::{
        error::{RETRY, Requeue},
        failures::Source,
    },
    digest::Digest,
    kubernetes::RequestError,
    problem::{Cause, Problem},
    rollout::{Position, Standing, Why},
    telemetry::{census::AgentLabels, metrics},
    time,
};

impl Reconciler<'_> {
    /// `began` is when the inputs were read.
    pub async fn report(&mut self, inputs: &Inputs, began: Timestamp) -> Requeue {
        let Some(check) = self.memory.last_check.clone() else { return Ok(None) };
        let (outcome, settings, config) =
            (&check.outcome, inputs.settings(), self.context.last_good_fleet_or_defaults().config);
        self.set_position(Position::new(inputs, outcome));
        if outcome.has_settings {
            self.memory.given = Given { manifests: self.memory.given.manifests, ..inputs.desired.given };
        } else if inputs.is_being_returned() {
            self.memory.given.settings = None;
        }
        self.count_edits_without_effect(outcome);
        let lasting = |source| self.context.failures.lasting(&self.cluster.key, source);
        if let Some(problem) = lasting(Source::Token).or_else(|| lasting(Source::Registration)) {
            self.report_failure(problem).await?;
            return Ok(check.due.map(|due| due.saturating_duration_since(Instant::now()).min(RETRY)).or(Some(RETRY)));
        }

        let report = report::report(inputs, outcome);
        let has_failed_to_move = outcome.has_failed_to_move && settings.is_imported;
        let failed_move =
            has_failed_to_move.then(|| Problem { cause: Cause::Rejected, message: outcome.state.message() });
        let progress = match outcome.state.problem() {
            Some(problem) => {
                // Fleet's word counts where we have none of our own.
                let can_tell = !settings.url.is_empty() && inputs.record.report.was_ever_applied();
                let by_status = !can_tell && cluster_status::is_recorded_as_imported(&self.cluster, &settings.url);
                Progress::failed(&self.cluster, problem, inputs.is_settled() || by_status)
            }
            None => Progress {
                deployed: (outcome.has_settings && settings.is_imported).then_some((settings, &*config)),
                served_generation: outcome.serves_generation.then_some(*settings.redeploy_generation),
                imported: failed_move.as_ref(),
                ..Progress::default()
            },
        };
        let labels = AgentLabels {
            version: Some(*settings.version),
            pending: (outcome.pending != ChangeKind::None).then(|| outcome.pending.name()),
            sources: inputs.desired.described.iter().map(|it| (it.field.name(), it.source.name())).collect(),
            step: inputs.sources.credential.ongoing.as_ref().map(|ongoing| ongoing.swap.step),
            obstacle: swapping::obstacle(inputs).map(Into::into),
            issued_at: inputs.record.credential.as_ref().map(|credential| credential.issued_at),
            ..AgentLabels::default()
        };
        self.publish(progress, &report, labels).await?;

        // Each of these changes the inputs. One that has passed since they were read must still wake us.
        let times = [inputs.silent_at(), self.end_of_work(), self.end_of_soak(&inputs.record.report), self.secret_due];
        let of_holds =
            [inputs.overdue_at(), inputs.record.open_until].into_iter().filter(|_| outcome.state.is_waiting());
        let swap = inputs.sources.credential.ongoing.as_ref().map(|it| super::credential::overdue_at(&it.swap, inputs));
        let of_credential = [swap, inputs.record.credential.as_ref().and_then(|it| it.rotate_at)];
        let coming = times.into_iter().chain(of_holds).chain(of_credential).flatten().filter(|time| *time > began);
        let delays = coming.map(|time| time::until(time, Timestamp::now()).unwrap_or_default());
        Ok(delays.chain(check.due.map(|due| due.saturating_duration_since(Instant::now()))).min())
    }

    /// For a Cluster whose input is invalid, or that is to have no agent of ours.
    pub async fn report_without_settings(&mut self, state: AgentState) -> Requeue {
        let standing = if state.problem().is_some() { Standing::Aside } else { Standing::Exempt };
        self.set_position(Position::only(standing, Why::new(state.reason(), "")));
        // What we knew of the agent may not hold when the input is valid again.
        self.memory.last_check.iter_mut().for_each(|last| last.expire(Instant::now()));
        let retry = state.problem().map(|problem| match problem.cause {
            // Watches show the end of invalid input, but not of a failed request.
            cause if cause.quotes_a_server() => RETRY,
            // Nor do they show Rancher recording a new workspace, which it does about when it makes the Cluster.
            Cause::SecretNotAllowed => {
                let age = time::until(Timestamp::now(), self.cluster.created());
                age.unwrap_or_default().clamp(Duration::from_secs(1), RETRY)
            }
            _ => self.context.options.repair_interval,
        });
        match state {
            AgentState::Failed(problem) => self.report_failure(problem).await?,
            state => self.report_state(state).await?,
        }
        Ok(retry)
    }

    pub async fn report_failure(&mut self, problem: Problem) -> Result<(), RequestError> {
        self.report_state(AgentState::Failed(self.context.failures.steady(&self.cluster.id(), problem))).await
    }

    pub async fn report_state(&mut self, state: AgentState) -> Result<(), RequestError> {
        let (cluster, now) = (self.cluster.clone(), Timestamp::now());
        let period = self.memory.checkin_period.unwrap_or(health::DEFAULT_CHECK_IN_PERIOD);
        let absences = if self.is_without_excuse() { Absences::default() } else { self.context.absences(now) };
        let is_silent = cluster.check_in.map(|it| absences.after(it.heard_at, health::patience(period)) <= now);
        let health = state.problem().map(|_| health::assess(&Default::default(), false, is_silent));
        let credential = matches!(state, AgentState::Revoked { .. } | AgentState::Moved).then_some(None);
        let is_available = health.is_some() && health::is_available(&Default::default(), is_silent);
        let report = Report { state, health, is_available, credential, ..Report::default() };
        let progress = match report.state.problem() {
            Some(problem) if self.namespace.is_none() && !cluster.is_deleting() => {
                Progress { processed: Some(problem), ..Progress::failed(&cluster, problem, false) }
            }
            Some(problem) => Progress::failed(&cluster, problem, cluster_status::is_recorded_as_imported(&cluster, "")),
            None => Progress { has_no_agent: report.state == AgentState::Disabled, ..Progress::default() },
        };
        self.publish(progress, &report, AgentLabels::default()).await
    }

    fn count_edits_without_effect(&mut self, outcome: &Outcome) {
        let secret = self.memory.secret.as_ref().map_or(0, |secret| secret.revision);
        let config = self.context.caches.config.revision(&self.context.fleet_key());
        let edits = [self.cluster.generation().unsigned_abs(), secret, config];
        let trigger = match self.memory.edits.replace(edits) {
            None => Some(metrics::RESTART),
            Some(old) => (0..3).find(|&at| old[at] != edits[at]).map(|at| metrics::EDITS[at]),
        };
        if let Some(trigger) =
            trigger.filter(|_| outcome.state == AgentState::UpToDate && self.memory.unreported.is_empty())
        {
            self.context.telemetry.metrics.count_avoided(trigger);
        }
    }

    async fn publish(
        &mut self,
        progress: Progress<'_>,
        report: &Report,
        labels: AgentLabels,
    ) -> Result<(), RequestError> {
        let (state, hold) = (report.ready_reason(), report.state.hold().map(Into::into));
        let labels = AgentLabels { state, is_troubled: Urgency::of(state) == Urgency::Troubled, hold, ..labels };
        let namespace = self.namespace.clone();
        let progress = Progress { namespace: namespace.as_deref(), ..progress };
        let is_failing = self.context.failures.lasting(&self.cluster.key, Source::Agent).is_some();
        if is_failing && !self.has_failed && !self.context.options.is_observing {
            self.replace_failure(progress, report).await?;
            self.context.telemetry.metrics.census.record(&self.cluster.key, labels);
            return Ok(());
        }
        let was = self.context.telemetry.metrics.census.record(&self.cluster.key, labels);
        if self.context.options.is_observing {
            if let Some(problem) = report.state.problem().filter(|_| was != Some(state)) {
                tracing::warn!(reason = problem.cause.name(), "{problem}");
            }
            return Ok(());
        }
        let status = self.write_cluster_status(progress).await;
        // Whoever waits for the FleetAgent to be ready then reads the Cluster. A conflict soon passes, but other
        // failures may not. A change that still waits is reported in any case, or a crash would lose its entry.
        let must_report = is_failing || (report.state.is_waiting() && !self.memory.unreported.is_empty());
        if status.as_ref().is_err_and(RequestError::is_conflict) && !must_report {
            return status;
        }
        let written = self.write_fleet_agent(report).await;
        // A report of the failure itself may be accepted where the other is not.
        self.memory.is_report_refused = written.is_err() || (is_failing && self.memory.is_report_refused);
        written.and(status)
    }

    /// While a lasting failure is shown, other news goes first to the object that has refused it. Otherwise the one
    /// that takes every write would flip between the two, and each flip would wake us.
    async fn replace_failure(&mut self, progress: Progress<'_>, report: &Report) -> Result<(), RequestError> {
        if self.memory.is_report_refused {
            self.write_fleet_agent(report).await?;
            self.memory.is_report_refused = false;
        }
        self.write_cluster_status(progress).await?;
        self.write_fleet_agent(report).await.inspect_err(|_| self.memory.is_report_refused = true)
    }

    async fn write_cluster_status(&mut self, progress: Progress<'_>) -> Result<(), RequestError> {
        let patch = |cluster| cluster_status::patch(cluster, progress, Timestamp::now());
        let Some(status) = patch(&self.cluster).filter(|it| self.memory.pruned_status != Some(Digest::of_json(it)))
        else {
            return Ok(());
        };
        let stored =
            self.context.send(&Write::patch_status(self.cluster.id(), status).at(self.cluster.revision())).await?;
        // An older CRD drops fields that it does not know. Writing them again would never end.
        let stored = serde_json::from_value(stored).ok();
        self.memory.pruned_status = stored.as_ref().and_then(patch).as_ref().map(Digest::of_json);
        Ok(())
    }
}
