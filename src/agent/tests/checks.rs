//! When the last check of an agent still stands.

use std::time::{Duration, Instant};

use super::{planning::settled, simulation::World};
use crate::agent::{
    agent_state::{AgentState, Hold},
    check::{Check, Due},
    plan::{Expected, Outcome},
};
use crate::{api::Kind, digest::Digest};

const INTERVAL: Duration = Duration::from_secs(600);

fn stands(state: AgentState, later: Duration, edit: impl FnOnce(&mut World)) -> bool {
    let (mut world, start) = (settled(), Instant::now());
    world.pacing.repair_interval = INTERVAL;
    let mut check = Check::new(&world.inputs(), Outcome { state, ..Outcome::default() }, None, world.now(), start);
    edit(&mut world);
    check.due(&world.inputs(), start + later) == Due::Nothing
}

#[test]
fn an_agent_at_rest_is_checked_for_a_new_setting_or_after_the_interval() {
    let at_rest = |edit: fn(&mut World)| stands(AgentState::UpToDate, Duration::ZERO, edit);
    assert!(at_rest(World::run_agents), "a check-in");
    assert!(at_rest(|world| world.input.config["agentCheckinInterval"] = "900s".into()), "a respelling");
    assert!(at_rest(|world| *world = world.clone().recorded()), "our own report");
    assert!(!at_rest(|world| world.input.spec["hostNetwork"] = true.into()));
    assert!(!at_rest(|world| world.input.spec["paused"] = true.into()));
    assert!(!stands(AgentState::UpToDate, INTERVAL, |_| ()));
}

#[test]
fn what_holds_a_change_matters_only_while_there_is_one() {
    let stands = |state| stands(state, Duration::ZERO, |world| world.pacing.is_busy = true);
    assert!(stands(AgentState::UpToDate) && !stands(AgentState::Held(Hold::ByUser)));
}

/// What each timer calls for while every glance finds what it expects, and when, up to the first whole check.
fn looks(outcome: Outcome) -> Vec<(Due, Duration)> {
    let (mut world, start) = (settled(), Instant::now());
    world.pacing.repair_interval = INTERVAL;
    let inputs = world.inputs();
    let (mut check, mut looks) = (Check::new(&inputs, outcome.clone(), None, world.now(), start), Vec::new());
    while looks.last().is_none_or(|(due, _)| *due == Due::Glance) {
        let at = check.due.unwrap();
        looks.push((check.due(&inputs, at), at - start));
        check = Check::new(&inputs, outcome.clone(), Some(&check), world.now() + (at - start), at)
            .following(&check, &inputs);
    }
    looks
}

fn unchanged(state: AgentState) -> Outcome {
    let expected = Some(Expected::Unchanged { kind: Kind::Deployment, revisions: Digest::default() });
    Outcome { state, expected, ..Outcome::up_to_date() }
}

#[test]
fn an_agent_at_rest_gets_a_look_in_each_interval_and_a_whole_check_in_every_sixth() {
    for state in [AgentState::UpToDate, AgentState::Held(Hold::ByUser)] {
        let looks = looks(unchanged(state));
        assert_eq!(looks.len(), 6);
        assert!(looks[0].1 <= INTERVAL && looks.windows(2).all(|pair| pair[1].1 - pair[0].1 <= INTERVAL), "{looks:?}");
    }
}

#[test]
fn no_glance_stands_in_for_the_check_at_the_end_of_a_wait() {
    let (window, deadline) = (INTERVAL * 5 / 2, Duration::from_secs(60));
    let held = unchanged(AgentState::Held(Hold::Window { until: settled().now() + window }));
    assert_eq!(looks(held).last(), Some(&(Due::Check, window)));
    let state = AgentState::AwaitingAgent { until: settled().now() + deadline };
    let awaited = looks(Outcome { state, expected: Some(Expected::NewPod), ..Outcome::default() });
    assert_eq!((awaited.len(), awaited.last()), (3, Some(&(Due::Check, deadline))));
}

#[test]
fn a_new_agent_that_does_not_register_gets_a_whole_check_within_an_interval() {
    let mut outcome = Outcome { has_settings: true, expected: Some(Expected::NewPod), ..Outcome::default() };
    outcome.health.is_starting = true;
    let looks = looks(outcome);
    assert!(looks.len() > 1 && looks[looks.len() - 1].1 <= INTERVAL, "{looks:?}");
}
