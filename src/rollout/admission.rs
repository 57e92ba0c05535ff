//! Who goes next, and who goes back.

use std::collections::HashSet;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    member::{Count, Member, Rollout},
    position::Standing,
    progress::{self, Tally},
    trial::Trials,
};
use crate::api::fleet_agent::{LastTurn, Phase, Turn};

/// Whether it wants a turn, and could use one now.
fn is_candidate(member: &Member) -> bool {
    let is_free = member.turn.is_none() || (member.is_stale() && !member.holds_a_place());
    member.position.standing == Standing::Waiting && is_free && member.is_window_open()
}

fn begin(member: &mut Member, trials: &mut Trials, now: Timestamp) {
    member.turn = Some(member.new_turn(Phase::Admitted, now));
    trials.enter(member);
}

/// For changes that no policy paces, only a new management endpoint takes turns. Agents that check in go first.
pub fn admit_unpaced(members: &mut [&mut Member], trials: &mut Trials, now: Timestamp) {
    for is_offline in [false, true] {
        let is_next = |it: &Member| is_candidate(it) && !it.position.is_paced && it.is_offline() == is_offline;
        for member in members.iter_mut().filter(|it| is_next(it) && it.position.moves.contains(&true)) {
            if is_offline && trials.is_passed_for(member) {
                member.is_released = true;
            } else if trials.has_room_for(member) {
                begin(member, trials, now);
            }
        }
    }
}

pub fn admit(rollout: &Rollout, members: &mut [&mut Member], trials: &mut Trials, now: Timestamp) {
    let (pace, mut tally) = (rollout.pace, Tally::of(rollout, members));
    let is_known_to_fail = |it: &&&mut Member| it.has_failed() && it.position.change.is_some();
    let has_failed = members.iter().filter(is_known_to_fail).count() > pace.failure_budget.try_into().unwrap_or(0);
    if tally.is_rolled_back || (has_failed && pace.rolls_back) {
        // Until such a Cluster has been looked at, its turn may be one for an earlier change.
        if !members.iter().any(|it| it.turn.is_some() && it.position.standing == Standing::Unknown) {
            roll_back(rollout, members, tally.places, now);
        }
        return;
    }
    admit_unpaced(members, trials, now);
    if tally.all.failed > pace.failure_budget {
        return;
    }
    // Those that the last change has brought down get the next first, whatever their stage.
    for member in members.iter_mut().filter(|it| is_candidate(it) && it.is_stale() && it.position.is_down) {
        if tally.places + tally.all.failed < pace.max_concurrent + pace.failure_budget && trials.has_room_for(member) {
            begin(member, trials, now);
            tally.places += 1;
        }
    }
    if pace.is_paused {
        return;
    }
    let open_stage = tally.stages.iter().position(|stage| !stage.finished).unwrap_or(pace.stages.len());
    let is_pending = |it: &&&mut Member| matches!(it.count(), Count::Waiting | Count::Changing);
    let front = members.iter().filter(is_pending).map(|it| (it.stage, it.rank)).min();
    let has_waiting_ahead = |stage| members.iter().any(|it| it.stage <= stage && it.count() == Count::Waiting);
    let (is_clear, is_through) = (!has_waiting_ahead(open_stage), front.is_none_or(|(stage, _)| stage > open_stage));
    let is_anyone_heard = members.iter().any(|it| it.position.change.is_some() && !it.position.is_silent);
    let has_proved = |it: &&&mut Member| {
        it.count() == Count::Updated && it.last_turn.as_ref().is_some_and(|last| last.proven && it.wants(&last.target))
    };
    let proven_groups: HashSet<_> = members.iter().filter(has_proved).map(|it| it.position.group).collect();

    for member in members.iter_mut().filter(|it| is_candidate(it) && it.position.is_paced && it.stage <= open_stage) {
        let position = &member.position;
        let is_tried = !position.changes_pod || proven_groups.contains(&position.group);
        let is_next = match member.is_offline() {
            false => front.is_none_or(|front| (member.stage, member.rank) <= front),
            true if is_tried && trials.is_passed_for(member) => {
                if is_through && tally.all.failed == 0 {
                    release(member, now);
                }
                false
            }
            // Nobody else can try its change, which may be its cure.
            true => (is_through && (position.is_down || is_tried)) || (is_clear && !is_anyone_heard),
        };
        if is_next && tally.places < pace.max_concurrent && trials.has_room_for(member) {
            begin(member, trials, now);
            tally.places += 1;
        }
    }
}

fn release(member: &mut Member, now: Timestamp) {
    member.is_released = true;
    if member.last_turn.as_ref().is_none_or(|last| !member.wants(&last.target)) {
        member.last_turn = Some(LastTurn { time: Time(now), target: member.target(), proven: false });
    }
}

/// Agents that are not well go back at once. For those that work it is a restart like any other.
fn roll_back(rollout: &Rollout, members: &mut [&mut Member], mut places: i32, now: Timestamp) {
    for member in members.iter_mut().filter(|it| it.position.change.is_some() && progress::is_to_return(it, rollout)) {
        let (position, has_place) = (&member.position, member.holds_a_place());
        let is_at_risk = member.has_failed() || member.phase() == Some(Phase::Admitted) || !position.is_well;
        let can_restart = position.standing == Standing::Proven && !position.is_held && !position.is_silent;
        let has_room = member.is_window_open() && (has_place || places < rollout.pace.max_concurrent);
        if (is_at_risk && (member.turn.is_some() || position.standing != Standing::Proven)) || (can_restart && has_room)
        {
            let (cause, policy) = (member.has_failed().then(|| member.cause()), Some(rollout.revision.clone()));
            member.turn = Some(Turn { cause, policy, fix: false, ..member.new_turn(Phase::RollingBack, now) });
            member.last_turn = None;
            places += i32::from(!has_place);
        }
    }
}
