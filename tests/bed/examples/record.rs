//! Records what a release stores, in the middle of moves and of a rollout: `record BINARY FOLDER`.

use std::{fs, path::Path};

use bed::*;
use serde_json::json;

fn with_agents(bed: &Bed, clusters: &[&str]) -> (Operator, Kubelet) {
    let kubeconfig = use_recorded_addresses(bed);
    bed.configure(json!({"apiServerURL": RECORDED_URLS[0]}));
    let running = (bed.operator(&[]), bed.agents());
    for name in clusters {
        bed.kubeconfig_secret(name, json!({"value": kubeconfig}));
        bed.add_cluster(name, json!({}));
        bed.wait_for(name, "Ready");
    }
    running
}

/// `url` has not arrived on its new URL, `namespace` is told to stop in its old one, and two others are at rest.
fn moves(bed: &Bed) -> String {
    let (operator, agents) = with_agents(bed, &["idle", "url", "namespace"]);
    let own = Enrolment::request(&bed.token("join"), "own", &json!({})).unwrap().wait();
    until("it checks in", || own.works() && own.check_in(SYSTEM));
    bed.wait_for(&own.cluster, "Ready");
    agents.freeze("url", true);
    bed.management.patch(
        "secrets",
        "fleet-default/url-kubeconfig",
        json!({"stringData": {"apiServerURL": RECORDED_URLS[1]}}),
    );
    bed.wait_for("url", "Moving");
    until("its new pod has started", || agents.starts("url") == 2);
    bed.downstream.stop_controllers();
    bed.edit("namespace", json!({"agentNamespace": "elsewhere"}));
    bed.wait_for("namespace", "Applying");
    drop(operator);
    record(bed)
}

/// `a` has the new image, `b` has it and has not proved itself, and `c` waits.
fn rollout(bed: &Bed) -> String {
    let (operator, agents) = with_agents(bed, &["a", "b", "c"]);
    bed.policy(SYSTEM, json!({"rollout": {"maxConcurrent": 1, "soak": "1s"}}));
    let progress = || bed.management.get("agentpolicies", &format!("{SYSTEM}/default"))["status"]["rollout"].clone();
    until("the policy is in effect", || progress()["phase"] == "Complete");
    operator.settle();
    agents.freeze("b", true);
    bed.configure(json!({"agentImage": "rancher/fleet-agent:v0.16.2"}));
    until("it is b's turn", || agents.starts("b") == 2 && bed.pods("b").len() == 1);
    until_equal([1, 1, 1], || ["updated", "changing", "waiting"].map(|count| progress()[count].clone()));
    drop(operator);
    record(bed)
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, binary, folder] = &arguments[..] else { panic!("usage: record BINARY FOLDER") };
    fs::create_dir_all(folder).unwrap();
    for (name, scene) in [("moves", moves as fn(&Bed) -> String), ("rollout", rollout)] {
        fs::write(Path::new(folder).join(format!("{name}.jsonl")), scene(&Bed::dedicated(binary, None))).unwrap();
    }
}
