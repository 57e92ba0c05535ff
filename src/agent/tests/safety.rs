//! What a plan does so that no working agent comes to harm.

use serde_json::{Value, json};

use super::{
    planning::settled,
    simulation::{Input, Planned, World},
};
use crate::{
    agent::{
        agent_state::{AgentState::*, ChangeKind, Hold},
        compare,
        plan::DryRun,
        settings::Source,
        unknown_version::KnownImage,
    },
    api::{Kind, Object, ObjectExt},
    json,
};

const KNOWN: &str = "rancher/fleet-agent:v0.16.1";
const UNKNOWN: &str = "rancher/fleet-agent:v0.17.0";

/// A dry run that may fail for an object that is about to go is marked with a star.
fn dry_runs(planned: &Planned) -> Vec<String> {
    let line = |it: &DryRun| {
        format!("{} {}{}", it.write.verb_name(), it.write.id.kind, if it.replaces.is_some() { "*" } else { "" })
    };
    planned.plan.dry_runs.iter().map(line).collect()
}

fn after(spec: Value) -> Planned {
    let mut world = settled();
    json::merge(&mut world.input.spec, &spec);
    world.plan()
}

fn set_image(world: &mut World, image: &str) {
    world.edit(Kind::Deployment, |live| live["spec"]["template"]["spec"]["containers"][0]["image"] = image.into());
    world.run_agents();
}

#[test]
fn every_write_after_the_first_and_the_next_pod_are_tried_before_a_disruptive_change() {
    let forced = after(json!({"redeployAgentGeneration": 1}));
    assert_eq!(dry_runs(&forced), ["create Secret", "create Secret", "delete Secret", "delete Pod", "create Pod*"]);
    assert!(forced.plan.gives_up_credential && forced.plan.preparation.is_empty());
    assert_eq!(dry_runs(&after(json!({"agentEnvVars": [{"name": "A"}]}))), ["create Pod"]);
    assert_eq!(dry_runs(&after(json!({"hostNetwork": true}))), ["create Pod*"]);
}

#[test]
fn a_change_that_can_harm_nothing_is_not_tried_first() {
    let budget = after(json!({"agentSchedulingCustomization": {"podDisruptionBudget": {}}}));
    for plan in [budget, World::default().plan()] {
        assert!(!plan.steps.is_empty() && dry_runs(&plan).is_empty() && !plan.plan.gives_up_credential);
    }
}

#[test]
fn a_pod_is_tried_only_once_its_priority_class_exists() {
    let plan = after(json!({"agentSchedulingCustomization": {"priorityClass": {}}, "redeployAgentGeneration": 1}));
    assert_eq!(plan.writes()[..plan.plan.preparation.len()], ["create PriorityClass fleet-agent-priority-class"]);
}

#[test]
fn a_move_is_tried_before_the_old_agent_stops_and_can_start_it_again() {
    let mut world = settled();
    world.input.spec["agentNamespace"] = "elsewhere".into();
    let plan = world.plan();
    assert_eq!(dry_runs(&plan), ["create Deployment", "create Pod", "patch Bundle"]);
    assert_eq!(plan.writes()[plan.plan.preparation.len()..], ["patch Deployment fleet-agent"]);
    assert!(plan.plan.fallback.is_none());

    world.apply(&plan.steps);
    world.run_agents();
    world.apply(&[world.plan().plan.fallback.unwrap()]);
    assert!(world.snapshot().agent("cattle-fleet-system").is_running());
}

#[test]
fn a_rollback_restores_the_credential_whether_or_not_a_new_pod_is_admitted() {
    let mut world = settled();
    world.input.config["apiServerURL"] = "https://localhost:9".into();
    world.apply(&world.plan().steps[..4]);
    world.seconds += 600;
    let plan = world.plan();
    assert_eq!(
        plan.writes()[plan.plan.preparation.len() - 1..],
        ["create Secret fleet-agent", "delete Pod fleet-agent"]
    );
}

#[test]
fn what_admission_has_stored_for_these_settings_is_no_damage_but_other_settings_and_edits_are_changes() {
    let mut world = settled();
    let wanted = world.object(Kind::Deployment, "fleet-agent");
    set_image(&mut world, "mirror/agent:v0.16.1");
    assert_eq!(world.plan().kind(), ChangeKind::Rollout);
    let [wanted, stored] =
        [wanted, world.object(Kind::Deployment, "fleet-agent")].map(|it| Object::from_json(&it).unwrap());
    world.evidence.note_admitted(compare::admitted_digest(&wanted, &stored));
    assert_eq!(world.plan().kind(), ChangeKind::None);

    let mut edited = world.clone();
    set_image(&mut edited, "by-hand:v0.16.1");
    world.input.config["agentImage"] = "rancher/fleet-agent:v0.16.2".into();
    assert_eq!([edited, world].map(|world| world.plan().kind()), [ChangeKind::Rollout; 2]);
}

#[test]
fn the_local_workload_is_made_anew_exactly_once_wherever_the_operator_crashes() {
    let mut input = Input { name: "local", ..Input::default() };
    input.config["bootstrap"] = json!({"namespace": "ws"});
    let mut start = World::settled(input);
    start.edit(Kind::Deployment, |live| live["metadata"]["labels"]["theirs"] = "kept".into());
    let old = start.object(Kind::Deployment, "fleet-agent");
    start.input.spec["redeployAgentGeneration"] = 1.into();
    for writes_between_crashes in 1..8 {
        let (mut world, mut creations) = (start.clone(), 0);
        for _ in 0..20 {
            let mut plan = world.plan();
            plan.steps.truncate(writes_between_crashes);
            creations += plan.writes().iter().filter(|write| *write == "create Deployment fleet-agent").count();
            world.apply(&plan.steps);
            // The pods are orphaned, which the simulation cannot show but by leaving them alone.
            if !world.object(Kind::Deployment, "fleet-agent").is_null() {
                world.run_agents();
            }
        }
        let new = world.object(Kind::Deployment, "fleet-agent");
        let [old, new] = [&old, &new].map(|workload| Object::from_json(workload).unwrap());
        assert!(new.created() > old.created());
        assert_eq!((new.label("theirs"), creations, world.pods_started - start.pods_started), (Some("kept"), 1, 1));
        assert!(world.plan().steps.is_empty() && world.object(Kind::Secret, "fleet-agent-workload").is_null());
    }
}

fn under_an_unknown_fleet() -> World {
    let mut world = settled().recorded();
    world.input.config["agentImage"] = UNKNOWN.into();
    world.input.known_image = Some(KnownImage::Own(KNOWN.to_owned()));
    world
}

#[test]
fn an_unknown_fleet_holds_changes_but_not_repairs_or_forced_redeploys() {
    let mut world = under_an_unknown_fleet();
    assert_eq!((world.settings().image.source, world.plan().kind()), (Source::Deployed, ChangeKind::None));
    let mut lost = world.clone();
    lost.remove(Kind::Deployment);
    assert_eq!(lost.plan().writes(), ["create Deployment fleet-agent"]);

    world.input.spec["hostNetwork"] = true.into();
    assert_eq!(world.plan().state(), Held(Hold::UnknownVersion));
    world.input.spec["redeployAgentGeneration"] = 1.into();
    assert_eq!(world.plan().state(), UpToDate);
}

#[test]
fn an_agent_that_the_unknown_fleet_has_upgraded_is_not_taken_back_as_damage() {
    let mut world = under_an_unknown_fleet();
    set_image(&mut world, UNKNOWN);
    assert_eq!(world.plan().state(), Held(Hold::UnknownVersion));
}
