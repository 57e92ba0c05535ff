//! A management cluster's inputs and a downstream cluster in memory, with an API server's defaults.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    agent::{
        bundle::LiveBundle,
        endpoint::Endpoint,
        observed::Observed,
        plan::{ChangeKind, Plan, Situation, Step, Target, plan},
        render::TokenValues,
        resolve::{Inputs, Installation, resolve},
        settings::Settings,
        unknown_version::KnownImage,
    },
    api::{Key, Kind, ObjectId, RawObject, Write, bundle::BundleDeployment, cluster::Cluster},
    fleet::{config::Config, image, names, tuning::Tuning},
    json::{self, JsonExt},
    problem::Problem,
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
            secret: Endpoint::default(),
            process: Tuning::default(),
            known_image: None,
            name: "edge",
        }
    }
}

impl Input {
    pub fn resolve(&self, deployed: Option<&Endpoint>) -> Result<Settings, Problem> {
        let object =
            json!({"metadata": {"name": self.name, "namespace": "ws", "labels": self.labels}, "spec": self.spec});
        let cluster = Cluster::from_raw(&RawObject::from_value(&object).unwrap(), None);
        let installation = Installation {
            system_namespace: names::DEFAULT_SYSTEM_NAMESPACE,
            config: &Config::parse(&self.config.to_string()).unwrap(),
            process: &self.process,
            controller: None,
            forced_version: None,
        };
        resolve(Inputs {
            secret: Some(&self.secret),
            deployed,
            known_image: self.known_image.as_ref(),
            ..Inputs::new(installation, &cluster, [None; 2])
        })
    }
}

#[derive(Clone, Default)]
pub struct World {
    pub input: Input,
    pub live: Observed,
    pub bundle: Option<Value>,
    pub bundle_deployment: Option<BundleDeployment>,
    pub status: Value,
    pub holds: Vec<crate::agent::plan::Hold>,
    pub is_settled: bool,
    pub admitted: Vec<String>,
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

    fn now(&self) -> Timestamp {
        Timestamp::from_second(self.seconds).unwrap()
    }

    pub fn settings(&self) -> Settings {
        let namespace = self.input.resolve(None).unwrap().namespace.value;
        self.input.resolve(self.observed(&namespace).deployed_endpoint(&namespace).as_ref()).unwrap()
    }

    fn observed(&self, namespace: &str) -> Observed {
        let mut live = self.live.clone();
        let others = live.all(Kind::ConfigMap).map(|map| map.text("/metadata/namespace").to_owned());
        live.former_namespaces = others.filter(|other| other != namespace).collect();
        live
    }

    pub fn plan(&self) -> Plan {
        let settings = self.settings();
        let pull_secret = json!({"type": "kubernetes.io/dockerconfigjson", "data": {".dockerconfigjson": "e30="}});
        plan(Situation {
            settings: &settings,
            now: self.now(),
            live: Some(&self.observed(&settings.namespace)),
            status: &self.status,
            is_paused: self.input.spec["paused"] == true,
            is_silent: false,
            holds: &self.holds,
            is_settled: self.is_settled,
            move_deadline: std::time::Duration::from_secs(300),
            is_previous_dead: false,
            bundle_owner: Some("workspace-uid"),
            bundle: self.bundle.clone().map(LiveBundle::new).as_ref(),
            bundle_deployment: self.bundle_deployment.as_ref(),
            pull_secrets: &vec![pull_secret; settings.copied_pull_secrets().len()],
            is_credential_revoked: false,
            is_bootstrap_stale: false,
            token: Some(&TokenValues::from([("token".to_owned(), "import".to_owned())])),
            admitted: None,
            admitted_before: &self.admitted,
            cluster_uid: "cluster-uid",
            taken_from: None,
        })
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

    pub fn apply(&mut self, steps: &[Step]) {
        for Step { target, write } in steps {
            let id = write.id();
            let existing = match target {
                Target::Management => self.bundle.take(),
                Target::Downstream => self.live.remove(&id),
            };
            let result = match (write, existing) {
                (Write::Create(object) | Write::Upsert(object), None) => Some(self.created(object.clone())),
                (Write::Patch(_, patch), Some(mut object)) => {
                    json::merge(&mut object, patch);
                    Some(object)
                }
                (Write::Delete { uid, .. }, Some(object)) if object.uid() == uid => None,
                (write, _) => panic!("the API server would refuse: {write}"),
            };
            match target {
                Target::Management => self.bundle = result,
                _ => result.into_iter().for_each(|object| self.live.insert(with_defaults(object))),
            }
        }
    }

    pub fn created(&mut self, mut object: Value) -> Value {
        self.uids += 1;
        let stamps = json!({"uid": self.uids.to_string(), "creationTimestamp": json::timestamp(self.now())});
        json::merge(&mut object["metadata"], &stamps);
        object
    }

    /// Plays the workload controllers, and an agent in each pod that starts.
    pub fn run_agents(&mut self) {
        self.seconds += 1;
        let workloads: Vec<Value> =
            self.live.all(Kind::Deployment).chain(self.live.all(Kind::StatefulSet)).cloned().collect();
        let wanted_pods: Vec<Value> = (workloads.iter().filter(|workload| workload.at("/spec/replicas") != 0))
            .map(|workload| {
                let fields = json!({
                    "spec": workload.at("/spec/template/spec"),
                    "status": {"conditions": [{"type": "Ready", "status": "True"}]},
                });
                Kind::Pod.object(&Key::of(workload), fields)
            })
            .collect();
        assert!(wanted_pods.len() <= 1, "two agents run at once");
        for pod in self.live.all(Kind::Pod).cloned().collect::<Vec<_>>() {
            if !wanted_pods.iter().any(|wanted| Key::of(wanted) == Key::of(&pod) && wanted["spec"] == pod["spec"]) {
                self.live.remove(&ObjectId::of(&pod));
            }
        }
        for pod in wanted_pods {
            let namespace = pod.text("/metadata/namespace").to_owned();
            if self.live.get(&ObjectId::of(&pod)).is_none() {
                let pod = self.created(pod);
                self.live.insert(pod);
                self.pods_started += 1;
                self.register(&namespace);
            }
            self.status["agent"] = json!({"namespace": namespace, "lastSeen": json::timestamp(self.now())});
        }
    }

    fn register(&mut self, namespace: &str) {
        assert!(self.live.agent(namespace).config_map().is_some(), "the agent cannot start without its ConfigMap");
        let bootstrap = self.live.remove(&Kind::Secret.named(namespace, names::BOOTSTRAP_SECRET));
        let Some(bootstrap) = bootstrap.filter(|_| self.live.agent(namespace).credential().is_none()) else { return };
        assert!(self.live.agent(namespace).config()["labels"].is_object(), "the agent crashes without labels");
        let kubeconfig = json!({"clusters": [{"cluster": {
            "server": bootstrap.secret_text("apiServerURL"),
            "certificate-authority-data": bootstrap.at("/data/apiServerCA"),
        }}]});
        let kubeconfig = kubeconfig.to_string();
        let data = json::secret_data([
            ("kubeconfig", kubeconfig.as_str()),
            ("clusterNamespace", "ws"),
            ("clusterName", self.input.name),
        ]);
        let credential =
            Kind::Secret.object(&Key::new(namespace, names::AGENT), json!({"type": "Opaque", "data": data}));
        let credential = self.created(credential);
        self.live.insert(credential);
    }

    pub fn object(&self, kind: Kind, name: &str) -> Value {
        self.live.agent(&self.settings().namespace).get(kind, name).cloned().unwrap_or_default()
    }
}

fn with_defaults(mut object: Value) -> Value {
    let default = |value: &mut Value, pointer: &str, default: Value| {
        if value.at(pointer).is_null() {
            json::set(value, pointer, default);
        }
    };
    if object["kind"] == "PriorityClass" {
        default(&mut object, "/preemptionPolicy", "PreemptLowerPriority".into());
    }
    if object["kind"] == "Deployment" {
        default(&mut object, "/spec/replicas", 1.into());
        default(&mut object, "/spec/strategy/type", "RollingUpdate".into());
        default(&mut object, "/spec/template/spec/securityContext", json!({}));
        default(&mut object, "/spec/template/spec/dnsPolicy", "ClusterFirst".into());
        for container in object["spec"]["template"]["spec"]["containers"].as_array_mut().unwrap() {
            let policy = image::default_pull_policy(container.text("/image"));
            default(container, "/imagePullPolicy", policy.into());
            default(container, "/terminationMessagePolicy", "File".into());
            let variables = container.get_mut("env").and_then(Value::as_array_mut).into_iter().flatten();
            for variable in variables.filter(|variable| !variable.at("/valueFrom/fieldRef").is_null()) {
                default(variable, "/valueFrom/fieldRef/apiVersion", "v1".into());
            }
        }
    }
    object
}
