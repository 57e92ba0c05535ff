//! How a turn moves on, from what its agent does and from the time.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    member::{Member, Rollout},
    position::Standing,
};
use crate::{
    absences::Absences,
    api::fleet_agent::{LastTurn, Phase, Turn},
    policy::Pace,
    time,
};

/// After a fix, Kubernetes takes a moment to remove the pod that was in trouble.
const SETTLING: Duration = Duration::from_secs(15);

/// When the turn moves on by itself.
pub fn deadline(member: &Member, rollout: Option<&Rollout>, absences: &Absences) -> Option<Timestamp> {
    let (turn, position) = (member.turn.as_ref()?, &member.position);
    let Pace { timeout, soak, .. } = *rollout.map_or(&Pace::default(), |rollout| rollout.pace);
    let since = position.not_before.unwrap_or(turn.since.0).max(turn.since.0);
    // An outage may have swallowed the check-in that follows a start.
    let waits_for_the_next = position.is_self_registered || absences.has_outage_since(since);
    let span = timeout.saturating_add(if waits_for_the_next { position.owed_check_in } else { Duration::ZERO });
    match (turn.phase, position.standing) {
        (Phase::Failed | Phase::RolledBack, _) => None,
        (Phase::Changing, Standing::Failing) => Some(time::after(turn.since.0, SETTLING.min(timeout))),
        (Phase::Soaking, Standing::Proven) if position.has_soaked => Some(time::after(turn.since.0, soak)),
        (Phase::Soaking, _) => Some(absences.after(time::after(turn.since.0, soak).max(since), span)),
        (Phase::Admitted | Phase::Changing | Phase::RollingBack, _) => Some(absences.after(since, span)),
    }
}

/// A correction for all that have failed asks for another try, as an edit of the policy does. It may have come from
/// another policy, and concern none of the others that were rolled back.
pub fn end_corrected_rollbacks(members: &mut [Member]) {
    let rollouts_with = |holds: fn(&Member) -> bool| -> HashSet<usize> {
        members.iter().filter(|it| holds(it)).filter_map(|it| it.rollout).collect()
    };
    let is_corrected = |member: &Member| {
        member.turn.as_ref().is_some_and(|it| it.policy.is_some() && it.cause.is_some() && !member.wants(&it.target))
    };
    let ended = &rollouts_with(is_corrected) - &rollouts_with(Member::has_failed);
    let of_ended = members.iter_mut().filter(|it| it.rollout.is_some_and(|index| ended.contains(&index)));
    of_ended.filter_map(|it| it.turn.as_mut()).for_each(|turn| turn.policy = None);
}

pub fn advance(member: &mut Member, rollout: Option<&Rollout>, absences: &Absences, now: Timestamp) {
    let is_due = deadline(member, rollout, absences).is_some_and(|deadline| deadline <= now);
    let Some(turn) = member.turn.clone() else { return };
    member.turn = match member.position.standing {
        Standing::Exempt if !member.has_failed() => None,
        _ if !member.wants(&turn.target) => of_an_earlier_change(turn, member, is_due, now),
        _ if turn.phase.is_rollback() => of_a_rollback(turn, member, rollout, is_due, now),
        _ => of_the_change(turn, member, rollout, is_due, now),
    };
}

fn failed(turn: Turn, member: &Member, now: Timestamp) -> Option<Turn> {
    let cause = match (member.position.standing, &member.position.why) {
        (Standing::Failing, why) => why.to_string(),
        (_, why) => format!("Timeout: {why}"),
    };
    Some(Turn { phase: Phase::Failed, since: Time(now), cause: Some(cause), ..turn })
}

fn of_the_change(
    turn: Turn,
    member: &mut Member,
    rollout: Option<&Rollout>,
    is_due: bool,
    now: Timestamp,
) -> Option<Turn> {
    let (position, soaks) = (&member.position, rollout.is_some_and(|rollout| !rollout.pace.soak.is_zero()));
    let enter = |phase| Some(Turn { phase, since: Time(now), cause: None, ..turn.clone() });
    let proven = match (turn.phase, position.standing) {
        (Phase::Admitted, Standing::Aside) => return None,
        (Phase::Admitted, Standing::Waiting) if !member.is_window_open() || turn.is_void_in(member.stage) => {
            return None;
        }
        (_, Standing::Waiting) if turn.is_unused_fix() && position.is_well => return None,
        (Phase::Admitted, Standing::Changing | Standing::Proven | Standing::Failing) => return enter(Phase::Changing),
        (Phase::Changing | Phase::Failed, Standing::Proven) if soaks => return enter(Phase::Soaking),
        (Phase::Soaking, Standing::Proven) if !(is_due && position.has_soaked) => return Some(turn),
        (Phase::Soaking, Standing::Changing | Standing::Aside | Standing::Stuck) => return enter(Phase::Changing),
        (_, Standing::Proven) => true,
        (Phase::Changing, Standing::Failing) if turn.fix && !is_due => return Some(turn),
        (Phase::Changing | Phase::Soaking, Standing::Failing) => return failed(turn, member, now),
        _ if !is_due => return Some(turn),
        // It was down before, and cannot have applied its Bundle. That says nothing against this change.
        _ if turn.fix && position.is_self_registered && position.is_silent => false,
        _ => return failed(turn, member, now),
    };
    member.last_turn = Some(LastTurn { time: Time(now), target: member.target(), proven });
    None
}

fn of_a_rollback(turn: Turn, member: &Member, rollout: Option<&Rollout>, is_due: bool, now: Timestamp) -> Option<Turn> {
    // An invalid policy paces nobody, and must not end its rollback by that.
    let is_known = rollout.is_some() || member.position.change.is_some();
    let is_edited = is_known && rollout.map(|it| &it.revision) != turn.policy.as_ref();
    let is_back = turn.phase == Phase::RolledBack || is_due || member.position.standing == Standing::Returned;
    match (is_back, is_edited) {
        (true, true) => None,
        // It finishes its way back, but no longer counts against the next try.
        (false, true) => Some(Turn { cause: None, ..turn }),
        (true, false) if turn.phase == Phase::RollingBack => {
            Some(Turn { phase: Phase::RolledBack, since: Time(now), ..turn })
        }
        (_, false) => Some(turn),
    }
}

/// The turn keeps its place until we know how the agent does with what it has.
fn of_an_earlier_change(turn: Turn, member: &Member, is_due: bool, now: Timestamp) -> Option<Turn> {
    let position = &member.position;
    match position.standing {
        Standing::Proven if turn.phase.is_rollback() => None,
        // Nothing has held the new change, such as one that takes the last back.
        Standing::Changing | Standing::Proven | Standing::Failing => Some(member.new_turn(Phase::Changing, now)),
        _ if position.is_well && !position.has_failed_to_move => None,
        _ if turn.phase == Phase::Failed => Some(turn),
        _ if is_due || position.is_down || position.has_failed_to_move => failed(turn, member, now),
        _ => Some(turn).filter(|turn| turn.phase != Phase::RolledBack),
    }
}
