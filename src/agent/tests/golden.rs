//! Pins what agents are given. A change to these files restarts agents when the operator is upgraded.

use serde_json::json;

use super::simulation::Input;
use crate::{
    agent::{bundle, compare, describe, render},
    api::{Kind, Object, ObjectExt},
    fleet::vectors,
    json,
    testing::assert_generated,
};

#[test]
fn bundle_text_equals_fleets_byte_for_byte() {
    for case in vectors::cases("agentYAML") {
        let input = Input {
            spec: case["input"]["clusterSpec"].clone(),
            config: case["input"]["settings"].clone(),
            ..Input::default()
        };
        let objects = render::render(&input.resolve().unwrap()).with_workload(Kind::Deployment);
        assert_eq!(bundle::text(&objects), case["expected"]);
    }
}

#[test]
fn every_fleet_version_renders_as_released() {
    let everything = json!({
        "agentNamespace": "agents",
        "privateRepoURL": "localhost:5000",
        "hostNetwork": true,
        "agentEnvVars": [{"name": "NO_PROXY", "value": "localhost"}],
        "agentTolerations": [{"key": "z", "operator": "Exists"}, {"key": "a", "value": "1"}],
        "agentResources": {"limits": {"memory": "1024Mi"}},
        "agentAffinity": {},
        "agentPullSecrets": [{"name": "pull"}],
        "agentSchedulingCustomization": {"priorityClass": {"value": 7}, "podDisruptionBudget": {"minAvailable": "1"}},
    });
    for version in ["v0.10.2", "v0.11.3", "v0.12.0", "v0.13.15", "v0.14.2", "v0.15.2", "v0.16.1"] {
        let mut text = String::new();
        for (title, spec) in [("Defaults", json!({})), ("Every field set", everything.clone())] {
            let mut input = Input::default();
            json::merge(&mut input.spec, &spec);
            input.config["agentImage"] = format!("rancher/fleet-agent:{version}").into();
            let settings = input.resolve().unwrap();
            let manifests = render::render(&settings);
            let mut objects = vec![render::config_map(&settings).into()];
            objects.extend(render::priority_class(&settings).map(Object::from));
            objects.extend(render::disruption_budget(&settings).map(Object::from));
            objects.extend(manifests.with_workload(Kind::Deployment));
            objects.extend(
                manifests.with_workload(Kind::StatefulSet).into_iter().filter(|it| it.kind() == Kind::StatefulSet),
            );
            let digest = describe::digest(&settings, &describe::describe(&settings), &settings.labels);
            text += &format!("---\n# {title}: {digest}\n{}", bundle::text(&objects));
        }
        assert_generated(&format!("tests/data/golden/{version}.yaml"), &text);
    }
}

#[test]
fn what_admission_has_changed_keeps_its_stored_digest() {
    let mut settings = Input::default().resolve().unwrap();
    let wanted = render::workload::workload(&settings, Kind::Deployment).into();
    settings.image.value = "mirror/fleet-agent:v0.16.1".to_owned();
    let stored = render::workload::workload(&settings, Kind::Deployment).into();
    assert_eq!(compare::admitted_digest(&wanted, &stored).unwrap().to_string(), "sha256:0eaca94af43fdf4e");
}
