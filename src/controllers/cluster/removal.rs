//! Removes agents. If a policy asks for that, a finalizer keeps a deleted Cluster until its agent is gone, or a
//! deadline has passed.

use std::time::Duration;

use jiff::Timestamp;
use strum::IntoEnumIterator as _;

use super::{reader::Reader, reconciler::Reconciler};
use crate::{
    agent::{
        agent_state::{AgentState, ChangeKind},
        diff::{self, Diff, Phase},
        field::Part,
        inputs::Inputs,
        ownership::{self, Ownership},
    },
    api::{Cluster, Key, Kind, ObjectExt, Write, finalizer::Finalizer},
    controllers::{
        error::{Failure, Requeue, set_aside},
        finalizers,
    },
    fleet::names,
    kubernetes::RequestError,
    policy::Rules,
    problem::{Cause, Problem},
    telemetry::events::Severity,
    time,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const RETRY: Duration = Duration::from_secs(10);

impl Reconciler<'_> {
    async fn set_finalizers(&mut self, is_wanted: impl Fn(Finalizer) -> bool) -> Result<(), RequestError> {
        match Finalizer::set(&*self.cluster, is_wanted).filter(|_| !self.context.options.is_observing) {
            Some(write) => self.update_cluster(&write).await,
            None => Ok(()),
        }
    }

    /// Gives the Cluster the finalizers that its policy and a revocation call for.
    pub async fn keep_finalizers(&mut self) -> Result<(), RequestError> {
        let (cluster, may_be_watching) = (self.cluster.clone(), self.may_be_watching());
        let policies = self.context.policies(&cluster).checked().ok();
        let by_policy = |finalizer: Finalizer, applies: bool, rule: fn(&Rules) -> Option<bool>| match &policies {
            Some(policies) => applies && !cluster.is_skipped() && policies.rule(rule) == Some(true),
            None => finalizer.is_on(&*cluster),
        };
        let can_be_asked = !cluster.is_imported() && !cluster.is_shut_out();
        self.set_finalizers(|it| match it {
            Finalizer::RemoveAgent => by_policy(it, cluster.is_imported(), |rules| rules.removes_agent),
            Finalizer::RemoveSelfRegistered => by_policy(it, can_be_asked, |rules| rules.removes_self_registered),
            Finalizer::Revocation => may_be_watching,
        })
        .await
    }

    /// Keeps Fleet from deleting the namespace of a Cluster whose agent is to remove itself.
    pub async fn keep_namespace(&self) -> Result<(), RequestError> {
        let is_wanted = Finalizer::RemoveSelfRegistered.is_on(&*self.cluster);
        self.set_namespace_kept(is_wanted).await
    }

    async fn set_namespace_kept(&self, is_wanted: bool) -> Result<(), RequestError> {
        let (context, key) = (self.context, Key::global(&self.cluster_namespace()));
        let differing = context.caches.namespaces.get(&key).filter(|namespace| namespace.is_kept != is_wanted);
        if let Some(namespace) = differing.filter(|_| !context.options.is_observing) {
            context
                .send(&finalizers::keep_namespace(Kind::Namespace.id(&key).with_uid(&namespace.uid), is_wanted))
                .await?;
        }
        Ok(())
    }

    pub async fn finalize(&mut self) -> Requeue {
        self.context.forget_agent(&self.cluster.key);
        let is_ours = Finalizer::iter().any(|it| it.is_on(&*self.cluster)) && !self.context.options.is_observing;
        let Some(deleted) = self.cluster.deleted().filter(|_| is_ours) else { return Ok(None) };
        let policies = self.context.policies(&self.cluster).checked().unwrap_or_default();
        let deadline = time::after(deleted, policies.rule(|rules| rules.removal_timeout).unwrap_or(DEFAULT_TIMEOUT));
        // The policy may go with its workspace, so only an explicit false calls a removal off.
        let is_due = |it: Finalizer, cluster: &Cluster, rule: fn(&Rules) -> Option<bool>| {
            it.is_on(cluster) && policies.rule(rule) != Some(false)
        };
        if is_due(Finalizer::RemoveAgent, &self.cluster, |rules| rules.removes_agent)
            && let Some(retry) = self.remove_imported(deadline).await?
        {
            return Ok(Some(retry));
        }
        if is_due(Finalizer::RemoveSelfRegistered, &self.cluster, |rules| rules.removes_self_registered)
            && !self.cluster.is_shut_out()
            && let Some(retry) = self.have_it_remove_itself(deadline).await?
        {
            return Ok(Some(retry));
        }
        if self.cluster.is_shut_out() {
            let state = set_aside(self.shut_out().await)?.unwrap_or_else(AgentState::Failed);
            if self.may_be_watching() {
                self.set_finalizers(|it| it != Finalizer::RemoveAgent).await?;
                let _ = self.report_state(state).await;
                return Ok(Some(self.until_watches_end()));
            }
        }
        self.hold_deployments(false).await?;
        self.set_namespace_kept(false).await?;
        self.set_finalizers(|_| false).await.map(|()| None)
    }

    /// Returns when to try again, if the agent is not gone and there is still hope.
    async fn remove_imported(&mut self, deadline: Timestamp) -> Requeue {
        let context = self.context;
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
        // The agent may have checked in meanwhile, and a conflict now would repeat the Event.
        self.cluster = context.client.get::<Cluster>(&self.cluster.key).await?.map_or(self.cluster.clone(), Into::into);
        Ok(None)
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
