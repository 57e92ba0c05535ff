//! A simulated agent. Like the real one, it reads its ConfigMap and Secrets only when it starts.
//!
//! The variable `CLOCK_ERROR` puts its clock that many seconds ahead.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{Api, Credential, Enrolment, Json, deployer::Deployer};

const BOOTSTRAP: &str = "fleet-agent-bootstrap";

/// The namespace of each agent that stored a credential after its bootstrap Secret had been changed.
pub type Overtaken = Arc<Mutex<Vec<String>>>;

enum Stage {
    Starting(Instant),
    Registering(Enrolment, Instant),
    Running { credential: Credential, check_ins: u32, next: Instant },
}

pub struct Simulation {
    api: Api,
    namespace: String,
    pub interval: Duration,
    clock_error: SignedDuration,
    stage: Stage,
    pub deployer: Option<Deployer>,
    pub overtaken: Overtaken,
}

impl Simulation {
    pub fn new(api: &Api, pod: &Value) -> Self {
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
            overtaken: Overtaken::default(),
        }
    }

    fn read(&self, resource: &str, name: &str) -> Option<Value> {
        self.api.try_get(resource, &format!("{}/{name}", self.namespace)).ok()
    }

    pub fn step(&mut self) {
        let retry = || Stage::Starting(Instant::now() + Duration::from_millis(500));
        match &mut self.stage {
            Stage::Starting(at) if *at <= Instant::now() => self.stage = self.start().unwrap_or_else(retry),
            Stage::Registering(enrolment, deadline) => match enrolment.collect() {
                // The API server's authoriser can lag its storage by a moment.
                Some(credential) if credential.works() => {
                    let secret = credential.to_secret(&self.namespace);
                    let _ = self.api.try_delete("secrets", &secret.key());
                    let (stored, used) = (self.api.try_create(secret), enrolment.api.clone());
                    let before = self.read("secrets", BOOTSTRAP);
                    self.stage = stored.map_or_else(|_| retry(), |stored| self.run_with(&stored));
                    let is_newer =
                        |it: &Value| it.secret("apiServerURL") != used.server || it.secret("token") != used.token;
                    if before.iter().chain(&self.read("secrets", BOOTSTRAP)).any(is_newer) {
                        self.overtaken.lock().push(self.namespace.clone());
                    }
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
        if let Some(used) = self.read("secrets", BOOTSTRAP).filter(|it| revision(it) < revision(stored)) {
            let options = json!({"preconditions": {"resourceVersion": used.at("/metadata/resourceVersion")}});
            let path = format!("/api/v1/namespaces/{}/secrets/{BOOTSTRAP}", self.namespace);
            let _ = self.api.request("DELETE", &path, Some(&options));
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
