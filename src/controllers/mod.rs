//! The controllers, one per job. They gather inputs, call the pure modules, and send what those decide.

pub mod agent;
mod bootstrap;
pub mod caches;
pub mod context;
mod credentials;
pub mod fitness;
mod handover;
mod known_image;
mod members;
mod registration;
mod rollout;
mod signing_keys;
mod token;
mod watches;

use std::sync::Arc;

use futures::future::join_all;

use self::caches::Caches;
pub use self::context::{Context, Options};
use crate::telemetry::health::Readiness;

/// Reconciles that do work at once, per controller. More only queue up in the API server.
const SLOTS: usize = 16;

/// Runs until it is dropped, or can no longer serve.
pub async fn run(context: Arc<Context>) {
    watches::connect(&context);
    let watch = join_all(context.caches.all().map(|cache| cache.run(&context.client)));
    let work = async {
        let readiness = &context.telemetry.readiness;
        for cache in context.caches.all() {
            if context.options.is_observing && Caches::first_attempt(cache).await.is_ok() {
                continue;
            }
            Caches::loaded(cache, |why| readiness.set(Readiness::NotReady(why.to_owned()))).await;
        }
        readiness.set(Readiness::Ready);
        tracing::info!(clusters = context.caches.clusters.len(), "started");
        reconcile(&context).await;
    };
    tokio::select! {
        _ = async { tokio::join!(watch, work) } => {}
        () = fitness::supervise(&context), if !context.options.is_observing => {}
    }
}

async fn reconcile(context: &Arc<Context>) {
    let queues = &context.queues;
    let agents = queues.agents.run_lending(SLOTS, |key, slot| agent::reconcile(context.clone(), key, slot));
    if context.options.is_observing {
        let others = [&queues.tokens, &queues.registrations, &queues.orphans, &queues.bootstrap, &queues.rollouts];
        tokio::join!(agents, join_all(others.map(|queue| queue.run(1, |_| async { Ok(None) }))));
        return;
    }
    queues.wake_bootstrap();
    tokio::join!(
        agents,
        token::check_oldest(context),
        queues.tokens.run(SLOTS, |key| token::reconcile(context.clone(), key)),
        queues.registrations.run(SLOTS, |key| registration::reconcile(context.clone(), key)),
        queues.orphans.run(SLOTS, |key| registration::clean_up(context.clone(), key)),
        queues.rollouts.run(1, |_| rollout::reconcile(context.clone())),
        queues.bootstrap.run(1, |_| bootstrap::reconcile(context.clone())),
    );
}
