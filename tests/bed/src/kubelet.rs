//! Stands in for a kubelet: it runs an agent for each agent pod, for as long as the Pod object exists.
//!
//! An image with `broken` in its name cannot be pulled, one with `mute` starts and does nothing, and one with
//! `crashing` is ready for a moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    Api, Credential, Json, Plane,
    deployer::Deployer,
    simulation::{Overtaken, Simulation},
};

/// Called again and again, and dropped when its pod goes.
type Agent = Box<dyn FnMut()>;
/// Starts a pod's agent.
pub type Runtime = Box<dyn Fn(&Value) -> Agent + Send>;

/// Stops when dropped, and all its agents with it.
pub struct Kubelet {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    overtaken: Overtaken,
}

#[derive(Default)]
struct Shared {
    is_stopping: AtomicBool,
    /// The namespace of each pod that was started.
    starts: Mutex<Vec<String>>,
    /// Namespaces whose agents hang.
    frozen: Mutex<BTreeSet<String>>,
    /// Namespaces that can pull even a broken image.
    lucky: Mutex<BTreeSet<String>>,
}

impl Kubelet {
    pub fn simulating(api: &Api) -> Self {
        let for_agents = api.clone();
        Self::running(api, Box::new(move |pod| Self::simulate(&for_agents, pod)))
    }

    /// Agents that check in every second, whatever their interval, and so never count as silent.
    pub fn eager(api: &Api) -> Self {
        Self::checking_in_every(api, Duration::from_secs(1))
    }

    pub fn checking_in_every(api: &Api, interval: Duration) -> Self {
        let (for_agents, overtaken) = (api.clone(), Overtaken::default());
        let shared = overtaken.clone();
        let runtime = move |pod: &Value| -> Agent {
            let mut agent = Simulation::new(&for_agents, pod);
            (agent.interval, agent.overtaken) = (interval, shared.clone());
            Box::new(move || agent.step())
        };
        let mut kubelet = Self::running(api, Box::new(runtime));
        kubelet.overtaken = overtaken;
        kubelet
    }

    /// Eager agents that also apply their BundleDeployments.
    pub fn deploying(plane: &Arc<Plane>) -> Self {
        let for_agents = plane.clone();
        let runtime = move |pod: &Value| -> Agent {
            if pod.text("/metadata/ownerReferences/0/kind") == "Job" {
                return try_credential_aside(&for_agents, pod);
            }
            let (interval, deployer) = (Duration::from_secs(1), Some(Deployer::new(&for_agents, pod.namespace())));
            let mut agent = Simulation::new(&for_agents, pod);
            (agent.interval, agent.deployer) = (interval, deployer);
            Box::new(move || agent.step())
        };
        Self::running(plane, Box::new(runtime))
    }

    pub fn simulate(api: &Api, pod: &Value) -> Box<dyn FnMut()> {
        let mut agent = Simulation::new(api, pod);
        Box::new(move || agent.step())
    }

    pub fn running(api: &Api, runtime: Runtime) -> Self {
        let (api, shared) = (api.clone(), Arc::new(Shared::default()));
        let for_thread = shared.clone();
        let thread = Some(std::thread::spawn(move || run(&api, &runtime, &for_thread)));
        Self { shared, thread, overtaken: Overtaken::default() }
    }

    /// How many agent pods have started in the namespace.
    pub fn starts(&self, namespace: &str) -> usize {
        self.shared.starts.lock().iter().filter(|started| *started == namespace).count()
    }

    /// How often an eager agent in the namespace has finished a registration that was out of date by then.
    pub fn overtaken(&self, namespace: &str) -> usize {
        self.overtaken.lock().iter().filter(|other| *other == namespace).count()
    }

    pub fn let_pull(&self, namespace: &str) {
        self.shared.lucky.lock().insert(namespace.to_owned());
    }

    pub fn freeze(&self, namespace: &str, is_frozen: bool) {
        let mut frozen = self.shared.frozen.lock();
        if is_frozen {
            frozen.insert(namespace.to_owned())
        } else {
            frozen.remove(namespace)
        };
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        let outcome = self.thread.take().unwrap().join();
        assert!(outcome.is_ok() || std::thread::panicking(), "an agent has failed");
    }
}

fn run(api: &Api, runtime: &Runtime, shared: &Shared) {
    let mut seen = BTreeSet::new();
    // One per namespace, as the real agents elect a leader.
    let mut agents: BTreeMap<String, (String, Agent)> = BTreeMap::new();
    while !shared.is_stopping.load(Ordering::Relaxed) {
        let (started, mut new) = (Instant::now(), Vec::new());
        if let Ok(mut pods) = api.try_list("pods", "?labelSelector=app%3Dfleet-agent&resourceVersion=0") {
            pods.retain(|pod| pod.at("/metadata/deletionTimestamp").is_null());
            agents.retain(|_, (uid, _)| pods.iter().any(|pod| pod.uid() == uid));
            for pod in &pods {
                let image = pod.text("/spec/containers/0/image");
                let can_start = !image.contains("broken") || shared.lucky.lock().contains(pod.namespace());
                if seen.insert(pod.uid().to_owned()) {
                    new.extend(can_start.then(|| pod.namespace().to_owned()));
                    let _ = api.try_patch("pods", &format!("{}/status", pod.key()), status(pod, can_start));
                }
                if image.contains("crashing") {
                    crash_in_a_moment(api, pod);
                } else if can_start && !image.contains("mute") {
                    agents.entry(pod.namespace().to_owned()).or_insert_with(|| (pod.uid().to_owned(), runtime(pod)));
                }
            }
        }
        let listing = started.elapsed();
        for (namespace, (_, step)) in &mut agents {
            if !shared.frozen.lock().contains(namespace) {
                step();
            }
        }
        shared.starts.lock().extend(new);
        std::thread::sleep(Duration::from_millis(80).max(listing * 6).min(Duration::from_secs(1)));
    }
}

/// On a thread of its own, because a silent server holds it for good.
fn try_credential_aside(api: &Api, pod: &Value) -> Agent {
    let (api, key, mut attempt) = (api.clone(), format!("{}/fleet-agent", pod.namespace()), None::<JoinHandle<()>>);
    Box::new(move || {
        if let Some(Ok(secret)) =
            attempt.as_ref().is_none_or(JoinHandle::is_finished).then(|| api.try_get("secrets", &key))
        {
            attempt = Some(std::thread::spawn(move || {
                Credential::from_secret(&secret).works();
                std::thread::sleep(Duration::from_millis(500));
            }));
        }
    })
}

fn crash_in_a_moment(api: &Api, pod: &Value) {
    let since = pod.condition("Ready").text("/lastTransitionTime").parse::<Timestamp>().ok();
    if pod.condition("Ready")["status"] == "True"
        && since.is_some_and(|since| since + Duration::from_secs(3) < Timestamp::now())
    {
        let _ = api.try_patch("pods", &format!("{}/status", pod.key()), status(pod, false));
    }
}

fn status(pod: &Value, can_start: bool) -> Value {
    let waiting = json!({"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}});
    let container = json!({
        "name": "fleet-agent", "image": pod.at("/spec/containers/0/image"), "imageID": "", "restartCount": 0,
        "ready": can_start, "state": if can_start { json!({"running": {}}) } else { waiting },
    });
    // A pod that works has been ready for long enough, so that no test waits out minReadySeconds.
    let age = Duration::from_secs(if pod.text("/spec/containers/0/image").contains("crashing") { 0 } else { 120 });
    let since = (Timestamp::now() - age).strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    json!({"metadata": {"uid": pod.uid()}, "status": {
        "phase": if can_start { "Running" } else { "Pending" },
        "conditions": [{"type": "Ready", "status": if can_start { "True" } else { "False" }, "lastTransitionTime": since}],
        "containerStatuses": [container],
    }})
}
