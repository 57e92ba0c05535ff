//! Fresh state, the same inputs for each contender, and the manager as a running process.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use bed::{Api, Bed, Fleet, Process, SYSTEM, WORKSPACE, base64, chart_rights};
use serde_json::{Value, json};

use crate::{
    agents::Agents,
    meter::Meter,
    mirror::Mirror,
    options::{Contender, FLEET_VERSION, Options},
};

pub const CONNECTIONS: usize = 16;
const UNRELATED_SECRET_BYTES: usize = 20 << 10;
/// Fleet and the floor are administrators through RBAC, as Fleet's chart nearly makes it.
pub const ADMINISTRATOR: &str = "second-operator";

/// New processes for a real run, so that none inherits another's heap. A tiny run only needs them empty.
pub fn fresh_bed<'a>(slot: &'a mut Option<Bed>, options: &Options) -> &'a Bed {
    match slot.take().filter(|_| options.sizes.iter().all(|size| *size < 10)) {
        Some(used) => slot.insert(used).reset(),
        None => *slot = Some(Bed::dedicated(&options.binary, options.fleet.as_ref().map(Fleet::crds))),
    }
    slot.as_ref().unwrap()
}

pub fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) + Sync) {
    let next = AtomicUsize::new(0);
    let worker = || std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed))).for_each(&work);
    std::thread::scope(|scope| (0..CONNECTIONS).for_each(|_| drop(scope.spawn(worker))));
}

pub fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("edge{number:05}")).collect()
}

/// Ten, of which two have a value that no other Cluster has.
pub fn labels(cluster: &str) -> Value {
    let shared = ["env", "region", "ring", "tier", "owner", "distribution", "network", "hardware"];
    let shared = shared.map(|name| (format!("example.com/{name}"), format!("some-{name}")));
    let own = ["site", "display-name"].map(|name| (format!("example.com/{name}"), format!("{name}-{cluster}")));
    shared.into_iter().chain(own).collect()
}

pub struct Stage<'a> {
    pub bed: &'a Bed,
    pub options: &'a Options,
    pub contender: Contender,
    /// The floor has none.
    pub agents: Option<Agents>,
    pub bundles: Mirror,
    pub manager: Option<Process>,
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        self.agents.iter().for_each(Agents::stop);
    }
}

impl<'a> Stage<'a> {
    pub fn new(bed: &'a Bed, options: &'a Options, contender: Contender) -> Self {
        // One API server plays every downstream cluster, and their own work is not what is measured.
        bed.downstream.stop_controllers();
        let role = json!({"kind": "ClusterRole", "name": "cluster-admin"});
        let subjects = json!([{"kind": "User", "name": ADMINISTRATOR}]);
        bed.management.add("ClusterRoleBinding", ADMINISTRATOR, json!({"roleRef": role, "subjects": subjects}));
        let _ = bed.management.try_delete("clusterrolebindings", "operators");
        bed.management.install(&chart_rights());
        bed.fleet_deployment(FLEET_VERSION, json!({}), json!(null));
        Self {
            bed,
            options,
            contender,
            agents: (contender != Contender::Floor)
                .then(|| Agents::start(&bed.management, &bed.downstream, contender, options)),
            bundles: Mirror::start(&bed.management, "bundles", |_, _| ()),
            manager: None,
        }
    }

    pub fn add_unrelated_secrets(&self) {
        self.bed.management.add("Namespace", "unrelated", json!({}));
        in_parallel(&names(self.options.unrelated_secrets), |name| {
            let data = base64(rand::random_iter().take(UNRELATED_SECRET_BYTES).collect::<Vec<u8>>());
            self.bed.management.add("Secret", &format!("unrelated/{name}"), json!({"data": {"release": data}}));
        });
    }

    pub fn add_clusters(&self, names: &[String], server: &Api) {
        let (bed, kubeconfig) = (self.bed, server.kubeconfig().to_string());
        in_parallel(names, |name| {
            bed.kubeconfig_secret(name, json!({"value": kubeconfig}));
            let spec = json!({"kubeConfigSecret": format!("{name}-kubeconfig"), "agentNamespace": name});
            let cluster = json!({"metadata": {"labels": labels(name)}, "spec": spec});
            bed.management.add("Cluster", &format!("{WORKSPACE}/{name}"), cluster);
        });
    }

    pub fn agents(&self) -> &Agents {
        self.agents.as_ref().unwrap()
    }

    pub fn bundle_has_had(&self, cluster: &str, text: &str) -> Option<Instant> {
        self.bundles.has_had(&format!("{WORKSPACE}/fleet-agent-{cluster}"), text)
    }

    /// Starts the manager, or kills and restarts it, and measures from that moment.
    pub fn launch(&mut self) -> Meter {
        // The repair loop is measured on its own.
        self.launch_with(Duration::from_secs(30 * 24 * 3600))
    }

    pub fn launch_with(&mut self, repair_interval: Duration) -> Meter {
        self.manager = None;
        let management = &self.bed.management;
        for lease in ["fleet-agent-operator", "fleet-agentmanagement-lock"] {
            let _ = management.try_delete("leases", &format!("{SYSTEM}/{lease}"));
        }
        let mut command = self.bed.command(&["run", "--namespace", SYSTEM, "--listen=127.0.0.1:0"]);
        command.arg(format!("--repair-interval={}ms", repair_interval.as_millis()));
        if let Some(fleet) = self.options.fleet.as_ref().filter(|_| self.contender == Contender::Fleet) {
            command = fleet.agent_management_as(self.bed, ADMINISTRATOR);
        }
        let meter = self.meter();
        self.manager = Some(Process::start(self.contender.name(), &mut command));
        meter
    }

    pub fn meter(&self) -> Meter {
        Meter::start(self.bed, self.manager.as_ref())
    }

    /// Waits until `since` has a time for each name, and returns the latest. `None` if time runs out.
    pub fn wait_for_all(
        &mut self,
        what: &str,
        names: &[String],
        since: impl Fn(&Self, &str) -> Option<Instant>,
    ) -> Option<Instant> {
        let (started, mut shown) = (Instant::now(), Instant::now());
        while started.elapsed() < Duration::from_secs(180 + names.len() as u64) {
            self.manager.iter_mut().for_each(Process::assert_running);
            let times: Vec<Instant> = names.iter().filter_map(|name| since(self, name)).collect();
            if times.len() == names.len() {
                return times.into_iter().max();
            }
            if shown.elapsed().as_secs() >= 15 {
                shown = Instant::now();
                println!("  {what}: {} of {} after {:.0?}", times.len(), names.len(), started.elapsed());
            }
            std::thread::sleep(Duration::from_millis(10 + names.len() as u64 / 2));
        }
        println!("  {what}: out of time");
        None
    }

    /// Waits until the manager takes next to no CPU, and returns when that began. Fleet has no queue to
    /// look into. `None` if time runs out.
    pub fn wait_for_rest(&self) -> Option<Instant> {
        let manager = self.manager.as_ref()?;
        let (started, mut last_work) = (Instant::now(), (Instant::now(), manager.cpu_seconds()));
        while last_work.0.elapsed() < self.options.rest {
            std::thread::sleep(Duration::from_millis(50));
            // The kernel counts in hundredths of a second, and a Lease's renewal can tip over one.
            if manager.cpu_seconds() - last_work.1 > 0.025 {
                last_work = (Instant::now(), manager.cpu_seconds());
            }
            if started.elapsed() > Duration::from_secs(1800) {
                return None;
            }
        }
        Some(last_work.0)
    }
}
