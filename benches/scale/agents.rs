//! An agent for each agent Deployment, with no pod: it registers, and later checks in once.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use bed::{Api, Credential, Enrolment, Json as _, WORKSPACE, yaml};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    mirror::Mirror,
    options::{Contender, Options},
};

#[derive(Clone)]
pub struct Agents {
    pub deployments: Mirror,
    shared: Arc<Shared>,
}

#[derive(Clone)]
pub struct Agent {
    pub credential: Credential,
    pub registered: Instant,
    pub checked_in: Option<Instant>,
}

struct Shared {
    management: Api,
    downstream: Api,
    contender: Contender,
    poll: Duration,
    first_check_in: Duration,
    /// By namespace.
    agents: Mutex<HashMap<String, Agent>>,
    is_stopping: AtomicBool,
}

impl Agents {
    pub fn start(management: &Api, downstream: &Api, contender: Contender, options: &Options) -> Self {
        let shared = Arc::new(Shared {
            management: management.clone(),
            downstream: downstream.clone(),
            contender,
            poll: options.poll,
            first_check_in: options.first_check_in,
            agents: Mutex::default(),
            is_stopping: AtomicBool::default(),
        });
        let for_watch = shared.clone();
        let deployments = Mirror::start(downstream, "deployments", move |deployments, deployment| {
            let (shared, deployments, deployment) = (for_watch.clone(), deployments.clone(), deployment.clone());
            shared.agents.lock().remove(deployment.namespace());
            std::thread::spawn(move || shared.run(&deployment, &deployments));
        });
        Self { deployments, shared }
    }

    /// `None` until the agent of the newest Deployment there has a credential.
    pub fn get(&self, namespace: &str) -> Option<Agent> {
        self.shared.agents.lock().get(namespace).cloned()
    }

    /// From now on none registers or checks in by itself.
    pub fn stop(&self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
    }
}

impl Shared {
    fn run(&self, deployment: &Value, deployments: &Mirror) -> Option<()> {
        let namespace = deployment.namespace();
        let goes_on = || deployments.holds(deployment) && !self.is_stopping.load(Ordering::Relaxed);
        let mut credential = self.retry(goes_on, || self.register(namespace, goes_on))?;
        let _ = self.downstream.try_delete("secrets", &format!("{namespace}/fleet-agent-bootstrap"));

        // From here on all share one pool of connections, or a large fleet would run out of files.
        credential.api = self.management.with_token(&credential.api.token);
        let agent = Agent { credential, registered: Instant::now(), checked_in: None };
        self.retry(goes_on, || Some(self.agents.lock().insert(namespace.to_owned(), agent.clone())))?;
        sleep(self.first_check_in);
        self.retry(goes_on, || agent.credential.check_in(namespace).then_some(()))?;
        self.agents.lock().get_mut(namespace)?.checked_in = Some(Instant::now());
        Some(())
    }

    fn register(&self, namespace: &str, goes_on: impl Fn() -> bool) -> Option<Credential> {
        if let Ok(stored) = self.downstream.try_get("secrets", &format!("{namespace}/fleet-agent")) {
            if let Some(credential) = Some(Credential::from_secret(&stored)).filter(Credential::works) {
                return Some(credential);
            }
            self.downstream.try_delete("secrets", &stored.key()).ok()?;
        }
        let Some(enrolment) = Enrolment::as_agent(&self.downstream, namespace) else {
            if self.contender == Contender::Fleet {
                self.fill_in_token(namespace);
            }
            return None;
        };
        sleep(self.poll);
        let credential = self.retry(goes_on, || enrolment.collect().filter(Credential::works))?;
        self.downstream.try_create(credential.to_secret(namespace)).ok().map(|_| credential)
    }

    /// Under load, Fleet now and then installs an agent with an empty token and leaves it so. Its run would never end.
    fn fill_in_token(&self, namespace: &str) -> Option<()> {
        let bootstrap = self.downstream.try_get("secrets", &format!("{namespace}/fleet-agent-bootstrap")).ok();
        let bootstrap = bootstrap.filter(|secret| secret.secret("token").is_empty())?;
        let source =
            self.management.try_get("secrets", &format!("{WORKSPACE}/{}", bootstrap.secret("tokenName"))).ok()?;
        let patch = json!({"stringData": {"token": yaml(&source.secret("values")).text("/token")}});
        println!("  {namespace}: Fleet left an empty token, which is filled in for it");
        self.downstream.try_patch("secrets", &bootstrap.key(), patch).ok().map(drop)
    }

    fn retry<T>(&self, goes_on: impl Fn() -> bool, attempt: impl Fn() -> Option<T>) -> Option<T> {
        while goes_on() {
            match attempt() {
                None => sleep(self.poll),
                done => return done,
            }
        }
        None
    }
}
