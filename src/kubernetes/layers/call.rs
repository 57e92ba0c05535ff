//! What the layers share: the rest of the stack, and a request's query.

use http::{Request, Response};
use hyper::body::Bytes;
use tower::util::BoxCloneSyncService;

use crate::kubernetes::{error::Fault, transport::Body};

/// The layers below. Any reply but a success is an error.
pub type Next = BoxCloneSyncService<Request<Bytes>, Response<Body>, Fault>;

fn pairs(request: &Request<Bytes>) -> impl Iterator<Item = (&str, &str)> {
    request.uri().query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='))
}

/// Still percent-encoded.
pub fn parameter<'a>(request: &'a Request<Bytes>, name: &str) -> Option<&'a str> {
    pairs(request).find(|(other, _)| *other == name).map(|(_, value)| value)
}

pub fn is_watch(request: &Request<Bytes>) -> bool {
    parameter(request, "watch") == Some("true")
}

/// A list with this limit, and those of the request's other parameters that are `kept`.
pub fn with_limit(request: &Request<Bytes>, limit: u32, kept: fn(&str) -> bool) -> Request<Bytes> {
    let others = pairs(request).filter(|(name, _)| *name != "limit" && kept(name));
    let others: String = others.map(|(name, value)| format!("&{name}={value}")).collect();
    let mut list = request.clone();
    *list.uri_mut() = format!("{}?limit={limit}{others}", request.uri().path()).parse().unwrap_or_default();
    list
}
