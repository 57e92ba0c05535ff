//! What every reconcile can reach. A new one is made for each term as leader, so nothing stale survives.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::Value;

use super::{agent::Memories, caches::Caches, handover::Handover, signing_keys::SigningKeys};
use crate::{
    agent::{endpoint::Endpoint, resolve::Installation, unknown_version},
    api::{Key, Kind, ObjectId, RawObject, Write},
    digest::Digest,
    fleet::{
        config::Config,
        names,
        objectset::Owner,
        tuning::{FleetController, Tuning},
        version::Version,
    },
    problem::{Cause, Problem},
    runtime::{
        client::{Client, WriteGate},
        error::RequestError,
        queue::Queue,
    },
    telemetry::{
        Telemetry,
        events::{self, Severity},
    },
};

#[derive(Clone, Default)]
pub struct Options {
    pub system_namespace: String,
    pub tuning: Tuning,
    pub forced_version: Option<Version>,
    pub on_unknown_version: unknown_version::Mode,
    pub repair_interval: Duration,
    /// Over the whole fleet.
    pub repairs_per_minute: u32,
    /// How long work in progress can hold a restart.
    pub hold_deadline: Duration,
    pub move_deadline: Duration,
    pub clusters_per_token: usize,
    /// The credential plugins that kubeconfigs may run.
    pub allowed_commands: Vec<String>,
    /// Look and report, but write nothing.
    pub is_observing: bool,
    /// How we reach the management cluster, which is how the local agent does.
    pub own_endpoint: Endpoint,
    /// Our own credentials as a kubeconfig's `user`.
    pub own_user: Value,
}

pub struct Queues {
    /// By Cluster.
    pub agents: Queue,
    pub tokens: Queue,
    /// By workspace and clientID.
    pub registrations: Queue,
    /// By the name of a registration that is gone.
    pub orphans: Queue,
    pub bootstrap: Queue,
    pub rollouts: Queue,
}

impl Queues {
    pub fn wake_bootstrap(&self) {
        self.bootstrap.add(&Key::global("bootstrap"));
    }
}

pub struct Context {
    pub options: Options,
    pub client: Client,
    pub caches: Caches,
    pub queues: Queues,
    pub telemetry: Arc<Telemetry>,
    pub agents: Memories,
    /// For each token, a digest of what its values Secret was last checked against.
    pub checked_values: Mutex<HashMap<Key, Digest>>,
    pub new_values: Handover,
    pub signing_keys: SigningKeys,
    /// The last agent image whose manifest we knew, if any, once it has been recorded or looked up.
    pub known_image: tokio::sync::Mutex<Option<Option<String>>>,
    /// A digest of the settings for which the local Cluster was last written.
    pub bootstrapped: Mutex<Option<Digest>>,
    /// Secrets that `plan` is to assume in place of the stored ones.
    pub proposed_secrets: Mutex<HashMap<Key, Value>>,
    gate: WriteGate,
    last_good_config: Mutex<Option<Arc<Config>>>,
}

/// Fleet's settings at one moment.
pub struct Fleet<'a> {
    options: &'a Options,
    pub config: Arc<Config>,
    pub controller: Option<Arc<FleetController>>,
}

impl Fleet<'_> {
    pub fn installation(&self) -> Installation<'_> {
        Installation {
            system_namespace: &self.options.system_namespace,
            config: &self.config,
            process: &self.options.tuning,
            controller: self.controller.as_deref(),
            forced_version: self.options.forced_version,
        }
    }

    /// For what must go on whatever the version, such as registration.
    pub fn version_or_newest(&self) -> Version {
        self.installation().version().map_or(Version::NEWEST, |version| *version)
    }
}

/// Why a reconcile stopped.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It will not pass by itself, so the user must hear of it.
    #[error(transparent)]
    Problem(Problem),
    /// A request to the management cluster that is worth repeating.
    #[error(transparent)]
    Transient(RequestError),
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        match error.code() {
            Some(400 | 403 | 413 | 422) => {
                let remedy = "Check that object, the operator's RBAC and the admission policy.";
                Self::Problem(Problem::new(Cause::ManagementError, "Management cluster", error, remedy))
            }
            _ => Self::Transient(error),
        }
    }
}

/// Sets a problem aside to be reported, and leaves a transient error to `?`.
pub fn settle<T>(result: Result<T, Failure>) -> Result<Result<T, Problem>, RequestError> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Failure::Problem(problem)) => Ok(Err(problem)),
        Err(Failure::Transient(error)) => Err(error),
    }
}

impl Context {
    pub fn new(options: Options, client: Client, gate: WriteGate, telemetry: Arc<Telemetry>) -> Arc<Self> {
        let queue = |name| Queue::new(name, telemetry.metrics.queue(name));
        Arc::new(Self {
            caches: Caches::new(&options.system_namespace),
            queues: Queues {
                agents: queue("agent"),
                tokens: queue("token"),
                registrations: queue("registration").hiding_names(),
                orphans: queue("cleanup"),
                bootstrap: queue("bootstrap"),
                rollouts: queue("rollout"),
            },
            agents: Memories::default(),
            checked_values: Mutex::default(),
            new_values: Handover::default(),
            signing_keys: SigningKeys::default(),
            known_image: Default::default(),
            bootstrapped: Mutex::default(),
            last_good_config: Mutex::default(),
            options,
            client: client.gated(gate.clone()),
            gate,
            telemetry,
            proposed_secrets: Mutex::default(),
        })
    }

    /// The name of both Fleet's ConfigMap and its Deployment.
    pub fn fleet_key(&self) -> Key {
        Key::new(&self.options.system_namespace, names::CONTROLLER)
    }

    /// Fails while the ConfigMap is missing or broken, so that no agent changes on a guess.
    pub fn fleet(&self) -> Result<Fleet<'_>, Problem> {
        let key = self.fleet_key();
        let invalid = |fault: &str, remedy| Problem::new(Cause::InvalidConfig, Kind::ConfigMap.id(&key), fault, remedy);
        let config = match self.caches.config.get(&key).as_deref() {
            Some(Ok(config)) => config.clone(),
            Some(Err(fault)) => return Err(invalid(fault, "Correct it. Agents are left as they are until then.")),
            None => return Err(invalid("it does not exist", "Install Fleet, or check --namespace.")),
        };
        *self.last_good_config.lock() = Some(config.clone());
        Ok(self.fleet_with(config))
    }

    /// For what must go on while the ConfigMap is broken. Fails only if it has never been good.
    pub fn last_good_fleet(&self) -> Result<Fleet<'_>, Problem> {
        self.fleet().or_else(|problem| self.last_good_config.lock().clone().map(|c| self.fleet_with(c)).ok_or(problem))
    }

    pub fn last_good_fleet_or_defaults(&self) -> Fleet<'_> {
        self.last_good_fleet().unwrap_or_else(|_| self.fleet_with(Arc::default()))
    }

    fn fleet_with(&self, config: Arc<Config>) -> Fleet<'_> {
        Fleet { options: &self.options, config, controller: self.caches.controller.get(&self.fleet_key()) }
    }

    /// Writes to the management cluster. The caches learn the result at once.
    pub async fn send(&self, write: &Write) -> Result<Value, RequestError> {
        tracing::debug!("{write}");
        let stored = self.client.send(write).await?;
        self.note(&stored);
        Ok(stored)
    }

    /// Reads past the caches.
    pub async fn read(&self, id: &ObjectId) -> Result<Option<Value>, RequestError> {
        Ok(self.client.get(id).await?.inspect(|object| self.note(object)))
    }

    pub async fn secret(&self, key: &Key) -> Result<Option<Value>, RequestError> {
        let proposed = self.proposed_secrets.lock().get(key).cloned();
        if proposed.is_some() { Ok(proposed) } else { self.read(&Kind::Secret.id(key)).await }
    }

    /// Makes a downstream client obey our Leases, and times its requests.
    pub fn downstream(&self, client: Client) -> Client {
        client.gated(self.gate.clone()).timed(self.telemetry.metrics.downstream_duration.clone())
    }

    fn note(&self, object: &Value) {
        if let Ok(raw) = RawObject::from_value(object)
            && let Some(cache) = self.caches.of(ObjectId::of(object).kind)
        {
            cache.note(&raw);
        }
    }

    pub async fn announce(&self, regarding: &Owner<'_>, severity: Severity, reason: &str, message: &str) {
        events::publish(&self.client, regarding, severity, reason, message).await;
    }
}
