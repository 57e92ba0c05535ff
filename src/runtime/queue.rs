//! A work queue on kube's scheduler: one reconcile per key at a time, each failing alone.
//!
//! kube's `Controller` does not reconcile deleted objects, has no per-object back-off, ends on a
//! panic, and cannot give a waiting reconcile's place to another.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt as _, StreamExt as _,
    channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded},
};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::Instant,
};
use tracing::Instrument as _;

use super::{backoff, error::RequestError};
use crate::{api::Key, digest::Digest, problem::Cause, telemetry::metrics::QueueMetrics};

/// Reconciles that have given up their slot still hold a connection each.
const MAX_IN_FLIGHT: usize = 512;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// The scheduler's timer cannot count past two years. Waking early only costs a look at the caches.
const LONGEST_DELAY: Duration = Duration::from_secs(24 * 3600);

/// When to reconcile again if nothing changes, if ever.
pub type Reconciled = Result<Option<Duration>, RequestError>;

pub struct Queue {
    name: &'static str,
    sender: UnboundedSender<ScheduleRequest<Key>>,
    receiver: Mutex<Option<UnboundedReceiver<ScheduleRequest<Key>>>>,
    /// Keys that are due and have not started.
    waiting: Mutex<HashSet<Key>>,
    metrics: QueueMetrics,
    hides_names: bool,
}

impl Queue {
    pub fn new(name: &'static str, metrics: QueueMetrics) -> Self {
        let (sender, receiver) = unbounded();
        Self {
            name,
            sender,
            receiver: Mutex::new(Some(receiver)),
            waiting: Mutex::default(),
            metrics,
            hides_names: false,
        }
    }

    /// For keys whose names must not be logged.
    pub fn hiding_names(self) -> Self {
        Self { hides_names: true, ..self }
    }

    fn label(&self, key: &Key) -> Key {
        if self.hides_names { key.sibling(&Digest::of(key.name()).to_string()) } else { key.clone() }
    }

    /// Reconciles the key as soon as possible, even if it is backing off.
    pub fn add(&self, key: &Key) {
        self.add_after(key, Duration::ZERO);
    }

    /// Gathers all that is added meanwhile into one reconcile.
    pub fn add_after(&self, key: &Key, delay: Duration) {
        let mut waiting = self.waiting.lock();
        if waiting.insert(key.clone()) {
            self.metrics.depth.set(waiting.len() as i64);
            self.schedule(key.clone(), delay);
        }
    }

    fn schedule(&self, key: Key, delay: Duration) {
        let run_at = Instant::now() + delay.min(LONGEST_DELAY);
        let _ = self.sender.unbounded_send(ScheduleRequest { message: key, run_at });
    }

    fn start(&self, key: &Key) {
        let mut waiting = self.waiting.lock();
        waiting.remove(key);
        self.metrics.depth.set(waiting.len() as i64);
    }

    /// Works through the queue until dropped, which cancels the running reconciles.
    pub async fn run<F>(&self, slots: usize, reconcile: impl Fn(Key) -> F)
    where
        F: Future<Output = Reconciled> + Send + 'static,
    {
        self.run_lending(slots, |key, slot| reconcile(key).inspect(move |_| drop(slot))).await;
    }

    /// Like [`Queue::run`], for reconciles that lend their slot. One that drops it no longer counts.
    pub async fn run_lending<F>(&self, slots: usize, reconcile: impl Fn(Key, Slot) -> F)
    where
        F: Future<Output = Reconciled> + Send + 'static,
    {
        let Some(requests) = self.receiver.lock().take() else { return };
        let mut due = pin!(scheduler(requests));
        let slots = Arc::new(Semaphore::new(slots));
        let mut free_slot = None;
        let mut tasks = JoinSet::new();
        let mut started: HashMap<tokio::task::Id, (Key, Instant)> = HashMap::new();
        let mut running: HashSet<Key> = HashSet::new();
        let mut failures: HashMap<Key, u32> = HashMap::new();
        loop {
            let can_start = free_slot.is_some() && tasks.len() < MAX_IN_FLIGHT;
            let next = async { due.as_mut().hold_unless(|key| !running.contains(key)).next().await };
            tokio::select! {
                permit = slots.clone().acquire_owned(), if free_slot.is_none() => free_slot = permit.ok(),
                Some(key) = next, if can_start => {
                    self.metrics.running.inc();
                    self.start(&key);
                    let slot = Slot { permit: free_slot.take(), slots: slots.clone() };
                    let span = tracing::info_span!("reconcile", controller = self.name, object = %self.label(&key));
                    let task = tasks.spawn(reconcile(key.clone(), slot).instrument(span));
                    running.insert(key.clone());
                    started.insert(task.id(), (key, Instant::now()));
                }
                Some(ended) = tasks.join_next_with_id() => {
                    let id = ended.as_ref().map_or_else(|panic| panic.id(), |(id, _)| *id);
                    let Some((key, since)) = started.remove(&id) else { continue };
                    running.remove(&key);
                    self.metrics.running.dec();
                    self.metrics.duration.observe(since.elapsed().as_secs_f64());
                    self.finish(key, ended.ok().map(|(_, result)| result), &mut failures);
                }
            }
        }
    }

    /// `result` is `None` after a panic.
    fn finish(&self, key: Key, result: Option<Reconciled>, failures: &mut HashMap<Key, u32>) {
        let attempts = failures.remove(&key).unwrap_or_default();
        match result {
            Some(Ok(None)) => return,
            Some(Ok(Some(delay))) => return self.schedule(key, delay),
            Some(Err(error)) if error.is_stale_view() && attempts < 5 => {
                tracing::debug!(controller = self.name, object = %self.label(&key), "retrying from a fresh view: {error}");
            }
            Some(Err(error)) => {
                self.metrics.count_error(Cause::ManagementError.name());
                tracing::warn!(controller = self.name, object = %self.label(&key), "{error}");
            }
            None => {
                self.metrics.count_error("Panic");
                tracing::error!(controller = self.name, object = %self.label(&key), "the reconcile panicked, which is a bug");
            }
        }
        failures.insert(key.clone(), attempts.saturating_add(1));
        self.schedule(key, backoff::exponential(FIRST_RETRY, attempts, LAST_RETRY));
    }
}

/// A place among the reconciles that are doing work.
pub struct Slot {
    permit: Option<OwnedSemaphorePermit>,
    slots: Arc<Semaphore>,
}

impl Slot {
    /// For work outside a queue.
    pub fn unlimited() -> Self {
        Self { permit: None, slots: Arc::new(Semaphore::new(1)) }
    }

    /// Awaits something that may hang. Past `patience` the slot goes to another reconcile meanwhile.
    pub async fn lend<T>(&mut self, patience: Duration, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        if let Ok(result) = tokio::time::timeout(patience, &mut work).await {
            return result;
        }
        self.permit = None;
        let result = work.await;
        self.permit = self.slots.clone().acquire_owned().await.ok();
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::metrics::Metrics;

    #[tokio::test]
    async fn a_panic_costs_one_reconcile_which_is_counted_and_tried_again() {
        let metrics = Metrics::default();
        let (queue, (report, seen)) = (Queue::new("test", metrics.queue("test")), unbounded());
        ["bad", "good"].iter().for_each(|name| queue.add(&Key::global(name)));
        let has_panicked = Arc::new(std::sync::atomic::AtomicBool::default());
        let work = queue.run(1, |key| {
            let (report, has_panicked) = (report.clone(), has_panicked.clone());
            async move {
                assert!(key.name() == "good" || has_panicked.swap(true, std::sync::atomic::Ordering::Relaxed));
                report.unbounded_send(key.to_string()).unwrap();
                Ok(None)
            }
        });
        let seen: HashSet<String> = tokio::select! {
            () = work => unreachable!(),
            seen = seen.take(2).collect() => seen,
        };
        assert_eq!(seen.len(), 2);
        assert!(metrics.encode().contains("errors_total{class=\"Panic\"} 1"));
    }

    #[tokio::test]
    async fn no_more_reconciles_run_at_once_than_there_are_slots() {
        let queue = Queue::new("test", Metrics::default().queue("test"));
        (0..50).for_each(|number| queue.add(&Key::global(&number.to_string())));
        let (running, (report, seen)) = (Arc::new(()), unbounded());
        let work = queue.run(3, |_| {
            let (running, report) = (running.clone(), report.clone());
            async move {
                tokio::time::sleep(Duration::from_millis(1)).await;
                report.unbounded_send(Arc::strong_count(&running) - 1).unwrap();
                Ok(None)
            }
        });
        let seen: Vec<usize> = tokio::select! {
            () = work => unreachable!(),
            seen = seen.take(50).collect() => seen,
        };
        assert!(seen.iter().all(|at_once| *at_once <= 3), "{seen:?}");
    }
}
