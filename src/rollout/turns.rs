//! How a turn moves on, from what its agent does and from the time.

use std::time::Duration;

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

pub fn advance(member: &mut Member, rollout: Option<&Rollout>, absences: &Absences, now: Timestamp) {
    let Some(turn) = member.turn.clone() else { return };
    let is_due = deadline(member, rollout, absences).is_some_and(|deadline| deadline <= now);
    let (standing, why) = (member.position.standing, &member.position.why);
    let enter = |phase| Some(Turn { phase, since: Time(now), cause: None, ..turn.clone() });
    let fail =
        |cause: String| Some(Turn { phase: Phase::Failed, since: Time(now), cause: Some(cause), ..turn.clone() });
    let late = || format!("Timeout: the time has run out at {why}");
    if standing == Standing::Exempt {
        member.turn = None;
    } else if member.is_stale() {
        let has_failed = turn.phase != Phase::Failed && (is_due || member.position.is_down);
        match standing {
            Standing::Proven if turn.phase.is_rollback() => member.turn = None,
            // Nothing has held the new change, such as one that takes the last back.
            Standing::Changing | Standing::Proven | Standing::Failing => member.begin_turn(Phase::Changing, now),
            _ if member.position.has_failed_to_move && turn.phase == Phase::Failed => {}
            _ if member.position.has_failed_to_move => member.turn = fail(why.to_string()),
            _ if member.position.is_well => member.turn = None,
            _ if has_failed => member.turn = fail(late()),
            _ if turn.phase == Phase::RolledBack => member.turn = None,
            _ => {}
        }
    } else if turn.phase.is_rollback() {
        let is_edited = member.position.change.is_some() && rollout.map(|it| &it.revision) != turn.policy.as_ref();
        member.turn = match turn.phase {
            Phase::RolledBack if is_edited => None,
            Phase::RollingBack if is_due || standing == Standing::Returned => {
                Some(Turn { phase: Phase::RolledBack, since: Time(now), ..turn })
            }
            _ => Some(turn),
        };
    } else {
        let soaks = rollout.is_some_and(|rollout| !rollout.pace.soak.is_zero());
        member.turn = match (turn.phase, standing) {
            (Phase::Admitted, Standing::Aside) => None,
            (Phase::Admitted, Standing::Waiting) if !member.is_window_open() => None,
            (Phase::Admitted, Standing::Changing | Standing::Proven | Standing::Failing) => enter(Phase::Changing),
            (Phase::Changing | Phase::Failed, Standing::Proven) if soaks => enter(Phase::Soaking),
            (Phase::Changing | Phase::Soaking | Phase::Failed, Standing::Proven) => {
                if turn.phase == Phase::Soaking && !(is_due && member.position.has_soaked) {
                    return;
                }
                member.last_turn = Some(LastTurn { time: Time(now), target: member.target(), proven: true });
                None
            }
            (Phase::Changing, Standing::Failing) if turn.fix && !is_due => Some(turn),
            (Phase::Changing | Phase::Soaking, Standing::Failing) => fail(why.to_string()),
            (Phase::Soaking, Standing::Changing | Standing::Aside | Standing::Stuck) => enter(Phase::Changing),
            _ if is_due => fail(late()),
            _ => Some(turn),
        };
    }
}
