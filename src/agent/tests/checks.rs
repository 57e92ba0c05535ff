//! When the last check of an agent still stands.

use std::time::{Duration, Instant};

use super::{planning::settled, simulation::World};
use crate::agent::{
    agent_state::{AgentState, Hold},
    check::{Check, Due},
    plan::Outcome,
};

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
