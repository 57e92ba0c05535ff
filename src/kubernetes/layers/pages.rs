//! Keeps each page of a list small in bytes, however large its objects are. Kubernetes only limits their number.

use std::{collections::HashMap, sync::Arc};

use http::{Request, Response};
use hyper::body::{Body as _, Bytes};
use parking_lot::Mutex;
use tower::ServiceExt as _;

use super::call::{Next, parameter, with_limit};
use crate::{
    kubernetes::{error::Fault, transport::Body},
    limits,
};

const SHRINK: u32 = 8;

/// The limit for each resource whose objects have proved large. Namespaces come and go, so they share one.
#[derive(Default)]
pub struct Pages(Mutex<HashMap<String, u32>>);

impl Pages {
    pub async fn fit(self: Arc<Self>, request: Request<Bytes>, next: Next) -> Result<Response<Body>, Fault> {
        let Some(most) = parameter(&request, "limit").and_then(|limit| limit.parse::<u32>().ok()) else {
            return next.oneshot(request).await;
        };
        let resource = request.uri().path().rsplit('/').next().unwrap_or_default();
        loop {
            let limit = self.0.lock().get(resource).map_or(most, |limit| most.min(*limit));
            let mut page = with_limit(&request, limit, |_| true);
            // A single object has to be taken as it is.
            if limit > 1 {
                page.extensions_mut().insert(limits::PAGE);
            }
            let reply = next.clone().oneshot(page).await;
            let is_small = |page: &Response<Body>| page.body().size_hint().lower() < limits::PAGE.bytes as u64 / 4;
            let fitting = match &reply {
                // The server may take too long over a large page, so the next list asks for less.
                Err(Fault::TooLarge(_) | Fault::Timeout) => limit.div_ceil(SHRINK),
                Ok(page) if is_small(page) => most.min(2 * limit),
                _ => limit,
            };
            if fitting != limit {
                self.0.lock().insert(resource.to_owned(), fitting);
            }
            if limit == 1 || !matches!(reply, Err(Fault::TooLarge(_))) {
                return reply;
            }
        }
    }
}
