//! The commands that go through every Cluster.

use std::{fs, process::Stdio, time::Instant};

use bed::{SYSTEM, WORKSPACE};
use serde_json::json;

use crate::{
    meter::{CPU, Outcome},
    stage::{Stage, labels, names},
};

/// Of the child processes that have been waited for.
fn cpu_seconds_of_children() -> f64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let ticks = stat.rsplit(')').next().unwrap().split_whitespace().skip(13).take(2);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

fn run(stage: &Stage, workload: &'static str, arguments: &[&str]) -> Outcome {
    let (meter, before) = (stage.meter(), cpu_seconds_of_children());
    let output = stage.bed.command(arguments).stdout(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    let cpu_seconds = cpu_seconds_of_children() - before;
    let mut outcome = meter.finish(workload, None, Some(Instant::now()));
    outcome.add(CPU, cpu_seconds);
    outcome
}

/// For a fleet that has its settings. The manager stops, so that the requests are the commands' alone.
pub fn plan_and_status(stage: &mut Stage) -> [Outcome; 2] {
    stage.manager = None;
    [run(stage, "the command plan", &["plan"]), run(stage, "the command status", &["status"])]
}

/// Each Cluster comes with its kubeconfig Secret.
pub fn render(stage: &Stage, count: usize) -> Outcome {
    let config = stage.bed.management.get("configmaps", &format!("{SYSTEM}/fleet-controller"));
    let mut objects = vec![config];
    for name in names(count) {
        let metadata = json!({"namespace": WORKSPACE, "name": name, "labels": labels(&name)});
        let (spec, data) = (json!({"kubeConfigSecret": name}), json!({"value": bed::base64("{}")}));
        objects.push(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}));
        objects.push(
            json!({"apiVersion": "fleet.cattle.io/v1alpha1", "kind": "Cluster", "metadata": metadata, "spec": spec}),
        );
    }
    let documents: Vec<String> = objects.iter().map(|object| serde_yaml::to_string(object).unwrap()).collect();
    let file = bed::scratch_dir("render").join("fleet.yaml");
    fs::write(&file, documents.join("---\n")).unwrap();
    run(stage, "the command render", &["render", "-f", file.to_str().unwrap()])
}
