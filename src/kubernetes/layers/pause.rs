//! How a reconcile waits for a downstream cluster: with its slot while that is quick, and without it otherwise.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use crate::kubernetes::slots;

/// The replies of one check so far.
pub struct Pauses {
    latency: Histogram,
    /// The last, and all together.
    waited: Mutex<Option<(Duration, Duration)>>,
}

impl Pauses {
    pub fn new(latency: Histogram) -> Self {
        Self { latency, waited: Mutex::default() }
    }

    pub async fn wait_for<T>(&self, reply: impl Future<Output = T>, is_timeout: fn(&T) -> bool) -> T {
        let waited = *self.waited.lock();
        let timed = async {
            let (started, reply) = (Instant::now(), reply.await);
            self.latency.observe(started.elapsed().as_secs_f64());
            *self.waited.lock() = Some((started.elapsed(), started.elapsed() + waited.unwrap_or_default().1));
            reply
        };
        match waited {
            None => slots::lend_until_first_reply(timed, is_timeout).await,
            Some((last, all)) if last > slots::OVERDUE || all > slots::PATIENCE => {
                slots::lend(slots::BRIEF, timed).await
            }
            Some(_) => slots::lend(slots::OVERDUE, timed).await,
        }
    }
}
