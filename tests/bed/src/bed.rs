//! A management and a downstream control plane, and the steps that most tests share.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::{Arc, LazyLock},
};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use crate::{
    Json, Kubelet, Operator, Plane, base64, documents,
    etcd::{self, Etcd},
    merge, project_file, rancher, tool, until, until_equal, yaml,
};

pub const SYSTEM: &str = "cattle-fleet-system";
pub const REGISTRATION: &str = "cattle-fleet-clusters-system";
pub const WORKSPACE: &str = "fleet-default";
pub const IMAGE: &str = "rancher/fleet-agent:v0.16.1";

type Planes = [Arc<Plane>; 2];

/// The pairs that are free, and how many more may be started.
static POOL: LazyLock<Mutex<(Vec<Planes>, usize)>> = LazyLock::new(|| {
    let threads = std::env::var("RUST_TEST_THREADS").ok().and_then(|text| text.parse().ok());
    Mutex::new((Vec::new(), threads.unwrap_or(4)))
});
static RETURNED: Condvar = Condvar::new();

static OUR_OBJECTS: LazyLock<Vec<Value>> = LazyLock::new(|| read_all("crds"));

fn read_all(folder: &str) -> Vec<Value> {
    let files =
        fs::read_dir(project_file(folder)).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    files.flat_map(|file| documents(&fs::read_to_string(file).unwrap())).collect()
}

fn operators_may(role: &str) -> Value {
    json!({
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "operators"},
        "roleRef": {"kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "Group", "name": "operators"}],
    })
}

pub(crate) fn chart_objects(template: &str) -> Vec<Value> {
    let mut helm = tool("helm4");
    helm.arg("template")
        .arg(project_file("charts/fleet-agent-operator"))
        .args(["--set=image.repository=any,mode=takeover", &format!("--show-only=templates/{template}.yaml")]);
    documents(&String::from_utf8(helm.output().unwrap().stdout).unwrap())
}

/// The rights that the chart gives the operator, so that every test checks that they suffice.
pub fn chart_rights() -> Vec<Value> {
    let objects = chart_objects("rbac");
    let rules: Vec<&Value> = objects.iter().flat_map(|object| object.items("/rules")).collect();
    vec![json!({"kind": "ClusterRole", "metadata": {"name": "chart"}, "rules": rules}), operators_may("chart")]
}

fn start_management(etcd: &Arc<Etcd>, fleet_crds: Vec<Value>, rights: Vec<Value>) -> Plane {
    Plane::start(etcd.clone(), &[fleet_crds, vec![rancher::provisioning_crd()], OUR_OBJECTS.clone(), rights].concat())
}

fn start_planes(etcd: &Arc<Etcd>, fleet_crds: Vec<Value>, rights: Vec<Value>) -> Planes {
    std::thread::scope(|scope| {
        let downstream = scope.spawn(|| Plane::start(etcd.clone(), &[operators_may("cluster-admin")]));
        [start_management(etcd, fleet_crds, rights), downstream.join().unwrap()].map(Arc::new)
    })
}

/// Clusters are named without their workspace unless it is not [`WORKSPACE`]. Each has its agent in
/// the downstream namespace of its own name.
pub struct Bed {
    pub management: Arc<Plane>,
    pub downstream: Arc<Plane>,
    binary: PathBuf,
    config: Mutex<Value>,
    is_pooled: bool,
}

fn key(cluster: &str) -> String {
    if cluster.contains('/') { cluster.to_owned() } else { format!("{WORKSPACE}/{cluster}") }
}

impl Bed {
    /// A pair from the pool, emptied, with stand-ins for Fleet's CRDs and a valid ConfigMap.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let mut pool = POOL.lock();
        RETURNED.wait_while(&mut pool, |(free, unstarted)| free.is_empty() && *unstarted == 0);
        let free = pool.0.pop();
        pool.1 -= usize::from(free.is_none());
        drop(pool);
        let planes = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| match free {
            Some(planes) => planes.map(|plane| {
                plane.reset();
                plane
            }),
            None => start_planes(&etcd::SHARED, read_all("crds/stand-ins"), chart_rights()),
        }));
        let planes = planes.unwrap_or_else(|panic| {
            POOL.lock().1 += 1;
            RETURNED.notify_one();
            std::panic::resume_unwind(panic)
        });
        Self::on(binary.into(), planes, true)
    }

    /// A pair of its own, with these CRDs for Fleet's kinds. So is its etcd: the remains of a large fleet slow one down.
    pub fn dedicated(binary: impl Into<PathBuf>, fleet_crds: Option<Vec<Value>>) -> Self {
        let crds = fleet_crds.unwrap_or_else(|| read_all("crds/stand-ins"));
        Self::on(binary.into(), start_planes(&etcd::start(), crds, vec![operators_may("cluster-admin")]), false)
    }

    /// A second management cluster, for the same downstream one.
    pub fn with_other_management(&self, fleet_crds: Option<Vec<Value>>) -> Self {
        let crds = fleet_crds.unwrap_or_else(|| read_all("crds/stand-ins"));
        let management = start_management(&etcd::start(), crds, vec![operators_may("cluster-admin")]);
        Self::on(self.binary.clone(), [Arc::new(management), self.downstream.clone()], false)
    }

    fn on(binary: PathBuf, [management, downstream]: Planes, is_pooled: bool) -> Self {
        let bed = Self { management, downstream, binary, config: Mutex::default(), is_pooled };
        bed.furnish();
        bed
    }

    /// Gives an empty management cluster its namespaces and a valid ConfigMap.
    pub fn furnish(&self) {
        for namespace in [SYSTEM, WORKSPACE] {
            self.management.add("Namespace", namespace, json!({}));
        }
        *self.config.lock() = Value::Null;
        self.configure(json!({
            "agentImage": IMAGE,
            "agentTLSMode": "strict",
            "apiServerURL": self.management.server,
            "apiServerCA": base64(&self.management.ca),
        }));
    }

    /// Starts over, with the same addresses and CAs.
    pub fn reset(&self) {
        self.management.reset();
        self.downstream.reset();
        self.furnish();
    }

    /// A second URL of the management cluster.
    pub fn other_url(&self) -> String {
        self.management.server.replace("127.0.0.1", "localhost")
    }

    /// Merges changes into the `fleet-controller` ConfigMap, which is written as block YAML.
    pub fn configure(&self, changes: Value) {
        let mut config = self.config.lock();
        merge(&mut config, changes);
        self.write_config(&serde_yaml::to_string(&*config).unwrap());
    }

    pub fn write_config(&self, text: &str) {
        let metadata = json!({"namespace": SYSTEM, "name": "fleet-controller"});
        self.management.apply(json!({"kind": "ConfigMap", "metadata": metadata, "data": {"config": text}}));
    }

    /// Fleet's own Deployment, with one container. Nothing runs it.
    pub fn fleet_deployment(&self, version: &str, container: Value, tolerations: Value) {
        let mut ours = json!({"name": "fleet-agentmanagement", "image": format!("rancher/fleet:{version}")});
        merge(&mut ours, container);
        let labels = json!({"app": "fleet-controller"});
        self.management.apply(
        json!({"kind": "Deployment", "metadata": {"namespace": SYSTEM, "name": "fleet-controller"}, "spec": {
            "replicas": 0,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [ours], "tolerations": tolerations}},
        }}),
    );
    }

    /// The binary with no inherited environment but the management cluster's kubeconfig.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        let kubeconfig = self.management.kubeconfig_file(&self.management.user("operator"));
        command.env_clear().env("KUBECONFIG", kubeconfig).args(arguments);
        command
    }

    pub fn run_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&[&["run", "--namespace", SYSTEM, "--log-level=debug"], arguments].concat());
        command.env("CATTLE_ELECTION_RETRY_PERIOD", "500ms");
        command
    }

    /// Starts the only operator, and waits until it works. It need not outwait a killed one's Lease.
    pub fn operator(&self, arguments: &[&str]) -> Operator {
        self.operator_from(self.run_command(arguments))
    }

    pub fn operator_from(&self, command: Command) -> Operator {
        let _ = self.management.try_delete("leases", &format!("{SYSTEM}/fleet-agent-operator"));
        let operator = Operator::start(command);
        operator.wait_for_log("started");
        operator
    }

    pub fn agents(&self) -> Kubelet {
        Kubelet::simulating(&self.downstream)
    }

    /// Creates or changes the Cluster's kubeconfig Secret. `entries` go beside or replace `value`.
    pub fn kubeconfig_secret(&self, cluster: &str, entries: Value) {
        let mut data = json!({"value": self.downstream.user("operator").kubeconfig().to_string()});
        merge(&mut data, entries);
        let key = key(cluster);
        let (namespace, name) = key.split_once('/').unwrap();
        let metadata = json!({"namespace": namespace, "name": format!("{name}-kubeconfig")});
        self.management.apply(json!({"kind": "Secret", "metadata": metadata, "stringData": data}));
    }

    /// Creates a Cluster that names its kubeconfig Secret.
    pub fn add_cluster(&self, cluster: &str, changes: Value) -> Value {
        let name = cluster.rsplit('/').next().unwrap();
        let mut spec = json!({"kubeConfigSecret": format!("{name}-kubeconfig"), "agentNamespace": name});
        merge(&mut spec, changes);
        self.management.add("Cluster", &key(cluster), json!({"spec": spec}))
    }

    pub fn import(&self, cluster: &str, spec: Value) -> Value {
        self.kubeconfig_secret(cluster, json!({}));
        self.add_cluster(cluster, spec)
    }

    /// Changes the Cluster's spec, and waits until the report speaks of that.
    #[track_caller]
    pub fn edit(&self, cluster: &str, spec: Value) {
        let generation =
            self.management.patch("clusters", &key(cluster), json!({"spec": spec}))["metadata"]["generation"].as_i64();
        until("the edit is reported", || self.report(cluster).at("/status/observedGeneration").as_i64() >= generation);
    }

    /// Creates or changes a namespace's AgentPolicy `default`.
    pub fn policy(&self, namespace: &str, spec: Value) {
        self.named_policy(&format!("{namespace}/default"), spec);
    }

    pub fn named_policy(&self, key: &str, spec: Value) {
        let (namespace, name) = key.split_once('/').unwrap();
        let metadata = json!({"namespace": namespace, "name": name});
        self.management.apply(json!({"kind": "AgentPolicy", "metadata": metadata, "spec": spec}));
    }

    pub fn annotate(&self, cluster: &str, name: &str, value: Value) {
        self.management.patch(
            "clusters",
            &key(cluster),
            json!({"metadata": {"annotations": {format!("fleet-agent-operator.io/{name}"): value}}}),
        );
    }

    /// Empties the management cluster, gives it a new signing key, and returns what a backup of these kinds held.
    pub fn lose_management(&self, kinds: &[&str]) -> Vec<Value> {
        let mut backup = Vec::new();
        for resource in kinds {
            for mut object in self.management.list(resource, WORKSPACE) {
                let kind = object["kind"].as_str().unwrap_or("Secret").to_owned();
                merge(
                    &mut object,
                    json!({"kind": kind, "metadata": {"uid": null, "resourceVersion": null, "managedFields": null}}),
                );
                backup.push(object);
            }
        }
        let config = self.config.lock().clone();
        self.management.reset();
        self.management.replace_signing_key();
        self.furnish();
        self.configure(config);
        backup
    }

    pub fn cluster(&self, cluster: &str) -> Value {
        self.management.get("clusters", &key(cluster))
    }

    pub fn report(&self, cluster: &str) -> Value {
        self.management.get("fleetagents", &key(cluster))
    }

    /// Waits for a reason on the report's Ready condition, and returns its message.
    #[track_caller]
    pub fn wait_for(&self, cluster: &str, state: &str) -> String {
        let mut message = String::new();
        until_equal(state, || {
            let report = self.report(cluster);
            let (reason, text) =
                (report.condition("Ready").text("/reason"), report.condition("Ready").text("/message"));
            text.clone_into(&mut message);
            if reason == state { state.to_owned() } else { format!("{cluster}: {reason}: {text}") }
        });
        message
    }

    /// The recorded changes, oldest first, each as its kind and fields: `Rollout image env`.
    pub fn history(&self, cluster: &str) -> Vec<String> {
        let line = |change: &Value| {
            let fields = change.items("/reasons").iter().map(|reason| reason.text("/field"));
            [change.text("/kind")].into_iter().chain(fields).collect::<Vec<_>>().join(" ")
        };
        self.report(cluster).items("/status/changes").iter().rev().map(line).collect()
    }

    /// Waits until the agent is Ready after exactly these changes since its installation.
    #[track_caller]
    pub fn wait_for_history(&self, cluster: &str, changes: &[&str]) {
        until_equal([&["Reregister agent"], changes].concat(), || self.history(cluster));
        self.wait_for(cluster, "Ready");
    }

    /// A setting's value and source.
    pub fn setting(&self, cluster: &str, name: &str) -> (String, String) {
        let report = self.report(cluster);
        let setting = report.items("/status/settings").iter().find(|s| s["name"] == name).unwrap_or(&Value::Null);
        (setting.text("/value").to_owned(), setting.text("/source").to_owned())
    }

    pub fn deployment(&self, namespace: &str) -> Value {
        self.downstream.get("deployments", &format!("{namespace}/fleet-agent"))
    }

    pub fn pods(&self, namespace: &str) -> Vec<Value> {
        self.downstream.list("pods", namespace)
    }

    pub fn bundle(&self, cluster: &str) -> Value {
        self.management.get("bundles", &key(cluster).replace('/', "/fleet-agent-"))
    }

    /// The workload in the Cluster's Bundle.
    pub fn bundled_workload(&self, cluster: &str) -> Value {
        let objects = documents(self.bundle(cluster).text("/spec/resources/0/content"));
        objects.into_iter().find(|object| !object.at("/spec/template").is_null()).unwrap_or_default()
    }

    /// The messages of the Events with this reason.
    pub fn events(&self, reason: &str) -> Vec<String> {
        let events = self.management.list("events", &format!("?fieldSelector=reason%3D{reason}"));
        events.iter().map(|event| event.text("/message").to_owned()).collect()
    }

    /// Creates a ClusterRegistrationToken, and returns its values once they are there.
    #[track_caller]
    pub fn token(&self, name: &str) -> Value {
        self.management.add("ClusterRegistrationToken", &key(name), json!({"spec": {"ttl": "1h"}}));
        until("the token is ready", || {
            !self.management.get("clusterregistrationtokens", &key(name)).text("/status/secretName").is_empty()
        });
        let values = yaml(&self.management.get("secrets", &key(name)).secret("values"));
        let review = json!({"kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": {
            "namespace": values["clusterNamespace"], "verb": "create", "group": "fleet.cattle.io", "resource": "clusterregistrations",
        }}});
        let holder = self.management.with_token(values.text("/token"));
        until("the token works", || {
            holder.try_create(review.clone()).is_ok_and(|review| review.at("/status/allowed") == true)
        });
        values
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        if self.is_pooled {
            POOL.lock().0.push([self.management.clone(), self.downstream.clone()]);
            RETURNED.notify_one();
        }
    }
}
