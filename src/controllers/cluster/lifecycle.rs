//! What a Cluster needs on the management cluster before it can have an agent.

use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;

use super::reconciler::Reconciler;
use crate::{
    api::{Key, Kind, ObjectExt, Write, marks},
    controllers::error::Failure,
    fleet::{keys, names},
    problem::{Cause, Problem},
};

impl Reconciler<'_> {
    pub async fn ensure_namespace(&mut self) -> Result<(), Failure> {
        let (context, cluster) = (self.context, &self.cluster);
        let key = Key::global(&context.caches.namespace_of(cluster));
        match context.caches.namespaces.get(&key) {
            Some(namespace) if namespace.is_deleting => {
                let remedy =
                    "It is made anew once it is gone. If that takes long, check the finalizers of what it holds.";
                return Err(Problem::new(
                    Cause::WaitingForNamespace,
                    Kind::Namespace.id(&key),
                    "it is being deleted",
                    remedy,
                )
                .into());
            }
            None if !context.options.is_observing => {
                let namespace = marks::managed(Namespace { metadata: key.metadata(), ..Namespace::default() })
                    .with_annotation(keys::CLUSTER_NAMESPACE, cluster.namespace())
                    .with_annotation(keys::CLUSTER, cluster.name());
                context.send(&Write::create(&namespace)).await?;
            }
            _ => {}
        }
        self.namespace = Some(key.name().to_owned());
        Ok(())
    }

    /// Gives an imported Cluster a clientID. Of Clusters that share one, only the oldest may use it.
    pub async fn ensure_client_id(&mut self) -> Result<(), Failure> {
        let cluster = self.cluster.clone();
        // In a spec that does not decode, the clientID may only seem to be missing.
        let lacks_one = cluster.client_id.is_empty() && cluster.is_imported() && cluster.spec().is_ok();
        if lacks_one && !self.context.options.is_observing {
            let patch = json!({"spec": {"clientID": names::random_client_id()}});
            self.update_cluster(&Write::patch(cluster.reference(), patch).at(cluster.revision())).await?;
        }
        let owner = self.context.caches.cluster_of_client(&self.cluster.client());
        let Some(owner) = owner.filter(|owner| owner.key != cluster.key) else { return Ok(()) };
        self.memory.rival = Some(owner.key.clone());
        let fault = format!("the older Cluster {} has the same spec.clientID", owner.key);
        Err(Problem::new(Cause::Conflict, cluster.id(), fault, "Delete one of the two, or clear that field.").into())
    }
}
