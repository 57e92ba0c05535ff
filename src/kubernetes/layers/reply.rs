//! One exchange with a server: within a deadline, of bounded size, and with any reply but a success as an error.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, header, response::Parts};
use http_body_util::{BodyExt as _, Full};
use hyper::body::Bytes;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{
    call::{is_watch, parameter},
    fence::WriteFence,
    pause::Pauses,
};
use crate::{
    kubernetes::{
        error::{Answer, Fault, REQUEST_TIMEOUT},
        slots,
        transport::{Body, Session, Transport},
    },
    limits::{self, Size},
};

/// Downstream replies beyond this size take turns, so that many endless ones cannot fill our memory.
const LARGE_REPLY_BYTES: usize = 128 << 10;
static LARGE_REPLIES: Semaphore = Semaphore::const_new(2);
/// In an error page, a longer run of letters is data. The page may quote a request that held a Secret.
const LONGEST_WORD: usize = 60;

/// Among a request's extensions: its reply may never end, so the caller reads it as it comes.
#[derive(Clone)]
pub struct Streamed;

/// What one client of a downstream cluster has cost so far. Its limits are for all its requests together.
pub struct Downstream {
    pauses: Pauses,
    received: Mutex<Size>,
}

impl Downstream {
    pub fn new(latency: Histogram) -> Self {
        Self { pauses: Pauses::new(latency), received: Mutex::default() }
    }
}

/// The size of the reply is also limited by a [`Size`] among the request's extensions.
pub async fn exchange(
    request: Request<Bytes>,
    transport: Transport,
    fence: Option<WriteFence>,
    downstream: Option<Arc<Downstream>>,
) -> Result<Response<Body>, Fault> {
    let session = match &downstream {
        Some(_) => slots::lend(slots::BRIEF, transport.sign_in()).await,
        None => transport.sign_in().await,
    };
    let session = session.map_err(Fault::Kubeconfig)?;
    if fence.is_some_and(|fence| !fence.lets_pass(&request)) {
        return Err(Fault::NotLeading);
    }
    let reply = tokio::time::timeout(REQUEST_TIMEOUT, send(request, &session, downstream.as_deref()));
    let reply = match &downstream {
        Some(downstream) => downstream.pauses.wait_for(reply, Result::is_err).await,
        None => reply.await,
    };
    reply.unwrap_or(Err(Fault::Timeout)).map_err(|mut fault| {
        fault.hide(&session.secrets);
        fault
    })
}

async fn send(
    request: Request<Bytes>,
    session: &Session,
    downstream: Option<&Downstream>,
) -> Result<Response<Body>, Fault> {
    let most = if downstream.is_some() { limits::DOWNSTREAM_REPLIES } else { limits::MANAGEMENT_REPLY };
    let limit = request.extensions().get().copied().unwrap_or(most);
    let is_stream = is_watch(&request) || request.extensions().get::<Streamed>().is_some();
    let is_list = parameter(&request, "limit").is_some();
    let response = session.send(request).await?;
    if is_stream && response.status().is_success() {
        return Ok(response);
    }
    let ((head, mut body), mut text, mut turn) = (response.into_parts(), Vec::new(), None);
    while let Some(frame) = body.frame().await {
        text.extend_from_slice(
            frame.map_err(|error| Fault::of_connection(&*error, true))?.data_ref().map_or(&[], |data| data),
        );
        Size { bytes: text.len(), values: 0 }.check(limit)?;
        if text.len() > LARGE_REPLY_BYTES && downstream.is_some() && turn.is_none() {
            turn = LARGE_REPLIES.acquire().await.ok();
        }
    }
    let size = Size::of_json(&text);
    size.check(limit)?;
    downstream.iter().try_for_each(|downstream| downstream.received.lock().grow(size, most))?;
    if !head.status.is_success() {
        return Err(answer(&head, &text).into());
    }
    // kube would take any JSON object for an empty list.
    if is_list && !serde_json::from_slice(&text).is_ok_and(|it: Typed| it.kind.ends_with("List")) {
        return Err(Fault::unexpected());
    }
    Ok(Response::from_parts(head, Full::new(text.into()).map_err(Into::into).boxed_unsync()))
}

#[derive(Deserialize)]
struct Typed {
    kind: String,
}

/// Tells Kubernetes's refusals from those of whatever stands in front of it.
pub fn answer(head: &Parts, text: &[u8]) -> Answer {
    #[derive(Default, Deserialize)]
    struct Status {
        kind: Option<String>,
        message: Option<String>,
        details: Option<Details>,
    }
    #[derive(Deserialize)]
    struct Details {
        name: Option<String>,
    }
    let (code, Status { kind, message, details }) =
        (head.status.as_u16(), serde_json::from_slice(text).unwrap_or_default());
    let is_status = kind.as_deref() == Some("Status");
    let object = details.and_then(|details| details.name).filter(|_| is_status);
    // An API server puts this header on every reply. For a kind that it does not serve, the body is a web server's.
    let is_marked = head.headers.contains_key("audit-id");
    let is_from_kubernetes = if code == 404 { object.is_some() || is_marked } else { is_status };
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let words = match message {
        // Cut short, it could end in a part of a secret, which nothing would then hide.
        _ if text.len() > limits::MESSAGE_BYTES => "the server's message is too long to show".to_owned(),
        _ if head.status.is_redirection() => "it is a redirect, and those are not followed".to_owned(),
        Some(message) if is_status => message,
        message => prose(&message.unwrap_or_else(|| String::from_utf8_lossy(text).into_owned())),
    };
    let retry_after = header(header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    Answer { code, words, is_from_kubernetes, object, retry_after }
}

/// The words of a text or a web page.
fn prose(text: &str) -> String {
    let is_page = text.trim_start().starts_with('<');
    let parts: Vec<&str> = if is_page { text.split(['<', '>']).step_by(2).collect() } else { vec![text] };
    let words = parts.into_iter().flat_map(str::split_whitespace);
    words.map(|word| if word.len() > LONGEST_WORD { "…" } else { word }).collect::<Vec<_>>().join(" ")
}
