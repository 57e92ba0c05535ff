//! Bounds how many reconciles do work at once, without letting slow or dead clusters keep a healthy one waiting.
//!
//! A reconcile holds a slot while it runs. The client of a downstream cluster [lends](lend) that slot to another
//! reconcile for as long as a reply is overdue.

use std::{
    cell::Cell,
    collections::VecDeque,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// How long a reply may take before the slot is lent.
pub const OVERDUE: Duration = Duration::from_millis(250);
/// The same where there is reason to expect a long wait. Sixteen slots then take on 640 such waits a second.
pub const BRIEF: Duration = Duration::from_millis(25);
/// The same for all replies of a check together, or for another wait that usually ends at once.
pub const PATIENCE: Duration = Duration::from_secs(2);

tokio::task_local! {
    static SLOT: Cell<Option<Slot>>;
}

pub struct Slots {
    count: usize,
    queue: Mutex<Queue>,
    /// How many clusters in a row have let their first reply become overdue, since one last answered.
    silent: AtomicUsize,
}

#[derive(Default)]
struct Queue {
    free: usize,
    /// Those that have lent their slot go first, since they hold a connection and a snapshot.
    returning: VecDeque<oneshot::Sender<Slot>>,
    new: VecDeque<oneshot::Sender<Slot>>,
    is_turn_of_newest: bool,
}

struct Slot {
    slots: Option<Arc<Slots>>,
    is_lent: bool,
}

impl Drop for Slot {
    fn drop(&mut self) {
        while let Some(slots) = self.slots.take() {
            let Some(next) = slots.queue.lock().next(self.is_lent) else { return };
            // Whoever has stopped waiting is skipped.
            if let Err(mut unwanted) = next.send(Slot { slots: Some(slots), is_lent: false }) {
                self.slots = unwanted.slots.take();
            }
        }
    }
}

impl Queue {
    /// A slot is lent when slow clusters are at the head of the queue, and more of them may stand behind. So every
    /// other one goes to the newest arrival.
    fn next(&mut self, is_lent: bool) -> Option<oneshot::Sender<Slot>> {
        let next = self.returning.pop_front().or_else(|| {
            self.is_turn_of_newest ^= is_lent;
            if is_lent && self.is_turn_of_newest { self.new.pop_back() } else { self.new.pop_front() }
        });
        self.free += usize::from(next.is_none());
        next
    }
}

impl Slots {
    pub fn new(count: usize) -> Arc<Self> {
        Arc::new(Self { count, queue: Mutex::new(Queue { free: count, ..Queue::default() }), silent: 0.into() })
    }

    /// The work is made only once it has a slot, so that waiting takes little memory.
    pub async fn run<F: Future>(self: Arc<Self>, work: impl FnOnce() -> F) -> F::Output {
        let slot = self.take(false).await;
        SLOT.scope(Cell::new(slot), Box::pin(work())).await
    }

    async fn take(self: Arc<Self>, is_returning: bool) -> Option<Slot> {
        let (sender, turn) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            if let Some(left) = queue.free.checked_sub(1) {
                queue.free = left;
                return Some(Slot { slots: Some(self.clone()), is_lent: false });
            }
            if is_returning { &mut queue.returning } else { &mut queue.new }.push_back(sender);
        }
        turn.await.ok()
    }
}

/// The slots of the running reconcile, if it holds one.
fn own() -> Option<Arc<Slots>> {
    let peek = |cell: &Cell<Option<Slot>>| {
        let slot = cell.take();
        let slots = slot.as_ref().and_then(|slot| slot.slots.clone());
        cell.set(slot);
        slots
    };
    SLOT.try_with(peek).ok().flatten()
}

/// Awaits something that may hang. Past `patience`, the caller's slot goes to another reconcile meanwhile.
///
/// The caller must hold no lock that others wait for with their slots, or it could never get one back.
pub async fn lend<T>(patience: Duration, work: impl Future<Output = T>) -> T {
    lend_and(patience, work, |_| {}).await
}

/// Like [`lend`], for the first request to a cluster. Once a whole round of them has gone unanswered, as when a
/// region is cut off, the next are not waited for.
pub async fn lend_until_first_reply<T>(reply: impl Future<Output = T>, is_timeout: fn(&T) -> bool) -> T {
    let Some(slots) = own() else { return reply.await };
    let patience = if slots.silent.load(Ordering::Relaxed) >= slots.count { BRIEF } else { OVERDUE };
    let noted = async {
        let reply = reply.await;
        if !is_timeout(&reply) {
            slots.silent.store(0, Ordering::Relaxed);
        }
        reply
    };
    lend_and(patience, noted, |slots| _ = slots.silent.fetch_add(1, Ordering::Relaxed)).await
}

async fn lend_and<T>(patience: Duration, work: impl Future<Output = T>, on_lending: fn(&Slots)) -> T {
    let mut work = pin!(work);
    if let Ok(result) = tokio::time::timeout(patience, &mut work).await {
        return result;
    }
    let Some(slots) = own() else { return work.await };
    on_lending(&slots);
    SLOT.with(Cell::take).iter_mut().for_each(|slot| slot.is_lent = true);
    let result = work.await;
    let slot = slots.take(true).await;
    SLOT.with(|own| own.set(slot));
    result
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn every_other_lent_slot_goes_to_the_newest_arrival() {
        let (slots, order) = (Slots::new(1), Mutex::new(Vec::new()));
        let (all_began, began) = tokio::sync::watch::channel(false);
        let work = async |number: usize| {
            order.lock().push(number);
            all_began.send_replace(order.lock().len() == 5);
            lend(BRIEF, async { began.clone().wait_for(|all| *all).await.is_ok() }).await
        };
        let work = &work;
        join_all((0..5).map(|number| slots.clone().run(move || work(number)))).await;
        assert_eq!((order.into_inner(), slots.queue.lock().free), (vec![0, 4, 1, 3, 2], 1));
    }
}
