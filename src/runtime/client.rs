//! Requests to an API server, each with a deadline and a bounded reply.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Method, Request, header};
use http_body_util::BodyExt as _;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use prometheus_client::metrics::histogram::Histogram;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::error::{Fault, RequestError, root_cause};
use crate::{
    api::{Kind, OPERATOR, ObjectId, Write},
    json::{self, JsonExt},
    limits::{self, Size},
};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Downstream replies beyond this size take turns, so that many endless ones cannot fill our memory.
const LARGE_REPLY_BYTES: usize = 128 << 10;
static LARGE_REPLIES: Semaphore = Semaphore::const_new(2);
const PAGE_SIZE: usize = 250;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Lets writes through while our Leases are known to be good. It closes by itself, so a leader that
/// was frozen cannot write when it thaws.
#[derive(Clone, Default)]
pub struct WriteGate(Arc<Mutex<Option<Instant>>>);

impl WriteGate {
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

#[derive(Clone, Copy, Default)]
pub struct Selector<'a> {
    /// Empty for all namespaces.
    pub namespace: &'a str,
    pub labels: &'a str,
    pub fields: &'a str,
}

#[derive(Clone)]
pub struct Client {
    inner: kube::Client,
    gate: Option<WriteGate>,
    latency: Option<Histogram>,
    /// For a server that is not trusted: how much it has sent so far.
    received: Option<Arc<Mutex<Size>>>,
}

impl Client {
    pub fn new(mut config: kube::Config) -> Result<Self, kube::Error> {
        // kube would retry for minutes. Our queues retry instead, from a fresh look.
        config.default_retry = false;
        config.connect_timeout = Some(REQUEST_TIMEOUT);
        // Just longer than a silent watch lasts, so that a list cannot hang for ever.
        config.read_timeout = Some(Duration::from_secs(310));
        let agent = concat!("fleet-agent-operator/", env!("CARGO_PKG_VERSION"));
        config.headers.push((header::USER_AGENT, header::HeaderValue::from_static(agent)));
        Ok(Self { inner: config.try_into()?, gate: None, latency: None, received: None })
    }

    pub fn gated(self, gate: WriteGate) -> Self {
        Self { gate: Some(gate), ..self }
    }

    pub fn timed(self, latency: Histogram) -> Self {
        Self { latency: Some(latency), ..self }
    }

    /// Limits all its replies together.
    pub fn untrusted(self) -> Self {
        Self { received: Some(Arc::default()), ..self }
    }

    pub fn for_watches(&self) -> kube::Client {
        self.inner.clone()
    }

    pub async fn get(&self, id: &ObjectId) -> Result<Option<Value>, RequestError> {
        let reply = self.request(Method::GET, object_path(id), None).await;
        match reply.and_then(|object| expect(object, id)) {
            Ok(object) => Ok(Some(object)),
            Err(Fault::Status { code: 404, .. }) => Ok(None),
            // Our own CRDs may not be installed yet.
            Err(Fault::Foreign(404)) if id.kind.is_ours() => Ok(None),
            Err(fault) => Err(RequestError { request: format!("read {id}"), fault }),
        }
    }

    /// The first page of a list that is expected to be short.
    pub async fn list(&self, kind: Kind, selector: Selector<'_>) -> Result<Vec<Value>, RequestError> {
        Ok(self.list_up_to(PAGE_SIZE, kind, selector, "").await?.0)
    }

    /// Fails if the kind is not served, or we may not list it.
    pub async fn check_access(&self, kind: Kind, selector: Selector<'_>) -> Result<(), RequestError> {
        self.list_up_to(1, kind, selector, "").await.map(drop)
    }

    /// Every page of a list, keeping only what `keep` makes of each object.
    pub async fn list_all<T>(
        &self,
        kind: Kind,
        selector: Selector<'_>,
        keep: impl Fn(Value) -> Option<T>,
    ) -> Result<Vec<T>, RequestError> {
        let (mut all, mut token) = (Vec::new(), String::new());
        loop {
            let (page, next) = self.list_up_to(PAGE_SIZE, kind, selector, &token).await?;
            all.extend(page.into_iter().filter_map(&keep));
            if next.is_empty() {
                return Ok(all);
            }
            token = next;
        }
    }

    /// One page, and the token for the next, which is empty at the end.
    async fn list_up_to(
        &self,
        limit: usize,
        kind: Kind,
        selector: Selector<'_>,
        token: &str,
    ) -> Result<(Vec<Value>, String), RequestError> {
        let mut path = format!("{}?limit={limit}", collection_path(kind, selector.namespace));
        for (name, value) in
            [("labelSelector", selector.labels), ("fieldSelector", selector.fields), ("continue", token)]
        {
            if !value.is_empty() {
                path += &format!("&{name}={}", escape(value));
            }
        }
        let failed = |fault| RequestError { request: format!("list {}", kind.plural()), fault };
        let mut list = self.request(Method::GET, path, None).await.map_err(failed)?;
        let next = list.text("/metadata/continue").to_owned();
        let Some(Value::Array(mut items)) = list.get_mut("items").map(Value::take) else {
            return Err(failed(Fault::Foreign(200)));
        };
        items.retain(|item| item["metadata"].is_object());
        items.iter_mut().for_each(|item| json::set(item, "/kind", kind.name().into()));
        Ok((items, next))
    }

    /// Returns the object as stored, or `null` after a delete. Deleting what is gone succeeds.
    pub async fn send(&self, write: &Write) -> Result<Value, RequestError> {
        self.write(write, "").await
    }

    pub async fn dry_run(&self, write: &Write) -> Result<Value, RequestError> {
        self.write(write, "&dryRun=All").await
    }

    /// Whether the API server would let the holder of a token in. Nothing is stored, but a token that
    /// is accepted counts as used from then on.
    pub async fn accepts_token(&self, token: &str) -> Result<bool, RequestError> {
        let status = self.review("authentication.k8s.io/v1", "TokenReview", json!({"token": token})).await?;
        Ok(status["authenticated"] == true)
    }

    /// Whether we may do this to the kind, in all namespaces.
    pub async fn may(&self, verb: &str, kind: Kind) -> Result<bool, RequestError> {
        let spec = json!({"resourceAttributes": {"verb": verb, "group": kind.group(), "resource": kind.plural()}});
        Ok(self.review("authorization.k8s.io/v1", "SelfSubjectAccessReview", spec).await?["allowed"] == true)
    }

    /// Returns the review's status. As a dry run, it is no write in an audit log.
    async fn review(&self, api_version: &str, kind: &str, spec: Value) -> Result<Value, RequestError> {
        let path = format!("/apis/{api_version}/{}s?dryRun=All", kind.to_ascii_lowercase());
        let review = json!({"apiVersion": api_version, "kind": kind, "spec": spec});
        let reply = self.request(Method::POST, path, Some(&review)).await;
        let status =
            reply.and_then(|reply| (reply["kind"] == kind).then(|| reply["status"].clone()).ok_or(Fault::Foreign(200)));
        status.map_err(|fault| RequestError { request: format!("create {kind}"), fault })
    }

    async fn write(&self, write: &Write, dry_run: &str) -> Result<Value, RequestError> {
        let id = write.id();
        let request = async |method, path: String, body: &Value| {
            if dry_run.is_empty() && self.gate.as_ref().is_some_and(|gate| !gate.is_open()) {
                return Err(Fault::NotLeading);
            }
            self.request(method, format!("{path}?fieldManager={OPERATOR}{dry_run}"), Some(body)).await
        };
        let collection = || collection_path(id.kind, id.key.namespace());
        let reply = match write {
            Write::Create(object) => request(Method::POST, collection(), object).await,
            Write::Upsert(object) => match request(Method::POST, collection(), object).await {
                Err(Fault::Status { code: 409, .. }) => request(Method::PATCH, object_path(&id), object).await,
                reply => reply,
            },
            Write::Patch(_, patch) => request(Method::PATCH, object_path(&id), patch).await,
            Write::PatchStatus(_, patch) => request(Method::PATCH, object_path(&id) + "/status", patch).await,
            Write::Delete { uid, resource_version, propagation, .. } => {
                let options = json!({
                    "preconditions": {"uid": uid, "resourceVersion": resource_version},
                    "propagationPolicy": propagation,
                    "dryRun": (!dry_run.is_empty()).then_some(["All"]),
                });
                match request(Method::DELETE, object_path(&id), &options).await {
                    Ok(_) | Err(Fault::Status { code: 404, .. }) => return Ok(Value::Null),
                    failure => failure,
                }
            }
        };
        reply.and_then(|object| expect(object, &id)).map_err(|fault| RequestError { request: write.to_string(), fault })
    }

    async fn request(&self, method: Method, path: String, body: Option<&Value>) -> Result<Value, Fault> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, content_type)
            .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default().into())
            .map_err(|error| Fault::Transport(error.to_string()))?;
        let started = Instant::now();
        let reply = tokio::time::timeout(REQUEST_TIMEOUT, self.exchange(request)).await;
        if let Some(latency) = &self.latency {
            latency.observe(started.elapsed().as_secs_f64());
        }
        reply.unwrap_or(Err(Fault::Timeout(REQUEST_TIMEOUT)))
    }

    /// kube's typed calls would log a reply that does not decode, and that may be a Secret.
    async fn exchange(&self, request: Request<kube::client::Body>) -> Result<Value, Fault> {
        let response = self.inner.send(request).await.map_err(|error| Fault::Transport(root_cause(&error)))?;
        let status = response.status();
        let reply = self.read_body(response.into_body()).await?;
        if status.is_success() && reply.is_object() {
            Ok(reply)
        } else if reply["kind"] == "Status" {
            // Cut short, it could end in a part of a secret, which nothing would then hide.
            let message = Some(reply.text("/message")).filter(|text| text.len() <= limits::MESSAGE_BYTES);
            let message = message.unwrap_or("the server's message is too long to show").to_owned();
            Err(Fault::Status { code: status.as_u16(), message })
        } else {
            Err(Fault::Foreign(status.as_u16()))
        }
    }

    /// `null` if it is not JSON. A single object comes without `managedFields`, which are most of its values.
    async fn read_body(&self, mut body: kube::client::Body) -> Result<Value, Fault> {
        let limit = if self.received.is_some() { limits::DOWNSTREAM_REPLIES } else { limits::MANAGEMENT_REPLY };
        let (mut text, mut turn) = (Vec::new(), None);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| Fault::Transport(root_cause(&error)))?;
            text.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            Size { bytes: text.len(), values: 0 }.check(limit)?;
            if text.len() > LARGE_REPLY_BYTES && self.received.is_some() && turn.is_none() {
                turn = LARGE_REPLIES.acquire().await.ok();
            }
        }
        match &self.received {
            Some(received) => received.lock().grow(Size::of_json(&text), limit)?,
            None => Size::of_json(&text).check(limit)?,
        }
        Ok(json::parse_without(&text, &["metadata", "managedFields"]))
    }
}

fn expect(object: Value, id: &ObjectId) -> Result<Value, Fault> {
    let is_expected = object["kind"] == id.kind.name() && crate::api::Key::of(&object) == id.key;
    if is_expected { Ok(object) } else { Err(Fault::Foreign(200)) }
}

/// Names come from users and from clusters, so they must stay one segment of the path.
fn escape(segment: &str) -> String {
    match segment {
        "" | "." | ".." => "-".to_owned(),
        _ => utf8_percent_encode(segment, ESCAPED).to_string(),
    }
}

fn collection_path(kind: Kind, namespace: &str) -> String {
    let root = if kind.group().is_empty() { "api" } else { "apis" };
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{}", escape(namespace)) };
    format!("/{root}/{}{scope}/{}", kind.api_version(), kind.plural())
}

fn object_path(id: &ObjectId) -> String {
    format!("{}/{}", collection_path(id.kind, id.key.namespace()), escape(id.key.name()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_path_segment() {
        let path = |name| object_path(&Kind::NetworkPolicy.named("a", name));
        assert_eq!(path("../x?y"), "/apis/networking.k8s.io/v1/namespaces/a/networkpolicies/..%2Fx%3Fy");
        assert!(path("..").ends_with("/networkpolicies/-") && path("").ends_with("/networkpolicies/-"));
    }

    #[test]
    fn the_gate_closes_by_itself() {
        let gate = WriteGate::default();
        assert!(!gate.is_open());
        gate.open_until(Instant::now() + Duration::from_secs(3600));
        assert!(gate.is_open());
        gate.open_until(Instant::now());
        assert!(!gate.is_open());
    }
}
