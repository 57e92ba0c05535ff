//! Gives out turns for changes that concern many clusters, and keeps the status of AgentPolicies.

mod status;

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::core::SelectorExt as _;
use serde_json::json;

use super::{
    context::Context,
    error::{RETRY, Requeue},
    memory::Unwritten,
};
use crate::{
    api::{Cluster, Key, Kind, ObjectExt, Write, fleet_agent::Phase},
    digest::Digest,
    kubernetes::RequestError,
    policy::{Policy, window::Opening},
    rollout::{self, Member, Rollout, Standing, Why},
    time,
};

/// Of a turn that could not be stored.
const FIRST_RETRY: Duration = Duration::from_secs(3);

pub async fn reconcile(context: Arc<Context>) -> Requeue {
    let (caches, now) = (&context.caches, Timestamp::now());
    // Turns store whole seconds.
    let (absences, now) = (context.absences(now), time::whole_seconds(now));
    let policies = caches.policies.values();
    let (pacers, rollouts): (Vec<&Key>, Vec<Rollout>) =
        policies.iter().filter_map(|policy| Some((&policy.key, rollout_of(policy)?))).unzip();
    let clusters: Vec<_> = caches.clusters.values().into_iter().filter(|cluster| !cluster.is_deleting()).collect();
    let mut openings = HashMap::new();
    let mut members: Vec<Member> =
        clusters.iter().map(|it| member(&context, it, &pacers, &mut openings, now)).collect();
    let decision = rollout::decide(&rollouts, &mut members, &absences, now);

    // Until its admission is stored, a member has no turn, whatever the decision has counted.
    if !store_turns(&context, &clusters, &members, now).await? {
        return Ok(Some(Duration::ZERO));
    }
    let released = members.iter().filter(|member| member.is_released);
    context.release(released.filter_map(|member| Some((member.key.clone(), member.position.change?[0]))).collect());

    let mut next: Vec<Timestamp> = context.memories.unwritten.lock().values().map(|it| it.retry_at).collect();
    let mut gauges = Vec::new();
    for policy in &policies {
        let index = pacers.iter().position(|key| **key == policy.key);
        let unknown = clusters.iter().zip(&members).filter(|(_, member)| {
            index.is_some() && member.rollout == index && member.position.standing == Standing::Unknown
        });
        let certainty = unknown.map(|(cluster, _)| status::Certainty::of_unknown(&context, cluster)).max();
        let progress = index.map(|index| &decision.progress[index]);
        let new = status::new(&context, policy, progress, certainty.unwrap_or_default(), now);
        next.extend(new.next_window.as_ref().map(|time| time.0));
        gauges.extend(new.rollout.clone().map(|progress| (policy.key.clone(), progress)));
        // One workspace's refusal must not silence the others.
        if let Err(error) = status::write(&context, policy, new).await {
            match error.is_stale_view() {
                true => tracing::debug!("{error}"),
                false => tracing::warn!("{error}"),
            }
            next.push(time::after(now, if error.code().is_some() { RETRY } else { Duration::from_secs(2) }));
        }
    }
    context.telemetry.metrics.census.record_rollouts(gauges);
    // `now` is cut to whole seconds, so a deadline that has passed may not have for the next round.
    let next = next.into_iter().chain(decision.next).min();
    Ok(next.map(|next| time::until(next, Timestamp::now()).unwrap_or(Duration::from_millis(100))))
}

fn rollout_of(policy: &Policy) -> Option<Rollout<'_>> {
    Some(Rollout {
        pace: policy.pace()?,
        revision: Digest::of_fields(&(&policy.uid, policy.generation)).to_string(),
        started_at: policy.status.rollout.as_ref().and_then(|status| Some(status.started_at.as_ref()?.0)),
    })
}

/// `openings` remembers how each policy's windows stand.
fn member(
    context: &Context,
    cluster: &Cluster,
    pacers: &[&Key],
    openings: &mut HashMap<Key, Opening>,
    now: Timestamp,
) -> Member {
    let (report, policies) = (context.caches.report_of(cluster), context.policies(cluster));
    let (pacer, labels) = (policies.pacer(), cluster.labels());
    let pace = pacer.and_then(Policy::pace);
    let is_first = pace.and_then(|pace| pace.first.as_ref()).is_some_and(|first| first.matches(labels));
    let opening = policies
        .each(|rules| rules.windows.as_ref())
        .next()
        .map(|(policy, windows)| *openings.entry(policy.key.clone()).or_insert_with(|| Opening::of(windows, now)));
    let mut member = Member {
        key: cluster.key.clone(),
        rollout: pacer.and_then(|pacer| pacers.iter().position(|key| **key == pacer.key)),
        stage: pace.map_or(0, |pace| pace.stage_of(labels)),
        // We can repair an imported cluster, so those go before all that registered themselves.
        rank: 2 * u8::from(!cluster.is_imported()) + u8::from(!is_first),
        position: context.memories.position(cluster),
        closed_until: opening.and_then(Opening::closed_until),
        turn: report.as_ref().and_then(|report| report.turn.as_deref().cloned()),
        last_turn: report.as_ref().and_then(|report| report.last_turn.as_deref().cloned()),
        is_released: false,
    };
    let unwritten = context.memories.unwritten.lock().get(&cluster.key).cloned();
    if let Some(Unwritten { turns: Some(turns), .. }) = &unwritten {
        (member.turn, member.last_turn) = turns.clone();
    }
    let can_store_a_turn = report.is_some() && unwritten.is_none_or(|unwritten| unwritten.retry_at <= now);
    if member.position.standing == Standing::Waiting && !can_store_a_turn {
        (member.position.standing, member.position.why) = (Standing::Aside, Why::new("FleetAgentRefused", ""));
    }
    member
}

/// Returns `false` if the turns must be decided anew: an admission could not be stored, or a FleetAgent has changed.
async fn store_turns(
    context: &Context,
    clusters: &[Arc<Cluster>],
    members: &[Member],
    now: Timestamp,
) -> Result<bool, RequestError> {
    let is_admission = |member: &Member| member.phase() == Some(Phase::Admitted);
    // After a crash, the stored turns must not show more room than there is.
    let mut order: Vec<_> = clusters.iter().zip(members).collect();
    order.sort_by_key(|(_, member)| (is_admission(member), member.turn.is_none(), !member.has_failed()));
    let (before, mut is_as_decided) = (context.memories.unwritten.lock().clone(), true);
    let mut unwritten = HashMap::new();
    for (cluster, member @ Member { key, turn, last_turn, .. }) in order {
        let Some(stored) = context.caches.report_of(cluster) else { continue };
        let pause = before.get(key).map(|it| it.retry_at).filter(|at| *at > now);
        if (stored.turn.as_deref(), stored.last_turn.as_deref()) == (turn.as_ref(), last_turn.as_ref()) {
            unwritten.extend(pause.map(|retry_at| (key.clone(), Unwritten { retry_at, turns: None })));
            continue;
        }
        if pause.is_none() {
            let revision = || context.caches.reports.revision_if(key, |it| *it.cluster_uid == *cluster.uid());
            let Some(seen) = revision() else { continue };
            let write = Write::patch_status(Kind::FleetAgent.id(key), json!({"turn": turn, "lastTurn": last_turn}));
            let write = write.at(seen);
            let Err(error) = context.send(&write).await else { continue };
            // The write may have landed. If we cannot even tell, no place may be given out.
            context.get_json::<serde_json::Value>(&write.id).await?;
            if error.is_not_leading() {
                return Err(error);
            }
            if error.is_conflict() && revision() != Some(seen) {
                return Ok(false);
            }
            tracing::warn!("{error}. The rollout goes on without that Cluster.");
            is_as_decided &= !is_admission(member);
        }
        let turns = (!is_admission(member)).then(|| (turn.clone(), last_turn.clone()));
        let pause = pause.unwrap_or(time::after(now, if before.contains_key(key) { RETRY } else { FIRST_RETRY }));
        unwritten.insert(key.clone(), Unwritten { retry_at: pause, turns });
    }
    *context.memories.unwritten.lock() = unwritten;
    Ok(is_as_decided)
}
