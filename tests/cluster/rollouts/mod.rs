//! Changes that concern many clusters: groups, pacing, stages, windows, rollbacks, and the guards around them.

mod clocks;
mod failures;
mod groups;
mod guards;
mod manual;
mod pacing;
mod stages;

use crate::support::*;

const POLICY: &str = "cattle-fleet-system/default";
/// It cannot be pulled.
const BROKEN: &str = "rancher/broken-agent:v0.16.1";
/// It starts, and never checks in.
const MUTE: &str = "rancher/mute-agent:v0.16.1";

fn rollout(bed: &Bed) -> Value {
    bed.management.get("agentpolicies", POLICY)["status"]["rollout"].clone()
}

/// The phase, and how many are updated, changing, waiting, failed and set aside.
#[track_caller]
fn wait_for_rollout(bed: &Bed, phase: &str, counts: [usize; 5]) {
    until_equal(json!([phase, counts]), || {
        let status = rollout(bed);
        json!([status["phase"], (["updated", "changing", "waiting", "failed", "setAside"].map(|it| &status[it]))])
    });
}

fn pace(bed: &Bed, operator: &Operator, spec: Value) {
    bed.policy(SYSTEM, json!({"rollout": spec}));
    until_equal("Complete", || rollout(bed)["phase"].clone());
    operator.settle();
}

fn label(bed: &Bed, cluster: &str, labels: Value) {
    let key = if cluster.contains('/') { cluster.to_owned() } else { format!("{WORKSPACE}/{cluster}") };
    bed.management.patch("clusters", &key, json!({"metadata": {"labels": labels}}));
}

/// Labels the Clusters, and returns their selector. Among equals, the turn goes to whichever is reconciled first.
fn first(bed: &Bed, clusters: &[&str]) -> Value {
    clusters.iter().for_each(|cluster| label(bed, cluster, json!({"ring": "first"})));
    json!({"matchLabels": {"ring": "first"}})
}

fn rings(names: &[&str]) -> Value {
    names.iter().map(|name| json!({"name": name, "selector": {"matchLabels": {"ring": name}}})).collect()
}

/// The Clusters whose Bundle has the image.
fn having(bed: &Bed, wanted: &str) -> Vec<String> {
    let mut bundles = bed.management.list("bundles", "");
    bundles.retain(|bundle| bundle.text("/spec/resources/0/content").contains(&format!("image: {wanted}\n")));
    bundles.iter().map(|bundle| bundle.name().trim_start_matches("fleet-agent-").to_owned()).collect()
}

/// For tests whose very subject is that time passes.
fn let_pass(seconds: u64) {
    std::thread::sleep(std::time::Duration::from_secs(seconds));
}
