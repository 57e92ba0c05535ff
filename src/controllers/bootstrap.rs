//! What Fleet needs before any Cluster: its namespaces and shared roles, and the local Cluster.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use serde_json::{Value, json};

use super::{
    context::{Context, Fleet},
    credentials,
    error::{Failure, RETRY, Requeue, set_aside},
    known_image, members,
};
use crate::{
    agent::compare,
    api::{Key, Kind, Object, ObjectExt, Write, marks},
    digest::Digest,
    fleet::{keys, names, objectset, version::Feature},
    kubernetes::{RequestError, Selector},
    registration::{local, objects},
    time,
};

/// Fleet's chart makes this account, with every right, for the local Cluster's kubeconfig.
pub const ACCOUNT: &str = "fleet-controller-bootstrap";

fn is_local(fleet: &Fleet, cluster: &Key) -> bool {
    cluster.name() == names::LOCAL_CLUSTER && fleet.config.bootstrap.workspace() == Some(cluster.namespace())
}

pub fn has_disabled_agent(context: &Context, cluster: &Key) -> bool {
    context.fleet().is_ok_and(|fleet| fleet.config.bootstrap.local_agent_disabled && is_local(&fleet, cluster))
}

/// A digest of what the local Cluster is made from. `None` if it is not ours to make.
fn inputs(context: &Context, fleet: &Fleet) -> Option<Digest> {
    let controller = fleet.controller.as_ref()?;
    let is_off = context.options.tuning.disable_bootstrap || controller.tuning.disable_bootstrap;
    fleet.config.bootstrap.workspace().filter(|_| !is_off && !context.options.is_observing)?;
    Some(Digest::of(format!("{:?}", (&fleet.config.bootstrap, &controller.tolerations, fleet.version_or_newest()))))
}

/// Whether the Cluster is about to be edited. Acting on it before then would restart its agent twice.
pub fn is_about_to_write(context: &Context, cluster: &Key) -> bool {
    let Some(fleet) = context.fleet().ok().filter(|fleet| is_local(fleet, cluster)) else { return false };
    inputs(context, &fleet).is_some_and(|inputs| *context.bootstrapped.lock() != Some(inputs))
}

pub async fn reconcile(context: Arc<Context>) -> Requeue {
    if let Ok(fleet) = context.fleet() {
        known_image::record(&context, &fleet).await?;
    }
    let mut outcome = shared_objects(&context).await;
    let mut next = time::jittered(context.options.repair_interval);
    if let Ok(fleet) = context.fleet()
        && let Some(inputs) = inputs(&context, &fleet)
    {
        let local = set_aside(local_cluster(&context, &fleet).await)?;
        *context.bootstrapped.lock() = Some(inputs);
        context.runners.clusters.wake(&Key::new(&fleet.config.bootstrap.namespace, names::LOCAL_CLUSTER));
        next = if local == Ok(false) { next.min(members::PATIENCE) } else { next };
        outcome = outcome.and(local.map(drop).map_err(Failure::Problem));
    }
    if let Err(problem) = set_aside(outcome)? {
        context.telemetry.metrics.count_error(problem.cause.name());
        tracing::warn!(reason = problem.cause.name(), "{problem}");
        return Ok(Some(RETRY));
    }
    Ok(Some(next))
}

async fn ensure_namespace(context: &Context, name: &str, set: &str) -> Result<(), RequestError> {
    let key = Key::global(name);
    if context.caches.namespaces.get(&key).is_none() {
        let namespace = Namespace { metadata: key.metadata(), ..Namespace::default() };
        context.send(&Write::create(&marks::in_set(namespace, set))).await?;
    }
    Ok(())
}

async fn shared_objects(context: &Context) -> Result<(), Failure> {
    let system_namespace = &context.options.system_namespace;
    ensure_namespace(context, &names::registration_namespace(system_namespace), objectset::BOOTSTRAP_DATA_SET).await?;
    let fleet = context.last_good_fleet_or_defaults();
    let installation = fleet.installation();
    let copies_resources = *installation.tuned(|tuning| tuning.copy_resources, false);
    for role in objects::shared_roles(fleet.version_or_newest(), copies_resources) {
        let live = context.object(&role.id()).await?;
        // Without a known version, what the agents have is a better guess than ours.
        if live.is_none() || installation.version().is_ok() {
            for write in compare::converge(&marks::in_set(role, objectset::BOOTSTRAP_DATA_SET), live.as_ref()) {
                context.send(&write).await?;
            }
        }
    }
    Ok(())
}

/// Returns `false` while its kubeconfig has no token.
async fn local_cluster(context: &Context, fleet: &Fleet<'_>) -> Result<bool, Failure> {
    let bootstrap = &fleet.config.bootstrap;
    let Some(user) = local_user(context).await? else { return Ok(false) };
    ensure_namespace(context, &bootstrap.namespace, objectset::BOOTSTRAP_SET).await?;
    let controller =
        fleet.controller.as_ref().filter(|_| fleet.version_or_newest().has(Feature::LocalClusterTolerations));
    let tolerations = controller.map_or(&[][..], |controller| &controller.tolerations);
    let wanted = local::objects(bootstrap, &context.options.own_endpoint, &user, tolerations);
    for object in &wanted {
        if let Some(write) = local::converge(object, context.object(&object.id()).await?.as_ref()) {
            context.send(&write).await?;
        }
    }

    let labels = format!("{}={}", keys::SET_HASH, objectset::hash(objectset::BOOTSTRAP_SET, "", "", ""));
    for kind in [Kind::GitRepo, Kind::ClusterGroup, Kind::Cluster, Kind::Secret] {
        let found = context.client.list_json(kind, Selector { labels: &labels, ..Selector::default() }).await?;
        for live in found.iter().filter_map(Object::from_json) {
            if !wanted.iter().any(|object| object.id() == live.id()) && !live.is_deleting() && !marks::is_pinned(&live)
            {
                context.send(&Write::delete(live.reference())).await?;
            }
        }
    }
    Ok(true)
}

/// The credentials for the local Cluster's kubeconfig. `None` while Kubernetes fills in the token.
async fn local_user(context: &Context) -> Result<Option<Value>, Failure> {
    let account = context.fleet_key().sibling(ACCOUNT);
    let Some(live) = context.get::<ServiceAccount>(&account).await? else {
        let own = context.options.own_kubeconfig.as_ref().and_then(|kubeconfig| kubeconfig.inlined().ok());
        return Ok(own.map(|kubeconfig| kubeconfig.user.to_inline_json()));
    };
    if !members::request_token(context, &account, live.uid()).await? {
        return Ok(None);
    }
    Ok(credentials::live_token(context, &account).await?.map(|token| json!({"token": token})))
}
