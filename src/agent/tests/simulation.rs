//! A management cluster's inputs and a downstream cluster in memory, with an API server's defaults.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use crate::{
    agent::{
        agent_state::{AgentState, ChangeKind},
        bundle::LiveBundle,
        diff::{Diff, diff},
        endpoint::Endpoint,
        gate::gate,
        given::Given,
        inputs::{Desired, Inputs, Pacing, Record, Sources},
        installation::Installation,
        interim,
        plan::{Plan, plan},
        render::render,
        resolve::{Origins, resolve},
        settings::Settings,
        snapshot::Snapshot,
        unknown_version::KnownImage,
    },
    api::{
        Cluster, Key, Kind, Object, ObjectExt, ObjectId, SecretExt, Verb, Write, agent_policy::StoredPolicy,
        cluster::ClusterStatus, fleet_agent::Evidence, secret, summary::FleetAgentSummary,
    },
    fleet::{config::Config, image, names, tuning::Tuning},
    json,
    policy::PolicySet,
    problem::Problem,
    time,
};

pub fn pem(content: &str) -> String {
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(content))
}

/// Everything that a user can edit.
#[derive(Clone, Debug)]
pub struct Input {
    pub spec: Value,
    pub labels: Value,
    pub config: Value,
    /// The spec of the workspace's AgentPolicy.
    pub policy: Value,
    pub secret: Endpoint,
    pub process: Tuning,
    pub known_image: Option<KnownImage>,
    pub name: &'static str,
}

impl Default for Input {
    fn default() -> Self {
        Self {
            spec: json!({"kubeConfigSecret": "kubeconfig", "clientID": "id"}),
            labels: json!({}),
            config: json!({"agentImage": "rancher/fleet-agent:v0.16.1", "apiServerURL": "https://localhost:1"}),
            policy: json!({}),
            secret: Endpoint::default(),
            process: Tuning::default(),
            known_image: None,
            name: "edge",
        }
    }
}

impl Input {
    pub fn resolve(&self) -> Result<Settings, Problem> {
        let object =
            json!({"metadata": {"name": self.name, "namespace": "ws", "labels": self.labels}, "spec": self.spec});
        let cluster: Cluster = from_value(object).unwrap();
        let installation = Installation {
            system_namespace: names::DEFAULT_SYSTEM_NAMESPACE,
            config: &Config::parse(&self.config.to_string()).unwrap(),
            process: &self.process,
            controller: None,
            forced_version: None,
        };
        let policy: StoredPolicy = from_value(json!({"metadata": {"namespace": "ws"}, "spec": self.policy})).unwrap();
        let policies = PolicySet::for_cluster(&cluster, "ws", |_| vec![Arc::new(policy.clone().into())]).checked()?;
        resolve(Origins {
            secret: Some(&self.secret),
            known_image: self.known_image.as_ref(),
            ..Origins::new(installation, &cluster, &policies)
        })
    }
}

/// The results of `diff` and `plan`.
#[derive(Debug)]
pub struct Planned {
    pub diff: Diff,
    pub plan: Plan,
    /// The preparation and the writes.
    pub steps: Vec<Write>,
}

impl Planned {
    pub fn kind(&self) -> ChangeKind {
        self.diff.kind()
    }

    pub fn state(&self) -> AgentState {
        self.plan.outcome.state.clone()
    }

    pub fn writes(&self) -> Vec<String> {
        self.steps
            .iter()
            .map(|write| format!("{} {} {}", write.verb_name(), write.id.kind, write.id.key.name()))
            .collect()
    }

    pub fn fields(&self) -> Vec<&str> {
        self.diff.reasons.iter().map(|reason| reason.field.name()).collect()
    }
}

#[derive(Clone, Default)]
pub struct World {
    pub input: Input,
    /// The agent's objects and its Bundle.
    objects: BTreeMap<ObjectId, Value>,
    pub status: ClusterStatus,
    pub pacing: Pacing,
    pub report: FleetAgentSummary,
    pub evidence: Evidence,
    pub given: Given,
    pub seconds: i64,
    pub pods_started: usize,
    uids: usize,
}

impl World {
    /// A world whose agent is installed, registered and checked in.
    pub fn settled(input: Input) -> Self {
        let mut world = Self { input, ..Self::default() };
        world.settle();
        world
    }

    /// Notes that the agent has its settings, as the report and the Cluster's status would.
    pub fn recorded(mut self) -> Self {
        let desired = self.inputs().desired;
        self.given = Given { manifests: Some(render(&desired.settings).digest()), ..desired.given };
        (self.report.applied_digest, self.status.agent_deployed_generation) = (Some(desired.digest), Some(0));
        self
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_second(self.seconds).unwrap()
    }

    pub fn snapshot(&self) -> Snapshot {
        let (mut snapshot, namespace) = (Snapshot::default(), self.input.resolve().unwrap().namespace.value);
        snapshot.is_downstream = true;
        for (id, object) in &self.objects {
            match id.kind {
                Kind::Bundle => snapshot.bundle = Some(LiveBundle::new(from_value(object.clone()).unwrap())),
                _ => snapshot.insert(Object::from_json(object).unwrap()),
            }
            if id.kind == Kind::ConfigMap && id.key.namespace() != namespace {
                snapshot.former_namespaces.push(id.key.namespace().to_owned());
            }
        }
        snapshot
    }

    pub fn settings(&self) -> Settings {
        let mut settings = self.input.resolve().unwrap();
        if settings.url.is_empty() {
            settings.hold_endpoint(self.snapshot().deployed_endpoint(&settings.namespace).as_ref());
        }
        settings
    }

    pub fn inputs(&self) -> Inputs {
        let pull_secret = secret::new(&Key::default(), "kubernetes.io/dockerconfigjson", [(".dockerconfigjson", "{}")]);
        let settings = self.settings();
        let pull_secrets = vec![pull_secret; settings.copied_pull_secrets().len()];
        let desired = Desired::new(settings, pull_secrets, None);
        Inputs {
            sources: Sources {
                cluster_uid: "cluster-uid".to_owned(),
                is_paused: self.input.spec["paused"] == true,
                move_deadline: Duration::from_secs(300),
                bundle_owner: Some("workspace-uid".into()),
                ..Sources::default()
            },
            pacing: self.pacing.clone(),
            heard_at: self.status.agent.last_seen,
            interim: None,
            record: Record {
                status: self.status.clone(),
                report: Arc::new(self.report.clone()),
                evidence: self.evidence.clone(),
                given: self.given.still_wanted(desired.given),
                ..Record::default()
            },
            desired,
        }
    }

    pub fn plan(&self) -> Planned {
        let (mut inputs, snapshot) = (self.inputs(), self.snapshot());
        // Unless a policy paces it, the one cluster is always given its turn.
        inputs.pacing.has_turn |= !(inputs.pacing.is_paced || inputs.pacing.is_rolling_back);
        inputs.interim = interim::choose(&inputs, &render(inputs.settings()), &snapshot, self.now()).map(Box::new);
        let settings = inputs.interim.as_ref().map_or(inputs.settings(), |interim| &interim.settings);
        let diff = diff(&inputs, &render(settings), &snapshot, self.now());
        let mut plan = plan(&inputs, &snapshot, &diff, gate(&inputs, &diff, None, self.now()));
        plan.fill_in(&[("token".to_owned(), "import".to_owned())].into());
        Planned { steps: [&plan.preparation[..], &plan.writes].concat(), diff, plan }
    }

    pub fn settle(&mut self) {
        for _ in 0..8 {
            let plan = self.plan();
            if plan.kind() == ChangeKind::None {
                assert!(plan.steps.is_empty(), "a plan of None writes nothing: {plan:?}");
                return;
            }
            self.apply(&plan.steps);
            self.run_agents();
        }
        panic!("no convergence: {:?}", self.plan());
    }

    pub fn apply(&mut self, writes: &[Write]) {
        for write in writes {
            let object = match (&write.verb, self.objects.remove(&write.id)) {
                (Verb::Create(object) | Verb::Upsert(object), None) => self.created(object.clone()),
                (Verb::Patch(patch), Some(mut object)) => {
                    json::merge(&mut object, patch);
                    object
                }
                (Verb::Delete(params), Some(old)) if json!(params.preconditions)["uid"] == old["metadata"]["uid"] => {
                    continue;
                }
                _ => panic!("the API server would refuse: {write}"),
            };
            self.insert(with_defaults(object));
        }
    }

    fn created(&mut self, mut object: Value) -> Value {
        self.uids += 1;
        let stamps = json!({"uid": self.uids.to_string(), "creationTimestamp": time::format(self.now())});
        json::merge(&mut object["metadata"], &stamps);
        object
    }

    /// Plays the workload controllers, and an agent in each pod that starts.
    pub fn run_agents(&mut self) {
        self.seconds += 1;
        let is_workload = |id: &ObjectId| matches!(id.kind, Kind::Deployment | Kind::StatefulSet);
        let running = self.objects.iter().filter(|(id, live)| is_workload(id) && live["spec"]["replicas"] != 0);
        let wanted: Vec<_> =
            running.map(|(id, live)| (id.key.clone(), live["spec"]["template"]["spec"].clone())).collect();
        assert!(wanted.len() <= 1, "two agents run at once");
        self.objects.retain(|id, pod| id.kind != Kind::Pod || wanted.contains(&(id.key.clone(), pod["spec"].clone())));
        for (key, spec) in wanted {
            if !self.objects.contains_key(&Kind::Pod.id(&key)) {
                let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
                let pod =
                    self.created(json!({"kind": "Pod", "metadata": key.metadata(), "spec": spec, "status": status}));
                self.insert(pod);
                self.pods_started += 1;
                self.register(&key);
            }
            (self.status.agent.namespace, self.status.agent.last_seen) = (key.namespace().to_owned(), Some(self.now()));
        }
    }

    fn register(&mut self, key: &Key) {
        let snapshot = self.snapshot();
        let agent = snapshot.agent(key.namespace());
        assert!(agent.config_map().is_some(), "the agent cannot start without its ConfigMap");
        self.objects.remove(&Kind::Secret.id(&key.sibling(names::BOOTSTRAP_SECRET)));
        let Some(bootstrap) = agent.secret(names::BOOTSTRAP_SECRET).filter(|_| agent.credential().is_none()) else {
            return;
        };
        assert!(agent.config().labels.is_object(), "the agent crashes without labels");
        let kubeconfig = json!({"clusters": [{"cluster": {
            "server": bootstrap.entry("apiServerURL"),
            "certificate-authority-data": BASE64_STANDARD.encode(bootstrap.entry("apiServerCA")),
        }}]});
        let kubeconfig = kubeconfig.to_string();
        let entries = [("kubeconfig", &*kubeconfig), ("clusterNamespace", "ws"), ("clusterName", self.input.name)];
        self.apply(&[Write::create(&secret::new(key, "Opaque", entries))]);
    }

    pub fn insert(&mut self, object: Value) {
        self.objects.insert(Object::from_json(&object).unwrap().id(), object);
    }

    /// `null` if there is none.
    pub fn object(&self, kind: Kind, name: &str) -> Value {
        self.objects.get(&kind.id(&self.settings().key(name))).cloned().unwrap_or_default()
    }

    /// Takes away the object that is named after the agent.
    pub fn remove(&mut self, kind: Kind) -> Value {
        self.objects.remove(&kind.id(&self.settings().key(names::AGENT))).unwrap()
    }

    /// Takes away an object of any namespace.
    pub fn take(&mut self, kind: Kind, name: &str) -> Value {
        let mut taken = self.objects.extract_if(.., |id, _| id.kind == kind && id.key.name() == name);
        taken.next().unwrap_or_else(|| panic!("there is no {kind} {name}")).1
    }

    pub fn edit(&mut self, kind: Kind, edit: impl FnOnce(&mut Value)) {
        let mut object = self.remove(kind);
        edit(&mut object);
        self.insert(object);
    }
}

/// Fills in what an API server would.
fn with_defaults(mut object: Value) -> Value {
    let default = |value: &mut Value, default: Value| {
        if value.is_null() {
            *value = default;
        }
    };
    if object["kind"] == "PriorityClass" {
        default(&mut object["preemptionPolicy"], "PreemptLowerPriority".into());
    }
    if object["kind"] == "Deployment" {
        default(&mut object["spec"]["replicas"], 1.into());
        default(&mut object["spec"]["strategy"]["type"], "RollingUpdate".into());
        let pod = &mut object["spec"]["template"]["spec"];
        default(&mut pod["securityContext"], json!({}));
        default(&mut pod["dnsPolicy"], "ClusterFirst".into());
        for container in pod["containers"].as_array_mut().unwrap() {
            let policy = image::default_pull_policy(container["image"].as_str().unwrap());
            default(&mut container["imagePullPolicy"], policy.into());
            default(&mut container["terminationMessagePolicy"], "File".into());
            let variables = container.get_mut("env").and_then(Value::as_array_mut).into_iter().flatten();
            for variable in variables.filter(|variable| !variable["valueFrom"]["fieldRef"].is_null()) {
                default(&mut variable["valueFrom"]["fieldRef"]["apiVersion"], "v1".into());
            }
        }
    }
    object
}
