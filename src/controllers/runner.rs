//! Runs a kube `Controller`, with what all of ours need besides: metrics, a back-off for each object, a bound on
//! concurrency that [dead clusters do not use up](crate::kubernetes::slots), and survival of a panic.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    FutureExt as _, StreamExt as _,
    channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded},
    future::ready,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    core::{PartialObjectMeta, PartialObjectMetaExt as _},
    runtime::{
        Controller,
        controller::{Action, Config, Error},
        reflector::{ObjectRef, Store, store::Writer},
        watcher::Event,
    },
};
use parking_lot::Mutex;
use prometheus_client::metrics::{gauge::Gauge, histogram::Histogram};
use tracing::Instrument as _;

use super::{error::Requeue, failures::LASTING};
use crate::{
    api::{Key, ObjectExt},
    digest::Digest,
    kubernetes::{Readable, RequestError, slots::Slots},
    problem::Cause,
    telemetry::Telemetry,
    time,
};

/// Reconciles that have lent their slot still hold a connection each.
const MAX_IN_FLIGHT: u16 = 1024;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// So many conflicts in a row are no more than a cache that lags.
const QUIET_RETRIES: u32 = 5;

/// Stands in a `Store` for work that is not about one stored object. Only its name and namespace mean anything.
type Subject = PartialObjectMeta<ConfigMap>;

#[derive(Debug, thiserror::Error)]
enum Failed {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("the reconcile panicked, which is a bug")]
    Panic,
}

/// Where a key is that was woken, and whose reconcile has not started.
#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    InChannel,
    InController,
}

pub struct Runner {
    name: &'static str,
    hides_names: bool,
    is_idle: bool,
    lends_slots: bool,
    sender: UnboundedSender<Key>,
    receiver: Mutex<Option<UnboundedReceiver<Key>>>,
    waiting: Mutex<HashMap<Key, Waiting>>,
    /// When each key began to fail, and how often it has since.
    failures: Mutex<HashMap<Key, (Instant, u32)>>,
    telemetry: Arc<Telemetry>,
    depth: Gauge,
    running: Gauge,
    duration: Histogram,
}

impl Runner {
    pub fn new(name: &'static str, telemetry: &Arc<Telemetry>) -> Self {
        let ((sender, receiver), (depth, running, duration)) = (unbounded(), telemetry.metrics.controller(name));
        let (receiver, (waiting, failures), telemetry) =
            (Mutex::new(Some(receiver)), Default::default(), telemetry.clone());
        Self {
            name,
            hides_names: false,
            is_idle: false,
            lends_slots: false,
            sender,
            receiver,
            waiting,
            failures,
            telemetry,
            depth,
            running,
            duration,
        }
    }

    /// For keys that hold a clientID, which must not be logged.
    pub fn hiding_names(self) -> Self {
        Self { hides_names: true, ..self }
    }

    /// For reconciles that wait for downstream clusters. Each one in flight costs the controller about 2 kB.
    pub fn lending_slots(self) -> Self {
        Self { lends_slots: true, ..self }
    }

    /// A runner that will never run takes no keys.
    pub fn idle(self, is_idle: bool) -> Self {
        Self { is_idle, ..self }
    }

    /// Reconciles the key as soon as possible, even if it is backing off.
    pub fn wake(&self, key: &Key) {
        self.wake_after(key, Duration::ZERO);
    }

    /// Gathers all that comes meanwhile into one reconcile. The controller's own debounce would starve a busy key.
    pub fn wake_after(&self, key: &Key, delay: Duration) {
        if self.is_idle
            || self.update(|waiting| waiting.insert(key.clone(), Waiting::InChannel)) == Some(Waiting::InChannel)
        {
            return;
        }
        let (sender, key) = (self.sender.clone(), key.clone());
        match delay {
            Duration::ZERO => drop(sender.unbounded_send(key)),
            _ => drop(tokio::spawn(tokio::time::sleep(delay).map(move |()| sender.unbounded_send(key)))),
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut HashMap<Key, Waiting>) -> T) -> T {
        let mut waiting = self.waiting.lock();
        let result = change(&mut waiting);
        self.depth.set(waiting.len() as i64);
        result
    }

    fn stop_waiting(&self, key: &Key) {
        self.update(|waiting| (waiting.get(key) == Some(&Waiting::InController)).then(|| waiting.remove(key)));
    }

    fn forget(&self, key: &Key) {
        self.stop_waiting(key);
        self.failures.lock().remove(key);
    }

    /// Reconciles the objects of a store until dropped, which cancels the running reconciles.
    pub async fn run<K, C, F>(
        self: &Arc<Self>,
        store: Store<K>,
        slots: usize,
        context: &Arc<C>,
        reconcile: fn(Arc<K>, Arc<C>) -> F,
    ) where
        K: Readable + Sync,
        C: Send + Sync + 'static,
        F: Future<Output = Requeue> + Send + 'static,
    {
        let (objects, context) = (store.clone(), context.clone());
        // The object may have changed, or gone, while its reconcile waited for a slot.
        let reconcile = move |key: Key| {
            let work = objects.get(&object_ref(&key)).map(|object| reconcile(object, context.clone()));
            async { if let Some(work) = work { work.await } else { Ok(None) } }
        };
        self.control(store, slots, |_| {}, reconcile).await;
    }

    /// For work that has a key but no object, such as all requests of one agent, or what a deleted object has left.
    /// A `Controller` only reconciles what is in its store, so each key gets a [`Subject`] until its work is done.
    pub async fn run_by_key<C, F>(self: &Arc<Self>, slots: usize, context: &Arc<C>, reconcile: fn(Key, Arc<C>) -> F)
    where
        C: Send + Sync + 'static,
        F: Future<Output = Requeue> + Send + 'static,
    {
        let subject = |key: &Key| -> Subject { key.metadata().into_response_partial() };
        let writer = Arc::new(Mutex::new(Writer::default()));
        writer.lock().apply_watcher_event(&Event::InitDone);
        let (store, subjects, runner, context) =
            (writer.lock().as_reader(), writer.clone(), self.clone(), context.clone());
        let add = move |key: &Key| subjects.lock().apply_watcher_event(&Event::Apply(subject(key)));
        let reconcile = move |key: Key| {
            let (writer, runner) = (writer.clone(), runner.clone());
            reconcile(key.clone(), context.clone()).inspect(move |result| {
                let waiting = runner.waiting.lock();
                if matches!(result, Ok(None)) && !waiting.contains_key(&key) {
                    writer.lock().apply_watcher_event(&Event::Delete(subject(&key)));
                }
            })
        };
        self.control(store, slots, add, reconcile).await;
    }

    async fn control<K, F>(
        self: &Arc<Self>,
        store: Store<K>,
        slots: usize,
        on_wake: impl Fn(&Key) + Send + 'static,
        reconcile: impl Fn(Key) -> F + Send + Sync + 'static,
    ) where
        K: Readable + Sync,
        F: Future<Output = Requeue> + Send + 'static,
    {
        let (Some(keys), runner) = (self.receiver.lock().take(), self.clone()) else { return };
        // A deleted object is woken too. That takes the place of its timer, which would be kept until it ran out.
        let woken = keys.map(move |key| {
            runner.update(|waiting| waiting.insert(key.clone(), Waiting::InController));
            on_wake(&key);
            object_ref(&key)
        });
        let in_flight = if self.lends_slots { MAX_IN_FLIGHT } else { slots as u16 };
        let (slots, reconcile) = (Slots::new(slots), Arc::new(reconcile));
        let reconcile = move |object: Arc<K>, runner: Arc<Self>| {
            let (slots, reconcile, key) = (slots.clone(), reconcile.clone(), object.key());
            async move { slots.run(|| runner.attempt(&key, || reconcile(key.clone()))).await }
        };
        Controller::for_stream(futures::stream::empty(), store)
            .reconcile_on(woken)
            .with_config(Config::default().concurrency(in_flight))
            .run(reconcile, |object, error, runner| runner.retry(&object.key(), error), self.clone())
            .for_each(|result| {
                if let Err(Error::ObjectNotFound(gone)) = result {
                    self.forget(&Key::new(gone.namespace.as_deref().unwrap_or_default(), &gone.name));
                }
                ready(())
            })
            .await;
    }

    async fn attempt<F: Future<Output = Requeue>>(
        &self,
        key: &Key,
        reconcile: impl FnOnce() -> F,
    ) -> Result<Action, Failed> {
        self.running.inc();
        self.stop_waiting(key);
        let (started, span) =
            (Instant::now(), tracing::info_span!("reconcile", controller = self.name, object = %self.label(key)));
        // A panic would end the whole controller.
        let result = AssertUnwindSafe(reconcile()).catch_unwind().instrument(span).await;
        self.running.dec();
        self.duration.observe(started.elapsed().as_secs_f64());
        let requeue = result.map_err(|_| Failed::Panic)??;
        self.failures.lock().remove(key);
        Ok(requeue.map_or(Action::await_change(), Action::requeue))
    }

    /// The controller's error policy.
    fn retry(&self, key: &Key, error: &Failed) -> Action {
        let once_more = |(_, count): &mut (Instant, u32)| *count = count.saturating_add(1);
        let (since, attempts) =
            *self.failures.lock().entry(key.clone()).and_modify(once_more).or_insert((Instant::now(), 0));
        let (controller, object, metrics) = (self.name, self.label(key), &self.telemetry.metrics);
        match error {
            Failed::Request(error) if error.is_stale_view() && attempts < QUIET_RETRIES => {
                tracing::debug!(controller, %object, "retrying from a fresh view: {error}");
            }
            Failed::Request(_) => {
                metrics.count_error(Cause::ManagementError.name());
                tracing::warn!(controller, %object, "{error}");
            }
            Failed::Panic => {
                metrics.count_error(crate::telemetry::metrics::PANIC);
                tracing::error!(controller, %object, "{error}");
            }
        }
        Action::requeue(retry_delay(attempts, since.elapsed()))
    }

    fn label(&self, key: &Key) -> Key {
        if self.hides_names { key.sibling(&Digest::of(key.name()).to_string()) } else { key.clone() }
    }
}

/// Only an attempt can report a lasting failure, so one is made as soon as it has lasted.
fn retry_delay(attempts: u32, failing_for: Duration) -> Duration {
    let backoff = time::jittered(time::backoff(FIRST_RETRY, attempts, LAST_RETRY));
    LASTING.checked_sub(failing_for).map_or(backoff, |left| backoff.min(left))
}

fn object_ref<K: Readable>(key: &Key) -> ObjectRef<K> {
    let mut reference = ObjectRef::new(key.name());
    reference.namespace = key.metadata().namespace;
    reference
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::slots;

    /// What reconciles share: a channel for what they have seen, and the keys that have had an attempt.
    type Log = (UnboundedSender<(String, usize)>, Mutex<Vec<Key>>);

    /// Wakes the keys, and returns what the first `count` reconciles report, and the metrics.
    async fn run<F>(
        keys: &[&str],
        slots: usize,
        count: usize,
        reconcile: fn(Key, Arc<Log>) -> F,
    ) -> (Vec<(String, usize)>, String)
    where
        F: Future<Output = Requeue> + Send + 'static,
    {
        let (telemetry, (report, seen)) = (Arc::default(), unbounded());
        let (runner, log) =
            (Arc::new(Runner::new("test", &telemetry).lending_slots()), Arc::new((report, Mutex::default())));
        keys.iter().for_each(|name| runner.wake(&Key::global(name)));
        tokio::select! {
            () = runner.run_by_key(slots, &log, reconcile) => unreachable!(),
            seen = seen.take(count).collect() => (seen, telemetry.metrics.encode()),
        }
    }

    #[test]
    fn many_early_failures_do_not_put_off_the_attempt_that_reports_them() {
        assert_eq!(retry_delay(20, Duration::from_secs(3)), Duration::from_secs(7));
        assert!(retry_delay(20, Duration::from_secs(11)) > LAST_RETRY / 2);
    }

    #[tokio::test]
    async fn a_panic_costs_one_reconcile_which_is_counted_and_tried_again() {
        let (mut seen, metrics) = run(&["bad", "good"], 1, 2, |key, log| async move {
            log.1.lock().push(key.clone());
            let attempts = log.1.lock().iter().filter(|other| **other == key).count();
            assert!(key.name() == "good" || attempts > 1);
            log.0.unbounded_send((key.to_string(), attempts)).unwrap();
            Ok(None)
        })
        .await;
        seen.sort();
        assert_eq!(seen, [("bad".to_owned(), 2), ("good".to_owned(), 1)]);
        assert!(metrics.contains("errors_total{class=\"Panic\"} 1"), "{metrics}");
    }

    #[tokio::test]
    async fn no_more_work_at_once_than_there_are_slots_and_one_that_hangs_uses_none() {
        let keys = ["dead1", "dead2", "dead3", "a", "b", "c", "d", "e", "f"];
        let (seen, _) = run(&keys, 2, 6, |key, log| async move {
            if key.name().starts_with("dead") {
                slots::lend(Duration::ZERO, std::future::pending::<()>()).await;
            }
            log.1.lock().push(key.clone());
            tokio::time::sleep(Duration::from_millis(1)).await;
            log.0.unbounded_send((key.to_string(), log.1.lock().len())).unwrap();
            log.1.lock().pop();
            Ok(None)
        })
        .await;
        assert!(seen.iter().all(|(_, at_once)| *at_once <= 2), "{seen:?}");
    }

    #[tokio::test]
    async fn a_key_is_reconciled_while_600_others_hang() {
        let dead: Vec<String> = (0..600).map(|number| format!("dead{number}")).collect();
        let keys: Vec<&str> = dead.iter().map(String::as_str).chain(["healthy"]).collect();
        let (seen, _) = run(&keys, 16, 601, |key, log| async move {
            log.0.unbounded_send((key.to_string(), 0)).unwrap();
            slots::lend_until_first_reply(std::future::pending::<()>(), |()| true).await;
            Ok(None)
        })
        .await;
        assert!(seen.iter().any(|(key, _)| key == "healthy"));
    }
}
