//! Which change wakes which reconcile.

use std::sync::Arc;

use super::{Context, bootstrap, caches::by, rollout};
use crate::{
    api::{Key, Kind, cluster::Cluster, member::Member, secret::SecretMeta},
    fleet::names,
    runtime::cache::Cache,
};

/// Calls `wake` with the old and the new value of each entry that changes.
fn listen<T: 'static>(context: &Arc<Context>, cache: &Cache<T>, wake: fn(&Context, &Key, Option<&T>, Option<&T>)) {
    // The caches belong to the context, so a strong reference would keep it alive for ever.
    let context = Arc::downgrade(context);
    cache.on_change(move |key, old, new| {
        if let Some(context) = context.upgrade() {
            wake(&context, key, old, new);
        }
    });
}

pub fn connect(context: &Arc<Context>) {
    let caches = &context.caches;
    listen(context, &caches.config, |context, _, old, new| settings_changed(context, old != new));
    listen(context, &caches.controller, |context, _, old, new| settings_changed(context, old != new));
    listen(context, &caches.policies, |context, _, old, new| {
        if old.map(|policy| &policy.rules) != new.map(|policy| &policy.rules) {
            wake_all_clusters(context);
        }
        rollout::wake(context);
    });
    listen(context, &caches.clusters, cluster_changed);
    listen(context, &caches.secrets, secret_changed);
    listen(context, &caches.reports, |context, key, old, new| {
        if old.and_then(|report| report.turn.as_ref()) != new.and_then(|report| report.turn.as_ref()) {
            rollout::wake(context);
        }
        if old.is_some() && old != new {
            context.queues.agents.add(key);
        }
    });
    listen(context, &caches.bundles, |context, _, old, new| {
        if old != new {
            old.into_iter().chain(new).for_each(|bundle| context.queues.agents.add(&bundle.cluster));
        }
    });
    listen(context, &caches.bundle_deployments, |context, key, old, new| {
        if let Some(cluster) = context.caches.cluster_of_namespace(key.namespace()).filter(|_| old != new) {
            if old.is_some_and(|old| old.is_applying) && *key != Key::new(key.namespace(), cluster.bundle().name()) {
                context.agents.note_work(&cluster.key);
            }
            context.queues.agents.add(&cluster.key);
        }
    });
    listen(context, &caches.tokens, |context, key, old, new| {
        context.queues.tokens.add(key);
        match new.or(old).and_then(|token| token.cluster.as_ref()) {
            Some(cluster) => wake_cluster(context, cluster),
            None if old.is_none() => wake_pending_requests(context, key.namespace()),
            None => {}
        }
    });
    listen(context, &caches.registrations, |context, key, old, new| {
        old.into_iter().chain(new).for_each(|request| context.queues.registrations.add(&request.client()));
        if let Some(gone) = old.filter(|old| new.is_none_or(|new| new.uid != old.uid)) {
            context.queues.orphans.add(key);
            gone.cluster.iter().for_each(|cluster| context.queues.agents.add(cluster));
        }
    });
    listen(context, &caches.namespaces, |context, key, old, new| {
        if let Some(cluster) = new.or(old).and_then(|namespace| namespace.cluster.as_ref()) {
            wake_cluster(context, cluster);
        } else if key.name() == names::registration_namespace(&context.options.system_namespace) {
            context.queues.wake_bootstrap();
        } else if old.is_none() {
            // A Cluster can be seen before the workspace that is to own its Bundle.
            context.caches.clusters.in_namespace(key.name()).iter().for_each(|c| context.queues.agents.add(&c.key));
        }
    });
    for cache in &caches.members {
        listen(context, cache, |context, _, old, new| member_changed(context, old, new));
    }
}

fn settings_changed(context: &Context, has_changed: bool) {
    if !has_changed {
        return;
    }
    context.queues.wake_bootstrap();
    wake_all_clusters(context);
    context.caches.tokens.keys().iter().for_each(|key| context.queues.tokens.add(key));
    let requests =
        context.caches.registrations.keys().into_iter().filter_map(|key| context.caches.registrations.get(&key));
    requests
        .filter(|request| !request.is_granted)
        .for_each(|request| context.queues.registrations.add(&request.client()));
}

fn wake_all_clusters(context: &Context) {
    context.agents.begin_epoch();
    context.caches.clusters.keys().iter().for_each(|key| context.queues.agents.add(key));
}

fn wake_cluster(context: &Context, key: &Key) {
    context.queues.agents.add(key);
    if let Some(cluster) = context.caches.clusters.get(key) {
        wake_requests_of(context, &cluster);
    }
}

fn wake_requests_of(context: &Context, cluster: &Cluster) {
    if !cluster.client_id.is_empty() {
        context.queues.registrations.add(&cluster.key.sibling(&cluster.client_id));
    }
    // Some may be from before its clientID changed.
    for (_, request) in context.caches.registrations.find(&cluster.key) {
        context.queues.registrations.add(&request.client());
    }
}

fn wake_pending_requests(context: &Context, workspace: &str) {
    for (_, request) in context.caches.registrations.find(&by::pending(workspace)) {
        context.queues.registrations.add(&request.client());
    }
}

fn cluster_changed(context: &Context, key: &Key, old: Option<&Cluster>, new: Option<&Cluster>) {
    context.queues.agents.add(key);
    old.into_iter().chain(new).for_each(|cluster| wake_requests_of(context, cluster));
    let is_edited = old.zip(new).is_none_or(|(old, new)| old.generation != new.generation || old.labels != new.labels);
    if is_edited {
        context.agents.rivals_of(key).iter().for_each(|rival| context.queues.agents.add(rival));
        if key.name() == names::LOCAL_CLUSTER {
            context.queues.wake_bootstrap();
        }
    }
}

fn secret_changed(context: &Context, key: &Key, old: Option<&SecretMeta>, new: Option<&SecretMeta>) {
    let Context { caches, queues, .. } = context;
    caches.clusters.find(key).iter().for_each(|(cluster, _)| queues.agents.add(cluster));
    let [old_member, new_member] = [old, new].map(|secret| secret?.member.as_deref());
    member_changed(context, old_member, new_member);
    if new_member.is_some() && caches.tokens.get(key).is_some() {
        queues.tokens.add(key);
    }
    let legacy_account = new.or(old).and_then(SecretMeta::legacy_account).map(Key::name);
    if let Some(account) = legacy_account.or(key.name().strip_suffix("-token")) {
        let account = caches.member(&Kind::ServiceAccount.named(key.namespace(), account));
        member_changed(context, None, account.as_ref());
        caches.cluster_of_namespace(key.namespace()).inspect(|cluster| queues.agents.add(&cluster.key));
    }
    if key.name() == bootstrap::KUBECONFIG_SECRET || key.name().starts_with(bootstrap::ACCOUNT) {
        queues.wake_bootstrap();
    }
    let is_pull_secret =
        |fleet: super::context::Fleet| fleet.config.image_pull_secrets.iter().any(|name| name == key.name());
    if key.namespace() == context.options.system_namespace && context.fleet().is_ok_and(is_pull_secret) {
        wake_all_clusters(context);
    }
}

fn member_changed(context: &Context, old: Option<&Member>, new: Option<&Member>) {
    for Member { owner, .. } in old.into_iter().chain(new).filter(|_| old != new) {
        match (owner.kind, context.caches.registrations.get(&owner.key)) {
            (Kind::ClusterRegistrationToken, _) => context.queues.tokens.add(&owner.key),
            (_, Some(request)) => context.queues.registrations.add(&request.client()),
            (_, None) => context.queues.orphans.add(&owner.key),
        }
    }
}
