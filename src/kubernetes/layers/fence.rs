//! Keeps a replica without the Leases from writing.

use std::{sync::Arc, time::Instant};

use http::{Method, Request};
use hyper::body::Bytes;
use parking_lot::Mutex;

use super::call::parameter;

/// Lets writes through while our Leases are known to be good. It closes by itself, so a leader that
/// was frozen cannot write when it thaws. The default is closed.
#[derive(Clone, Default)]
pub struct WriteFence(Arc<Mutex<Option<Instant>>>);

impl WriteFence {
    pub fn open_until(&self, deadline: Instant) {
        *self.0.lock() = Some(deadline);
    }

    pub fn close(&self) {
        *self.0.lock() = None;
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_some_and(|deadline| Instant::now() < deadline)
    }

    pub(super) fn lets_pass(&self, request: &Request<Bytes>) -> bool {
        request.method() == Method::GET || parameter(request, "dryRun") == Some("All") || self.is_open()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_fence_closes_by_itself() {
        let fence = WriteFence::default();
        assert!(!fence.is_open());
        fence.open_until(Instant::now() + Duration::from_secs(3600));
        assert!(fence.is_open());
        fence.open_until(Instant::now());
        assert!(!fence.is_open());
    }
}
