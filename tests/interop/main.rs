//! The operator beside real Fleet processes. `make interop` runs these, with the binaries in `FLEET_BIN`.

mod agents;
mod differential;
mod edge;
mod healing;
mod owners;
mod policies;
mod rancher;
mod switching;

use std::time::Duration;

use bed::{Bed, Json as _, until, within};

const BINARY: &str = env!("CARGO_BIN_EXE_fleet-agent-operator");
const NEWEST: &str = "v0.16.1";
const BETWEEN: &str = "v0.13.15";
const OLDEST: &str = "v0.10.2";

fn wait_for_check_in(bed: &Bed, cluster: &str) {
    until(&format!("{cluster} checks in"), || bed.cluster(cluster).at("/status/agent/lastSeen").is_string());
}

/// Waits until Fleet's agent management has been quiet for a while. It has no queue to look into.
fn wait_until_fleet_rests(bed: &Bed) {
    let audits = [bed.management.audit(), bed.downstream.audit()];
    let (mut count, mut since) = (0, std::time::Instant::now());
    until("Fleet rests", || {
        let writes = audits.iter().flat_map(|audit| audit.all()).filter(|request| request.is_write()).count();
        if std::mem::replace(&mut count, writes) != writes {
            since = std::time::Instant::now();
        }
        since.elapsed().as_secs() >= 6
    });
}

/// Fleet imports a Cluster again whenever its status write meets a conflict, and deletes what the agent is using.
/// So agents are started only after this.
fn wait_until_deployed(bed: &Bed, clusters: &[impl AsRef<str>]) {
    let is_deployed = |name: &str| {
        let cluster = bed.cluster(name);
        cluster.at("/status/agentDeployedGeneration").is_number() && cluster.at("/status/agentConfigChanged") != true
    };
    let are_deployed = || clusters.iter().all(|name| is_deployed(name.as_ref()));
    // With pull Secrets, Fleet fails to write its Bundles in one go, and each of up to six imports waits a minute for one.
    within(Duration::from_secs(600), "every import is over", || {
        are_deployed() && {
            wait_until_fleet_rests(bed);
            are_deployed()
        }
    });
}

/// A Bundle's content, but for the one field that the operator adds and Fleet drops. It restarts no pod.
fn without_min_ready(content: &serde_json::Value) -> serde_json::Value {
    serde_json::from_str(&content.to_string().replace(r"  minReadySeconds: 60\n", "")).unwrap()
}
