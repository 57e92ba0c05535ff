//! The one stack of tower layers between kube's `Api` and a [`Transport`], for every cluster and every caller.

mod call;
mod fence;
mod pages;
mod pause;
pub mod reply;
mod retry;
mod watches;

use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Bytes;
use tower::{Layer, ServiceBuilder, ServiceExt as _, layer::layer_fn, service_fn, util::BoxCloneSyncService};

use self::{call::Next, pages::Pages, watches::Watches};
pub use self::{
    fence::WriteFence,
    reply::{Downstream, Streamed},
    watches::WATCH_SECONDS,
};
use super::{
    error::Fault,
    transport::{Body, Transport},
};

/// A layer from a function that gets the request and the layers below.
fn around<F>(
    handle: impl Fn(Request<Bytes>, Next) -> F + Clone + Send + Sync + 'static,
) -> impl Layer<Next, Service = Next>
where
    F: Future<Output = Result<Response<Body>, Fault>> + Send + 'static,
{
    layer_fn(move |next: Next| {
        let handle = handle.clone();
        BoxCloneSyncService::new(service_fn(move |request| handle(request, next.clone())))
    })
}

/// Without a fence it can always write. `downstream` is for a cluster that we do not trust.
pub fn client(transport: Transport, fence: Option<WriteFence>, downstream: Option<Downstream>) -> kube::Client {
    let (pages, watches, identity) = (Arc::<Pages>::default(), Arc::<Watches>::default(), transport.identity());
    let (is_downstream, downstream) = (downstream.is_some(), downstream.map(Arc::new));
    let exchange =
        service_fn(move |request| reply::exchange(request, transport.clone(), fence.clone(), downstream.clone()));
    let stack = ServiceBuilder::new()
        .layer(around(move |request, next| watches.clone().guard(request, next)))
        .layer(around(move |request, next| pages.clone().fit(request, next)))
        .layer(around(move |request, next| retry::patiently(request, next, identity, is_downstream)))
        .service(Next::new(exchange));
    // A body that is held as bytes can be sent again.
    let buffered = service_fn(move |request: Request<kube::client::Body>| {
        let (stack, (head, body)) = (stack.clone(), request.into_parts());
        async move { stack.oneshot(Request::from_parts(head, body.collect_bytes().await?)).await }
    });
    kube::Client::new(buffered, "default")
}
