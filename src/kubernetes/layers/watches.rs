//! Refuses to resume a watch that would show nothing, or end at once. Its cache then lists again.
//!
//! After etcd is restored, resource versions count from an earlier number. Kubernetes accepts a watch from one that it
//! has not reached yet, and keeps silent until it has. A restore ends all watches early, so that is when we look.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderValue, Request, Response, header};
use http_body_util::BodyExt as _;
use hyper::body::Bytes;
use kube::core::ListMeta;
use parking_lot::Mutex;
use serde::Deserialize;
use tower::ServiceExt as _;

use super::call::{Next, is_watch, parameter, with_limit};
use crate::kubernetes::{error::Fault, transport::Body};

/// The server ends each watch after this time. kube gives up on one that is silent for five seconds more, so a dead
/// connection is noticed within a minute, also behind a balancer that answers TCP's and HTTP/2's pings itself.
pub const WATCH_SECONDS: u32 = 40;
/// The server may end a watch this much early, with a bookmark.
const SLACK: Duration = Duration::from_secs(3);
const AT_ONCE: Duration = Duration::from_secs(1);
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// When a client's last watch began, and from which resource version. Each cache has a client of its own.
#[derive(Default)]
pub struct Watches(Mutex<Option<(Instant, u64)>>);

impl Watches {
    pub async fn guard(self: Arc<Self>, request: Request<Bytes>, next: Next) -> Result<Response<Body>, Fault> {
        if !is_watch(&request) {
            // The next watch starts from this list.
            *self.0.lock() = None;
            return next.oneshot(request).await;
        }
        let from = parameter(&request, "resourceVersion").and_then(|text| text.parse().ok()).unwrap_or_default();
        let last = self.0.lock().map(|(began, from)| (began.elapsed(), from));
        if last.is_some_and(|(lasted, last_from)| lasted < AT_ONCE && last_from == from) {
            return Err(Fault::Transport("the watch has ended at once".to_owned()));
        }
        let was_interrupted =
            last.is_some_and(|(lasted, _)| lasted.abs_diff(Duration::from_secs(WATCH_SECONDS.into())) > SLACK);
        if was_interrupted && revision(&request, next.clone()).await? < from {
            return Err(Fault::Transport("resource versions have gone backwards, as after a restore".to_owned()));
        }
        let watch = next.oneshot(request).await;
        *self.0.lock() = Some((Instant::now(), from));
        watch
    }
}

/// The resource version that the watched collection has now.
async fn revision(watch: &Request<Bytes>, next: Next) -> Result<u64, Fault> {
    #[derive(Deserialize)]
    struct List {
        metadata: ListMeta,
    }
    let mut list = with_limit(watch, 1, |name| name.ends_with("Selector"));
    list.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_LIST));
    let text = next.oneshot(list).await?.into_body().collect().await.map_err(|_| Fault::unexpected())?.to_bytes();
    let revision =
        serde_json::from_slice(&text).ok().and_then(|list: List| list.metadata.resource_version?.parse().ok());
    revision.ok_or_else(Fault::unexpected)
}
