//! Removes what a deleted Cluster, token or registration has left, and no owner reference covers.

use std::sync::Arc;

use super::{context::Context, error::Requeue, finalizers};
use crate::api::{Key, Kind, Write};

/// `key` is from [`Context::clean_up_after`].
pub async fn reconcile(key: Key, context: Arc<Context>) -> Requeue {
    let Some((Ok(kind), name)) = key.name().split_once(':').map(|(kind, name)| (kind.parse::<Kind>(), name)) else {
        return Ok(None);
    };
    let (owner, caches) = (kind.id(&key.sibling(name)), &context.caches);
    let leftovers: Vec<Write> = if kind == Kind::Cluster {
        of_cluster(&context, &owner.key)
    } else {
        caches.members_of(&owner).into_iter().filter_map(|(id, member)| member.removal(id)).collect()
    };
    let is_cached = caches.of(kind).is_some_and(|cache| cache.contains(&owner.key));
    // The cache may lag, so the owner's absence is confirmed first.
    let namespaces =
        caches.namespaces.find(&owner.key).into_iter().filter(|_| kind == Kind::Cluster).map(|(key, _)| key);
    let is_held = |key: &Key| caches.bundle_deployments.in_namespace(key.name()).iter().any(|it| it.is_held);
    let held: Vec<Key> = namespaces.filter(is_held).collect();
    let has_work = !leftovers.is_empty() || !held.is_empty();
    if !is_cached && has_work && context.object(&owner).await?.is_none() {
        // These are left only if someone has taken our finalizer off the Cluster.
        for namespace in held {
            finalizers::hold_deployments(&context.client, namespace.name(), false).await?;
        }
        for write in &leftovers {
            context.send(write).await?;
        }
    }
    Ok(None)
}

fn of_cluster(context: &Context, cluster: &Key) -> Vec<Write> {
    let mut writes = Vec::from_iter(context.bundle_removal(cluster));
    let errands = context.caches.bundles.find(cluster).into_iter().filter(|(_, bundle)| !bundle.is_deleting);
    writes.extend(errands.map(|(key, bundle)| Write::delete(Kind::Bundle.id(&key).with_uid(&bundle.uid))));
    for (key, namespace) in context.caches.namespaces.find(cluster).into_iter().filter(|(_, it)| !it.is_deleting) {
        let reference = Kind::Namespace.id(&key).with_uid(&namespace.uid);
        writes.extend(namespace.is_kept.then(|| finalizers::keep_namespace(reference.clone(), false)));
        writes.push(Write::delete(reference));
    }
    writes
}
