//! `removeAgentOnDelete`: a finalizer keeps a deleted Cluster until its agent is gone, or a deadline has passed.

use std::{sync::Arc, time::Duration};

use super::{
    apply,
    inputs::{Inputs, Policies},
    link::Link,
    memory::Memory,
};
use crate::{
    agent::plan::Plan,
    api::{
        Kind,
        cluster::{self, Cluster},
    },
    controllers::{
        Context,
        context::{Failure, settle},
        members,
    },
    problem::Cause,
    runtime::{
        error::RequestError,
        queue::{Reconciled, Slot},
    },
    telemetry::events::Severity,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const RETRY: Duration = Duration::from_secs(10);

async fn set_finalizer(context: &Context, cluster: &Cluster, is_wanted: bool) -> Result<(), RequestError> {
    let live = context.read(&Kind::Cluster.id(&cluster.key)).await?;
    if let Some(write) = live.and_then(|live| cluster::set_finalizer(&live, is_wanted)) {
        context.send(&write).await?;
    }
    Ok(())
}

/// Returns the Cluster with the finalizer that its policy calls for.
pub async fn keep_finalizer(context: &Context, cluster: Arc<Cluster>) -> Result<Arc<Cluster>, RequestError> {
    let Ok(policies) = Policies::of(context, &cluster.key) else { return Ok(cluster) };
    let is_ours = cluster.kubeconfig_secret.is_some() && !cluster.is_skipped();
    let is_wanted = is_ours && policies.rule(|rules| rules.removes_agent) == Some(true);
    if is_wanted == cluster.has_our_finalizer || context.options.is_observing {
        return Ok(cluster);
    }
    set_finalizer(context, &cluster, is_wanted).await?;
    Ok(context.caches.clusters.get(&cluster.key).filter(|new| new.uid == cluster.uid).unwrap_or(cluster))
}

pub async fn finalize(context: &Context, cluster: &Cluster, mut slot: Slot) -> Reconciled {
    let Some(deleted) = cluster.deleted.filter(|_| cluster.has_our_finalizer && !context.options.is_observing) else {
        return Ok(None);
    };
    let policies = Policies::of(context, &cluster.key).ok();
    let timeout =
        policies.as_ref().and_then(|policies| policies.rule(|rules| rules.removal_timeout)).unwrap_or(DEFAULT_TIMEOUT);
    // The policy may go with its workspace, so only an explicit false calls the removal off.
    if policies.and_then(|policies| policies.rule(|rules| rules.removes_agent)) != Some(false) {
        match (settle(remove(context, cluster, &mut slot).await)?, members::remaining(deleted, timeout)) {
            (Ok(()), _) => {
                context.announce(&cluster.as_owner(), Severity::Normal, "AgentRemoved", "The agent is removed.").await
            }
            (Err(problem), _) if problem.cause == Cause::Conflict => {
                let message = format!("The agent is left as it is. {problem}");
                context.announce(&cluster.as_owner(), Severity::Normal, "AgentLeftBehind", &message).await;
            }
            (Err(problem), Some(left)) if is_worth_waiting(problem.cause) => {
                tracing::warn!(reason = problem.cause.name(), "cannot remove the agent yet: {problem}");
                return Ok(Some(left.min(RETRY)));
            }
            (Err(problem), _) => {
                let message = format!("The agent could not be removed, so remove it by hand. {problem}");
                context.announce(&cluster.as_owner(), Severity::Warning, "AgentLeftBehind", &message).await;
            }
        }
    }
    set_finalizer(context, cluster, false).await.map(|()| None)
}

/// Rancher deletes a Cluster and its Secret together, and no rule on kubeconfigs lapses with time.
fn is_worth_waiting(cause: Cause) -> bool {
    !matches!(cause, Cause::SecretMissing | Cause::SecretNotAllowed | Cause::TargetNotAllowed)
}

async fn remove(context: &Context, cluster: &Cluster, slot: &mut Slot) -> Result<(), Failure> {
    let mut inputs = Inputs::gather(context, cluster, &mut Memory::default()).await?;
    let Some(link) = Link::open(&mut inputs, slot).await? else { return Ok(()) };
    let applied = inputs.report.as_ref().map(|report| &*report.applied_namespace);
    let former = applied.filter(|former| !former.is_empty() && *former != *inputs.settings.namespace);
    for namespace in [inputs.settings.namespace.as_str()].into_iter().chain(former) {
        let writes = link.removal(&inputs, namespace, slot).await?;
        for step in &Plan::to_remove(None, writes).steps {
            apply::send(context, step, Some(&link), slot).await?;
        }
    }
    Ok(())
}
