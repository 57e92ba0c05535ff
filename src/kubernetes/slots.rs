//! Bounds how many reconciles do work at once, without letting a dead cluster keep a healthy one waiting.
//!
//! A reconcile holds a slot while it runs. The client of a downstream cluster [lends](lend) that slot to the next
//! reconcile for as long as a reply is overdue.

use std::{cell::Cell, pin::pin, sync::Arc, time::Duration};

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

/// How long the first reply may take before the slot is lent. A cluster that is slower may be dead.
pub const FIRST_REPLY: Duration = Duration::from_millis(250);
/// The same for all later replies together, or for another wait that usually ends at once.
pub const PATIENCE: Duration = Duration::from_secs(2);

tokio::task_local! {
    static SLOT: Cell<Option<OwnedSemaphorePermit>>;
}

pub struct Slots {
    free: Arc<Semaphore>,
    /// Only one new reconcile waits for a slot at a time, so that one that has lent its own soon has it back.
    turnstile: Mutex<()>,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(count)), turnstile: Mutex::default() }
    }

    /// The work is made only once it has a slot, so that waiting takes little memory.
    pub async fn run<F: Future>(&self, work: impl FnOnce() -> F) -> F::Output {
        let first_in_line = self.turnstile.lock().await;
        let slot = self.free.clone().acquire_owned().await.ok();
        drop(first_in_line);
        SLOT.scope(Cell::new(slot), Box::pin(work())).await
    }
}

/// Awaits something that may hang. Past `patience`, the caller's slot goes to another reconcile meanwhile.
pub async fn lend<T>(patience: Duration, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    if let Ok(result) = tokio::time::timeout(patience, &mut work).await {
        return result;
    }
    let free = SLOT.try_with(Cell::take).ok().flatten().map(|slot| slot.semaphore().clone());
    let result = work.await;
    if let Some(free) = free {
        let slot = free.acquire_owned().await.ok();
        SLOT.with(|own| own.set(slot));
    }
    result
}
