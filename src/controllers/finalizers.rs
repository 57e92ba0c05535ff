//! Puts on and takes off what keeps other objects than the Cluster in hand from being deleted.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;
use serde_json::json;

use crate::{
    api::{
        Cluster, JsonObject, Kind, ObjectExt, ObjectId, Reference, Write,
        finalizer::{Finalizer, KEEP_LABEL},
    },
    kubernetes::{Client, RequestError, Selector},
    time,
};

/// An agent asks for watches of up to ten minutes.
const LONGEST_WATCH: Duration = Duration::from_mins(11);

/// Others write these objects all the time, so a conflict is tried again at once.
async fn set(client: &Client, first: Option<Write>, is_wanted: impl Fn(Finalizer) -> bool) -> Result<(), RequestError> {
    let (mut next, mut tries) = (first, 0..8);
    while let Some(write) = next {
        next = match client.send(&write).await {
            Err(error) if error.is_stale_view() && tries.next().is_some() => {
                read(client, &write.id).await?.and_then(|object| Finalizer::set(&object, &is_wanted))
            }
            result => result.map(|_| None)?,
        };
    }
    Ok(())
}

async fn read(client: &Client, id: &ObjectId) -> Result<Option<JsonObject>, RequestError> {
    client.get_json(id).await
}

/// For the BundleDeployments of a Cluster's namespace.
pub async fn hold_deployments(client: &Client, namespace: &str, is_wanted: bool) -> Result<(), RequestError> {
    let is_wanted = |finalizer| is_wanted && finalizer == Finalizer::Revocation;
    for deployment in client.list_json(Kind::BundleDeployment, Selector { namespace, ..Selector::default() }).await? {
        let deployment = serde_json::from_value::<JsonObject>(deployment).ok();
        set(client, deployment.and_then(|it| Finalizer::set(&it, is_wanted)), is_wanted).await?;
    }
    Ok(())
}

pub fn keep_namespace(namespace: Reference, is_wanted: bool) -> Write {
    Write::patch(namespace, json!({"metadata": {"labels": {KEEP_LABEL: is_wanted.then_some("true")}}}))
}

/// With nobody to act on them, they would keep deleted objects for ever. Returns when to come back for those that still
/// hide a deletion from a revoked agent.
pub async fn remove_all(client: &Client) -> Result<Option<Timestamp>, RequestError> {
    let (with_ours, mut later) = (|cluster: Cluster| Some((Finalizer::set(&cluster, |_| false)?, cluster)), None);
    for (write, cluster) in client.list_all(Selector::default(), with_ours).await? {
        let watch_ends = cluster.revoked_at().map(|at| time::after(at, LONGEST_WATCH));
        if watch_ends > Some(Timestamp::now()) && !cluster.has_left() && hides_a_deletion(client, &cluster).await? {
            later = later.max(watch_ends);
            continue;
        }
        if Finalizer::Revocation.is_on(&cluster) || Finalizer::RemoveSelfRegistered.is_on(&cluster) {
            for namespace in
                [&*cluster.claimed_namespace, &cluster.default_namespace()].into_iter().filter(|it| !it.is_empty())
            {
                hold_deployments(client, namespace, false).await?;
                let kept = client.get::<PartialObjectMeta<Namespace>>(&crate::api::Key::global(namespace)).await?;
                if let Some(kept) = kept.filter(|it| it.label(KEEP_LABEL).is_some()) {
                    client.send(&keep_namespace(kept.reference(), false)).await?;
                }
            }
        }
        set(client, Some(write), |_| false).await?;
    }
    Ok(later)
}

async fn hides_a_deletion(client: &Client, cluster: &Cluster) -> Result<bool, RequestError> {
    let selector = Selector { namespace: &cluster.presumed_namespace(), ..Selector::default() };
    let deployments = client.list_json(Kind::BundleDeployment, selector).await?;
    Ok(cluster.is_deleting() || deployments.iter().any(|it| !it["metadata"]["deletionTimestamp"].is_null()))
}
