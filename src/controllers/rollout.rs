//! Gives out turns for fleet-wide changes, and keeps the status of AgentPolicies.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::core::SelectorExt as _;
use serde_json::json;

use super::Context;
use crate::{
    agent::pacing::{self, HALTED, Member, Stage},
    api::{
        Key, Kind, Write,
        agent_policy::{AgentPolicyStatus, Pace, Policy, RolloutStatus},
    },
    fleet::objectset::Owner,
    json,
    runtime::{error::RequestError, queue::Reconciled},
    telemetry::events::Severity,
};

/// Each round looks at every Cluster, so a burst of news is gathered into one.
const GATHERING: Duration = Duration::from_millis(100);
/// With many Clusters it takes longer, so that the rounds keep to a small share of the time.
const GATHERING_PER_CLUSTER: Duration = Duration::from_micros(100);

/// The one key of this controller's queue.
pub fn key() -> Key {
    Key::global("rollouts")
}

pub fn wake(context: &Context) {
    let clusters = context.caches.clusters.len().try_into().unwrap_or(u32::MAX);
    context.queues.rollouts.add_after(&key(), GATHERING.max(GATHERING_PER_CLUSTER * clusters));
}

fn pace_of(policy: &Policy) -> Option<&Pace> {
    policy.rules.as_ref().ok()?.pace.as_ref()
}

pub async fn reconcile(context: Arc<Context>) -> Reconciled {
    let caches = &context.caches;
    let policies: Vec<Arc<Policy>> = caches.policies.keys().iter().filter_map(|key| caches.policies.get(key)).collect();
    let pacers: Vec<&Arc<Policy>> = policies.iter().filter(|policy| pace_of(policy).is_some()).collect();
    let paces: Vec<Pace> = pacers.iter().filter_map(|policy| pace_of(policy).cloned()).collect();
    let member = |key: Key| {
        let cluster = caches.clusters.get(&key).filter(|cluster| !cluster.is_deleting)?;
        let report = caches.reports.get(&key).filter(|report| report.cluster_uid == cluster.uid);
        let pacer_in = |namespace: &str| pacers.iter().position(|policy| policy.key.namespace() == namespace);
        let pace = pacer_in(key.namespace()).or_else(|| pacer_in(&context.options.system_namespace));
        let is_first =
            pace.and_then(|index| paces[index].first.as_ref()).is_some_and(|first| first.matches(&cluster.labels));
        // We can repair an imported cluster, so those go before all that registered themselves.
        let rank = 2 * u8::from(cluster.kubeconfig_secret.is_none()) + u8::from(!is_first);
        let mut position = context.agents.position(&key);
        if report.is_none() {
            position.stage = Stage::Unknown;
        }
        Some(Member { pace, rank, position, turn: report.and_then(|report| report.turn.as_deref().cloned()), key })
    };
    let mut members: Vec<Member> = caches.clusters.keys().into_iter().filter_map(member).collect();
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
    let decision = pacing::decide(&paces, &mut members, now);

    for (key, turn) in &decision.turns {
        context.send(&Write::PatchStatus(Kind::FleetAgent.id(key), json!({"status": {"turn": turn}}))).await?;
    }
    for key in context.agents.release(decision.released) {
        context.queues.agents.add(&key);
    }
    let is_halted = |progress: &RolloutStatus| progress.phase == HALTED;
    let halts =
        pacers.iter().zip(&decision.progress).map(|(policy, progress)| (policy.key.clone(), is_halted(progress)));
    context.telemetry.metrics.census.record_rollouts(halts.collect());
    for policy in &policies {
        let index = pacers.iter().position(|pacer| pacer.key == policy.key);
        // Until its Clusters have been looked at, the counts would only flicker.
        let is_unknown =
            |member: &Member| index.is_some() && member.pace == index && member.position.stage == Stage::Unknown;
        let progress = match members.iter().any(is_unknown) {
            true => policy.status.rollout.clone(),
            false => index.map(|index| decision.progress[index].clone()),
        };
        write_status(&context, policy, progress).await?;
    }
    Ok(decision.next.map(|next| next.duration_since(Timestamp::now()).try_into().unwrap_or(GATHERING)))
}

async fn write_status(context: &Context, policy: &Policy, rollout: Option<RolloutStatus>) -> Result<(), RequestError> {
    let (status, reason, message) = match &policy.rules {
        Ok(_) => ("True", "Valid", "The policy is in effect."),
        Err(problem) => ("False", problem.cause.name(), problem.message.as_str()),
    };
    let unchanged = policy.status.conditions.first().filter(|old| old.status == status);
    let accepted = Condition {
        type_: "Accepted".to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: message.to_owned(),
        observed_generation: Some(policy.generation),
        last_transition_time: unchanged.map_or(Time(Timestamp::now()), |old| old.last_transition_time.clone()),
    };
    let new = AgentPolicyStatus { observed_generation: policy.generation, conditions: vec![accepted], rollout };
    let Some(_) = json::merge_patch(&json!(policy.status), &json!(new)) else { return Ok(()) };
    let patch = json!({"metadata": {"uid": policy.uid}, "status": new});
    context.send(&Write::PatchStatus(Kind::AgentPolicy.id(&policy.key), patch)).await?;

    let halt = |status: &AgentPolicyStatus| status.rollout.clone().filter(|rollout| rollout.phase == HALTED);
    if let (None, Some(halt)) = (halt(&policy.status), halt(&new)) {
        let failed = halt.failed_clusters.join(", ");
        let message = format!("The change has failed on {failed}. Revert it, or raise spec.rollout.failureBudget.");
        let owner = Owner { kind: Kind::AgentPolicy, key: &policy.key, uid: &policy.uid };
        context.announce(&owner, Severity::Warning, "RolloutHalted", &message).await;
    }
    Ok(())
}
