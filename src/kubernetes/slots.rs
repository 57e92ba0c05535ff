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
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// How long a reply may take before the slot is lent.
pub const OVERDUE: Duration = Duration::from_millis(250);
/// The same where there is reason to expect a long wait. Each slot then takes on 40 such waits a second.
pub const BRIEF: Duration = Duration::from_millis(25);
/// The same for all replies of a check together, or for another wait that usually ends at once.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// A cluster whose reply is overdue by less is only far away.
const FAR: Duration = Duration::from_millis(500);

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
    /// Those that have lent their slot for less than [`FAR`]. If new work could pass them, a distant fleet would soon be
    /// in flight all at once.
    resuming: VecDeque<oneshot::Sender<Slot>>,
    /// Those that have lent it for longer, by when each is due. One that was away for long can wait as long again.
    returning: VecDeque<(Instant, oneshot::Sender<Slot>)>,
    /// How many slots such reconciles hold.
    returned: usize,
    new: VecDeque<oneshot::Sender<Slot>>,
    is_turn_of_newest: bool,
}

struct Slot {
    slots: Option<Arc<Slots>>,
    is_lent: bool,
    is_returned: bool,
}

impl Drop for Slot {
    fn drop(&mut self) {
        while let Some(slots) = self.slots.take() {
            let Some((next, is_returned)) = slots.queue.lock().next(self, slots.count) else { return };
            // Whoever has stopped waiting is skipped.
            if let Err(mut unwanted) = next.send(Slot { slots: Some(slots), is_lent: false, is_returned }) {
                (self.slots, self.is_returned) = (unwanted.slots.take(), is_returned);
            }
        }
    }
}

impl Queue {
    /// Who gets the slot, and whether it is returning. Those go first, since they hold a connection and a snapshot,
    /// but only for half of the slots: when a region is cut off, hundreds time out together and have reports to write.
    fn next(&mut self, freed: &Slot, count: usize) -> Option<(oneshot::Sender<Slot>, bool)> {
        self.returned -= usize::from(freed.is_returned);
        if let Some(next) = self.resuming.pop_front() {
            return Some((next, false));
        }
        if (2 * self.returned < count || self.new.is_empty())
            && let Some((_, next)) = self.returning.pop_front()
        {
            self.returned += 1;
            return Some((next, true));
        }
        // A slot is lent when slow clusters are at the head of the queue, and more of them may stand behind.
        // So every other such slot goes to the newest arrival.
        self.is_turn_of_newest ^= freed.is_lent;
        let next = if freed.is_lent && self.is_turn_of_newest { self.new.pop_back() } else { self.new.pop_front() };
        self.free += usize::from(next.is_none());
        Some((next?, false))
    }
}

impl Slots {
    pub fn new(count: usize) -> Arc<Self> {
        Arc::new(Self { count, queue: Mutex::new(Queue { free: count, ..Queue::default() }), silent: 0.into() })
    }

    /// The work is made only once it has a slot, so that waiting takes little memory.
    pub async fn run<F: Future>(self: Arc<Self>, work: impl FnOnce() -> F) -> F::Output {
        let slot = self.take(None).await;
        SLOT.scope(Cell::new(slot), Box::pin(work())).await
    }

    /// `away` is for how long the caller has done without the slot that it lent.
    async fn take(self: Arc<Self>, away: Option<Duration>) -> Option<Slot> {
        let (sender, turn) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            if let Some(left) = queue.free.checked_sub(1) {
                queue.free = left;
                let is_returned = away >= Some(FAR);
                queue.returned += usize::from(is_returned);
                return Some(Slot { slots: Some(self.clone()), is_lent: false, is_returned });
            }
            match away.map(|away| Instant::now() + away) {
                None => queue.new.push_back(sender),
                Some(_) if away < Some(FAR) => queue.resuming.push_back(sender),
                Some(due) => {
                    let place = queue.returning.partition_point(|(other, _)| *other <= due);
                    queue.returning.insert(place, (due, sender));
                }
            }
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

/// Like [`lend`], for requests that are sent together. None lends the slot by itself, or the first reply would take it back.
pub async fn together<T>(requests: impl Future<Output = T>) -> T {
    lend(OVERDUE, SLOT.scope(Cell::new(None), requests)).await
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
    let (lent, result) = (Instant::now(), work.await);
    let slot = slots.take(Some(lent.elapsed())).await;
    SLOT.with(|own| own.set(slot));
    result
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt as _, future::join_all};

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

    #[test]
    fn no_new_reconcile_starts_while_those_of_distant_clusters_wait() {
        let slots = Slots::new(2);
        let take = |away| Box::pin(slots.clone().take(away));
        let running = [None; 2].map(|away| take(away).now_or_never().unwrap());
        let mut waiting = [None, Some(BRIEF), Some(BRIEF)].map(take);
        let mut served = || waiting.each_mut().map(|turn| turn.now_or_never());
        assert!(served().iter().all(Option::is_none));
        drop(running);
        assert_eq!(served().map(|slot| slot.is_some()), [false, true, true]);
    }

    #[test]
    fn a_crowd_that_has_timed_out_holds_up_neither_a_new_reconcile_nor_one_that_was_away_briefly() {
        let (slots, minute) = (Slots::new(4), Some(Duration::from_secs(60)));
        let take = |away| Box::pin(slots.clone().take(away));
        let [first, second, _third, _fourth] = [minute; 4].map(|away| take(away).now_or_never().unwrap());
        let mut waiting = [minute, minute, None, Some(BRIEF)].map(take);
        let mut served = || waiting.each_mut().map(|turn| turn.now_or_never());
        assert!(served().iter().all(Option::is_none));
        drop((first, second));
        assert_eq!(served().map(|slot| slot.is_some()), [false, false, true, true]);
    }
}
