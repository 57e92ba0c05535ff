//! What an agent gets while the wanted settings wait, and what shows that it is well.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{planning::settled, simulation::World};
use crate::{
    agent::{
        agent_state::{AgentState::Held, Hold},
        diff::diff,
        render::render,
    },
    api::{
        Kind,
        fleet_agent::{LastTurn, Phase, Turn},
    },
    json::JsonExt,
};

const BUNDLE: &str = "fleet-agent-edge";

fn image(world: &World) -> String {
    world.object(Kind::Deployment, "fleet-agent").text("/spec/template/spec/containers/0/image").to_owned()
}

fn held_with_a_change() -> World {
    let mut world = settled().recorded();
    world.report.applied_image = image(&world).into();
    (world.pacing.is_held_by_user, world.input.config["agentImage"]) = (true, "a:v0.16.2".into());
    world
}

#[test]
fn no_loss_lets_a_held_change_through() {
    let rbac = (Kind::ClusterRoleBinding, "cattle-fleet-system-fleet-agent-role-binding");
    let named =
        [Kind::Deployment, Kind::ConfigMap, Kind::Secret, Kind::ServiceAccount].map(|kind| (kind, "fleet-agent"));
    for (lost, loses_its_bundle) in named.into_iter().chain([rbac]).flat_map(|lost| [(lost, false), (lost, true)]) {
        let mut world = held_with_a_change();
        let before = image(&world);
        world.take(lost.0, lost.1);
        loses_its_bundle.then(|| world.take(Kind::Bundle, BUNDLE));
        assert!(!world.plan().steps.is_empty(), "{lost:?} is not repaired");
        for _ in 0..4 {
            world.apply(&world.plan().steps);
            world.run_agents();
        }
        assert_eq!((image(&world), world.plan().state()), (before, Held(Hold::ByUser)), "{lost:?} {loses_its_bundle}");
    }
}

#[test]
fn a_bundle_that_is_being_deleted_lets_no_held_change_through() {
    let mut world = held_with_a_change();
    let mut bundle = world.take(Kind::Bundle, BUNDLE);
    bundle["metadata"]["deletionTimestamp"] = "1970-01-01T00:00:00Z".into();
    world.insert(bundle);
    assert_eq!((world.plan().state(), world.plan().steps.len()), (Held(Hold::ByUser), 0));
}

/// Gives the agent an image in a turn, which is a fix if it is down.
fn change(world: &mut World, image: &str, fix: bool) {
    world.input.config["agentImage"] = image.into();
    let target = world.inputs().desired.change.to_string();
    let since = serde_json::from_value(json!(world.now())).unwrap();
    world.report.turn =
        Some(Turn { phase: Phase::Changing, since, target, stage: None, cause: None, fix, policy: None }.into());
    (world.pacing.is_paced, world.pacing.has_turn) = (true, true);
    world.settle();
}

#[test]
fn a_rollback_skips_a_change_that_never_succeeded_and_no_other() {
    for (has_succeeded, has_bundle, expected) in
        [(false, true, "v0.16.1"), (true, true, "v0.16.2"), (true, false, "v0.16.2")]
    {
        let mut world = settled().recorded();
        change(&mut world, "a:v0.16.2", false);
        let Turn { since: time, target, .. } = *world.report.turn.take().unwrap();
        world.report.last_turn = has_succeeded.then(|| LastTurn { time, target, proven: true }.into());
        (!has_bundle).then(|| world.take(Kind::Bundle, BUNDLE));
        change(&mut world, "a:v0.16.3", true);
        (world.pacing.has_turn, world.pacing.is_rolling_back) = (false, true);
        world.settle();
        assert!(image(&world).ends_with(expected), "{has_succeeded} {has_bundle}: {}", image(&world));
        assert_eq!(world.plan().state(), Held(Hold::RolledBack));
    }
}

#[test]
fn a_rollback_of_a_return_to_an_earlier_url_undoes_no_upgrade() {
    let mut world = settled().recorded();
    for url in [world.input.config["apiServerURL"].clone(), "https://localhost:9".into()] {
        world.input.config["apiServerURL"] = url;
        change(&mut world, "a:v0.16.2", false);
        let Turn { since: time, target, .. } = *world.report.turn.take().unwrap();
        world.report.last_turn = Some(LastTurn { time, target, proven: true }.into());
    }
    world.input.config["apiServerURL"] = settled().input.config["apiServerURL"].clone();
    change(&mut world, "a:v0.16.2", false);
    (world.pacing.has_turn, world.pacing.is_rolling_back) = (false, true);
    world.settle();
    assert_eq!(image(&world), "a:v0.16.2");
}

#[test]
fn a_cluster_whose_clock_is_off_is_judged_by_ours() {
    for offset in [-300, 300].map(SignedDuration::from_secs) {
        let mut world = settled();
        let started: Timestamp =
            world.object(Kind::Pod, "fleet-agent").text("/metadata/creationTimestamp").parse().unwrap();
        world.edit(Kind::Deployment, |live: &mut Value| live["status"] = json!({"updatedReplicas": 1}));
        let mut snapshot = world.snapshot();
        snapshot.clock_offset = offset;
        let is_well = |seconds_after_its_start| {
            let mut inputs = world.inputs();
            inputs.heard_at = Some(started - offset + SignedDuration::from_secs(seconds_after_its_start));
            diff(&inputs, &render(inputs.settings()), &snapshot, world.now()).is_well
        };
        assert_eq!([is_well(-15), is_well(15)], [false, true], "{offset}");
    }
}
