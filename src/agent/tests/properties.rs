//! The first two promises, over random inputs.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use proptest::{prelude::*, sample::select};
use serde_json::{Value, json};

use super::simulation::{Input, World, pem};
use crate::{agent::agent_state::ChangeKind, fleet::duration::GoDuration, json};

/// Where an edit goes.
#[derive(Clone, Copy, Debug)]
enum Place {
    Spec(&'static [&'static str]),
    Config(&'static [&'static str]),
    Labels,
    SecretUrl,
    SecretCa,
    Replicas,
    Lease,
    Debug,
}

#[derive(Clone, Debug)]
struct Edit(Place, Value);

impl Edit {
    fn apply(&self, input: &mut Input) {
        let Self(place, value) = self;
        let number = value.as_i64();
        match place {
            Place::Spec(keys) => json::set(&mut input.spec, keys, value.clone()),
            Place::Config(keys) => json::set(&mut input.config, keys, value.clone()),
            Place::Labels => input.labels = value.clone(),
            Place::SecretUrl => input.secret.url = value.as_str().unwrap_or_default().to_owned(),
            Place::SecretCa => input.secret.ca = value.as_str().unwrap_or_default().to_owned(),
            Place::Replicas => input.process.replicas = number.map(|count| count as i32),
            Place::Lease => input.process.lease_duration = number.map(GoDuration::seconds),
            Place::Debug => input.process.debug = number.map(|level| level as i32),
        }
    }
}

fn encoded_ca(content: &str) -> Value {
    BASE64_STANDARD.encode(pem(content)).into()
}

fn edit() -> impl Strategy<Value = Edit> {
    use Place::*;
    let zone = |key: &str| json!({"key": key, "operator": "In", "values": ["a", "b"]});
    let required = |terms: Value| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let images = ["v0.10.2", "v0.11.3", "v0.12.0", "v0.13.15", "v0.14.2", "v0.15.2", "v0.16.1", "latest"];
    let choices = [
        (Spec(&["clientID"]), json!(["id", "other"])),
        (Spec(&["agentNamespace"]), json!([null, "cattle-fleet-system", "here", "there"])),
        (Spec(&["privateRepoURL"]), json!([null, "localhost:5000"])),
        (Spec(&["redeployAgentGeneration"]), json!([null, 1, 2])),
        (Spec(&["hostNetwork"]), json!([null, true])),
        (Spec(&["agentPullSecrets"]), json!([null, [], [{"name": "a"}, {"name": "b"}]])),
        (
            Spec(&["agentTolerations"]),
            json!([null, [{"operator": "Exists"}], [
                {"key": "z", "value": "1", "effect": "NoSchedule"},
                {"key": "a", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0},
                {"key": "m", "operator": "Exists"},
            ]]),
        ),
        (Spec(&["agentAffinity"]), json!([null, {}, required(json!([{"matchExpressions": [zone("y"), zone("x")]}]))])),
        (
            Spec(&["agentResources"]),
            json!([null, {"limits": {"memory": "1Gi"}}, {"limits": {"memory": "1Gi"}, "requests": {"cpu": "500m"}}]),
        ),
        (
            Spec(&["agentEnvVars"]),
            json!([null, [{"name": "B", "value": "1"}, {"name": "A", "value": "yes"}], [
                {"name": "B", "value": "2"},
                {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            ]]),
        ),
        (
            Spec(&["agentSchedulingCustomization", "priorityClass"]),
            json!([null, {}, {"value": 5}, {"value": 5, "preemptionPolicy": "Never"}]),
        ),
        (
            Spec(&["agentSchedulingCustomization", "podDisruptionBudget"]),
            json!([null, {}, {"minAvailable": "1"}, {"maxUnavailable": "50%"}]),
        ),
        (Labels, json!([{}, {"env": "prod"}, {"env": "dev", "a.cattle.io/b": "c"}])),
        (SecretUrl, json!([null, "https://localhost:2", "https://localhost:3/path"])),
        (SecretCa, json!([null, pem("one"), pem("two")])),
        (Config(&["apiServerURL"]), json!(["https://localhost:1", "https://localhost:4"])),
        (Config(&["apiServerCA"]), json!([null, encoded_ca("one"), encoded_ca("three")])),
        (Config(&["agentTLSMode"]), json!([null, "strict"])),
        (Config(&["agentImage"]), images.map(|tag| format!("rancher/fleet-agent:{tag}")).into()),
        (Config(&["agentImagePullPolicy"]), json!([null, "Always", "Never"])),
        (Config(&["imagePullSecrets"]), json!([null, [{"name": "c"}, {"name": "d"}]])),
        (Config(&["agentCheckinInterval"]), json!([null, "1m", "1h"])),
        (Config(&["garbageCollectionInterval"]), json!([null, "1m", "1h"])),
        (Config(&["agentWorkers", "drift"]), json!([null, "7"])),
        (Config(&["agentWorkers", "bundledeployment"]), json!([null, "8"])),
        (Replicas, json!([null, 2])),
        (Lease, json!([null, 60])),
        (Debug, json!([null, 0, 5])),
    ];
    let edits = choices
        .iter()
        .flat_map(|(place, values)| values.as_array().unwrap().iter().map(|value| Edit(*place, value.clone())));
    select(edits.collect::<Vec<_>>())
}

fn input() -> impl Strategy<Value = Input> {
    prop::collection::vec(edit(), 0..24).prop_map(|edits| {
        let mut input = Input::default();
        edits.iter().for_each(|edit| edit.apply(&mut input));
        input
    })
}

/// Rotates every list and rewrites every amount, duration and default in another way.
fn respell(value: &mut Value, turns: usize) {
    let spellings = [("1Gi", "1024Mi"), ("500m", "0.5"), ("1m", "60s"), ("1h", "0.5h30m")];
    match value {
        Value::Array(items) if !items.is_empty() => {
            let turn = turns % items.len();
            items.rotate_left(turn);
            items.iter_mut().for_each(|item| respell(item, turns));
        }
        Value::Object(fields) => {
            if fields.contains_key("effect") {
                fields.entry("operator").or_insert("Equal".into());
            }
            fields.values_mut().for_each(|field| respell(field, turns));
        }
        Value::String(text) if text.starts_with("https:") => text.push('/'),
        Value::String(text) => spellings
            .iter()
            .filter(|(old, _)| old == text)
            .collect::<Vec<_>>()
            .iter()
            .for_each(|(_, new)| *text = (*new).to_owned()),
        _ => {}
    }
}

/// What the agent is given, worked out from the manual's rules with none of the code under test. No two
/// choices of [`edit`] mean the same, so values can be compared as they are written.
fn effective(input: &Input) -> Value {
    let Input { spec, config, secret, process, .. } = input;
    let tag = config["agentImage"].as_str().unwrap().rsplit(':').next().unwrap();
    let minor: u32 = tag.split('.').nth(1).map_or(16, |minor| minor.parse().unwrap());
    let since = |first, value: Value| if minor >= first { value } else { Value::Null };
    let first = |values: [&Value; 2]| values.into_iter().find(|it| !it.is_null() && **it != "").cloned();
    let mut own = spec.as_object().unwrap().clone();
    let scheduling = own.remove("agentSchedulingCustomization").unwrap_or_default();
    let pull_secrets = first([&own.remove("agentPullSecrets").unwrap_or_default(), &config["imagePullSecrets"]]);
    let default_policy = json!(if tag == "latest" { "Always" } else { "IfNotPresent" });
    let workers = &config["agentWorkers"];
    json!([
        own,
        [scheduling["priorityClass"], scheduling["podDisruptionBudget"]],
        input.labels["env"],
        first([&json!(secret.url), &config["apiServerURL"]]),
        first([&json!(BASE64_STANDARD.encode(&secret.ca)), &config["apiServerCA"]]),
        first([&config["agentImagePullPolicy"], &default_policy]),
        [tag, config["agentTLSMode"], config["agentCheckinInterval"], config["garbageCollectionInterval"]],
        process.debug,
        since(11, json!([workers["drift"], workers["bundledeployment"]])),
        since(13, json!([process.replicas, process.lease_duration.is_some()])),
        since(16, pull_secrets.unwrap_or(json!([]))),
    ])
}

proptest! {
    #![proptest_config(crate::testing::seeded(192))]

    #[test]
    fn planning_against_what_was_just_rendered_gives_none(input in input()) {
        let mut world = World::default();
        world.input = input;
        world.apply(&world.plan().steps);
        let plan = world.plan();
        prop_assert!(plan.kind() == ChangeKind::None && plan.steps.is_empty(), "{plan:?}");
    }

    #[test]
    fn a_respelling_or_reordering_gives_none(input in input(), turns in 1..4usize) {
        let mut world = World::settled(input);
        let digest = |world: &World| world.inputs().desired.digest;
        let before = digest(&world);
        respell(&mut world.input.spec, turns);
        respell(&mut world.input.config, turns);
        world.input.secret.ca = world.input.secret.ca.replace('\n', "\r\n");
        if world.input.config["agentCheckinInterval"].is_null() {
            world.input.config["agentCheckinInterval"] = "900s".into();
        }
        let plan = world.plan();
        prop_assert!(plan.kind() == ChangeKind::None && plan.steps.is_empty(), "{plan:?}");
        prop_assert_eq!(before, digest(&world));
    }

    #[test]
    fn a_change_to_an_overridden_fallback_gives_none(mut input in input(), port in 10..999u16) {
        input.secret.url = "https://localhost:2".to_owned();
        input.secret.ca = pem("own");
        input.spec["agentPullSecrets"] = json!([{"name": "own"}]);
        let mut world = World::settled(input);
        json::merge(&mut world.input.config, &json!({
            "apiServerURL": format!("https://localhost:{port}"),
            "apiServerCA": encoded_ca(&port.to_string()),
            "imagePullSecrets": [{"name": format!("pull-{port}")}],
        }));
        let plan = world.plan();
        prop_assert!(plan.kind() == ChangeKind::None && plan.steps.is_empty(), "{plan:?}");
    }

    #[test]
    fn a_change_to_an_effective_value_never_gives_none(input in input(), edits in prop::collection::vec(edit(), 1..6)) {
        let mut world = World::settled(input);
        for edit in edits {
            let before = effective(&world.input);
            edit.apply(&mut world.input);
            let kind = world.plan().kind();
            prop_assert_eq!(kind != ChangeKind::None, before != effective(&world.input), "{:?} gave {:?}", edit, kind);
            let pods = world.pods_started;
            world.settle();
            prop_assert_eq!(world.pods_started - pods, usize::from(kind >= ChangeKind::Restart), "{:?}", edit);
        }
    }

    #[test]
    fn a_crash_after_any_write_neither_loses_a_restart_nor_repeats_one(input in input(), edits in prop::collection::vec(edit(), 1..4)) {
        let mut start = World::settled(input);
        edits.iter().for_each(|edit| edit.apply(&mut start.input));
        let mut undisturbed = start.clone();
        undisturbed.settle();
        let steps = start.plan().steps;
        for done in 0..steps.len() {
            let mut world = start.clone();
            world.apply(&steps[..done]);
            world.run_agents();
            world.settle();
            prop_assert_eq!(world.pods_started, undisturbed.pods_started, "after {} of {:?}", done, steps);
        }
    }
}
