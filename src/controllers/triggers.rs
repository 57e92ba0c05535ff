//! Which change wakes which reconcile.

use std::{sync::Arc, time::Instant};

use jiff::Timestamp;

use super::{
    bootstrap,
    caches::by,
    context::{Context, Fleet},
    failures::Source,
};
use crate::{
    api::{Cluster, Key, Kind, ObjectExt, Registration, member::Member, secret::SecretMeta},
    fleet::names,
    kubernetes::cache::Cache,
    registration::local,
};

/// Calls `wake` with the old and the new value of each entry that changes.
fn listen<T: Clone + Send + Sync + 'static>(
    context: &Arc<Context>,
    cache: &Cache<T>,
    wake: fn(&Context, &Key, Option<&T>, Option<&T>),
) {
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
        if old.map(|it| (&it.rules, &it.selector, it.priority)) != new.map(|it| (&it.rules, &it.selector, it.priority))
        {
            shared_input_changed(context);
        }
        context.wake_rollouts();
    });
    listen(context, &caches.clusters, cluster_changed);
    listen(context, &caches.secrets, secret_changed);
    listen(context, &caches.reports, |context, key, old, new| {
        if old.map(|report| &report.turn) != new.map(|report| &report.turn) {
            context.wake_rollouts();
        }
        if old.is_some() && old != new {
            context.runners.clusters.wake(key);
        }
    });
    listen(context, &caches.bundles, |context, _, old, new| {
        if old != new {
            old.into_iter().chain(new).for_each(|bundle| wake_cluster(context, &bundle.cluster));
        }
    });
    listen(context, &caches.bundle_deployments, |context, key, old, new| {
        if let Some(cluster) = context.caches.cluster_of_namespace(key.namespace()).filter(|_| old != new) {
            if old.is_some_and(|old| old.is_applying && !old.is_errand)
                && *key != Key::new(key.namespace(), cluster.bundle().name())
            {
                context.memories.last_work.lock().insert(cluster.key.clone(), Timestamp::now());
            }
            context.runners.clusters.wake(&cluster.key);
        }
    });
    listen(context, &caches.tokens, |context, key, old, new| {
        context.runners.tokens.wake(key);
        if new.is_none() {
            context.checked_values.lock().remove(key);
            let cluster = old.and_then(|token| token.cluster.as_ref());
            cluster.inspect(|cluster| context.note_outcome(cluster, Source::Token, Instant::now(), None));
            context.clean_up_after(&Kind::ClusterRegistrationToken.id(key));
        }
        let cluster = new.or(old).and_then(|token| token.cluster.as_ref());
        cluster.inspect(|cluster| wake_cluster(context, cluster));
        if old.is_some() != new.is_some() {
            // A Cluster's own token admits no other request, but the refusal of one that names it says so.
            wake_pending_requests(context, key.namespace(), |it| cluster.is_none() || *it.token == *key.name());
        }
    });
    listen(context, &caches.registrations, |context, key, old, new| {
        old.into_iter().chain(new).for_each(|request| context.runners.registrations.wake(&request.client()));
        if let Some(request) = new.filter(|new| old != Some(new) && (new.is_granted || new.is_issued)) {
            context.caches.cluster_of_client(&request.client()).inspect(|it| context.runners.clusters.wake(&it.key));
        }
        if let Some(gone) = old.filter(|old| new.is_none_or(|new| new.uid != old.uid)) {
            context.clean_up_after(&Kind::ClusterRegistration.id(key));
            let owner = context.caches.cluster_of_client(&gone.client()).map(|cluster| cluster.key.clone());
            gone.cluster.iter().chain(&owner).for_each(|cluster| context.runners.clusters.wake(cluster));
        }
    });
    listen(context, &caches.namespaces, |context, key, old, new| {
        if let Some(cluster) = new.or(old).and_then(|namespace| namespace.cluster.as_ref()) {
            wake_cluster(context, cluster);
        } else if key.name() == names::registration_namespace(&context.options.system_namespace) {
            context.wake_bootstrap();
        } else if old.is_none() {
            // A Cluster can be seen before the workspace that is to own its Bundle.
            context.caches.clusters.in_namespace(key.name()).iter().for_each(|c| context.runners.clusters.wake(&c.key));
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
    context.wake_bootstrap();
    shared_input_changed(context);
    context.wake_all_tokens();
    for request in context.caches.registrations.values().iter().filter(|request| !request.is_granted) {
        context.runners.registrations.wake(&request.client());
    }
}

fn shared_input_changed(context: &Context) {
    context.memories.begin_epoch();
    context.wake_all_clusters();
    context.wake_rollouts();
}

/// Wakes the Cluster and its agent's requests, or the clean-up if it is gone.
fn wake_cluster(context: &Context, key: &Key) {
    match context.caches.clusters.get(key) {
        Some(cluster) => wake_requests_of(context, &cluster),
        None => context.clean_up_after(&Kind::Cluster.id(key)),
    }
    context.runners.clusters.wake(key);
}

fn wake_requests_of(context: &Context, cluster: &Cluster) {
    if !cluster.client_id.is_empty() {
        context.runners.registrations.wake(&cluster.client());
    }
    // Some may be from before its clientID changed.
    for (_, request) in context.caches.registrations.find(&cluster.key) {
        context.runners.registrations.wake(&request.client());
    }
}

fn wake_pending_requests(context: &Context, workspace: &str, is_concerned: impl Fn(&Registration) -> bool) {
    let pending = context.caches.registrations.find(&by::pending(workspace));
    for (_, request) in pending.iter().filter(|(_, request)| is_concerned(request)) {
        context.runners.registrations.wake(&request.client());
    }
}

fn cluster_changed(context: &Context, key: &Key, old: Option<&Cluster>, new: Option<&Cluster>) {
    wake_cluster(context, key);
    old.inspect(|cluster| wake_requests_of(context, cluster));
    if new.is_none() {
        context.forget_cluster(key);
    }
    let is_edited =
        old.zip(new).is_none_or(|(old, new)| old.generation() != new.generation() || old.labels() != new.labels());
    if is_edited {
        context.wake_rollouts();
        context.memories.blocked_by(key).iter().for_each(|blocked| context.runners.clusters.wake(blocked));
        if key.name() == names::LOCAL_CLUSTER {
            context.wake_bootstrap();
        }
    }
}

fn secret_changed(context: &Context, key: &Key, old: Option<&SecretMeta>, new: Option<&SecretMeta>) {
    let Context { caches, runners, .. } = context;
    caches.clusters.find(key).iter().for_each(|(cluster, _)| runners.clusters.wake(cluster));
    let [old_member, new_member] = [old, new].map(|secret| secret?.member.as_deref());
    member_changed(context, old_member, new_member);
    if new_member.is_some() && caches.tokens.get(key).is_some() {
        runners.tokens.wake(key);
    }
    let legacy_account = new.or(old).and_then(SecretMeta::legacy_account).map(Key::name);
    if let Some(account) = legacy_account.or(key.name().strip_suffix("-token")) {
        let account = caches.member(&Kind::ServiceAccount.named(key.namespace(), account));
        member_changed(context, None, account.as_ref());
        caches.cluster_of_namespace(key.namespace()).inspect(|cluster| runners.clusters.wake(&cluster.key));
    }
    if key.name() == local::KUBECONFIG_SECRET || key.name().starts_with(bootstrap::ACCOUNT) {
        context.wake_bootstrap();
    }
    let is_pull_secret = |fleet: Fleet| fleet.config.image_pull_secrets.iter().any(|name| name == key.name());
    if key.namespace() == context.options.system_namespace && context.fleet().is_ok_and(is_pull_secret) {
        shared_input_changed(context);
    }
}

fn member_changed(context: &Context, old: Option<&Member>, new: Option<&Member>) {
    for Member { owner, .. } in old.into_iter().chain(new).filter(|_| old != new) {
        match (owner.kind, context.caches.registrations.get(&owner.key)) {
            (Kind::ClusterRegistration, Some(request)) => context.runners.registrations.wake(&request.client()),
            (Kind::ClusterRegistrationToken, _) if context.caches.tokens.get(&owner.key).is_some() => {
                context.runners.tokens.wake(&owner.key)
            }
            _ => context.clean_up_after(owner),
        }
    }
}
