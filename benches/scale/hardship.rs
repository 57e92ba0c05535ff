//! Workloads in which other clusters or objects get in the way.

use std::{
    net::TcpListener,
    time::{Duration, Instant},
};

use bed::{Api, Fault, Proxy, WORKSPACE};
use serde_json::json;

use crate::{
    meter::Outcome,
    mirror::Mirror,
    stage::{Stage, names},
};

/// With [`Options::poll`](crate::options::Options::poll) between them, they span the first timeouts and retries.
const IMPORTS: usize = 12;

pub fn import_beside_slow(stage: &mut Stage, count: usize) -> Outcome {
    let proxy = Proxy::start(&stage.bed.downstream.user("operator"), "");
    proxy.always(Fault::Delay(Duration::from_secs(1)));
    import_beside(stage, count, &proxy.api(), "imports beside clusters that need 1 s a request")
}

pub fn import_beside_hanging(stage: &mut Stage, count: usize) -> Outcome {
    let (silence, real) = (TcpListener::bind("127.0.0.1:0").unwrap(), stage.bed.downstream.user("operator"));
    let server = Api::new(&format!("https://{}", silence.local_addr().unwrap()), &real.ca, &real.token);
    import_beside(stage, count, &server, "imports beside clusters that hang")
}

/// Begins once the manager has taken up all the others. Each import is timed from its Secret to its Deployment.
fn import_beside(stage: &mut Stage, count: usize, server: &Api, workload: &'static str) -> Outcome {
    let others: Vec<String> = names(count).iter().map(|name| format!("{name}-other")).collect();
    stage.add_clusters(&others, server);
    let (clusters, meter) = (Mirror::start(&stage.bed.management, "clusters", |_, _| ()), stage.launch());
    stage.wait_for_all("clientIDs", &others, |_, name| clusters.has_had(&format!("{WORKSPACE}/{name}"), "clientID"));
    let healthy = names(IMPORTS.min(count));
    let mut import = |name: &String| {
        let (started, name) = (Instant::now(), std::slice::from_ref(name));
        stage.add_clusters(name, &stage.bed.downstream.user("operator"));
        let deployed = stage.wait_for_all("the import", name, |stage, name| {
            stage.agents().deployments.has_had(&format!("{name}/fleet-agent"), "")
        })?;
        std::thread::sleep(stage.options.poll.saturating_sub(started.elapsed()));
        Some(deployed.duration_since(started).as_secs_f64())
    };
    let mut times: Vec<f64> = healthy.iter().map_while(&mut import).collect();
    times.sort_by(f64::total_cmp);
    let is_done = times.len() == healthy.len();
    let mut outcome = meter.finish(workload, stage.manager.as_ref(), is_done.then(Instant::now));
    if is_done {
        outcome.add("median seconds", times[times.len() / 2]);
        outcome.add("most seconds", times[times.len() - 1]);
    }
    outcome
}

pub fn start_with_large_registrations(stage: &mut Stage, count: usize) -> Outcome {
    for name in names(count) {
        let spec = json!({"clientID": name, "clientRandom": name, "clusterLabels": {"a": "x".repeat(1_000_000)}});
        stage.bed.management.add("ClusterRegistration", &format!("{WORKSPACE}/{name}"), json!({"spec": spec}));
    }
    // The manager is quiet while it waits for a page, so only an import shows that it has started.
    stage.add_clusters(&names(1), &stage.bed.downstream.user("operator"));
    let meter = stage.launch();
    let ended = stage.wait_for_all("the Bundle", &names(1), |stage, name| stage.bundle_has_had(name, ""));
    let ended = ended.filter(|_| stage.wait_for_rest().is_some());
    meter.finish("a start with registrations of 1 MB", stage.manager.as_ref(), ended)
}
