//! What a Cluster needs on the management cluster when it comes, and what must go when it goes.

use std::sync::Arc;

use serde_json::json;

use super::{inputs::Inputs, link::Link, memory::Memory};
use crate::{
    agent::plan::Plan,
    api::{Key, Kind, Write, cluster::Cluster},
    controllers::{Context, context::Failure},
    fleet::{keys, names, objectset},
    json::JsonExt,
    problem::{Cause, Problem},
    runtime::{error::RequestError, queue::Slot},
};

/// Returns the name of the Cluster's namespace, once that exists.
pub async fn ensure_namespace(context: &Context, cluster: &Cluster) -> Result<String, Failure> {
    let name = context.caches.namespace_of(cluster);
    let key = Key::global(&name);
    match context.caches.namespaces.get(&key) {
        Some(namespace) if namespace.is_deleting => {
            let remedy = "It is made anew once it is gone. If that takes long, check the finalizers of what it holds.";
            return Err(Problem::new(
                Cause::WaitingForNamespace,
                Kind::Namespace.id(&key),
                "it is being deleted",
                remedy,
            )
            .into());
        }
        None if !context.options.is_observing => {
            let annotations =
                json!({keys::CLUSTER_NAMESPACE: cluster.key.namespace(), keys::CLUSTER: cluster.key.name()});
            let namespace = Kind::Namespace.object(&key, json!({"metadata": {"annotations": annotations}}));
            context.send(&Write::Create(objectset::managed(namespace))).await?;
        }
        _ => {}
    }
    Ok(name)
}

/// Returns the Cluster with a clientID, if it is imported.
pub async fn ensure_client_id(context: &Context, cluster: &Arc<Cluster>) -> Result<Arc<Cluster>, Failure> {
    // In a spec that does not decode, the clientID may only seem to be missing.
    let lacks_one = cluster.client_id.is_empty() && cluster.kubeconfig_secret.is_some() && cluster.spec().is_ok();
    if !lacks_one || context.options.is_observing {
        return Ok(cluster.clone());
    }
    let patch = cluster.guarded(json!({"spec": {"clientID": names::random_client_id()}}));
    context.send(&Write::Patch(Kind::Cluster.id(&cluster.key), patch)).await?;
    Ok(context
        .caches
        .clusters
        .get(&cluster.key)
        .filter(|new| new.uid == cluster.uid)
        .unwrap_or_else(|| cluster.clone()))
}

/// Of Clusters that share a clientID, only the oldest may use it.
pub fn check_client_id(context: &Context, cluster: &Cluster, memory: &mut Memory) -> Result<(), Problem> {
    let owner = context.caches.clusters_of_client(&cluster.key.sibling(&cluster.client_id)).into_iter().next();
    let Some(owner) = owner.filter(|owner| owner.key != cluster.key) else { return Ok(()) };
    memory.rival = Some(owner.key.clone());
    let fault = format!("the older Cluster {} has the same spec.clientID", owner.key);
    Err(Problem::new(
        Cause::Conflict,
        Kind::Cluster.id(&cluster.key),
        fault,
        "Delete one of the two, or clear that field.",
    ))
}

pub fn bundle_removal(context: &Context, cluster: &Key) -> Option<Write> {
    let key = cluster.sibling(&names::agent_bundle(cluster.name()));
    let is_ours = context.last_good_fleet().is_ok_and(|fleet| !fleet.config.leave_bundles_alone);
    let bundle = context.caches.bundles.get(&key).filter(|bundle| is_ours && !bundle.is_deleting)?;
    Some(Write::delete_by_uid(Kind::Bundle.id(&key), &bundle.uid))
}

/// Removes what no owner reference covers. The cache may lag, so the Cluster's absence is confirmed first.
pub async fn clean_up(context: &Context, cluster: &Key) -> Result<(), RequestError> {
    let mut namespaces = context.caches.namespaces.find(cluster);
    namespaces.retain(|(_, namespace)| !namespace.is_deleting);
    let has_bundle = context.caches.bundles.get(&cluster.sibling(&names::agent_bundle(cluster.name()))).is_some();
    if (namespaces.is_empty() && !has_bundle) || context.read(&Kind::Cluster.id(cluster)).await?.is_some() {
        return Ok(());
    }
    if let Some(write) = bundle_removal(context, cluster) {
        context.send(&write).await?;
    }
    for (key, namespace) in namespaces {
        context.send(&Write::delete_by_uid(Kind::Namespace.id(&key), &namespace.uid)).await?;
    }
    Ok(())
}

/// For a Cluster that is to have no agent of ours. A skipped one only loses its Bundle. With
/// `localAgentDisabled` the agent goes too, but only from the very cluster that we run in.
pub async fn plan_without_agent(
    context: &Context,
    cluster: &Cluster,
    memory: &mut Memory,
    slot: &mut Slot,
) -> Result<(Plan, Option<Link>), Failure> {
    let bundle = bundle_removal(context, &cluster.key);
    let status = cluster.status();
    let has_agent = !status["agentDeployedGeneration"].is_null() || !status.text("/agent/namespace").is_empty();
    if cluster.is_skipped() || !has_agent {
        return Ok((Plan::to_remove(bundle, Vec::new()), None));
    }
    let mut inputs = Inputs::gather(context, cluster, memory).await?;
    let Some(link) = Link::open(&mut inputs, slot).await? else {
        return Ok((Plan::to_remove(bundle, Vec::new()), None));
    };
    let namespace = Some(status.text("/agent/namespace")).filter(|seen| names::is_dns_label(seen));
    let writes = if link.is_management {
        link.removal(&inputs, namespace.unwrap_or(&inputs.settings.namespace), slot).await?
    } else {
        tracing::warn!("the local Cluster's kubeconfig leads to another cluster, so the agent there stays");
        Vec::new()
    };
    Ok((Plan::to_remove(bundle, writes), Some(link)))
}
