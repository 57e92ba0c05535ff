//! What counts as damage, and what the gate holds.

use k8s_openapi::api::scheduling::v1::PriorityClass;
use serde_json::json;

use super::{planning::settled, simulation::World};
use crate::{
    agent::agent_state::{AgentState::*, Hold},
    api::Kind,
    json,
};

fn edited_by_hand() -> World {
    let mut world = settled().recorded();
    world.edit(Kind::Deployment, |live| live["spec"]["template"]["spec"]["hostNetwork"] = true.into());
    world.run_agents();
    world
}

#[test]
fn with_repairs_off_only_a_new_setting_of_the_workload_overwrites_a_hand_edit() {
    let budget = json!({"agentSchedulingCustomization": {"podDisruptionBudget": {}}});
    for (labels, spec, is_overwritten) in [
        (json!({}), json!({}), false),
        (json!({"new": "label"}), json!({}), false),
        (json!({}), budget, false),
        (json!({}), json!({"agentEnvVars": [{"name": "A"}]}), true),
        (json!({}), json!({"redeployAgentGeneration": 1}), true),
    ] {
        let mut world = edited_by_hand();
        (world.pacing.are_repairs_off, world.input.labels) = (true, labels);
        json::merge(&mut world.input.spec, &spec);
        let plan = world.plan();
        assert_eq!(plan.writes().contains(&"patch Deployment fleet-agent".to_owned()), is_overwritten, "{plan:?}");
        assert_eq!(plan.state() == Held(Hold::RepairsOff), !is_overwritten, "{plan:?}");
    }
}

#[test]
fn with_repairs_off_hand_edits_outlast_every_step_of_another_change() {
    let mut start = settled();
    start.input.spec["agentSchedulingCustomization"] = json!({"priorityClass": {"value": 1}});
    start.settle();
    start = start.recorded();
    start.pacing.are_repairs_off = true;
    start.edit(Kind::Deployment, |live| live["spec"]["replicas"] = 2.into());
    let mut class = start.snapshot().all::<PriorityClass>().map(|class| json!(class)).next().unwrap();
    class["value"] = 2.into();
    start.insert(class);
    for config in [json!({"apiServerURL": "https://localhost:9"}), json!({"garbageCollectionInterval": "1h"})] {
        let mut world = start.clone();
        json::merge(&mut world.input.config, &config);
        // One write at a time, as if the operator crashed after each.
        let mut written = Vec::new();
        while let Some(write) = world.plan().steps.into_iter().next().filter(|_| written.len() < 9) {
            written.push(write.id.kind);
            world.apply(&[write]);
        }
        assert_eq!(written.last(), Some(&Kind::Pod), "{config}");
        assert!(!written.contains(&Kind::Deployment) && !written.contains(&Kind::PriorityClass), "{written:?}");
    }
}

#[test]
fn a_hand_edit_of_the_config_is_known_after_a_restart_and_a_label_edit() {
    let mut world = settled().recorded();
    world.edit(Kind::ConfigMap, |map| {
        map["data"]["config"] = map["data"]["config"].as_str().unwrap().replace("system-store", "strict").into()
    });
    (world.given, world.pacing.are_repairs_off, world.input.labels) =
        (Default::default(), true, json!({"new": "label"}));
    assert_eq!((world.plan().state(), world.plan().steps.len()), (Held(Hold::RepairsOff), 0));

    (world.report, world.status.agent_tls_mode) = (Default::default(), "system-store".to_owned());
    world.input.spec["hostNetwork"] = true.into();
    assert_eq!(world.plan().writes(), ["patch Bundle fleet-agent-edge", "patch Deployment fleet-agent"]);
}

#[test]
fn the_bundle_tells_damage_when_the_report_and_our_memory_are_lost() {
    let mut world = edited_by_hand();
    (world.report, world.given, world.pacing.are_repairs_off) = (Default::default(), Default::default(), true);
    assert_eq!((world.plan().state(), world.plan().steps.len()), (Held(Hold::RepairsOff), 0));
}

#[test]
fn a_label_edit_does_not_undo_an_opt_out_of_repairs() {
    let mut world = settled().recorded();
    (world.pacing.are_repairs_off, world.input.labels) = (true, json!({"new": "label"}));
    assert_eq!(world.plan().state(), UpToDate);
    world.remove(Kind::Deployment);
    assert_eq!(world.plan().state(), Held(Hold::RepairsOff));
}

#[test]
fn undoing_an_edit_of_the_workload_waits_for_holds() {
    let mut world = edited_by_hand();
    world.pacing.is_held_by_user = true;
    assert_eq!(world.plan().state(), Held(Hold::ByUser));
}

#[test]
fn a_paused_cluster_gets_no_bundle_ahead_of_its_turn() {
    let mut world = settled();
    json::merge(&mut world.input.spec, &json!({"paused": true, "hostNetwork": true}));
    world.pacing.is_paced = true;
    assert_eq!((world.plan().state(), world.plan().steps.len()), (Paused, 0));
}
