//! Which change each difference calls for, and in what order it is written.

use serde_json::json;

use super::simulation::{Input, World, pem};
use crate::{
    agent::{
        agent_state::{AgentState::*, ChangeKind},
        settings::Source,
    },
    api::{Kind, bundle::Delivery},
    json,
    problem::Cause,
};

pub fn settled() -> World {
    World::settled(Input::default())
}

fn deliver(world: &mut World) {
    let manifest_id = world.snapshot().bundle.unwrap().manifest_id().into();
    world.pacing.delivery = Some(Delivery { manifest_id, is_frozen: false });
}

#[test]
fn each_setting_calls_for_the_smallest_change() {
    use ChangeKind::*;
    let budget = json!({"agentSchedulingCustomization": {"podDisruptionBudget": {"minAvailable": "1"}}});
    for (spec, config, kind, field) in [
        (budget, json!({}), Update, "podDisruptionBudget"),
        (json!({}), json!({"garbageCollectionInterval": "1h"}), Restart, "garbageCollectionInterval"),
        (json!({}), json!({"agentCheckinInterval": "1h"}), Rollout, "checkinInterval"),
        (json!({"privateRepoURL": "localhost:5000"}), json!({}), Rollout, "image"),
        (json!({"agentEnvVars": [{"name": "A"}]}), json!({}), Rollout, "env"),
        (json!({}), json!({"apiServerURL": "https://localhost:9"}), Reregister, "apiServerURL"),
        (json!({}), json!({"agentTLSMode": "strict"}), Reregister, "agentTLSMode"),
        (json!({"clientID": "new"}), json!({}), Reregister, "clientID"),
        (json!({"redeployAgentGeneration": 1}), json!({}), Reregister, "redeployAgentGeneration"),
    ] {
        let mut world = settled();
        json::merge(&mut world.input.spec, &spec);
        json::merge(&mut world.input.config, &config);
        let plan = world.plan();
        assert_eq!((plan.kind(), plan.fields()), (kind, vec![field]));
    }
}

#[test]
fn each_setting_of_a_policy_comes_and_goes_with_one_rollout() {
    for (policy, field) in [
        (json!({"tolerations": [{"operator": "Exists"}]}), "tolerations"),
        (json!({"resources": {"limits": {"cpu": 1}}}), "resources"),
        (json!({"hardened": true}), "securityContext"),
    ] {
        let mut world = settled();
        for policy in [policy, json!({})] {
            world.input.policy = policy;
            let plan = world.plan();
            assert_eq!((plan.kind(), plan.fields()), (ChangeKind::Rollout, vec![field]));
            world.settle();
        }
    }
}

#[test]
fn a_lost_config_map_hides_no_change_and_causes_no_restart() {
    let record = json!({"agentTLSMode": "system-store", "garbageCollectionInterval": "0s"});
    for (status, config, kind) in [
        (&record, json!({}), ChangeKind::Update),
        (&record, json!({"garbageCollectionInterval": "1h"}), ChangeKind::Restart),
        (&record, json!({"agentTLSMode": "strict"}), ChangeKind::Reregister),
        (&json!({}), json!({"agentTLSMode": "strict", "garbageCollectionInterval": "1h"}), ChangeKind::Update),
    ] {
        let mut world = settled();
        world.remove(Kind::ConfigMap);
        world.status = serde_json::from_value(status.clone()).unwrap();
        json::merge(&mut world.input.config, &config);
        assert_eq!(world.plan().kind(), kind, "{config}");
    }
}

#[test]
fn the_url_in_the_secret_is_the_one_compared() {
    let mut input = Input::default();
    input.secret.url = "https://localhost:2".to_owned();
    let world = World::settled(input);
    assert_eq!(world.settings().url.source, Source::Secret);
    assert_eq!(world.settings().url.overridden, [(Source::ConfigMap, "https://localhost:1".to_owned())]);
    assert_eq!(world.plan().kind(), ChangeKind::None);
}

#[test]
fn a_blank_url_holds_the_deployed_url_and_ca() {
    let mut input = Input::default();
    input.secret.ca = pem("ca");
    let mut world = World::settled(input);
    world.input.config["apiServerURL"] = "".into();
    world.input.secret.ca.clear();
    assert_eq!((world.settings().url.source, world.settings().ca.source), (Source::Deployed, Source::Deployed));
    assert_eq!(world.plan().kind(), ChangeKind::None);
}

#[test]
fn a_blank_url_stops_an_interrupted_move_only_while_its_destination_is_unknown() {
    let (old, new) = ("https://localhost:1", "https://localhost:9");
    let cases = [
        (json!({"apiServerURL": new}), ["", "", "", new, new]),
        (json!({"apiServerURL": "", "agentTLSMode": "strict"}), [old; 5]),
    ];
    for (change, expected) in cases {
        let url_after = |writes: usize| {
            let mut world = settled();
            json::merge(&mut world.input.config, &change);
            world.apply(&world.plan().steps[..writes]);
            world.input.config["apiServerURL"] = "".into();
            world.settings().url.value
        };
        assert_eq!([1, 2, 3, 4, 5].map(url_after), expected, "{change}");
    }
}

#[test]
fn the_workload_is_pinned_to_linux_and_created_after_a_config_map_with_labels() {
    let mut world = World::default();
    world.input.spec["agentAffinity"] = json!({});
    let order = world.plan().writes();
    let position = |write: &str| order.iter().position(|other| other == write).unwrap();
    assert!(position("create ConfigMap fleet-agent") < position("create Deployment fleet-agent"));
    world.settle();
    let pod = world.object(Kind::Pod, "fleet-agent");
    assert_eq!(pod["spec"]["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    assert!(
        world.object(Kind::ConfigMap, "fleet-agent")["data"]["config"].as_str().unwrap().contains(r#""labels":{}"#)
    );
}

#[test]
fn reregistering_copies_the_credential_before_deleting_it() {
    let mut world = settled();
    world.input.spec["redeployAgentGeneration"] = 1.into();
    let expected = [
        "patch ConfigMap fleet-agent",
        "create Secret fleet-agent-bootstrap",
        "create Secret fleet-agent-previous",
        "delete Secret fleet-agent",
        "delete Pod fleet-agent",
    ];
    assert_eq!(world.plan().writes(), expected);
    world.settle();
    assert!(world.object(Kind::Secret, "fleet-agent-previous").is_null());
}

#[test]
fn a_generation_is_served_if_either_record_says_so() {
    let mut world = settled();
    world.input.spec["redeployAgentGeneration"] = 4.into();
    world.status.agent_deployed_generation = Some(4);
    assert_eq!(world.plan().kind(), ChangeKind::None);
    world.input.spec["redeployAgentGeneration"] = 0.into();
    assert_eq!(world.plan().kind(), ChangeKind::None);
}

#[test]
fn a_ca_that_the_agent_dropped_is_no_change_but_a_new_one_is() {
    let mut input = Input::default();
    input.secret.ca = pem("old");
    let mut world = World::settled(input);
    let kubeconfig = json!({"clusters": [{"cluster": {"server": "https://localhost:1"}}]}).to_string();
    world.edit(Kind::Secret, |secret| {
        secret["data"]["kubeconfig"] = json!(k8s_openapi::ByteString(kubeconfig.into()));
    });
    assert_eq!(world.plan().kind(), ChangeKind::None);
    world.input.secret.ca = pem("new");
    assert_eq!(world.plan().fields(), ["apiServerCA"]);
}

#[test]
fn an_injected_sidecar_is_no_difference_and_survives_a_rollout() {
    let mut world = settled();
    world.edit(Kind::Deployment, |deployment| {
        let containers = deployment["spec"]["template"]["spec"]["containers"].as_array_mut().unwrap();
        containers.insert(0, json!({"name": "proxy", "image": "proxy:1"}));
    });
    assert_eq!(world.plan().kind(), ChangeKind::None);
    world.input.config["agentImage"] = "rancher/fleet-agent:v0.16.2".into();
    world.settle();
    assert_eq!(
        world.object(Kind::Deployment, "fleet-agent")["spec"]["template"]["spec"]["containers"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_healthy_agent_applies_its_own_rollout_until_the_deadline() {
    let mut world = settled();
    deliver(&mut world);
    world.input.config["agentImage"] = "rancher/fleet-agent:v0.16.2".into();
    let plan = world.plan();
    assert_eq!(plan.writes(), ["patch Bundle fleet-agent-edge"]);
    assert!(plan.diff.workload_write.is_some() && matches!(plan.state(), AwaitingAgent { .. }));
    world.apply(&plan.steps);

    world.seconds += 600;
    assert_eq!((world.plan().state(), world.plan().steps.len()), (AwaitingDelivery, 0));
    deliver(&mut world);
    assert_eq!(world.plan().writes(), ["patch Deployment fleet-agent"]);
}

#[test]
fn an_agent_that_is_down_gets_its_rollout_at_once() {
    let mut world = settled();
    deliver(&mut world);
    world.edit(Kind::Pod, |pod| pod["status"] = json!({}));
    world.input.config["agentImage"] = "rancher/fleet-agent:v0.16.2".into();
    assert_eq!(world.plan().writes(), ["patch Bundle fleet-agent-edge", "patch Deployment fleet-agent"]);
}

#[test]
fn a_pause_holds_a_rollout_but_not_a_forced_redeploy() {
    let mut world = settled();
    json::merge(&mut world.input.spec, &json!({"paused": true, "hostNetwork": true}));
    assert_eq!((world.plan().state(), world.plan().writes()), (Paused, vec!["patch Bundle fleet-agent-edge".into()]));
    world.input.spec["redeployAgentGeneration"] = 1.into();
    assert_eq!(world.plan().writes().last().unwrap(), "delete Pod fleet-agent");
}

#[test]
fn an_adopted_stateful_set_stays_until_its_image_moves_on() {
    let mut input = Input::default();
    input.config["agentImage"] = "rancher/fleet-agent:v0.10.2".into();
    let mut world = World::settled(input);
    let mut adopted = world.remove(Kind::Deployment);
    adopted["kind"] = "StatefulSet".into();
    world.insert(adopted);
    world.settle();
    assert!(world.object(Kind::Deployment, "fleet-agent").is_null());

    world.input.config["agentImage"] = "rancher/fleet-agent:v0.16.1".into();
    let expected = [
        "patch Bundle fleet-agent-edge",
        "create Deployment fleet-agent",
        "delete Service fleet-agent",
        "delete StatefulSet fleet-agent",
    ];
    assert_eq!(
        (world.plan().writes(), world.plan().fields()),
        (expected.map(String::from).to_vec(), vec!["image", "fleetVersion"])
    );
}

#[test]
fn invalid_input_names_its_object_and_field() {
    let both =
        json!({"agentSchedulingCustomization": {"podDisruptionBudget": {"minAvailable": "1", "maxUnavailable": "1"}}});
    for (spec, config, cause, words) in [
        (
            both,
            json!({}),
            Cause::InvalidCluster,
            "Cluster ws/edge: spec.agentSchedulingCustomization.podDisruptionBudget sets both",
        ),
        (json!({"agentTolerations": "all"}), json!({}), Cause::InvalidCluster, "spec.agentTolerations must be a list"),
        (json!({"agentNamespace": "../x"}), json!({}), Cause::InvalidCluster, "spec.agentNamespace"),
        (json!({}), json!({"agentTLSMode": "lax"}), Cause::InvalidConfig, "fleet-controller: agentTLSMode is \"lax\""),
        (json!({}), json!({"apiServerCA": "bm9wZQ=="}), Cause::InvalidConfig, "no PEM certificate"),
        (json!({}), json!({"agentImage": null}), Cause::InvalidConfig, "Set agentImage"),
        (json!({}), json!({"agentImage": "a:v0.17.0"}), Cause::UnsupportedVersion, "--fleet-version"),
    ] {
        let mut input = Input::default();
        json::merge(&mut input.spec, &spec);
        json::merge(&mut input.config, &config);
        let problem = input.resolve().unwrap_err();
        assert!(problem.cause == cause && problem.message.contains(words), "{problem:?}");
    }
}

/// A world whose agent has been sent to a URL that it cannot reach.
fn on_its_way_to_a_wrong_url() -> World {
    let mut world = settled();
    world.input.config["apiServerURL"] = "https://localhost:9".into();
    world.apply(&world.plan().steps);
    world
}

#[test]
fn a_forced_redeploy_during_a_move_keeps_the_way_back() {
    let mut world = on_its_way_to_a_wrong_url();
    world.input.spec["redeployAgentGeneration"] = 1.into();
    assert!(matches!(world.plan().state(), Moving { .. }));
    world.apply(&world.plan().steps);
    world.seconds += 600;
    assert_eq!(world.plan().fields(), ["rollback"]);
}

#[test]
fn an_agent_that_was_rolled_back_registers_again_on_its_old_url() {
    let mut world = on_its_way_to_a_wrong_url();
    world.seconds += 600;
    world.settle();
    world.input.spec["clientID"] = "new".into();
    world.apply(&world.plan().steps);
    for _ in 0..2 {
        let plan = world.plan();
        assert!(plan.kind() < ChangeKind::Restart && plan.state() == RolledBack, "{plan:?}");
        world.run_agents();
    }
}
