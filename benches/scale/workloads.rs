//! The work that each manager is given, and when it counts as done.

use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bed::{Api, Fault, Proxy, Relay, WORKSPACE, until};
use serde_json::json;

use crate::{
    commands,
    meter::{Meter, Outcome, REQUESTS},
    mirror::Mirror,
    options::Contender,
    stage::{Stage, in_parallel, names},
    upgrades::Upgrades,
};

pub const IMPORT: &str = "import";
pub const UNANSWERED: &str = "import where no agent registers";
pub const DISTANT: &str = "import with 100 ms of latency";
pub const NEW_IMAGE: &str = "an image change for all";
pub const CHECKS: &str = "the regular checks";
pub const RESTART: &str = "restart";
pub const ONE_CHANGE: &str = "one Cluster's change";
pub const DEAD: &str = "import with a fifth dead";
pub const LEAN: &str = "import with no unrelated Secrets";
pub const P99: &str = "p99 seconds";
pub const EACH: &str = "requests for each cluster";
pub const DAILY: &str = "requests for each cluster and day";

const NEXT_VERSION: &str = "v0.16.2";
const CHANGES: usize = 100;
const PROXY_DELAY: Duration = Duration::from_millis(100);
const ROUND_TRIP: Duration = Duration::from_millis(100);
const CHECKS_PER_SECOND: usize = 10;
/// Of the default `--repair-interval`.
const INTERVALS_PER_DAY: f64 = 24.0 * 6.0;
/// Twice the number after which the kinds of check repeat.
const INTERVALS: u32 = 12;

fn has_all_agents(stage: &Stage, count: usize) -> bool {
    names(count).iter().all(|name| stage.agents().get(name).is_some())
}

pub fn import_and_restart(stage: &mut Stage, count: usize) -> Vec<Outcome> {
    let mut outcomes = vec![import(stage, count, IMPORT)];
    if has_all_agents(stage, count) {
        outcomes.extend([restart(stage, count), check_ins(stage, &names(count))]);
    }
    outcomes
}

pub fn lifecycle(stage: &mut Stage, count: usize) -> Vec<Outcome> {
    let (mut outcomes, names) = (import_and_restart(stage, count), names(count));
    if has_all_agents(stage, count) {
        let _upgrades = apply_bundles(stage, &names);
        outcomes.push(new_image(stage, &names));
        outcomes.push(single_changes(stage, &names[..count.min(CHANGES)]));
        if stage.contender == Contender::Ours {
            outcomes.extend(commands::plan_and_status(stage));
        }
    }
    outcomes
}

/// Has the agents apply their first Bundles, and later ones for as long as the result is kept.
fn apply_bundles(stage: &mut Stage, names: &[String]) -> Upgrades {
    let upgrades = Upgrades::start(&stage.bed.management, &stage.bed.downstream, stage.agents());
    stage.wait_for_all("first Bundles", names, |_, name| upgrades.has_applied(name).then(Instant::now));
    stage.wait_for_rest();
    upgrades
}

/// Lets the manager come to rest, so that what it does after `ended` is counted too.
fn finish(stage: &Stage, meter: &Meter, workload: &'static str, ended: Option<Instant>) -> Outcome {
    let ended = ended.filter(|_| stage.wait_for_rest().is_some());
    meter.finish(workload, stage.manager.as_ref(), ended)
}

/// Returns when the last cluster had its credential and its Bundle, after waiting for their check-ins too.
pub fn wait_for_import(stage: &mut Stage, names: &[String]) -> Option<Instant> {
    stage.wait_for_all("agents", names, |stage, name| stage.agents().get(name)?.checked_in)?;
    // Only now, because Fleet deletes a cluster's first Bundle when it imports the cluster.
    let bundled = stage.wait_for_all("Bundles", names, |stage, name| stage.bundle_has_had(name, ""))?;
    names.iter().filter_map(|name| Some(stage.agents().get(name)?.registered)).chain([bundled]).max()
}

pub fn import(stage: &mut Stage, count: usize, workload: &'static str) -> Outcome {
    stage.add_clusters(&names(count), &stage.bed.downstream.user("operator"));
    let meter = stage.launch();
    let ended = wait_for_import(stage, &names(count));
    finish(stage, &meter, workload, ended)
}

/// As when the agents' image cannot be pulled. It ends when every Cluster's status says that its agent is deployed.
pub fn import_without_agents(stage: &mut Stage, count: usize) -> Outcome {
    stage.agents().stop();
    stage.add_clusters(&names(count), &stage.bed.downstream.user("operator"));
    let generations = Mirror::of_part(&stage.bed.management, "clusters", "/status/agentDeployedGeneration", |_, _| ());
    let meter = stage.launch();
    let is_deployed = |_: &Stage, name: &str| generations.has_had(&format!("{WORKSPACE}/{name}"), "0");
    let ended = stage.wait_for_all("deployed agents", &names(count), is_deployed);
    meter.finish(UNANSWERED, stage.manager.as_ref(), ended)
}

pub fn import_from_afar(stage: &mut Stage, count: usize) -> Outcome {
    let relay = Relay::start(&stage.bed.downstream.user("operator"));
    relay.set_round_trip(ROUND_TRIP);
    stage.add_clusters(&names(count), &relay.api);
    let meter = stage.launch();
    let ended = wait_for_import(stage, &names(count));
    finish(stage, &meter, DISTANT, ended)
}

/// As many healthy clusters as in a plain import, with a dead one after every fourth.
pub fn import_among_the_dead(stage: &mut Stage, count: usize) -> Outcome {
    let silence = TcpListener::bind("127.0.0.1:0").unwrap();
    let downstream = stage.bed.downstream.user("operator");
    let server = Api::new(&format!("https://{}", silence.local_addr().unwrap()), &downstream.ca, &downstream.token);
    let dead: Vec<String> = names(count).iter().step_by(4).map(|name| format!("{name}-dead")).collect();
    stage.add_clusters(&dead, &server);
    stage.add_clusters(&names(count), &downstream);
    let meter = stage.launch();
    let ended = wait_for_import(stage, &names(count));
    // Nobody rests while there are dead clusters to try again.
    meter.finish(DEAD, stage.manager.as_ref(), ended)
}

/// The proxy refuses until each cluster could have been tried, and then answers them all, slowly.
pub fn reconnect(stage: &mut Stage, count: usize) -> Outcome {
    let proxy = Proxy::start(&stage.bed.downstream.user("operator"), "/k8s/clusters/all");
    proxy.always(Fault::Refuse(503));
    stage.add_clusters(&names(count), &proxy.api());
    stage.launch();
    bed::within(Duration::from_secs(600), "each cluster is refused", || proxy.connections() >= count);

    let (meter, most) = (stage.meter(), Arc::new(AtomicUsize::new(0)));
    let (waiting, most_so_far) = (AtomicUsize::new(0), most.clone());
    proxy.rule(move |_| {
        most_so_far.fetch_max(waiting.fetch_add(1, Relaxed) + 1, Relaxed);
        std::thread::sleep(PROXY_DELAY);
        waiting.fetch_sub(1, Relaxed);
        Fault::None
    });
    let ended = wait_for_import(stage, &names(count));
    let mut outcome = finish(stage, &meter, "reconnect behind a slow proxy", ended);
    outcome.add("most requests in the proxy at once", most.load(Relaxed) as f64);
    outcome
}

fn for_each_cluster(mut outcome: Outcome, count: usize) -> Outcome {
    outcome.add(EACH, outcome.get(REQUESTS) / count as f64);
    outcome
}

fn restart(stage: &mut Stage, count: usize) -> Outcome {
    let meter = stage.launch();
    let ended = stage.wait_for_rest();
    for_each_cluster(meter.finish(RESTART, stage.manager.as_ref(), ended), count)
}

fn check_ins(stage: &Stage, names: &[String]) -> Outcome {
    let (meter, agents) = (stage.meter(), stage.agents());
    in_parallel(names, |name| {
        until("the agent checks in", || agents.get(name).is_some_and(|agent| agent.credential.check_in(name)));
    });
    finish(stage, &meter, "a check-in from each", Some(Instant::now()))
}

/// As in an upgrade of Fleet's chart, the manager restarts. Fleet would not notice the image otherwise.
fn new_image(stage: &mut Stage, names: &[String]) -> Outcome {
    stage.manager = None;
    let image = format!("rancher/fleet-agent:{NEXT_VERSION}");
    stage.bed.configure(json!({"agentImage": image}));
    stage.bed.fleet_deployment(NEXT_VERSION, json!({}), json!(null));
    let meter = stage.launch();
    let ended = stage.wait_for_all("new Deployments", names, |stage, name| {
        stage.agents().deployments.has_had(&format!("{name}/fleet-agent"), &image)
    });
    // A manager may look at the new pods after a while.
    std::thread::sleep(stage.options.aftermath);
    for_each_cluster(finish(stage, &meter, NEW_IMAGE, ended), names.len())
}

/// One after another, each timed from the edit until the downstream Deployment has it.
fn single_changes(stage: &mut Stage, names: &[String]) -> Outcome {
    let (meter, variable) = (stage.meter(), "CHANGED");
    let mut change = |name: &String| {
        let (started, edit) = (Instant::now(), json!({"spec": {"agentEnvVars": [{"name": variable, "value": "1"}]}}));
        stage.bed.management.patch("clusters", &format!("{WORKSPACE}/{name}"), edit);
        let arrived = stage.wait_for_all("the change", std::slice::from_ref(name), |stage, name| {
            stage.agents().deployments.has_had(&format!("{name}/fleet-agent"), variable)
        })?;
        Some(arrived.duration_since(started).as_secs_f64())
    };
    let mut delays: Vec<f64> = names.iter().map_while(&mut change).collect();
    delays.sort_by(f64::total_cmp);
    let mut outcome = finish(stage, &meter, ONE_CHANGE, (delays.len() == names.len()).then(Instant::now));
    for (figure, percent) in [("median seconds", 50), (P99, 99)] {
        if let Some(delay) = delays.get((names.len() * percent).div_ceil(100) - 1) {
            outcome.add(figure, *delay);
        }
    }
    outcome
}

/// Counts for some short intervals, and scales that to a day of the default ones. Fleet makes no such checks.
pub fn regular_checks(stage: &mut Stage, count: usize) -> Outcome {
    import(stage, count, IMPORT);
    let _upgrades = apply_bundles(stage, &names(count));
    let interval = Duration::from_secs(count as u64) / CHECKS_PER_SECOND as u32;
    let start = stage.launch_with(interval);
    // The first interval has the reads of the start among it.
    bed::within(interval + Duration::from_secs(90), "each agent could have been checked", || {
        start.finish(CHECKS, None, None).get("downstream: get deployments") >= count as f64
    });
    let meter = stage.meter();
    std::thread::sleep(interval * INTERVALS);
    let mut outcome = meter.finish(CHECKS, stage.manager.as_ref(), Some(Instant::now()));
    let per_day = |requests: f64| requests / count as f64 / f64::from(INTERVALS) * INTERVALS_PER_DAY;
    outcome.add(DAILY, per_day(outcome.get(REQUESTS)));
    outcome.add("of those, downstream", per_day(outcome.get("downstream: all")));
    outcome
}
