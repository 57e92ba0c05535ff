//! The controllers, one per job. They gather inputs, call the pure modules, and send what those decide.

mod bootstrap;
pub mod caches;
mod cleanup;
pub mod cluster;
pub mod context;
mod credentials;
mod error;
mod failures;
pub mod finalizers;
pub mod fitness;
mod known_image;
pub mod leadership;
mod members;
mod memory;
pub mod presence;
mod registration;
pub mod remedies;
mod rollout;
mod runner;
mod signing_keys;
mod token;
mod triggers;
pub mod unmanaged;

use std::sync::Arc;

use futures::{FutureExt as _, StreamExt as _, future::BoxFuture, stream::FuturesUnordered};

use self::context::Context;

/// Reconciles that do work at once, per controller. More only queue up in the API server.
const SLOTS: usize = 16;
/// An import holds its slot for two seconds if its cluster is 100 ms away, so these pass 16 such clusters a second.
const CLUSTER_SLOTS: usize = 32;
/// Registrations must outrun imports. Each agent that waits for its credential asks the API server every two seconds.
const REGISTRATION_SLOTS: usize = 48;

/// Runs until it is dropped, or can no longer serve.
pub async fn run(context: Arc<Context>) {
    triggers::connect(&context);
    let work = async {
        let readiness = &context.telemetry.readiness;
        for cache in context.caches.all() {
            if !context.options.is_observing || caches::first_attempt(cache).await.is_err() {
                caches::loaded(cache, |why| *readiness.lock() = Err(why.to_owned())).await;
            }
        }
        context.memories.forget_last_edit();
        *readiness.lock() = Ok(());
        tracing::info!(clusters = context.caches.clusters.len(), "started");
        run_controllers(&context).await;
    };
    let watch = together(context.caches.all().map(|cache| cache.run(&context.client)));
    tokio::select! {
        _ = async { tokio::join!(watch, work) } => {}
        () = fitness::supervise(&context), if !context.options.is_observing => {}
    }
}

async fn run_controllers(context: &Arc<Context>) {
    let Context { runners, caches, .. } = &**context;
    let clusters = async {
        cluster::secret::read_ahead(context).await;
        runners.clusters.run(caches.cluster_store.clone(), CLUSTER_SLOTS, context, cluster::reconcile).await;
    };
    if context.options.is_observing {
        return clusters.await;
    }
    context.wake_bootstrap();
    together([
        clusters.boxed(),
        runners.tokens.run(caches.token_store.clone(), SLOTS, context, token::reconcile).boxed(),
        runners.registrations.run_by_key(REGISTRATION_SLOTS, context, registration::reconcile).boxed(),
        runners.cleanup.run_by_key(SLOTS, context, cleanup::reconcile).boxed(),
        runners.rollouts.run_by_key(1, context, |_, context| rollout::reconcile(context)).boxed(),
        runners.bootstrap.run_by_key(1, context, |_, context| bootstrap::reconcile(context)).boxed(),
        token::check_oldest(context).boxed(),
    ])
    .await;
}

/// Unlike `join!`, this polls only the one that was woken. Each poll of a `Controller` visits all its reconciles.
fn together<'a>(all: impl IntoIterator<Item = BoxFuture<'a, ()>>) -> BoxFuture<'a, ()> {
    FuturesUnordered::from_iter(all).collect().boxed()
}
