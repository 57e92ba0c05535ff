//! The operator behind a fault proxy on each side, and what must hold before each of its writes.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::{Mutex, RwLock};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Management,
    Downstream,
}

type Rule = Box<dyn Fn(Side, &Call) -> Fault + Send + Sync>;

struct Shared {
    planes: [Arc<Plane>; 2],
    rule: RwLock<Rule>,
    /// Clusters whose agent works, and must not be broken.
    guarded: Mutex<BTreeSet<String>>,
    last_write: Mutex<String>,
    violations: Mutex<Vec<String>>,
}

pub struct Rig<'a> {
    pub bed: &'a Bed,
    pub management: Proxy,
    pub downstream: Proxy,
    pub arguments: Vec<&'static str>,
    operator: Option<Operator>,
    shared: Arc<Shared>,
}

/// Where a Cluster's agent starts, and where it can be moved.
pub fn namespaces(cluster: &str) -> [String; 2] {
    [cluster.to_owned(), format!("{cluster}-moved")]
}

impl<'a> Rig<'a> {
    pub fn new(bed: &'a Bed, arguments: &[&'static str]) -> Self {
        let (guarded, last_write, violations) = Default::default();
        let planes = [bed.management.clone(), bed.downstream.clone()];
        let shared = Arc::new(Shared {
            planes,
            rule: RwLock::new(Box::new(|_, _| Fault::None)),
            guarded,
            last_write,
            violations,
        });
        let [management, downstream] = [Side::Management, Side::Downstream].map(|side| {
            let (proxy, shared) = (Proxy::start(&shared.planes[side as usize].user("operator"), ""), shared.clone());
            proxy.rule(move |call| shared.pass(side, call));
            proxy
        });
        Self { bed, management, downstream, arguments: arguments.to_vec(), operator: None, shared }
    }

    /// Returns before it leads.
    pub fn launch(&mut self) {
        self.kill();
        let _ = self.bed.management.try_delete("leases", &format!("{SYSTEM}/fleet-agent-operator"));
        let mut command = self.bed.run_command(&self.arguments);
        command.env("KUBECONFIG", self.bed.management.kubeconfig_file(&self.management.api()));
        self.operator = Some(Operator::start(command));
    }

    pub fn restart(&mut self) {
        self.launch();
        self.operator().wait_for_log("started");
    }

    pub fn kill(&mut self) {
        self.operator = None;
    }

    pub fn operator(&self) -> &Operator {
        self.operator.as_ref().unwrap()
    }

    pub fn rule(&self, rule: impl Fn(Side, &Call) -> Fault + Send + Sync + 'static) {
        *self.shared.rule.write() = Box::new(rule);
    }

    pub fn heal(&self) {
        self.rule(|_, _| Fault::None);
        self.management.stall_watches(None);
    }

    pub fn write_kubeconfig(&self, cluster: &str) {
        self.bed.kubeconfig_secret(cluster, json!({"value": self.downstream.kubeconfig()}));
    }

    pub fn import(&self, cluster: &str) {
        self.write_kubeconfig(cluster);
        self.bed.add_cluster(cluster, json!({}));
    }

    pub fn guard(&self, cluster: &str, is_guarded: bool) {
        let mut guarded = self.shared.guarded.lock();
        guarded.remove(cluster);
        guarded.extend(is_guarded.then(|| cluster.to_owned()));
    }

    #[track_caller]
    pub fn assert_no_violation(&self) {
        self.shared.check_agents();
        assert_eq!(*self.shared.violations.lock(), NONE);
    }

    /// What is left to do about a Cluster's agent, if anything.
    pub fn unfinished(&self, cluster: &str) -> Option<String> {
        let Self { bed, .. } = self;
        let (live, report) = (bed.cluster(cluster), bed.report(cluster));
        let namespace = live.text("/spec/agentNamespace");
        let ready = report.condition("Ready");
        let is_current = ready["observedGeneration"] == live["metadata"]["generation"]
            && report.text("/metadata/ownerReferences/0/uid") == live.uid();
        if ready["reason"] != "Ready" || !is_current || !report.at("/status/turn").is_null() {
            return Some(format!("it reports {ready}"));
        }
        let left = namespaces(cluster).into_iter().flat_map(|place| {
            let objects = [bed.downstream.list("secrets", &place), bed.downstream.list("deployments", &place)].concat();
            objects.into_iter().map(|object| object.key()).filter(|key| *key != format!("{namespace}/fleet-agent"))
        });
        let requests = bed.management.list("clusterregistrations", WORKSPACE).into_iter();
        let requests = requests.filter(|request| request.text("/status/clusterName") == cluster);
        let found = json!([
            left.collect::<Vec<_>>(),
            requests.map(|request| request.at("/status/granted").clone()).collect::<Vec<_>>(),
            bed.pods(namespace).iter().map(|pod| pod.condition("Ready")["status"].clone()).collect::<Vec<_>>(),
        ]);
        (found != json!([[], [true], ["True"]])).then(|| format!("leftovers, requests and pods are {found}"))
    }

    /// Objects on the management cluster whose token, registration or Cluster is gone.
    pub fn orphans(&self) -> Vec<String> {
        let management = &self.bed.management;
        let is_orphan = |object: &Value| {
            let annotation = |name: &str| object.at("/metadata/annotations")[name].text("");
            let set = |part: &str| annotation(&format!("objectset.rio.cattle.io/{part}"));
            let owner = format!("{}/{}", set("owner-namespace"), set("owner-name"));
            match (set("id"), annotation("fleet.cattle.io/cluster")) {
                ("cluster-registration", _) => !management.has("clusterregistrations", &owner),
                ("cluster-group-token", _) => !management.has("clusterregistrationtokens", &owner),
                (_, cluster) => !cluster.is_empty() && self.bed.cluster(cluster).is_null(),
            }
        };
        let kinds = ["namespaces", "serviceaccounts", "secrets", "roles", "rolebindings", "clusterrolebindings"];
        let objects = kinds.iter().flat_map(|kind| management.list(kind, "?labelSelector=fleet.cattle.io/managed"));
        let mut bundles = management.list("bundles", "");
        bundles.retain(|it| {
            it.name().contains("agent") && self.bed.cluster(it.text("/spec/targets/0/clusterName")).is_null()
        });
        objects.filter(is_orphan).chain(bundles).map(|object| object.key()).collect()
    }
}

impl Shared {
    fn pass(&self, side: Side, call: &Call) -> Fault {
        if call.is_write() {
            self.check_agents();
            let write = format!("{} {}", call.method, call.path);
            let body: Value = serde_json::from_str(&call.body).unwrap_or_default();
            if call.method == "DELETE" && body.text("/preconditions/uid").is_empty() {
                self.violations.lock().push(format!("{write} has no UID precondition"));
            }
            *self.last_write.lock() = write;
        }
        self.rule.read()(side, call)
    }

    fn check_agents(&self) {
        for cluster in self.guarded.lock().iter() {
            // The reads are not one snapshot, so only a fault that stays counts.
            if let Some(faults) = (0..3).map(|_| self.fault_of(cluster)).collect::<Option<Vec<_>>>() {
                self.violations.lock().push(format!("{cluster} {} after {}", faults[2], self.last_write.lock()));
            }
        }
    }

    fn fault_of(&self, cluster: &str) -> Option<&'static str> {
        let [management, downstream] = &self.planes;
        let mut workloads = downstream.list("deployments", "");
        workloads.retain(|workload| namespaces(cluster).iter().any(|own| own == workload.namespace()));
        let running: Vec<&Value> = workloads.iter().filter(|workload| workload.at("/spec/replicas") != 0).collect();
        let is_accepted =
            |token: &str| management.with_token(token).text("/api").err().is_none_or(|refusal| refusal.status != 401);
        let has_access = |workload: &&Value| {
            let secret = |name| downstream.try_get("secrets", &format!("{}/{name}", workload.namespace())).ok();
            secret("fleet-agent-bootstrap").is_some_and(|bootstrap| is_accepted(&bootstrap.secret("token")))
                || secret("fleet-agent").is_some_and(|stored| is_accepted(&Credential::from_secret(&stored).api.token))
        };
        match running.len() {
            _ if workloads.is_empty() => Some("has no workload"),
            2.. => Some("has two agents"),
            _ => (!running.iter().all(has_access)).then_some("has neither a credential nor a way to get one"),
        }
    }
}
