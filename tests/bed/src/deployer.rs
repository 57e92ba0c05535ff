//! The part of the simulated agent that applies BundleDeployments. Helm itself does the work.

use std::{
    collections::BTreeSet,
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{Credential, Json, Plane, scratch_dir, tool, yaml};

pub struct Deployer {
    plane: Arc<Plane>,
    /// The agent's.
    namespace: String,
    next: Instant,
    /// The BundleDeployments of the last round, once there has been one.
    known: Option<BTreeSet<String>>,
}

impl Deployer {
    pub fn new(plane: &Arc<Plane>, namespace: &str) -> Self {
        Self { plane: plane.clone(), namespace: namespace.to_owned(), next: Instant::now(), known: None }
    }

    pub fn step(&mut self, credential: &Credential) {
        if Instant::now() < self.next {
            return;
        }
        self.next = Instant::now() + Duration::from_millis(200);
        let Ok(deployments) = credential.api.try_list("bundledeployments", &credential.cluster_namespace) else {
            return;
        };
        for deployment in &deployments {
            let (id, is_own) = (&deployment["spec"]["deploymentID"], deployment.name().starts_with("fleet-agent"));
            let is_applied = deployment.at("/status/appliedDeploymentID") == id;
            if (is_applied && deployment.at("/status/ready") == true)
                || !(is_applied || self.install(credential, deployment))
            {
                continue;
            }
            let status = json!({"appliedDeploymentID": id, "release": deployment.name(), "ready": !is_own || self.is_rolled_out()});
            if status != deployment["status"] {
                let _ = credential.api.try_patch(
                    "bundledeployments",
                    &format!("{}/status", deployment.key()),
                    json!({"status": status}),
                );
            }
        }
        // Like the real one, it uninstalls nothing until it has seen a BundleDeployment.
        let names: BTreeSet<String> = deployments.iter().map(|it| it.name().to_owned()).collect();
        if self.known.as_ref().map_or(!names.is_empty(), |known| *known != names) {
            self.uninstall_all_but(&names);
            self.known = Some(names);
        }
    }

    fn is_rolled_out(&self) -> bool {
        let live = self.plane.try_get("deployments", &format!("{}/fleet-agent", self.namespace)).unwrap_or_default();
        live.at("/status/observedGeneration") == live.at("/metadata/generation")
            && ["replicas", "updatedReplicas", "availableReplicas"].iter().all(|count| live["status"][count] == 1)
    }

    fn helm(&self, arguments: &[&str]) -> bool {
        let mut helm = tool("helm4");
        helm.env("HOME", scratch_dir("helm")).env("KUBECONFIG", self.plane.kubeconfig_file(&self.plane));
        let output = helm.args(arguments).output().unwrap();
        if !output.status.success() {
            eprintln!("helm {}: {}", arguments.join(" "), String::from_utf8_lossy(&output.stderr));
        }
        output.status.success()
    }

    fn install(&self, credential: &Credential, deployment: &Value) -> bool {
        let Ok(secret) = credential.api.try_get("secrets", &deployment.key()) else { return false };
        let (folder, name, options) = (scratch_dir("chart"), deployment.name(), deployment.at("/spec/options"));
        let files: Value = serde_json::from_str(&secret.secret("files")).unwrap();
        let chart = files.items("").iter().find(|file| file["name"] == "Chart.yaml");
        fs::create_dir(folder.join("templates")).unwrap();
        for file in files.items("") {
            let place = if chart.is_some() { folder.clone() } else { folder.join("templates") };
            fs::write(place.join(file.text("/name")), file.text("/content")).unwrap();
        }
        let mut chart =
            chart.map_or(json!({"apiVersion": "v2", "name": name, "version": "0.0.0"}), |it| yaml(it.text("/content")));
        let is_kept = options["keepResources"] == true || name.starts_with("fleet-agent");
        chart["annotations"] = json!({
            "fleet.cattle.io/bundle-id": name,
            "fleet.cattle.io/agent-namespace": self.namespace,
            "fleet.cattle.io/keep-resources": (options["keepResources"] == true).to_string(),
        });
        fs::write(folder.join("Chart.yaml"), chart.to_string()).unwrap();
        let values = scratch_dir("values").join("values.json");
        fs::write(&values, secret.secret("values")).unwrap();
        let (labels, namespace) =
            (format!("--labels=agent={},kept={is_kept}", self.namespace), options.text("/defaultNamespace"));
        let [folder, values] = [&folder, &values].map(|path| path.to_str().unwrap());
        let flags = ["--install", "--take-ownership", "--create-namespace", "--server-side=false", "--history-max=2"];
        self.helm(&[&["upgrade", name, folder, "-n", namespace, "-f", values, &labels][..], &flags].concat())
    }

    fn uninstall_all_but(&self, names: &BTreeSet<String>) {
        let records = self.plane.try_list("secrets", &format!("?labelSelector=agent%3D{}", self.namespace));
        for record in records.unwrap_or_default() {
            let labels = record.at("/metadata/labels");
            if names.contains(labels.text("/name")) {
                continue;
            } else if labels["kept"] == "true" {
                let _ = self.plane.try_delete("secrets", &record.key());
            } else {
                self.helm(&["uninstall", labels.text("/name"), "-n", record.namespace(), "--ignore-not-found"]);
            }
        }
    }
}
