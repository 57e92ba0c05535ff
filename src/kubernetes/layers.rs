//! The tower layers around every request but a cache's lists and watches.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Method, Request, Response};
use http_body_util::BodyExt as _;
use kube::client::Body;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use serde::Deserialize;
use tokio::sync::Semaphore;
use tower::{BoxError, ServiceBuilder};

use super::{
    error::{Fault, REQUEST_TIMEOUT},
    slots,
};
use crate::limits::{self, Size};

/// Downstream replies beyond this size take turns, so that many endless ones cannot fill our memory.
const LARGE_REPLY_BYTES: usize = 128 << 10;
static LARGE_REPLIES: Semaphore = Semaphore::const_new(2);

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
}

/// What one client of a downstream cluster has cost so far. Its limits are for all its requests together.
pub struct Downstream {
    latency: Histogram,
    received: Mutex<Size>,
    waited: Mutex<Option<Duration>>,
}

impl Downstream {
    pub fn new(latency: Histogram) -> Self {
        Self { latency, received: Mutex::default(), waited: Mutex::default() }
    }

    /// Times a request, and lends the reconcile's slot while its reply is overdue.
    async fn wait_for<T>(&self, reply: impl Future<Output = T>) -> T {
        let left = self.waited.lock().map(|waited| slots::PATIENCE.saturating_sub(waited));
        let timed = async {
            let (started, reply) = (Instant::now(), reply.await);
            self.latency.observe(started.elapsed().as_secs_f64());
            *self.waited.lock().get_or_insert_default() += started.elapsed();
            reply
        };
        slots::lend(left.unwrap_or_default().max(slots::FIRST_REPLY), timed).await
    }
}

pub fn wrap(base: kube::Client, fence: Option<WriteFence>, downstream: Option<Downstream>) -> kube::Client {
    let for_size = downstream.map(Arc::new);
    let for_time = for_size.clone();
    let service = ServiceBuilder::new()
        .map_future(move |reply| {
            let downstream = for_time.clone();
            async move {
                match downstream {
                    Some(downstream) => downstream.wait_for(reply).await,
                    None => reply.await,
                }
            }
        })
        .timeout(REQUEST_TIMEOUT)
        .and_then(move |response| read_reply(response, for_size.clone()))
        .filter(move |request: Request<Body>| {
            let is_dry_run = request.uri().query().is_some_and(|query| query.contains("dryRun=All"));
            let may_pass =
                request.method() == Method::GET || is_dry_run || fence.as_ref().is_none_or(WriteFence::is_open);
            may_pass.then_some(request).ok_or(Fault::NotLeading)
        })
        .service_fn(move |request| {
            let base = base.clone();
            async move { base.send(request).await }
        });
    kube::Client::new(service, "default")
}

/// Reads a body of bounded size, and tells Kubernetes's refusals from those of whatever stands in front of it.
async fn read_reply(response: Response<Body>, downstream: Option<Arc<Downstream>>) -> Result<Response<Body>, BoxError> {
    #[derive(Deserialize)]
    struct Refusal {
        kind: String,
        message: Option<String>,
    }
    let limit = if downstream.is_some() { limits::DOWNSTREAM_REPLIES } else { limits::MANAGEMENT_REPLY };
    let ((head, mut body), mut text, mut turn) = (response.into_parts(), Vec::new(), None);
    while let Some(frame) = body.frame().await {
        text.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
        Size { bytes: text.len(), values: 0 }.check(limit).map_err(Fault::from)?;
        if text.len() > LARGE_REPLY_BYTES && downstream.is_some() && turn.is_none() {
            turn = LARGE_REPLIES.acquire().await.ok();
        }
    }
    let size = Size::of_json(&text);
    downstream.map_or_else(|| size.check(limit), |it| it.received.lock().grow(size, limit)).map_err(Fault::from)?;
    let code = head.status.as_u16();
    if head.status.is_success() {
        return Ok(Response::from_parts(head, text.into()));
    }
    let refusal = serde_json::from_slice(&text).ok().filter(|refusal: &Refusal| refusal.kind == "Status");
    let message = refusal.ok_or(Fault::Foreign(code))?.message.unwrap_or_default();
    // Cut short, it could end in a part of a secret, which nothing would then hide.
    let message = Some(message).filter(|text| text.len() <= limits::MESSAGE_BYTES);
    Err(Fault::Status { code, message: message.unwrap_or("the server's message is too long to show".into()) }.into())
}

#[cfg(test)]
mod tests {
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
