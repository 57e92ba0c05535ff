//! Removes agents. With `removeAgentOnDelete`, a finalizer keeps a deleted Cluster until its agent is gone, or a
//! deadline has passed.

use std::time::Duration;

use jiff::Timestamp;

use super::{reader::Reader, reconciler::Reconciler};
use crate::{
    agent::{
        agent_state::ChangeKind,
        diff::{self, Diff, Phase},
        field::Part,
        inputs::Inputs,
        ownership::{self, Ownership},
    },
    api::{Cluster, ObjectExt, Write},
    controllers::error::{Failure, Requeue, set_aside},
    fleet::names,
    kubernetes::RequestError,
    problem::{Cause, Problem},
    telemetry::events::Severity,
    time,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const RETRY: Duration = Duration::from_secs(10);

impl Reconciler<'_> {
    async fn set_finalizer(&mut self, is_wanted: bool) -> Result<(), RequestError> {
        match self.cluster.set_finalizer(is_wanted).filter(|_| !self.context.options.is_observing) {
            Some(write) => self.update_cluster(&write).await,
            None => Ok(()),
        }
    }

    /// Gives the Cluster the finalizer that its policy calls for.
    pub async fn keep_finalizer(&mut self) -> Result<(), RequestError> {
        let Ok(policies) = self.context.policies(&self.cluster).checked() else { return Ok(()) };
        let is_ours = self.cluster.is_imported() && !self.cluster.is_skipped();
        self.set_finalizer(is_ours && policies.rule(|rules| rules.removes_agent) == Some(true)).await
    }

    pub async fn finalize(&mut self) -> Requeue {
        self.context.forget_agent(&self.cluster.key);
        let (context, is_ours) = (self.context, self.cluster.has_our_finalizer() && !self.context.options.is_observing);
        let Some(deleted) = self.cluster.deleted().filter(|_| is_ours) else { return Ok(None) };
        let policies = context.policies(&self.cluster).checked().unwrap_or_default();
        let deadline = time::after(deleted, policies.rule(|rules| rules.removal_timeout).unwrap_or(DEFAULT_TIMEOUT));
        // The policy may go with its workspace, so only an explicit false calls the removal off.
        if policies.rule(|rules| rules.removes_agent) != Some(false) {
            let (severity, reason, message) =
                match (set_aside(self.remove().await)?, time::until(deadline, Timestamp::now())) {
                    (Ok(()), _) => (Severity::Normal, "AgentRemoved", "The agent is removed.".to_owned()),
                    (Err(problem), _) if problem.cause == Cause::Conflict => {
                        (Severity::Normal, "AgentLeftBehind", format!("The agent is left as it is. {problem}"))
                    }
                    (Err(problem), Some(left)) if is_worth_waiting(problem.cause) => {
                        tracing::warn!(reason = problem.cause.name(), "cannot remove the agent yet: {problem}");
                        let message = format!("The agent cannot be removed yet. {problem}");
                        // The deadline must be kept, whatever becomes of the report.
                        let _ = self.report_failure(Problem { message, ..problem }).await;
                        return Ok(Some(left.min(RETRY)));
                    }
                    (Err(problem), _) => (
                        Severity::Warning,
                        "AgentLeftBehind",
                        format!("The agent could not be removed, so remove it by hand. {problem}"),
                    ),
                };
            context.announce(self.cluster.reference(), severity, reason, &message).await;
        }
        // The agent may have checked in meanwhile, and a conflict now would repeat the Event.
        self.cluster = context.client.get::<Cluster>(&self.cluster.key).await?.map_or(self.cluster.clone(), Into::into);
        self.set_finalizer(false).await.map(|()| None)
    }

    async fn remove(&mut self) -> Result<(), Failure> {
        let inputs = self.resolve(Timestamp::now()).await?;
        self.downstream = self.connect(&inputs).await?;
        let (wanted, applied) = (inputs.settings().namespace.as_str(), inputs.record.report.applied_namespace.as_str());
        for namespace in
            [Some(wanted), Some(applied).filter(|former| !["", wanted].contains(former))].into_iter().flatten()
        {
            self.send_all(&self.removal(&inputs, namespace).await?).await?;
        }
        Ok(())
    }

    /// For a Cluster that is to have no agent of ours. A skipped one only loses its Bundle. With
    /// `localAgentDisabled` the agent goes too, but only from the very cluster that we run in.
    pub async fn unwanted(&mut self) -> Result<Diff, Failure> {
        let (mut diff, status) = (Diff::default(), self.cluster.status());
        if !self.cluster.is_skipped()
            && (status.agent_deployed_generation.is_some() || !status.agent.namespace.is_empty())
        {
            let inputs = self.resolve(Timestamp::now()).await?;
            self.downstream = self.connect(&inputs).await?;
            let namespace = Some(&status.agent.namespace).filter(|seen| names::is_dns_label(seen));
            match self.downstream.as_ref().map(|downstream| downstream.is_management == Some(true)) {
                Some(true) => diff.write(
                    Phase::Removal,
                    self.removal(&inputs, namespace.unwrap_or(&inputs.settings().namespace)).await?,
                ),
                Some(false) => {
                    tracing::warn!("the local Cluster's kubeconfig leads to another cluster, so the agent there stays")
                }
                None => {}
            }
        }
        let bundle = self.context.bundle_removal(&self.cluster.key);
        if !diff.writes.is_empty() {
            diff.because(ChangeKind::Update, Part::Agent, "it is to be removed");
        } else if bundle.is_some() {
            diff.because(ChangeKind::Update, Part::Bundle, "it is no longer wanted");
        }
        diff.write(Phase::Bundle, bundle);
        Ok(diff)
    }

    /// The writes that remove the Cluster's agent from a namespace. Another Cluster's stays, and
    /// another management cluster's is a problem.
    async fn removal(&self, inputs: &Inputs, namespace: &str) -> Result<Vec<Write>, Failure> {
        let (Some(downstream), cluster) = (&self.downstream, &self.cluster) else { return Ok(Vec::new()) };
        let mut reader = Reader::new(&downstream.client);
        reader.read_agent(namespace, true).await.map_err(|error| downstream.explain(&error))?;
        if let Ownership::ToTake(url) | Ownership::Lost(url) = self.judge(inputs, &reader.snapshot, namespace).await? {
            return Err(ownership::not_ours(&cluster.key, &url).into());
        }
        let agent = reader.snapshot.agent(namespace);
        let is_its_own = agent.belongs_to(&cluster.key, &cluster.client_id) && self.other_holder(agent).is_none();
        Ok(if is_its_own { diff::removal(&reader.snapshot, namespace) } else { Vec::new() })
    }
}

/// Rancher deletes a Cluster and its Secret together, and no rule on kubeconfigs lapses with time.
fn is_worth_waiting(cause: Cause) -> bool {
    !matches!(cause, Cause::SecretMissing | Cause::SecretNotAllowed | Cause::TargetNotAllowed)
}
