//! Removes what a deleted Cluster, token or registration has left, and no owner reference covers.

use std::sync::Arc;

use super::{context::Context, error::Requeue};
use crate::api::{Key, Kind, Write};

/// `key` is from [`Context::clean_up_after`].
pub async fn reconcile(key: Key, context: Arc<Context>) -> Requeue {
    let Some((Ok(kind), name)) = key.name().split_once(':').map(|(kind, name)| (kind.parse::<Kind>(), name)) else {
        return Ok(None);
    };
    let (owner, caches) = (kind.id(&key.sibling(name)), &context.caches);
    let leftovers: Vec<Write> = if kind == Kind::Cluster {
        let namespaces = caches.namespaces.find(&owner.key).into_iter().filter(|(_, namespace)| !namespace.is_deleting);
        let deletions =
            namespaces.map(|(key, namespace)| Write::delete(Kind::Namespace.id(&key).with_uid(&namespace.uid)));
        context.bundle_removal(&owner.key).into_iter().chain(deletions).collect()
    } else {
        caches.members_of(&owner).into_iter().filter_map(|(id, member)| member.removal(id)).collect()
    };
    let is_cached = caches.of(kind).is_some_and(|cache| cache.contains(&owner.key));
    // The cache may lag, so the owner's absence is confirmed first.
    if !is_cached && !leftovers.is_empty() && context.object(&owner).await?.is_none() {
        for write in &leftovers {
            context.send(write).await?;
        }
    }
    Ok(None)
}
