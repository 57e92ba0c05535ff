//! The fields and conditions that Fleet and Rancher read.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::simulation::Input;
use crate::{
    agent::cluster_status::*,
    api::Cluster,
    fleet::config::Config,
    json,
    problem::{Cause, Problem},
};

fn cluster(spec: &Value, status: &Value) -> Cluster {
    serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap()
}

/// Brings the status up to date for an agent that has everything. Returns whether that took a patch.
fn report(input: &Input, status: &mut Value, second: i64) -> bool {
    let (settings, config) = (input.resolve().unwrap(), Config::default());
    let progress = Progress { deployed: Some((&settings, &config)), ..Progress::default() };
    let patch = patch(&cluster(&input.spec, status), progress, Timestamp::from_second(second).unwrap());
    patch.inspect(|patch| json::merge(status, patch)).is_some()
}

#[test]
fn the_time_on_imported_moves_with_a_served_generation_and_not_otherwise() {
    let (mut input, mut status) = (Input::default(), json!({}));
    assert!(report(&input, &mut status, 1) && !report(&input, &mut status, 2));
    input.spec["redeployAgentGeneration"] = 1.into();
    report(&input, &mut status, 3);
    let times = [0, 1, 2].map(|index| &status["conditions"][index]["lastUpdateTime"]);
    assert_eq!(json!(times), json!([1, 3, 1].map(|second| Timestamp::from_second(second).unwrap())));
}

#[test]
fn being_out_of_reach_fails_an_import_only_while_a_change_waits() {
    let (input, mut status) = (Input::default(), json!({}));
    report(&input, &mut status, 1);
    let is_imported = |change: Value, url| {
        let mut spec = input.spec.clone();
        json::merge(&mut spec, &change);
        is_recorded_as_imported(&cluster(&spec, &status), url)
    };
    assert!(is_imported(json!({}), "https://localhost:1/") && is_imported(json!({}), ""));
    assert!(!is_imported(json!({}), "https://localhost:2") && !is_imported(json!({"hostNetwork": true}), ""));
    assert!(!is_imported(json!({"redeployAgentGeneration": 1}), ""));

    let fails = |cause, has_its_settings| fails_the_import(&Problem::new(cause, "a", "b", "c"), has_its_settings);
    assert!(!fails(Cause::Unreachable, true) && fails(Cause::Unreachable, false));
    assert!(fails(Cause::SecretNotAllowed, true) && fails(Cause::Conflict, true));
}
