//! What every reconcile can reach. A new one is made for each term as leader, so nothing stale survives.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{
    caches::Caches,
    error::Failure,
    failures::{Attempt, Failures, Source},
    memory::Memories,
    presence::Presence,
    remedies,
    runner::Runner,
    signing_keys::SigningKeys,
};
use crate::{
    absences::Absences,
    agent::{endpoint::Endpoint, gate::Budgets, installation::Installation, unknown_version},
    api::{Cluster, Key, Kind, Object, ObjectExt, ObjectId, Reference, Write},
    digest::Digest,
    fleet::{
        config::Config,
        names,
        tuning::{FleetController, Tuning},
        version::Version,
    },
    kubernetes::{Client, Readable, RequestError, Transport, WriteFence, kubeconfig::Kubeconfig},
    policy::PolicySet,
    problem::{Cause, Problem},
    registration::objects::TokenValues,
    telemetry::{
        Telemetry,
        events::{self, Severity},
    },
};

/// Each round of the rollout controller looks at every Cluster, so a burst of news is gathered into one.
const GATHERING: Duration = Duration::from_millis(100);
/// With many Clusters it takes longer, so that the rounds keep to a small share of the time.
const GATHERING_PER_CLUSTER: Duration = Duration::from_micros(100);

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
    /// How long a watch can outlast its credential.
    pub revocation_wait: Duration,
    pub clusters_per_token: usize,
    /// The credential plugins that kubeconfigs may run.
    pub allowed_commands: Vec<String>,
    /// Check and report, but write nothing.
    pub is_observing: bool,
    pub presence: Arc<Presence>,
    /// How we reach the management cluster, which is how the local agent does.
    pub own_endpoint: Endpoint,
    /// Its user stands in for Fleet's bootstrap account where that is missing.
    pub own_kubeconfig: Option<Arc<Kubeconfig>>,
}

pub struct Runners {
    pub clusters: Arc<Runner>,
    pub tokens: Arc<Runner>,
    /// By workspace and clientID.
    pub registrations: Arc<Runner>,
    pub cleanup: Arc<Runner>,
    pub bootstrap: Arc<Runner>,
    pub rollouts: Arc<Runner>,
}

pub struct Context {
    pub options: Options,
    pub client: Client,
    pub caches: Caches,
    pub runners: Runners,
    pub telemetry: Arc<Telemetry>,
    pub memories: Memories,
    pub failures: Failures,
    pub budgets: Mutex<Budgets>,
    /// For each token, a digest of what its values Secret was last checked against.
    pub checked_values: Mutex<HashMap<Key, Digest>>,
    /// Imports that wait for the values of a new token, by its UID.
    pub awaited_values: Mutex<HashMap<String, oneshot::Sender<TokenValues>>>,
    pub signing_keys: SigningKeys,
    /// The last agent image whose manifest we knew, if any, once it has been recorded or looked up.
    pub known_image: tokio::sync::Mutex<Option<Option<String>>>,
    /// A digest of the settings for which the local Cluster was last written.
    pub bootstrapped: Mutex<Option<Digest>>,
    /// Secrets that `plan` is to assume in place of the stored ones.
    pub proposed_secrets: Mutex<HashMap<Key, Secret>>,
    fence: WriteFence,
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

impl Context {
    pub fn new(options: Options, transport: Transport, fence: WriteFence, telemetry: Arc<Telemetry>) -> Arc<Self> {
        let runner = |name| Runner::new(name, &telemetry);
        // An observer runs the Cluster controller alone.
        let writer = |name| runner(name).idle(options.is_observing);
        let runners = Runners {
            clusters: runner("agent").lending_slots().into(),
            tokens: writer("token").into(),
            registrations: writer("registration").hiding_names().into(),
            cleanup: writer("cleanup").into(),
            bootstrap: writer("bootstrap").into(),
            rollouts: writer("rollout").into(),
        };
        Arc::new(Self {
            client: Client::management(transport, Some(fence.clone())),
            caches: Caches::new(&options.system_namespace),
            runners,
            memories: Memories::default(),
            failures: Failures::default(),
            budgets: Mutex::new(Budgets::new(options.repairs_per_minute)),
            checked_values: Mutex::default(),
            awaited_values: Mutex::default(),
            signing_keys: SigningKeys::default(),
            known_image: Default::default(),
            bootstrapped: Mutex::default(),
            proposed_secrets: Mutex::default(),
            last_good_config: Mutex::default(),
            options,
            fence,
            telemetry,
        })
    }

    pub fn wake_bootstrap(&self) {
        self.runners.bootstrap.wake(&Key::global("bootstrap"));
    }

    pub fn wake_rollouts(&self) {
        let clusters = self.caches.clusters.len().try_into().unwrap_or(u32::MAX);
        self.runners.rollouts.wake_after(&Key::global("rollouts"), GATHERING.max(GATHERING_PER_CLUSTER * clusters));
    }

    pub fn wake_all_clusters(&self) {
        self.caches.clusters.values().iter().for_each(|cluster| self.runners.clusters.wake(&cluster.key));
    }

    pub fn wake_all_tokens(&self) {
        self.caches.tokens.values().iter().for_each(|token| self.runners.tokens.wake(&token.key()));
    }

    /// One controller serves three kinds, so the name in its keys is `Kind:name`.
    pub fn clean_up_after(&self, owner: &ObjectId) {
        self.runners.cleanup.wake(&owner.key.sibling(&format!("{}:{}", owner.kind, owner.key.name())));
    }

    pub fn forget_cluster(&self, key: &Key) {
        self.failures.forget(key);
        self.forget_agent(key);
    }

    /// A Cluster that is being deleted stands in nobody's way, but its removal can still fail.
    pub fn forget_agent(&self, key: &Key) {
        self.memories.forget(key);
        self.budgets.lock().cancel(key);
        self.telemetry.metrics.census.forget(key);
        self.wake_rollouts();
    }

    /// Takes the end of another controller's reconcile on behalf of a Cluster, which reports it if it keeps failing.
    pub fn note_outcome(&self, cluster: &Key, source: Source, began: Instant, failure: Option<Failure>) {
        let attempt = failure.filter(|_| self.caches.clusters.get(cluster).is_some()).map(|failure| match failure {
            Failure::Problem(problem) => Attempt { began, problem, is_conflict: false },
            Failure::Transient(error) => {
                Attempt { began, problem: remedies::of_management(&error), is_conflict: error.is_stale_view() }
            }
        });
        if self.failures.note(cluster, source, attempt, Instant::now()) {
            self.runners.clusters.wake(cluster);
        }
    }

    pub fn policies(&self, cluster: &Cluster) -> PolicySet {
        PolicySet::for_cluster(cluster, &self.options.system_namespace, |it| self.caches.policies.in_namespace(it))
    }

    /// When agents could not check in, or we would not have seen it.
    pub fn absences(&self, now: Timestamp) -> Absences {
        self.caches.clusters.absences.lock().with(&self.options.presence.absences(now), now)
    }

    /// Lets these offline Clusters, and no others, go to these changes without a turn.
    pub fn release(&self, released: HashMap<Key, Digest>) {
        let before = std::mem::replace(&mut *self.memories.released.lock(), released.clone());
        let new = released.iter().filter(|(key, change)| before.get(key) != Some(change));
        new.for_each(|(key, _)| self.runners.clusters.wake(key));
    }

    /// The write that deletes a Cluster's Bundle, if that is ours to delete.
    pub fn bundle_removal(&self, cluster: &Key) -> Option<Write> {
        let key = cluster.sibling(&names::agent_bundle(cluster.name()));
        let is_ours = self.last_good_fleet().is_ok_and(|fleet| !fleet.config.leave_bundles_alone);
        let bundle = self.caches.bundles.get(&key).filter(|bundle| is_ours && !bundle.is_deleting)?;
        Some(Write::delete(Kind::Bundle.id(&key).with_uid(&bundle.uid)))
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
        self.note(write.id.kind, &stored);
        Ok(stored)
    }

    /// Reads past the caches, which learn the result too.
    pub async fn get<K: Readable + Serialize>(&self, key: &Key) -> Result<Option<K>, RequestError> {
        Ok(self.client.get(key).await?.inspect(|object| self.note(Kind::of::<K>(), &json!(object))))
    }

    /// Like [`Context::get`], for a custom resource or a kind that is known only at run time.
    pub async fn get_json<T: DeserializeOwned>(&self, id: &ObjectId) -> Result<Option<T>, RequestError> {
        let object = self.client.get_json::<Value>(id).await?.inspect(|object| self.note(id.kind, object));
        object.map(|object| serde_json::from_value(object).map_err(|_| RequestError::undecodable(id))).transpose()
    }

    pub async fn object(&self, id: &ObjectId) -> Result<Option<Object>, RequestError> {
        self.get_json(id)
            .await?
            .map(|object| Object::from_json(&object).ok_or_else(|| RequestError::undecodable(id)))
            .transpose()
    }

    pub async fn secret(&self, key: &Key) -> Result<Option<Secret>, RequestError> {
        let proposed = self.proposed_secrets.lock().get(key).cloned();
        if proposed.is_some() { Ok(proposed) } else { self.get(key).await }
    }

    /// Makes a downstream client obey our Leases, and times its requests.
    pub fn downstream(&self, transport: Transport) -> Client {
        Client::downstream(transport, self.fence.clone(), self.telemetry.metrics.downstream_duration.clone())
    }

    fn note(&self, kind: Kind, object: &Value) {
        self.caches.of(kind).inspect(|cache| cache.note(object));
    }

    pub async fn announce(&self, regarding: Reference, severity: Severity, reason: &str, message: &str) {
        events::publish(&self.client, regarding, severity, reason, message).await;
    }
}
