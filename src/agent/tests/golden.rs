//! Pins what agents are given. A change to these files restarts agents when the operator is upgraded.

use serde_json::json;

use super::simulation::Input;
use crate::{
    agent::{describe, render},
    api::Kind,
    fleet::{goyaml, vectors, version::Feature},
    json::{self, JsonExt},
    testing::assert_generated,
};

#[test]
fn bundle_text_equals_fleets_byte_for_byte() {
    for case in vectors::cases("agentYAML") {
        let input = Input {
            spec: case.at("/input/clusterSpec").clone(),
            config: case.at("/input/settings").clone(),
            ..Input::default()
        };
        let objects = render::bundled(&input.resolve(None).unwrap(), Kind::Deployment);
        assert_eq!(goyaml::documents(&objects), case.text("/expected"));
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
            let settings = input.resolve(None).unwrap();
            let mut objects = vec![render::config_map(&settings)];
            objects.extend(render::priority_class(&settings).into_iter().chain(render::disruption_budget(&settings)));
            objects.extend(render::bundled(&settings, Kind::Deployment));
            if settings.version.has(Feature::SplitContainers) {
                objects.push(render::workload(&settings, Kind::StatefulSet));
            }
            let digest = describe::digest(&settings, &describe::describe(&settings));
            text += &format!("---\n# {title}: {digest}\n{}", goyaml::documents(&objects));
        }
        assert_generated(&format!("tests/data/golden/{version}.yaml"), &text);
    }
}
