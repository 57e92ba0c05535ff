//! Plays what stands between a new Bundle and a new pod: Fleet's main controller, the agent's Helm upgrade, and the
//! downstream cluster's controllers and kubelet. Both contenders get the same.

use std::{
    collections::HashMap,
    sync::{Arc, mpsc},
    thread,
};

use bed::{Api, Json as _, Refusal, deployment_id, documents};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{agents::Agents, stage::CONNECTIONS};

/// Stops at the first Bundle that changes after it is dropped.
pub struct Upgrades(Arc<Shared>);

struct Shared {
    management: Api,
    downstream: Api,
    agents: Agents,
    /// The deployment ID that each Cluster's agent has applied last, and the pod that came of it.
    applied: Mutex<HashMap<String, (String, String)>>,
}

impl Upgrades {
    pub fn start(management: &Api, downstream: &Api, agents: &Agents) -> Self {
        let (management, downstream, agents) = (management.clone(), downstream.clone(), agents.clone());
        let shared = Arc::new(Shared { management: management.clone(), downstream, agents, applied: Mutex::default() });
        let (sender, bundles) = mpsc::channel::<Value>();
        let bundles = Arc::new(Mutex::new(bundles));
        for _ in 0..CONNECTIONS {
            let (shared, bundles) = (Arc::downgrade(&shared), bundles.clone());
            thread::spawn(move || {
                let next = || Some((bundles.lock().recv().ok()?, shared.upgrade()?));
                // Fleet deletes an agent's objects when it imports the cluster again.
                std::iter::from_fn(next).for_each(|(bundle, shared)| drop(shared.apply(&bundle)));
            });
        }
        thread::spawn(move || {
            let changes = management.watch("bundles").filter(|event| event["type"] != "DELETED");
            changes.map(|mut event| event["object"].take()).try_for_each(|bundle| sender.send(bundle))
        });
        Self(shared)
    }

    pub fn has_applied(&self, cluster: &str) -> bool {
        self.0.applied.lock().contains_key(cluster)
    }
}

impl Shared {
    fn apply(&self, bundle: &Value) -> Result<(), Refusal> {
        let (cluster, id) = (bundle.text("/spec/targets/0/clusterName"), deployment_id(bundle));
        let (last_id, last_pod) = self.applied.lock().get(cluster).cloned().unwrap_or_default();
        let Some(agent) = self.agents.get(cluster).filter(|_| id != last_id) else { return Ok(()) };
        let metadata = json!({"namespace": agent.credential.cluster_namespace, "name": bundle.name()});
        let delivery = json!({"kind": "BundleDeployment", "metadata": metadata, "spec": {"deploymentID": id}});
        match last_id.is_empty() {
            true => self.management.try_create(delivery.clone())?,
            false => self.management.try_patch("bundledeployments", &delivery.key(), delivery.clone())?,
        };

        let objects = documents(bundle.text("/spec/resources/0/content"));
        let wanted = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
        let live = self.downstream.try_patch("deployments", &wanted.key(), json!({"spec": wanted["spec"]}))?;
        let pod = self.replace_pod(&live, &last_pod)?;
        let status = json!({"status": {"appliedDeploymentID": id, "release": bundle.name(), "ready": true}});
        agent.credential.api.try_patch("bundledeployments", &format!("{}/status", delivery.key()), status)?;
        self.applied.lock().insert(cluster.to_owned(), (id, pod));
        Ok(())
    }

    /// Returns the new pod's key.
    fn replace_pod(&self, deployment: &Value, old: &str) -> Result<String, Refusal> {
        let mut pod = deployment.at("/spec/template").clone();
        let metadata = json!({"namespace": deployment.namespace(), "generateName": "fleet-agent-"});
        bed::merge(&mut pod, json!({"kind": "Pod", "metadata": metadata}));
        let key = self.downstream.try_create(pod)?.key();
        let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        self.downstream.try_patch("pods", &format!("{key}/status"), ready)?;
        if !old.is_empty() {
            self.downstream.try_delete("pods", old)?;
        }
        let status = json!({"status": {
            "observedGeneration": deployment["metadata"]["generation"],
            "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1,
        }});
        self.downstream.try_patch("deployments", &format!("{}/status", deployment.key()), status)?;
        Ok(key)
    }
}
