//! The Cluster controller: gather the inputs, look at the agent if there is cause, and report.

mod apply;
mod dry_runs;
mod findings;
pub mod forecast;
mod holds;
mod import_token;
mod inputs;
mod lifecycle;
mod link;
mod memory;
mod owner;
mod publish;
mod removal;
mod secret;
mod survey;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

pub use self::memory::Memories;
use self::{
    apply::Visit,
    inputs::Inputs,
    memory::{Look, Memory, Signs, Verdict},
};
use super::{
    Context, bootstrap,
    context::{Failure, settle},
    members::RETRY,
    rollout,
};
use crate::{
    agent::{
        health,
        pacing::{Position, Stage},
        plan::{ChangeKind, Hold, Wait},
        report::{APPLYING, Findings, Standing},
        status::{self, Progress},
    },
    api::{Key, cluster::Cluster, fleet_agent::READY},
    problem::{Cause, Problem},
    runtime::{
        error::RequestError,
        queue::{Reconciled, Slot},
    },
    telemetry::census::AgentFacts,
};

pub async fn reconcile(context: Arc<Context>, key: Key, slot: Slot) -> Reconciled {
    let epoch = context.agents.epoch();
    let cluster = match context.caches.clusters.get(&key) {
        Some(cluster) if !cluster.is_deleting => removal::keep_finalizer(&context, cluster).await?,
        leaving => {
            context.agents.forget(&key);
            context.telemetry.metrics.census.forget(&key);
            rollout::wake(&context);
            return match leaving {
                Some(cluster) => removal::finalize(&context, &cluster, slot).await,
                None if context.options.is_observing => Ok(None),
                None => lifecycle::clean_up(&context, &key).await.map(|()| None),
            };
        }
    };
    if bootstrap::is_about_to_write(&context, &key) {
        return Ok(None);
    }
    let memory = context.agents.recall(&cluster);
    let (site, position) = (memory.site, memory.position);
    let mut pass = Pass { context: &context, memory, slot, epoch };
    let result = pass.run(&cluster).await;
    let (has_moved, rival) = (pass.memory.site != site, pass.memory.rival.clone());
    let has_advanced = pass.memory.position != position;
    context.agents.keep(&key, pass.memory);
    if has_advanced {
        rollout::wake(&context);
    }
    if has_moved {
        context.agents.rivals_of(&key).iter().for_each(|rival| context.queues.agents.add(rival));
    }
    // We must know where the other Cluster leads, and it may not have been looked at since we started.
    if let Some(rival) = rival.filter(|rival| context.agents.is_spared(rival)) {
        context.queues.agents.add(&rival);
    }
    result
}

/// One reconcile of a Cluster.
struct Pass<'a> {
    context: &'a Context,
    memory: Memory,
    slot: Slot,
    /// As it was before any input was read.
    epoch: u64,
}

impl Pass<'_> {
    async fn run(&mut self, cluster: &Arc<Cluster>) -> Reconciled {
        let context = self.context;
        let is_observing = context.options.is_observing;
        if cluster.is_skipped() {
            if let Some(write) = lifecycle::bundle_removal(context, &cluster.key).filter(|_| !is_observing) {
                context.send(&write).await?;
            }
            return self.report_without_settings(cluster, Standing::Skipped, Progress::default()).await;
        }
        let namespace = match settle(lifecycle::ensure_namespace(context, cluster).await)? {
            Ok(namespace) => namespace,
            Err(problem) => {
                let progress = Progress { processed: Some(&problem), ..failed(cluster, &problem, false) };
                return self.report_without_settings(cluster, Standing::Failed(problem.clone()), progress).await;
            }
        };
        let namespace = Some(namespace.as_str());
        let outcome = match bootstrap::has_disabled_agent(context, &cluster.key) {
            true => self.disable(cluster, namespace).await,
            false => self.manage(cluster, namespace).await,
        };
        match settle(outcome)? {
            Ok(wake_up) => Ok(wake_up),
            Err(problem) => {
                let cluster = context.caches.clusters.get(&cluster.key).unwrap_or_else(|| cluster.clone());
                let has_its_settings = status::is_recorded_as_imported(&cluster, "");
                let progress = Progress { namespace, ..failed(&cluster, &problem, has_its_settings) };
                self.report_without_settings(&cluster, Standing::Failed(problem.clone()), progress).await
            }
        }
    }

    async fn disable(&mut self, cluster: &Cluster, namespace: Option<&str>) -> Result<Option<Duration>, Failure> {
        if !self.context.options.is_observing {
            let (plan, link) =
                lifecycle::plan_without_agent(self.context, cluster, &mut self.memory, &mut self.slot).await?;
            for step in &plan.steps {
                apply::send(self.context, step, link.as_ref(), &mut self.slot).await?;
            }
        }
        let progress = Progress { namespace, has_no_agent: true, ..Progress::default() };
        self.report_without_settings(cluster, Standing::Disabled, progress).await.map_err(Failure::Transient)
    }

    async fn manage(&mut self, cluster: &Arc<Cluster>, namespace: Option<&str>) -> Result<Option<Duration>, Failure> {
        let cluster = lifecycle::ensure_client_id(self.context, cluster).await?;
        lifecycle::check_client_id(self.context, &cluster, &mut self.memory)?;
        let mut inputs = Inputs::gather(self.context, &cluster, &mut self.memory).await?;
        let began = Timestamp::now();
        let look = self.look_if_due(&mut inputs).await;
        self.memory.evidence = inputs.evidence.boxed();
        let look = look.map_err(Failure::Transient)?;
        self.count_edits_without_effect(&inputs, &look.verdict);

        self.memory.position = Some((inputs.position(&look, &inputs.holds(&self.memory)), self.epoch));
        self.memory.work_deadline = match look.verdict.standing.hold() {
            Some(Hold::WorkInProgress { until }) => Some(until),
            _ => None,
        };

        let findings = inputs.findings(&look.verdict);
        let failed_move = matches!(findings.standing, Standing::Waiting(Wait::RolledBack | Wait::Stranded));
        let failed_move = failed_move.then(|| Problem { cause: Cause::Rejected, message: findings.standing.message() });
        let progress = match &look.verdict.standing {
            Standing::Failed(problem) => Progress { namespace, ..failed(&cluster, problem, inputs.has_its_settings()) },
            standing => {
                let is_deployed = *standing == Standing::UpToDate && inputs.settings.is_imported;
                let deployed = is_deployed.then_some((&inputs.settings, &*inputs.fleet.config));
                let served_generation =
                    look.verdict.has_served_generation.then_some(*inputs.settings.redeploy_generation);
                Progress {
                    namespace,
                    deployed,
                    served_generation,
                    imported: failed_move.as_ref(),
                    ..Progress::default()
                }
            }
        };
        let facts = AgentFacts {
            version: Some(*inputs.settings.version),
            pending: Some(look.verdict.pending).filter(|kind| *kind != ChangeKind::None).map(ChangeKind::name),
            sources: inputs.described.iter().map(|setting| (setting.name, setting.source.name())).collect(),
            ..facts(&findings)
        };
        self.publish(&cluster, progress, &findings, facts).await.map_err(Failure::Transient)?;

        // A time that has passed since the look must still wake us.
        let times = [inputs.silent_at(), inputs.end_of_work(), inputs.end_of_soak(), inputs.stand_ins.secret_due];
        let delays = (times.into_iter().flatten())
            .filter(|time| *time > began)
            .map(|time| time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        Ok(delays.chain(look.next.map(|next| next.saturating_duration_since(Instant::now()))).min())
    }

    async fn look_if_due(&mut self, inputs: &mut Inputs<'_>) -> Result<Look, RequestError> {
        let Self { context, memory, slot, .. } = self;
        let key = &inputs.cluster.key;
        let interval = inputs.settings.is_imported.then_some(context.options.repair_interval);
        let signs = inputs.signs(memory);
        let report = inputs.report.clone();
        if memory.last.is_none()
            && signs.has_credential_in_use
            && signs.bundle.is_some()
            && !signs.is_silent
            && !signs.has_turn
        {
            let as_reported = inputs.findings(&Standing::UpToDate.into());
            let vouches = report.as_ref().is_some_and(|r| r.state() == READY && publish::has_settings(r, &as_reported));
            memory.last = vouches.then(|| Look::spared(signs, interval));
        }
        if let Some(last) = &mut memory.last
            && (!last.was_spared || context.agents.rivals_of(key).is_empty())
            && last.still_holds(signs, interval)
        {
            return Ok(last.clone());
        }

        let is_recorded = match &memory.last {
            Some(last) => last.signs.wanted == signs.wanted && last.verdict.is_underway,
            None => report.is_some_and(|report| [APPLYING, "Moving"].contains(&report.deployed_reason())),
        };
        let is_recorded = is_recorded || memory.interrupted == Some(signs.wanted);
        let mut visit = Visit { inputs, memory, slot, is_recorded, bundle: signs.bundle };
        let verdict = visit.run().await;
        let Visit { is_recorded, bundle, .. } = visit;
        memory.interrupted = (verdict.is_err() && is_recorded).then_some(signs.wanted);
        // What we have just written ourselves is no reason to look again.
        let now = inputs.signs(memory);
        let signs = Signs {
            wanted: now.wanted,
            circumstances: now.circumstances,
            import_token: now.import_token,
            bundle,
            ..signs
        };
        let look = Look::new(signs, verdict?, memory.last.as_ref(), interval);
        Ok(memory.last.insert(look).clone())
    }

    fn count_edits_without_effect(&mut self, inputs: &Inputs, verdict: &Verdict) {
        let secret = self.memory.secret.as_ref().map_or(0, |secret| secret.revision);
        let config = self.context.caches.config.revision(&self.context.fleet_key());
        let edits = [inputs.cluster.generation.unsigned_abs(), secret, config];
        let trigger = match self.memory.edits.replace(edits) {
            None => Some("restart"),
            Some(old) => (0..3).find(|&at| old[at] != edits[at]).map(|at| ["cluster", "secret", "config"][at]),
        };
        if let Some(trigger) =
            trigger.filter(|_| verdict.standing == Standing::UpToDate && self.memory.unreported.is_empty())
        {
            self.context.telemetry.metrics.count_avoided(trigger);
        }
    }

    async fn report_without_settings(
        &mut self,
        cluster: &Cluster,
        standing: Standing,
        progress: Progress<'_>,
    ) -> Reconciled {
        let cause = standing.problem().map(|problem| problem.cause);
        let health = cause.map(|_| {
            let period = self.memory.checkin_period.unwrap_or(health::DEFAULT_CHECK_IN_PERIOD);
            let now = Timestamp::now();
            health::assess(
                &Default::default(),
                cluster.check_in.map(|c| health::silent_at(c.heard_at(now), period) <= now),
            )
        });
        let findings = Findings {
            generation: cluster.generation,
            standing,
            health,
            details: None,
            is_underway: false,
            applied: None,
        };
        self.memory.position = Some((Position { stage: Stage::Aside, ..Position::default() }, self.epoch));
        // What we knew of the agent may not hold when the input is valid again.
        if let Some(last) = &mut self.memory.last {
            last.next = Some(Instant::now());
        }
        self.publish(cluster, progress, &findings, facts(&findings)).await?;
        // Watches show the end of invalid input, but not of a failed request.
        Ok(cause.map(|cause| match cause {
            Cause::ManagementError | Cause::Unreachable | Cause::Unauthorized | Cause::Rejected => RETRY,
            // Nor do they show Rancher recording a new workspace, which it does about when it makes the Cluster.
            Cause::SecretNotAllowed => {
                let age = Timestamp::now().duration_since(cluster.created).try_into().unwrap_or_default();
                Duration::clamp(age, Duration::from_secs(1), RETRY)
            }
            _ => self.context.options.repair_interval,
        }))
    }

    async fn publish(
        &mut self,
        cluster: &Cluster,
        progress: Progress<'_>,
        findings: &Findings,
        facts: AgentFacts,
    ) -> Result<(), RequestError> {
        let context = self.context;
        let was = context.telemetry.metrics.census.record(&cluster.key, facts);
        if context.options.is_observing {
            if let Some(problem) = findings.standing.problem().filter(|_| was != Some(findings.state())) {
                tracing::warn!(reason = problem.cause.name(), "{problem}");
            }
            return Ok(());
        }
        let status = publish::cluster_status(context, cluster, progress, &mut self.memory).await;
        // Whoever waits for the report then reads the Cluster. A conflict soon passes, but other failures may not.
        if status.as_ref().is_err_and(RequestError::is_conflict) {
            return status;
        }
        publish::fleet_agent(context, cluster, findings, &mut self.memory).await.and(status)
    }
}

/// Puts a problem on the condition where Fleet's users look for it.
fn failed<'a>(cluster: &Cluster, problem: &'a Problem, has_its_settings: bool) -> Progress<'a> {
    match cluster.kubeconfig_secret {
        Some(_) => Progress {
            imported: status::fails_the_import(problem, has_its_settings).then_some(problem),
            ..Progress::default()
        },
        None => Progress { reconciled: Some(problem), ..Progress::default() },
    }
}

fn facts(findings: &Findings) -> AgentFacts {
    AgentFacts {
        state: findings.state(),
        is_troubled: findings.is_troubled(),
        version: None,
        pending: None,
        hold: findings.standing.hold().map(Into::into),
        sources: Vec::new(),
    }
}
