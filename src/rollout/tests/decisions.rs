//! Single rules, each on a small fleet.

use std::time::Duration;

use super::world::{at, pace};
use crate::{
    absences::Absences,
    api::{
        Key,
        agent_policy::{RolloutStatus, phase},
        fleet_agent::Phase,
    },
    digest::Digest,
    policy::Pace,
    rollout::{Member, Position, Rollout, Standing, completion, decide},
};

fn waiting(count: usize) -> Vec<Member> {
    let position = Position {
        standing: Standing::Waiting,
        change: Some([Digest::of("change"); 2]),
        endpoint: ["url", "ca", "mode"].map(Digest::of),
        is_paced: true,
        changes_pod: true,
        has_soaked: true,
        ..Position::default()
    };
    let key = |number: usize| Key::global(&number.to_string());
    (0..count)
        .map(|it| Member { key: key(it), rollout: Some(0), position: position.clone(), ..Member::default() })
        .collect()
}

fn moving(count: usize) -> Vec<Member> {
    let mut fleet = waiting(count);
    fleet
        .iter_mut()
        .for_each(|it| (it.rollout, it.position.is_paced, it.position.moves) = (None, false, [false, true, false]));
    fleet
}

/// Decides at a second, and returns who was admitted.
fn step(pace: &Pace, members: &mut [Member], second: i64) -> (Vec<usize>, RolloutStatus) {
    let had_turn: Vec<bool> = members.iter().map(|member| member.turn.is_some()).collect();
    members.iter_mut().for_each(|member| member.is_released = false);
    let rollout = Rollout { pace, revision: String::new(), started_at: Some(at(0)) };
    let status = decide(&[rollout], members, &Absences::default(), at(second)).progress.remove(0);
    ((0..members.len()).filter(|it| members[*it].phase() == Some(Phase::Admitted) && !had_turn[*it]).collect(), status)
}

fn prove(member: &mut Member) {
    let position = &mut member.position;
    (position.standing, position.is_well, position.has_the_change) = (Standing::Proven, true, true);
}

#[test]
fn a_later_rank_waits_for_the_soak_of_an_earlier_one_and_for_those_not_yet_looked_at() {
    let (pace, mut fleet) = (Pace { soak: Duration::from_secs(10), ..pace(5, 0, 0) }, waiting(2));
    (fleet[0].rank, fleet[1].position.standing) = (1, Standing::Unknown);
    assert_eq!(step(&pace, &mut fleet, 0).0, [0; 0]);
    fleet[1].position.standing = Standing::Waiting;
    assert_eq!(step(&pace, &mut fleet, 1).0, [1]);
    prove(&mut fleet[1]);
    assert!([2, 3, 12].iter().all(|second| step(&pace, &mut fleet, *second).0.is_empty()));
    assert_eq!(step(&pace, &mut fleet, 13).0, [0]);
}

#[test]
fn a_soak_ends_only_with_a_look_that_follows_it() {
    let (pace, mut fleet) = (Pace { soak: Duration::from_secs(10), ..pace(1, 0, 0) }, waiting(2));
    step(&pace, &mut fleet, 0);
    prove(&mut fleet[0]);
    fleet[0].position.has_soaked = false;
    assert!([1, 2, 50].iter().all(|second| step(&pace, &mut fleet, *second).0.is_empty()));
    fleet[0].position.has_soaked = true;
    assert_eq!(step(&pace, &mut fleet, 51).0, [1]);
}

#[test]
fn an_offline_cluster_uses_no_place_and_follows_only_a_success_of_its_own_group() {
    let (pace, mut fleet) = (pace(1, 0, 0), waiting(3));
    (fleet[0].position.is_silent, fleet[2].position.is_silent, fleet[2].position.group) =
        (true, true, Digest::of("gpu"));
    assert_eq!(step(&pace, &mut fleet, 0).0, [1]);
    fleet[1].position.standing = Standing::Changing;
    step(&pace, &mut fleet, 1);
    assert_eq!((step(&pace, &mut fleet, 121).1.phase.as_str(), fleet[0].is_released), (phase::HALTED, false));
    prove(&mut fleet[1]);
    let (admitted, status) = step(&pace, &mut fleet, 122);
    assert_eq!((admitted.len(), fleet[0].is_released, fleet[2].is_released), (0, true, false));
    assert_eq!(completion(&status), (true, "SomeLeftOut"));
}

#[test]
fn a_fleet_that_is_all_offline_takes_ordinary_turns() {
    let mut fleet = waiting(5);
    fleet.iter_mut().for_each(|member| member.position.is_silent = true);
    assert_eq!(step(&pace(2, 0, 0), &mut fleet, 0).0, [0, 1]);
    assert!(fleet.iter().all(|member| !member.is_released));
}

#[test]
fn a_rollout_that_has_reached_nobody_is_not_complete() {
    let mut fleet = waiting(2);
    fleet.iter_mut().for_each(|member| member.position.standing = Standing::Aside);
    assert_eq!(completion(&step(&pace(2, 0, 0), &mut fleet, 0).1), (false, "NoneUpdated"));
}

#[test]
fn the_budget_allows_for_a_failure_in_a_stage_but_not_for_a_stage_of_failures() {
    let (pace, mut fleet) = (pace(5, 2, 1), waiting(3));
    fleet[2].stage = 1;
    step(&pace, &mut fleet, 0);
    fleet[..2].iter_mut().for_each(|member| member.position.standing = Standing::Failing);
    assert!((1..4).all(|second| step(&pace, &mut fleet, second).0.is_empty()));
    prove(&mut fleet[0]);
    assert_eq!(step(&pace, &mut fleet, 4).0, [2]);
}

#[test]
fn every_turn_ends_whatever_its_cluster_does() {
    for standing in [Standing::Unknown, Standing::Waiting, Standing::Delayed, Standing::Stuck, Standing::Changing] {
        let (pace, mut fleet) = (pace(1, 1, 0), waiting(2));
        step(&pace, &mut fleet, 0);
        fleet[0].position.standing = standing;
        assert!([1, 119].iter().all(|second| step(&pace, &mut fleet, *second).0.is_empty()), "{standing:?}");
        assert_eq!(step(&pace, &mut fleet, 121).0, [1], "{standing:?}");
    }
}

#[test]
fn a_wrong_ca_stops_after_the_first_movers_also_if_the_rest_are_silent_or_have_urls_of_their_own() {
    let (pace, mut fleet) = (pace(1, 0, 0), moving(9));
    fleet.iter_mut().for_each(|member| member.position.endpoint[0] = Digest::of(member.key.name()));
    assert_eq!(step(&pace, &mut fleet, 0).0, [0, 1, 2]);
    fleet[..3].iter_mut().for_each(|member| member.position.standing = Standing::Failing);
    fleet[5..].iter_mut().for_each(|member| member.position.is_silent = true);
    assert!((1..4).all(|second| step(&pace, &mut fleet, second).0.is_empty()));
    prove(&mut fleet[0]);
    fleet[0].position.has_arrived = true;
    assert_eq!(step(&pace, &mut fleet, 4).0, [3, 4]);
    assert!(fleet.iter().all(|member| !member.is_released));
}

#[test]
fn an_agent_that_was_down_before_takes_no_turn_while_others_can_try_the_change() {
    let (pace, mut fleet) = (pace(5, 0, 0), waiting(2));
    fleet[0].position.is_down = true;
    assert_eq!(step(&pace, &mut fleet, 0).0, [1]);
    fleet[1].position.standing = Standing::Changing;
    assert_eq!(step(&pace, &mut fleet, 1).0, [0; 0]);
    prove(&mut fleet[1]);
    assert_eq!((step(&pace, &mut fleet, 2).0.len(), fleet[0].is_released), (0, true));
}

#[test]
fn the_failure_of_a_cluster_that_has_become_invalid_counts_until_the_next_edit_and_rolls_nobody_back() {
    let (mut pace, mut fleet) = (pace(1, 0, 0), waiting(2));
    step(&pace, &mut fleet, 0);
    fleet[0].position.standing = Standing::Failing;
    (1..3).for_each(|second| drop(step(&pace, &mut fleet, second)));
    pace.rolls_back = true;
    for (standing, phase) in [(Standing::Unknown, phase::PROGRESSING), (Standing::Aside, phase::HALTED)] {
        fleet[0].position = Position { standing, ..Position::default() };
        let (admitted, status) = step(&pace, &mut fleet, 3);
        assert_eq!((admitted.len(), &*status.phase), (0, phase));
    }
    fleet[0].position.not_before = Some(at(4));
    assert_eq!(step(&pace, &mut fleet, 4).0, [1]);
}

#[test]
fn a_failure_finishes_no_stage_until_its_cluster_has_been_looked_at() {
    let (pace, mut fleet) = (pace(5, 1, 1), waiting(3));
    fleet[2].stage = 1;
    step(&pace, &mut fleet, 0);
    fleet[0].position.standing = Standing::Failing;
    (1..3).for_each(|second| drop(step(&pace, &mut fleet, second)));
    let failing = std::mem::take(&mut fleet[0].position);
    prove(&mut fleet[1]);
    assert!((3..6).all(|second| step(&pace, &mut fleet, second).0.is_empty()));
    fleet[0].position = failing;
    assert_eq!(step(&pace, &mut fleet, 6).0, [2]);
}

#[test]
fn a_cluster_that_leaves_its_stage_before_its_change_loses_its_turn() {
    let (pace, mut fleet) = (pace(5, 0, 1), waiting(2));
    assert_eq!(step(&pace, &mut fleet, 0).0, [0, 1]);
    fleet[1].stage = 1;
    step(&pace, &mut fleet, 1);
    assert_eq!([fleet[0].phase(), fleet[1].phase()], [Some(Phase::Admitted), None]);
}

#[test]
fn a_canary_without_an_agent_of_ours_opens_no_stage_by_itself() {
    let (pace, mut fleet) = (pace(5, 0, 1), waiting(3));
    fleet[0].position = Position { standing: Standing::Exempt, ..Position::default() };
    fleet[1..].iter_mut().for_each(|member| member.stage = 1);
    let (admitted, status) = step(&pace, &mut fleet, 0);
    assert_eq!((admitted.len(), status.stages[0].unfinished_clusters.len()), (0, 1));
    fleet[1].stage = 0;
    prove(&mut fleet[1]);
    assert_eq!(step(&pace, &mut fleet, 1).0, [2]);
}

#[test]
fn a_rollback_outlasts_the_deletion_of_the_cluster_that_failed() {
    let (pace, mut fleet) = (Pace { rolls_back: true, ..pace(2, 0, 0) }, waiting(3));
    step(&pace, &mut fleet, 0);
    fleet[0].position.standing = Standing::Failing;
    (1..3).for_each(|second| drop(step(&pace, &mut fleet, second)));
    fleet[1].position.standing = Standing::Returned;
    let (admitted, status) = step(&pace, &mut fleet[1..], 3);
    assert_eq!((admitted.len(), &*status.phase), (0, phase::ROLLED_BACK));
}

#[test]
fn an_agent_with_one_stuck_replica_keeps_to_its_window() {
    let (pace, mut fleet) = (pace(2, 0, 0), waiting(2));
    fleet.iter_mut().for_each(|it| (it.position.is_down, it.closed_until) = (true, Some(at(100))));
    fleet[0].position.is_degraded = true;
    assert_eq!(step(&pace, &mut fleet, 0).0, [1]);
}
