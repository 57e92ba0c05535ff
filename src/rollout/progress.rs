//! How far a rollout has come: its counts, its stages, and the next step.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    member::{Count, Member, Rollout},
    position::Standing,
};
use crate::{
    api::{
        agent_policy::{Counts, LAST_STAGE, Mention, RollbackStatus, RolloutStatus, StageStatus, phase},
        fleet_agent::{Phase, Turn},
    },
    time,
};

/// In each list. `status` shows every Cluster.
const MOST_NAMED: usize = 10;

pub struct Tally {
    pub all: Counts,
    /// Every stage, with the one of all other Clusters.
    pub stages: Vec<StageStatus>,
    /// How many of `maxConcurrent` are in use.
    pub places: i32,
    pub is_rolled_back: bool,
}

fn add(counts: &mut Counts, count: Count) {
    *match count {
        Count::Updated => &mut counts.updated,
        Count::Changing => &mut counts.changing,
        Count::Waiting => &mut counts.waiting,
        Count::Failed => &mut counts.failed,
        Count::SetAside => &mut counts.set_aside,
    } += 1;
}

fn mention(member: &Member) -> Mention {
    let cause = match (member.count(), &member.turn) {
        (Count::Failed, _) => member.cause(),
        (Count::Changing | Count::Waiting, Some(turn)) => format!("{:?}", turn.phase),
        (Count::Waiting, None) if member.closed_until.is_some() => "Window".to_owned(),
        (Count::Waiting, None) => "Waiting".to_owned(),
        // A server's words may differ each time, and the FleetAgent has them.
        _ => member.position.why.0.to_owned(),
    };
    Mention { cluster: member.key.to_string(), cause }
}

fn named(members: &[&mut Member], is_meant: impl Fn(&Member) -> bool) -> Vec<Mention> {
    members.iter().filter(|it| is_meant(it)).take(MOST_NAMED).map(|it| mention(it)).collect()
}

impl Tally {
    pub fn of(rollout: &Rollout, members: &[&mut Member]) -> Self {
        let names = rollout.pace.stages.iter().map(|(name, _)| name.as_str()).chain([LAST_STAGE]);
        let mut stages: Vec<_> = names.map(|name| StageStatus { name: name.into(), ..Default::default() }).collect();
        let mut all = Counts::default();
        for member in members {
            add(&mut all, member.count());
            add(&mut stages[member.stage].counts, member.count());
        }
        for (index, stage) in stages.iter_mut().enumerate() {
            let (has_success, is_last) = (stage.counts.updated > 0, index == rollout.pace.stages.len());
            let keeps_it_unfinished = |member: &Member| match member.count() {
                _ if member.position.standing == Standing::Unknown => true,
                Count::Updated => false,
                Count::Changing | Count::Waiting => true,
                // The budget allows for a failure, but a stage of failures has shown nothing.
                Count::Failed => !is_last && (!has_success || all.failed > rollout.pace.failure_budget),
                Count::SetAside if has_success && member.position.standing == Standing::Exempt => false,
                Count::SetAside => !is_last,
            };
            stage.unfinished_clusters = named(members, |member| member.stage == index && keeps_it_unfinished(member));
            stage.finished = stage.unfinished_clusters.is_empty();
        }
        let is_of_this_try = |turn: &Turn| turn.policy.as_ref() == Some(&rollout.revision);
        Self {
            all,
            stages,
            places: members.iter().filter(|member| member.holds_a_place()).count().try_into().unwrap_or(i32::MAX),
            is_rolled_back: members.iter().any(|it| it.turn.as_ref().is_some_and(is_of_this_try) && !it.is_stale()),
        }
    }
}

/// Whether a rollback has yet to begin for it.
pub fn is_to_return(member: &Member, rollout: &Rollout) -> bool {
    let has_turn =
        member.phase().is_some_and(|phase| !phase.is_rollback()) && (!member.is_stale() || member.has_failed());
    has_turn || member.has_changed_in(rollout)
}

pub fn status(rollout: &Rollout, members: &[&mut Member]) -> RolloutStatus {
    let tally = Tally::of(rollout, members);
    let count = |holds: &dyn Fn(&Member) -> bool| members.iter().filter(|it| holds(it)).count() as i32;
    let is_back = |it: &Member| it.phase() == Some(Phase::RolledBack) && it.position.standing != Standing::Changing;
    let rollback = tally.is_rolled_back.then(|| RollbackStatus {
        returned: count(&is_back),
        remaining: count(&|it| {
            is_to_return(it, rollout) || (it.phase().is_some_and(Phase::is_rollback) && !is_back(it))
        }),
    });
    // The failure of a Cluster that has not been looked at may be an earlier change's.
    let is_halted =
        count(&|it| it.has_failed() && it.position.standing != Standing::Unknown) > rollout.pace.failure_budget;
    let is_idle = tally.all.changing + tally.all.waiting + count(&|it| it.position.standing == Standing::Unknown) == 0;
    let phase = match &rollback {
        Some(rollback) if rollback.remaining > 0 => phase::ROLLING_BACK,
        Some(_) => phase::ROLLED_BACK,
        None if is_halted => phase::HALTED,
        None if rollout.pace.is_paused => phase::PAUSED,
        None if is_idle => phase::COMPLETE,
        None => phase::PROGRESSING,
    };
    let first_turn =
        members.iter().filter(|it| it.holds_a_place()).filter_map(|it| Some(it.turn.as_ref()?.since.0)).min();
    let is_over = rollback.is_none() && !is_halted && is_idle && tally.all.updated > 0;
    let failures = named(members, |member| member.count() == Count::Failed);
    RolloutStatus {
        phase: phase.to_owned(),
        next_step: next_step(phase, &tally, members),
        started_at: rollout.started_at.or(first_turn).filter(|_| !is_over).map(Time),
        counts: tally.all,
        failed_clusters: failures.iter().map(|failure| failure.cluster.clone()).collect(),
        failures,
        set_aside_clusters: named(members, |member| member.count() == Count::SetAside),
        stages: if rollout.pace.stages.is_empty() { Vec::new() } else { tally.stages },
        rollback,
    }
}

fn next_step(phase: &str, tally: &Tally, members: &[&mut Member]) -> String {
    let open = tally.stages.iter().position(|stage| !stage.finished).unwrap_or_default();
    let (stage, waiting) =
        (&tally.stages[open], members.iter().filter(|it| it.stage == open && it.count() == Count::Waiting));
    let step = match (phase, waiting.filter_map(|member| member.closed_until).min()) {
        (phase::COMPLETE, _) if tally.all.failed > 0 => "Look at the Clusters that have failed within the budget.",
        (phase::COMPLETE, _) if tally.all.set_aside > 0 => "Those that are set aside follow when they can.",
        (phase::COMPLETE, _) => "Nothing is left to do.",
        (phase::PAUSED, _) => "Set spec.rollout.paused to false to go on.",
        (phase::HALTED, _) => "Correct or revert the change, or raise spec.rollout.failureBudget.",
        (phase::ROLLING_BACK, _) => "The changed agents go back. Those that work wait for their holds and windows.",
        (phase::ROLLED_BACK, _) => "Correct or revert the change, or edit the policy to try it again.",
        _ if tally.all.changing > 0 => "The agents that are changing must check in, and then soak.",
        (_, Some(opening)) => return format!("The next window opens at {}.", time::format(opening)),
        _ if stage.counts.waiting > 0 => {
            "The next Clusters wait for a look, or for others to try a new management URL."
        }
        _ => {
            let names: Vec<_> =
                stage.unfinished_clusters.iter().map(|it| format!("{} ({})", it.cluster, it.cause)).collect();
            let remedy = "Let them change, or take them out of the stage.";
            return format!("Stage {} waits for {}. {remedy}", stage.name, names.join(", "));
        }
    };
    step.to_owned()
}

/// The status and the reason of the RolloutComplete condition. A rollout that has reached nobody is not complete.
pub fn completion(status: &RolloutStatus) -> (bool, &str) {
    let Counts { updated, failed, set_aside, .. } = status.counts;
    match &*status.phase {
        phase::COMPLETE if failed + set_aside == 0 => (true, phase::COMPLETE),
        phase::COMPLETE if updated > 0 => (true, "SomeLeftOut"),
        phase::COMPLETE => (false, "NoneUpdated"),
        other => (false, other),
    }
}
