//! Whose turn it is, when a change concerns the whole fleet.
//!
//! A turn is recorded on the FleetAgent before the change begins, and stays until the agent has proved
//! itself. So a restart of the operator forgets neither a place in use nor a failure.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::position::{Position, Stage};
use crate::{
    api::{
        Key,
        agent_policy::{Pace, RolloutStatus},
        fleet_agent::{Phase, Turn},
    },
    digest::Digest,
};

/// How many agents try a new management endpoint before any has come back on it.
const FIRST_MOVERS: usize = 3;
const NAMED_FAILURES: usize = 10;
pub const HALTED: &str = "Halted";

pub struct Member {
    pub key: Key,
    /// An index into the paces.
    pub pace: Option<usize>,
    /// A lower rank goes first.
    pub rank: u8,
    pub position: Position,
    pub turn: Option<Turn>,
}

#[derive(Debug, Default)]
pub struct Decision {
    /// The turns to record or remove, in a safe order.
    pub turns: Vec<(Key, Option<Turn>)>,
    /// Offline clusters that may change without a turn, as everyone else is through.
    pub released: Vec<(Key, Digest)>,
    /// One for each pace.
    pub progress: Vec<RolloutStatus>,
    pub next: Option<Timestamp>,
}

/// When a turn moves on by itself.
fn deadline(turn: &Turn, member: &Member, pace: Option<&Pace>) -> Option<Timestamp> {
    let span = match turn.phase {
        Phase::Changing => pace?.timeout.saturating_add(member.position.grace),
        Phase::Soaking => pace.map_or(Duration::ZERO, |pace| pace.soak),
        Phase::Admitted | Phase::Failed => return None,
    };
    Some(crate::time::after(turn.since.0, span))
}

fn advance(turn: &Turn, member: &Member, pace: Option<&Pace>, now: Timestamp) -> Option<Turn> {
    let Position { stage, target, .. } = member.position;
    let target = target.to_string();
    let enter = |phase| Some(Turn { phase, since: Time(now), target: target.clone() });
    let is_due = deadline(turn, member, pace).is_some_and(|deadline| deadline <= now);
    match (turn.phase, stage) {
        (Phase::Admitted, Stage::Aside) => None,
        (Phase::Admitted, Stage::Changing | Stage::Proven | Stage::Failing) => enter(Phase::Changing),
        (Phase::Admitted, _) | (_, Stage::Unknown | Stage::Waiting { .. } | Stage::Delayed) => Some(turn.clone()),
        // Those that had the last change try the next one first.
        (_, Stage::Changing | Stage::Proven | Stage::Failing) if turn.target != target => enter(Phase::Changing),
        (Phase::Soaking, Stage::Proven) if is_due && member.position.has_soaked => None,
        (Phase::Changing | Phase::Failed, Stage::Proven) => {
            enter(Phase::Soaking).filter(|_| pace.is_some_and(|p| !p.soak.is_zero()))
        }
        (Phase::Changing | Phase::Soaking, Stage::Failing) => enter(Phase::Failed),
        (Phase::Changing, _) if is_due => enter(Phase::Failed),
        (Phase::Soaking, Stage::Changing | Stage::Aside) => enter(Phase::Changing),
        _ => Some(turn.clone()),
    }
}

#[derive(Default)]
struct Trial {
    arrived: usize,
    moving: usize,
    failed: usize,
}

impl Trial {
    /// Each success makes room for one more, and failures stop it while they outnumber the successes.
    fn has_room(&self) -> bool {
        self.moving + self.failed < FIRST_MOVERS.max(self.arrived) + usize::from(self.arrived > 0)
    }
}

/// `members` are in the order in which those of one rank take their turns.
pub fn decide(paces: &[Pace], members: &mut [Member], now: Timestamp) -> Decision {
    let mut decision = Decision { progress: vec![RolloutStatus::default(); paces.len()], ..Decision::default() };
    let mut trials: HashMap<Digest, Trial> = HashMap::new();
    // The lowest rank that is not through.
    let mut front = vec![u8::MAX; paces.len()];
    let mut has_success = vec![false; paces.len()];
    for member in members.iter_mut() {
        let pace = member.pace.map(|index| &paces[index]);
        let turn = member.turn.as_ref().and_then(|turn| advance(turn, member, pace, now));
        if turn != member.turn {
            decision.turns.push((member.key.clone(), turn.clone()));
            member.turn = turn;
        }
        let due = member.turn.as_ref().and_then(|turn| deadline(turn, member, pace));
        decision.next = decision.next.into_iter().chain(due.filter(|due| *due > now)).min();

        let (phase, position) = (member.turn.as_ref().map(|turn| turn.phase), member.position);
        let trial = trials.entry(position.endpoint).or_default();
        match phase {
            _ if position.has_arrived => trial.arrived += 1,
            Some(Phase::Failed) => trial.failed += 1,
            Some(_) => trial.moving += 1,
            None => {}
        }
        let Some(index) = member.pace else { continue };
        let progress = &mut decision.progress[index];
        let (count, is_pending) = match (phase, position.stage) {
            (Some(Phase::Failed), _) => (&mut progress.failed, false),
            (Some(_), _) => (&mut progress.changing, true),
            (None, Stage::Aside | Stage::Waiting { is_offline: true, .. }) => (&mut progress.set_aside, false),
            (None, Stage::Waiting { .. } | Stage::Delayed | Stage::Unknown) => (&mut progress.waiting, true),
            (None, Stage::Changing | Stage::Proven | Stage::Failing) => (&mut progress.updated, false),
        };
        *count += 1;
        has_success[index] |= phase.is_none() && (position.stage == Stage::Proven || position.has_arrived);
        if is_pending {
            front[index] = front[index].min(member.rank);
        }
        if phase == Some(Phase::Failed) && progress.failed_clusters.len() < NAMED_FAILURES {
            progress.failed_clusters.push(member.key.to_string());
        }
    }
    for ((pace, progress), front) in paces.iter().zip(&mut decision.progress).zip(&front) {
        progress.phase = match () {
            () if progress.failed > pace.failure_budget => HALTED,
            () if pace.is_paused => "Paused",
            () if *front == u8::MAX => "Complete",
            () => "Progressing",
        }
        .to_owned();
    }

    // A turn whose cluster has not been looked at may be a move to any endpoint.
    let has_unknown_turn =
        members.iter().any(|member| member.turn.is_some() && member.position.stage == Stage::Unknown);
    for Member { key, pace, rank, position, turn } in members.iter() {
        let (Stage::Waiting { is_paced, is_moving, is_offline }, None) = (position.stage, turn) else { continue };
        let trial = trials.entry(position.endpoint).or_default();
        if is_moving && !is_offline && (has_unknown_turn || !trial.has_room()) {
            continue;
        }
        if let Some(index) = pace.filter(|_| is_paced) {
            let progress = &mut decision.progress[index];
            // With no online cluster to try the change, offline ones take turns: it may be their cure.
            if is_offline && (has_success[index] || front[index] != u8::MAX) {
                let is_safe = progress.phase == "Complete" && progress.failed == 0;
                decision.released.extend(is_safe.then(|| (key.clone(), position.target)));
                continue;
            }
            if [HALTED, "Paused"].contains(&&*progress.phase)
                || progress.changing >= paces[index].max_concurrent
                || *rank > front[index]
            {
                continue;
            }
            *if is_offline { &mut progress.set_aside } else { &mut progress.waiting } -= 1;
            progress.changing += 1;
            progress.phase = "Progressing".to_owned();
        }
        trial.moving += usize::from(!position.has_arrived);
        let turn = Turn { phase: Phase::Admitted, since: Time(now), target: position.target.to_string() };
        decision.turns.push((key.clone(), Some(turn)));
    }
    decision
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WAITING: Stage = Stage::Waiting { is_paced: true, is_moving: false, is_offline: false };

    fn pace(max_concurrent: i32, failure_budget: i32, soak: u64) -> Pace {
        let (soak, timeout) = (Duration::from_secs(soak), Duration::from_secs(100));
        Pace { first: None, max_concurrent, failure_budget, soak, timeout, is_paused: false }
    }

    fn members(stages: &[(u8, Stage)]) -> Vec<Member> {
        let member = |(number, &(rank, stage)): (usize, &(u8, Stage))| {
            let position = Position { stage, has_soaked: true, ..Position::default() };
            Member { key: Key::global(&number.to_string()), pace: Some(0), rank, position, turn: None }
        };
        stages.iter().enumerate().map(member).collect()
    }

    /// Decides at a second, stores the turns, and returns who was admitted.
    fn step(pace: &Pace, members: &mut [Member], second: i64) -> (Vec<usize>, Decision) {
        let decision = decide(std::slice::from_ref(pace), members, Timestamp::from_second(second).unwrap());
        let mut admitted = Vec::new();
        for (key, turn) in &decision.turns {
            let index: usize = key.name().parse().unwrap();
            admitted.extend(turn.as_ref().is_some_and(|turn| turn.phase == Phase::Admitted).then_some(index));
            members[index].turn.clone_from(turn);
        }
        (admitted, decision)
    }

    #[test]
    fn a_later_rank_waits_for_the_soak_of_an_earlier_one_and_for_those_not_yet_looked_at() {
        let (pace, mut fleet) = (pace(5, 0, 10), members(&[(1, WAITING), (0, Stage::Unknown)]));
        assert_eq!(step(&pace, &mut fleet, 0).0, [0; 0]);
        fleet[1].position.stage = WAITING;
        assert_eq!(step(&pace, &mut fleet, 1).0, [1]);
        fleet[1].position.stage = Stage::Proven;
        assert!([2, 3, 12].iter().all(|second| step(&pace, &mut fleet, *second).0.is_empty()));
        assert_eq!(step(&pace, &mut fleet, 13).0, [0]);
    }

    #[test]
    fn an_offline_cluster_uses_no_place_and_changes_only_after_a_success() {
        let offline = Stage::Waiting { is_paced: true, is_moving: false, is_offline: true };
        let (pace, mut fleet) = (pace(1, 0, 0), members(&[(0, offline), (0, WAITING)]));
        assert_eq!(step(&pace, &mut fleet, 0).0, [1]);
        fleet[1].position.stage = Stage::Changing;
        step(&pace, &mut fleet, 1);
        let (_, timed_out) = step(&pace, &mut fleet, 101);
        assert_eq!((timed_out.progress[0].phase.as_str(), timed_out.released.len()), (HALTED, 0));
        fleet[1].position.stage = Stage::Proven;
        assert_eq!(step(&pace, &mut fleet, 102).1.released.len(), 1);
    }

    #[test]
    fn a_fleet_that_is_all_offline_takes_ordinary_turns() {
        let offline = Stage::Waiting { is_paced: true, is_moving: false, is_offline: true };
        let (admitted, decision) = step(&pace(2, 0, 0), &mut members(&[(0, offline); 5]), 0);
        assert_eq!((admitted, decision.released.len()), (vec![0, 1], 0));
    }

    #[test]
    fn a_soak_ends_only_with_a_look_that_follows_it() {
        let (pace, mut fleet) = (pace(1, 0, 10), members(&[(0, WAITING); 2]));
        step(&pace, &mut fleet, 0);
        (fleet[0].position.stage, fleet[0].position.has_soaked) = (Stage::Proven, false);
        assert!([1, 2, 50].iter().all(|second| step(&pace, &mut fleet, *second).0.is_empty()));
        fleet[0].position.has_soaked = true;
        assert_eq!(step(&pace, &mut fleet, 51).0, [1]);
    }

    #[test]
    fn a_wrong_endpoint_stops_after_the_first_movers() {
        let moving = Stage::Waiting { is_paced: false, is_moving: true, is_offline: false };
        let (pace, mut fleet) = (pace(1, 0, 0), members(&[(0, moving); 9]));
        fleet.iter_mut().for_each(|member| member.pace = None);
        assert_eq!(step(&pace, &mut fleet, 0).0, [0, 1, 2]);
        fleet[..3].iter_mut().for_each(|member| member.position.stage = Stage::Failing);
        assert!((1..4).all(|second| step(&pace, &mut fleet, second).0.is_empty()));
        fleet[0].position = Position { stage: Stage::Proven, has_arrived: true, ..Position::default() };
        assert_eq!(step(&pace, &mut fleet, 4).0, [3, 4]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn a_bad_change_reaches_at_most_the_budget_plus_the_concurrency(
            limit in 1..6, budget in 0..5, events in prop::collection::vec((0..30_usize, 0..3_usize), 0..300),
        ) {
            let (pace, mut fleet) = (pace(limit, budget, 0), members(&[(0, WAITING); 30]));
            let mut reached = 0;
            for (second, (index, stage)) in (0..).zip(events) {
                if fleet[index].turn.is_some() {
                    fleet[index].position.stage = [Stage::Unknown, Stage::Changing, Stage::Failing][stage];
                }
                reached += step(&pace, &mut fleet, second).0.len() as i32;
            }
            prop_assert!(reached <= limit + budget);
        }
    }
}
