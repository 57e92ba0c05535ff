//! Real Fleet processes, from prebuilt binaries in `$FLEET_BIN/<version>/`.

use std::{path::PathBuf, process::Command};

use serde_json::{Value, json};

use crate::{Api, Bed, Json, Kubelet, LOCAL_AGENT, Plane, Process, SYSTEM, documents, scratch_dir, until};

/// The defaults of Fleet's chart, which its binary does not have built in.
const CHART_ENVIRONMENT: [(&str, &str); 7] = [
    ("CATTLE_ELECTION_LEASE_DURATION", "30s"),
    ("CATTLE_ELECTION_RETRY_PERIOD", "10s"),
    ("CATTLE_ELECTION_RENEW_DEADLINE", "25s"),
    ("FLEET_AGENT_ELECTION_LEASE_DURATION", "30s"),
    ("FLEET_AGENT_ELECTION_RETRY_PERIOD", "10s"),
    ("FLEET_AGENT_ELECTION_RENEW_DEADLINE", "25s"),
    ("FLEET_PROPAGATE_DEBUG_SETTINGS_TO_AGENTS", "true"),
];
/// Unless told otherwise, Fleet listens on every interface.
const LISTENERS: [&str; 4] = [
    "FLEET_METRICS_BIND_ADDRESS",
    "FLEET_HEALTHPROBE_BIND_ADDRESS",
    "FLEET_AGENT_METRICS_BIND_ADDRESS",
    "FLEET_AGENT_PROBE_BIND_ADDRESS",
];

#[derive(Clone)]
pub struct Fleet {
    pub version: String,
    dir: PathBuf,
}

impl Fleet {
    #[track_caller]
    pub fn version(version: &str) -> Self {
        let dir = PathBuf::from(std::env::var_os("FLEET_BIN").unwrap_or_default()).join(version);
        for file in ["fleetcontroller", "fleetagent", "crds.yaml"] {
            assert!(
                dir.join(file).exists(),
                "Fleet {version} is needed: set FLEET_BIN to a folder with {version}/fleetcontroller, \
                 {version}/fleetagent and {version}/crds.yaml."
            );
        }
        Self { version: version.to_owned(), dir }
    }

    pub fn image(&self) -> String {
        format!("rancher/fleet-agent:{}", self.version)
    }

    pub fn crds(&self) -> Vec<Value> {
        documents(&std::fs::read_to_string(self.dir.join("crds.yaml")).unwrap())
    }

    /// Control planes of their own, with this version's CRDs, ConfigMap and Deployment.
    pub fn bed(&self, operator: &str) -> Bed {
        let bed = Bed::dedicated(operator, Some(self.crds()));
        self.install(&bed);
        bed
    }

    pub fn install(&self, bed: &Bed) {
        bed.configure(json!({"agentImage": self.image()}));
        bed.fleet_deployment(&self.version, json!({}), Value::Null);
    }

    fn command(&self, binary: &str, plane: &Plane, user: &Api) -> Command {
        let mut command = Command::new(self.dir.join(binary));
        command.env_clear().env("HOME", scratch_dir("home")).env("KUBECONFIG", plane.kubeconfig_file(user));
        command.envs(LISTENERS.map(|name| (name, "127.0.0.1:0"))).env("FLEET_AGENT_PPROF_DISABLED", "true");
        command.env("NAMESPACE", SYSTEM).envs(CHART_ENVIRONMENT);
        command
    }

    /// The main controller and the clean-up controller.
    pub fn controllers(&self, bed: &Bed) -> [Process; 2] {
        let command = || self.command("fleetcontroller", &bed.management, &bed.management);
        for lease in
            bed.management.list("leases", SYSTEM).iter().filter(|lease| !lease.name().starts_with("fleet-agent"))
        {
            bed.management.delete("leases", &lease.key());
        }
        [Process::start("fleet-controller", &mut command()), Process::start("fleet-cleanup", command().arg("cleanup"))]
    }

    /// The container that the operator replaces.
    pub fn agent_management_as(&self, bed: &Bed, user: &str) -> Command {
        let mut command = self.command("fleetcontroller", &bed.management, &bed.management.user(user));
        command.arg("agentmanagement");
        command
    }

    /// The same as user `fleet`, and quick to take over a Lease.
    pub fn agent_management_command(&self, bed: &Bed) -> Command {
        let mut command = self.agent_management_as(bed, "fleet");
        command.envs([
            ("CATTLE_ELECTION_LEASE_DURATION", "12s"),
            ("CATTLE_ELECTION_RENEW_DEADLINE", "9s"),
            ("CATTLE_ELECTION_RETRY_PERIOD", "1s"),
        ]);
        command
    }

    pub fn agent_management(&self, bed: &Bed) -> Process {
        Process::start("fleet-agentmanagement", &mut self.agent_management_command(bed))
    }

    /// Runs the real agent in the default and the local namespace and in those that start with `real`, and simulates the others.
    pub fn agents(&self, bed: &Bed) -> Kubelet {
        Self::agents_by_image(std::slice::from_ref(self), bed)
    }

    /// Each pod runs the Fleet whose image it has, or else the first.
    pub fn agents_by_image(fleets: &[Self], bed: &Bed) -> Kubelet {
        let (fleets, plane) = (fleets.to_vec(), bed.downstream.clone());
        Kubelet::running(
            &bed.downstream,
            Box::new(move |pod| {
                if !["real", SYSTEM, LOCAL_AGENT].iter().any(|start| pod.namespace().starts_with(start)) {
                    return Kubelet::simulate(&plane, pod);
                }
                let fleet = fleets.iter().find(|fleet| fleet.image() == pod.text("/spec/containers/0/image"));
                let mut pod = RunningPod::new(fleet.unwrap_or(&fleets[0]), &plane, pod);
                Box::new(move || pod.tend())
            }),
        )
    }
}

/// A pod's containers as processes, with the pod's environment and its account's token.
struct RunningPod {
    init: Option<Command>,
    main: Command,
    process: Option<Process>,
}

impl RunningPod {
    fn new(fleet: &Fleet, plane: &Plane, pod: &Value) -> Self {
        let namespace = pod.namespace();
        let path =
            format!("/api/v1/namespaces/{namespace}/serviceaccounts/{}/token", pod.text("/spec/serviceAccountName"));
        let request = json!({"spec": {"expirationSeconds": 7200}});
        let token = until("the pod's account has a token", || plane.request("POST", &path, Some(&request)).ok());
        // The last pod's process is dead, so its Lease need not be waited for.
        let _ = plane.try_delete("leases", &format!("{namespace}/fleet-agent"));
        let command = |container: &Value| {
            let mut command = fleet.command("fleetagent", plane, &plane.with_token(token.text("/status/token")));
            command.args(container.items("/command").iter().skip(1).map(|word| word.text("")));
            for variable in container.items("/env") {
                command.env(
                    variable.text("/name"),
                    if variable["valueFrom"].is_null() { variable.text("/value") } else { namespace },
                );
            }
            command
        };
        // Of v0.10's containers this leaves out the one that applies Bundles: it cannot be kept to loopback.
        let main = command(
            pod.items("/spec/containers").iter().rfind(|it| it.text("/name").starts_with("fleet-agent")).unwrap(),
        );
        Self { init: pod.items("/spec/initContainers").first().map(command), main, process: None }
    }

    fn tend(&mut self) {
        let ending = self.process.as_mut().map(Process::exit_status);
        if ending == Some(None) {
            return;
        }
        self.init.take_if(|_| ending.flatten().is_some_and(|status| status.success()));
        self.process = Some(Process::start("fleet-agent", self.init.as_mut().unwrap_or(&mut self.main)));
    }
}
