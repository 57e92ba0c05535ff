//! An AgentPolicy's status, and the Events of its rollout.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::{
    api::{
        Cluster, Kind, Write,
        agent_policy::{ACCEPTED, AgentPolicyStatus, ROLLOUT_COMPLETE, RolloutStatus, phase},
    },
    controllers::context::Context,
    kubernetes::RequestError,
    policy::{Policy, window},
    rollout,
    telemetry::events::Severity,
};

/// How much is known of a policy's Clusters.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    #[default]
    All,
    /// Some have not been reconciled since we started, or since they were made.
    Starting,
    /// Some have not been reconciled since an edit.
    Edited,
}

impl Certainty {
    pub fn of_unknown(context: &Context, cluster: &Cluster) -> Self {
        context
            .memories
            .peek(&cluster.key, |memory| memory.position.as_ref().map(|_| Self::Edited))
            .unwrap_or(Self::Starting)
    }
}

pub fn new(
    context: &Context,
    policy: &Policy,
    progress: Option<&RolloutStatus>,
    certainty: Certainty,
    now: Timestamp,
) -> AgentPolicyStatus {
    let old = &policy.status;
    // While Clusters count as waiting only because they have not been reconciled, the counts would flicker.
    let is_news = |new: &RolloutStatus| {
        let has_begun = new.started_at.is_some() && old.rollout.as_ref().is_none_or(|old| old.started_at.is_none());
        let has_failed = new.has_failed() && old.rollout.as_ref().is_none_or(|old| !old.has_failed());
        certainty == Certainty::All || has_begun || has_failed
    };
    let rollout = progress.and_then(|new| if is_news(new) { Some(new.clone()) } else { old.rollout.clone() });
    let condition = |of_type: &str, status: &str, reason: &str, message: &str| {
        let unchanged = old.condition(of_type).filter(|old| old.status == status);
        Condition {
            type_: of_type.to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: Some(policy.generation),
            last_transition_time: unchanged.map_or(Time(now), |old| old.last_transition_time.clone()),
        }
    };
    let controller = context.last_good_fleet_or_defaults().installation().controller_version();
    let validity = policy.rules.as_ref().map_err(Clone::clone).and_then(|_| policy.check_pin(controller));
    let accepted = match &validity {
        Ok(()) => condition(ACCEPTED, "True", "Valid", "The policy is in effect."),
        Err(problem) => condition(ACCEPTED, "False", problem.cause.name(), &problem.message),
    };
    let was_assessing = old.condition(ROLLOUT_COMPLETE).is_some_and(|old| old.status == "Unknown");
    let is_edited = certainty == Certainty::Edited || was_assessing || old.observed_generation != policy.generation;
    let complete = match (&validity, &rollout) {
        (Err(problem), _) if progress.is_some() || old.condition(ROLLOUT_COMPLETE).is_some() => {
            Some(condition(ROLLOUT_COMPLETE, "False", problem.cause.name(), &problem.message))
        }
        (_, Some(status)) if certainty == Certainty::All || !is_edited => {
            let (is_complete, reason) = rollout::completion(status);
            let message = format!("{}. {}", status.counts, status.next_step);
            Some(condition(ROLLOUT_COMPLETE, if is_complete { "True" } else { "False" }, reason, &message))
        }
        _ => progress.map(|_| condition(ROLLOUT_COMPLETE, "Unknown", "Assessing", "The Clusters are being looked at.")),
    };
    let windows = policy.rules.as_ref().ok().and_then(|rules| rules.windows.as_deref());
    AgentPolicyStatus {
        observed_generation: policy.generation,
        conditions: [accepted].into_iter().chain(complete).collect(),
        rollout,
        next_window: windows.and_then(|windows| window::next_start(windows, now)).map(Time),
    }
}

pub async fn write(context: &Context, policy: &Policy, new: AgentPolicyStatus) -> Result<(), RequestError> {
    let revision = context.caches.policies.revision_if(&policy.key, |it| it.uid == policy.uid);
    let Some(revision) = revision.filter(|_| new != policy.status) else { return Ok(()) };
    let reference = Kind::AgentPolicy.id(&policy.key).with_uid(&policy.uid);
    context.send(&Write::patch_status(reference.id.clone(), &new).at(revision)).await?;

    let (old, Some(new)) = (policy.status.rollout.clone().unwrap_or_default(), new.rollout) else { return Ok(()) };
    let (severity, reason, news) = match &*new.phase {
        _ if new.has_failed() && !old.has_failed() => {
            (Severity::Warning, "RolloutHalted", format!("The change has failed on {}", new.failed_clusters.join(", ")))
        }
        phase::ROLLED_BACK if old.phase != new.phase => {
            (Severity::Warning, "RolloutRolledBack", "The changed agents are back".to_owned())
        }
        phase::COMPLETE if old.started_at.is_some() && new.started_at.is_none() => {
            (Severity::Normal, ROLLOUT_COMPLETE, new.counts.to_string())
        }
        _ => return Ok(()),
    };
    context.announce(reference, severity, reason, &format!("{news}. {}", new.next_step)).await;
    Ok(())
}
