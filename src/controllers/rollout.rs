//! Gives out turns for fleet-wide changes, and keeps the status of AgentPolicies.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::core::SelectorExt as _;
use serde_json::json;

use super::{context::Context, error::Requeue};
use crate::{
    api::{
        Cluster, Kind, ObjectExt, Verb, Write,
        agent_policy::{AgentPolicyStatus, Pace, Policy, RolloutStatus},
    },
    kubernetes::RequestError,
    rollout::{self, HALTED, Member, Stage},
    telemetry::events::Severity,
    time,
};

pub async fn reconcile(context: Arc<Context>) -> Requeue {
    let caches = &context.caches;
    let policies: Vec<Arc<Policy>> = caches.policies.values();
    let pacers: Vec<&Arc<Policy>> = policies.iter().filter(|policy| policy.pace().is_some()).collect();
    let paces: Vec<Pace> = pacers.iter().filter_map(|policy| policy.pace().cloned()).collect();
    let member = |cluster: &Arc<Cluster>| {
        let (key, report, own) = (cluster.key.clone(), caches.report_of(cluster), context.policies(&cluster.key));
        let pace = own.pacer().and_then(|own| pacers.iter().position(|pacer| pacer.key == own.key));
        let is_first =
            pace.and_then(|index| paces[index].first.as_ref()).is_some_and(|first| first.matches(cluster.labels()));
        // We can repair an imported cluster, so those go before all that registered themselves.
        let rank = 2 * u8::from(!cluster.is_imported()) + u8::from(!is_first);
        let mut position = context.memories.position(&key);
        if report.is_none() {
            position.stage = Stage::Unknown;
        }
        Member { pace, rank, position, turn: report.and_then(|report| report.turn.as_deref().cloned()), key }
    };
    let mut members: Vec<Member> =
        caches.clusters.values().iter().filter(|cluster| !cluster.is_deleting()).map(member).collect();
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
    let decision = rollout::decide(&paces, &mut members, now);

    for (key, turn) in &decision.turns {
        let verb = Verb::PatchStatus(json!({"status": {"turn": turn}}));
        context.send(&Write { id: Kind::FleetAgent.id(key), verb }).await?;
    }
    let before = std::mem::replace(&mut *context.memories.released.lock(), decision.released.iter().cloned().collect());
    let newly_released = decision.released.iter().filter(|(key, target)| before.get(key) != Some(target));
    newly_released.for_each(|(key, _)| context.runners.clusters.wake(key));
    let is_halted = |progress: &RolloutStatus| progress.phase == HALTED;
    let halts =
        pacers.iter().zip(&decision.progress).map(|(policy, progress)| (policy.key.clone(), is_halted(progress)));
    context.telemetry.metrics.census.record_rollouts(halts.collect());
    for policy in &policies {
        let index = pacers.iter().position(|pacer| pacer.key == policy.key);
        // Until its Clusters have been reconciled, the counts would only flicker.
        let is_unknown =
            |member: &Member| index.is_some() && member.pace == index && member.position.stage == Stage::Unknown;
        let progress = match members.iter().any(is_unknown) {
            true => policy.status.rollout.clone(),
            false => index.map(|index| decision.progress[index].clone()),
        };
        write_status(&context, policy, progress).await?;
    }
    // `now` is cut to whole seconds, so a deadline that has passed may not have for the next round.
    Ok(decision.next.map(|next| time::until(next, Timestamp::now()).unwrap_or(Duration::from_millis(100))))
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
    if json!(new) == json!(policy.status) {
        return Ok(());
    }
    let reference = Kind::AgentPolicy.id(&policy.key).with_uid(&policy.uid);
    context.send(&Write::patch_status(reference.clone(), &new)).await?;

    let halt = |status: &AgentPolicyStatus| status.rollout.clone().filter(|rollout| rollout.phase == HALTED);
    if let (None, Some(halt)) = (halt(&policy.status), halt(&new)) {
        let failed = halt.failed_clusters.join(", ");
        let message = format!("The change has failed on {failed}. Revert it, or raise spec.rollout.failureBudget.");
        context.announce(reference, Severity::Warning, "RolloutHalted", &message).await;
    }
    Ok(())
}
