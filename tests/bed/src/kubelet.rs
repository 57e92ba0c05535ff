//! Stands in for a kubelet: it runs an agent for each agent pod, for as long as the Pod object exists.
//!
//! Like the real one, the simulated agent reads its ConfigMap and Secrets only when it starts. An image with
//! `broken` in its name cannot be pulled, one with `mute` starts and does nothing, and one with `crashing` is ready
//! for a moment. The variable `CLOCK_ERROR` puts the agent's clock that many seconds ahead.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{Api, Credential, Enrolment, Json, Plane, deployer::Deployer};

/// Called again and again, and dropped when its pod goes.
type Agent = Box<dyn FnMut()>;
/// Starts a pod's agent.
pub type Runtime = Box<dyn Fn(&Value) -> Agent + Send>;

/// Stops when dropped, and all its agents with it.
pub struct Kubelet {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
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
        let for_agents = api.clone();
        Self::running(
            api,
            Box::new(move |pod| {
                let mut agent = Simulation { interval, ..Simulation::new(&for_agents, pod) };
                Box::new(move || agent.step())
            }),
        )
    }

    /// Eager agents that also apply their BundleDeployments.
    pub fn deploying(plane: &Arc<Plane>) -> Self {
        let for_agents = plane.clone();
        let runtime = move |pod: &Value| -> Agent {
            if pod.text("/metadata/ownerReferences/0/kind") == "Job" {
                return try_credential_aside(&for_agents, pod);
            }
            let (interval, deployer) = (Duration::from_secs(1), Some(Deployer::new(&for_agents, pod.namespace())));
            let mut agent = Simulation { interval, deployer, ..Simulation::new(&for_agents, pod) };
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
        Self { shared, thread: Some(std::thread::spawn(move || run(&api, &runtime, &for_thread))) }
    }

    /// How many agent pods have started in the namespace.
    pub fn starts(&self, namespace: &str) -> usize {
        self.shared.starts.lock().iter().filter(|started| *started == namespace).count()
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

enum Stage {
    Starting(Instant),
    Registering(Enrolment, Instant),
    Running { credential: Credential, check_ins: u32, next: Instant },
}

struct Simulation {
    api: Api,
    namespace: String,
    interval: Duration,
    clock_error: SignedDuration,
    stage: Stage,
    deployer: Option<Deployer>,
}

impl Simulation {
    fn new(api: &Api, pod: &Value) -> Self {
        let env = pod.items("/spec/containers").iter().flat_map(|container| container.items("/env"));
        let variable = |name: &str| env.clone().rfind(|it| it["name"] == name).map_or("", |it| it.text("/value"));
        let seconds = variable("CHECKIN_INTERVAL").strip_suffix('s').and_then(|seconds| seconds.parse().ok());
        let interval = Duration::from_secs(seconds.filter(|seconds| *seconds > 0).unwrap_or(900));
        Self {
            api: api.clone(),
            namespace: pod.namespace().to_owned(),
            interval,
            clock_error: SignedDuration::from_secs(variable("CLOCK_ERROR").parse().unwrap_or_default()),
            stage: Stage::Starting(Instant::now()),
            deployer: None,
        }
    }

    fn read(&self, resource: &str, name: &str) -> Option<Value> {
        self.api.try_get(resource, &format!("{}/{name}", self.namespace)).ok()
    }

    fn step(&mut self) {
        let retry = || Stage::Starting(Instant::now() + Duration::from_millis(500));
        match &mut self.stage {
            Stage::Starting(at) if *at <= Instant::now() => self.stage = self.start().unwrap_or_else(retry),
            Stage::Registering(enrolment, deadline) => match enrolment.collect() {
                // The API server's authoriser can lag its storage by a moment.
                Some(credential) if credential.works() => {
                    let secret = credential.to_secret(&self.namespace);
                    let _ = self.api.try_delete("secrets", &secret.key());
                    self.stage = self.api.try_create(secret).map_or_else(|_| retry(), |stored| self.run_with(&stored));
                }
                _ if *deadline < Instant::now() => self.stage = retry(),
                _ => {}
            },
            Stage::Running { credential, check_ins, next } if *next <= Instant::now() => {
                *check_ins += u32::from(credential.check_in_at(&self.namespace, Timestamp::now() + self.clock_error));
                // The real agent first checks in after 15 s. Twice at once keeps tests quick, and still
                // puts a check-in into a later second than the registration.
                *next = Instant::now() + if *check_ins < 2 { Duration::from_millis(1050) } else { self.interval };
            }
            Stage::Running { credential, .. } => self.deployer.iter_mut().for_each(|it| it.step(credential)),
            _ => {}
        }
    }

    /// The real agent discards any bootstrap Secret, even one that is meant to replace this credential.
    /// One test stages that race. Here it would add a repair to any test, by chance.
    fn run_with(&self, stored: &Value) -> Stage {
        let revision = |secret: &Value| secret.text("/metadata/resourceVersion").parse::<u64>().ok();
        if let Some(used) = self.read("secrets", "fleet-agent-bootstrap").filter(|it| revision(it) < revision(stored)) {
            let _ = self.api.try_delete("secrets", &used.key());
        }
        Stage::Running { credential: Credential::from_secret(stored), check_ins: 0, next: Instant::now() }
    }

    fn start(&self) -> Option<Stage> {
        self.read("configmaps", "fleet-agent")?;
        if let Some(stored) = self.read("secrets", "fleet-agent").filter(|it| Credential::from_secret(it).works()) {
            return Some(self.run_with(&stored));
        }
        let enrolment = Enrolment::as_agent(&self.api, &self.namespace)?;
        Some(Stage::Registering(enrolment, Instant::now() + Duration::from_secs(20)))
    }
}
