//! The agent's Deployment or StatefulSet. It stays JSON, because a write must keep the fields that we do not know.

use kube::api::ObjectMeta;
use serde_json::Value;

use crate::{
    api::{JsonObject, Kind, ObjectExt, swap::SWAP_ANNOTATION},
    json::JsonExt,
};

pub const KINDS: [Kind; 2] = [Kind::Deployment, Kind::StatefulSet];

/// A pod that crashes counts as ready for a moment, which would be enough to stop the one that works.
pub const MIN_READY_SECONDS: i64 = 60;

pub type Workload = JsonObject;

impl Workload {
    pub fn template(&self) -> &Value {
        self.spec.at("/template")
    }

    pub fn pod_spec(&self) -> &Value {
        self.spec.at("/template/spec")
    }

    pub fn set_pod_spec(&mut self, pod: Value) {
        crate::json::set(&mut self.spec, &["template", "spec"], pod);
    }

    pub fn replicas(&self) -> i64 {
        self.spec.at("/replicas").as_i64().unwrap_or(1)
    }

    pub fn scaled(&self, replicas: i64) -> Self {
        let mut scaled = self.clone();
        crate::json::set(&mut scaled.spec, &["replicas"], replicas.into());
        scaled
    }

    pub fn min_ready_seconds(&self) -> i64 {
        self.spec.at("/minReadySeconds").as_i64().unwrap_or_default()
    }

    /// It is no part of the pod template, so it restarts nothing.
    pub fn raise_min_ready_seconds(&mut self, seconds: i64) {
        if seconds > self.min_ready_seconds() {
            crate::json::set(&mut self.spec, &["minReadySeconds"], seconds.into());
        }
    }

    /// The id of the last swap that has restarted the agent.
    pub fn swap_mark(&self) -> Option<&str> {
        self.template().at("/metadata/annotations")[SWAP_ANNOTATION].as_str()
    }

    pub fn set_swap_mark(&mut self, id: &str) {
        crate::json::set(&mut self.spec, &["template", "metadata", "annotations", SWAP_ANNOTATION], id.into());
    }

    pub fn is_recreate(&self) -> bool {
        self.spec.text("/strategy/type") == "Recreate"
    }

    /// Without what the API server would not take back, or sets by itself.
    pub fn without_history(&self) -> Self {
        let ObjectMeta { labels, annotations, owner_references, finalizers, .. } = self.metadata.clone();
        let mut copy = Self::new(self.kind, &self.key(), self.spec.clone());
        copy.metadata = ObjectMeta { labels, annotations, owner_references, finalizers, ..copy.metadata };
        copy
    }

    pub fn status(&self) -> WorkloadStatus {
        serde::Deserialize::deserialize(&self.status).unwrap_or_default()
    }

    /// Whether it has all the pods of its template, and every pod is ready. Old ones may still run.
    pub fn has_only_ready_pods(&self) -> bool {
        let WorkloadStatus { replicas, ready_replicas, updated_replicas, .. } = self.status();
        self.is_observed() && updated_replicas == Some(self.replicas()) && ready_replicas == replicas
    }

    /// Whether its controller has seen the current spec.
    pub fn is_observed(&self) -> bool {
        self.status().observed_generation == self.metadata.generation
    }
}

/// What we read of either kind's status.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadStatus {
    observed_generation: Option<i64>,
    replicas: Option<i64>,
    ready_replicas: Option<i64>,
    pub updated_replicas: Option<i64>,
    pub update_revision: Option<String>,
    pub conditions: Vec<k8s_openapi::api::apps::v1::DeploymentCondition>,
}

/// The name and literal value of each variable in a container's `env`.
pub fn variables(env: &Value) -> impl DoubleEndedIterator<Item = (&str, &str)> {
    env.items("").iter().map(|variable| (name_of(variable), variable.text("/value")))
}

/// Of a container, a volume or a variable.
pub fn name_of(item: &Value) -> &str {
    item.text("/name")
}
