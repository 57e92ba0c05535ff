//! Carries a request to the server of a kubeconfig, as its user: the bottom of every client.
//!
//! kube's own stack is not used, because it cannot be given other rules for certificates, proxies and plugins.

mod connector;
mod exec;
pub mod proxy;
mod tls;
pub mod verifier;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header};
use http_body_util::{Full, combinators::UnsyncBoxBody};
use hyper::body::Bytes;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Mutex;
use tower::{BoxError, ServiceExt as _, util::BoxCloneSyncService};
use tower_http::decompression::Decompression;

use self::{connector::Connector, exec::Plugin, proxy::Proxy};
use super::{
    error::{Fault, REQUEST_TIMEOUT, Refusal},
    kubeconfig::{Kubeconfig, Origin, User},
};
use crate::digest::Digest;

/// Token and certificate files are rotated under us, so they are read again this often.
const SESSION: Duration = Duration::from_secs(60);
/// By the time that a request on a silently dead connection has timed out, its idle siblings are gone too.
const IDLE_CONNECTION: Duration = REQUEST_TIMEOUT.saturating_sub(Duration::from_secs(1));
const READ_BUFFER_BYTES: usize = 64 << 10;
/// How much of a reply a server may send over HTTP/2 before we read it.
const STREAM_WINDOW_BYTES: u32 = 128 << 10;
const NOT_IN_HEADER_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

pub use self::tls::certificates;

pub type Body = UnsyncBoxBody<Bytes, BoxError>;
type Pool = BoxCloneSyncService<Request<Bytes>, Response<Body>, Fault>;

/// Its clones share connections.
#[derive(Clone)]
pub struct Transport(Arc<Shared>);

struct Shared {
    kubeconfig: Kubeconfig,
    proxy: Option<Proxy>,
    offers_http2: bool,
    session: Mutex<Option<Arc<Session>>>,
}

/// Connections and headers for the credentials of one moment.
pub struct Session {
    pool: Pool,
    /// Of the certificates with which the pool connects.
    certificates: Digest,
    url: String,
    headers: HeaderMap,
    login: Option<exec::Login>,
    ends: Instant,
    /// A server's message may repeat these.
    pub secrets: Vec<String>,
}

/// Each cluster in flight takes a file descriptor. Go does the same when it starts.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

impl Transport {
    /// Nothing is sent or run yet.
    pub fn new(kubeconfig: Kubeconfig) -> Result<Self, Refusal> {
        Self::offering(kubeconfig, false)
    }

    /// Requests that are sent together share one connection, if the server has HTTP/2. That is for short use: without
    /// pings, a connection that has silently died would take every later request with it.
    pub fn multiplexed(kubeconfig: Kubeconfig) -> Result<Self, Refusal> {
        Self::offering(kubeconfig, true)
    }

    fn offering(kubeconfig: Kubeconfig, offers_http2: bool) -> Result<Self, Refusal> {
        let proxy = match &*kubeconfig.cluster.proxy_url {
            // A proxy that is meant for the downstream clusters cannot reach our own cluster's Service.
            "" if kubeconfig.origin == Origin::Pod => None,
            "" => Proxy::from_environment(&kubeconfig.url, |name| std::env::var(name).ok())?,
            url => Some(Proxy::from_kubeconfig(url)?),
        };
        Ok(Self(Arc::new(Shared { kubeconfig, proxy, offers_http2, session: Mutex::default() })))
    }

    /// The same server and user, over connections of its own.
    pub fn separate(&self) -> Self {
        let (kubeconfig, proxy) = (self.0.kubeconfig.clone(), self.0.proxy.clone());
        Self(Arc::new(Shared { kubeconfig, proxy, offers_http2: self.0.offers_http2, session: Mutex::default() }))
    }

    /// Equal for those that reach the same server by the same way, as the same user.
    pub fn identity(&self) -> Digest {
        Digest::of_fields(&(&self.0.kubeconfig.cluster, &self.0.kubeconfig.user))
    }

    /// Reads files and runs the credential plugin, if that is due.
    pub async fn sign_in(&self) -> Result<Arc<Session>, Refusal> {
        let mut current = self.0.session.lock().await;
        let is_valid = |it: &Arc<Session>| it.ends > Instant::now() && it.login.as_ref().is_none_or(|it| it.is_valid());
        if let Some(session) = current.clone().filter(is_valid) {
            return Ok(session);
        }
        let session = match (self.0.kubeconfig.inlined(), current.clone()) {
            (Ok(kubeconfig), last) => self.0.new_session(&kubeconfig, last.as_deref()).await?,
            // A file may be in the middle of its rotation, or we may be out of file descriptors.
            (Err(_), Some(last)) => return Ok(last),
            (Err(refusal), None) => return Err(refusal),
        };
        Ok(current.insert(Arc::new(session)).clone())
    }
}

impl Shared {
    async fn new_session(&self, kubeconfig: &Kubeconfig, last: Option<&Session>) -> Result<Session, Refusal> {
        let (mut user, mut cluster) = (kubeconfig.user.clone(), kubeconfig.cluster.clone());
        if !kubeconfig.has_tls() {
            // As in client-go, no credential goes out in clear.
            let User { r#as, as_uid, as_groups, as_user_extra, .. } = user;
            user = User { r#as, as_uid, as_groups, as_user_extra, ..User::default() };
            (cluster.certificate_authority_data, cluster.tls_server_name, cluster.insecure_skip_tls_verify) =
                Default::default();
        }
        let is_anonymous = user.token.is_empty() && user.username.is_empty() && user.client_certificate_data.is_empty();
        let login = match user.exec.take().filter(|_| is_anonymous) {
            Some(exec) => Some(Plugin::new(exec, &cluster, kubeconfig.origin).sign_in(&mut user).await?),
            None => None,
        };

        let identity = (&*user.client_certificate_data, &*user.client_key_data);
        let certificates = Digest::of([&*cluster.certificate_authority_data, identity.0, identity.1].concat());
        let pool = match last.filter(|last| last.certificates == certificates) {
            Some(last) => last.pool.clone(),
            None => {
                let tls = tls::Settings::new(&cluster, identity)?;
                pool(connector::new(tls, self.proxy.as_ref(), kubeconfig.has_tls(), self.offers_http2))
            }
        };
        let mut headers = headers(&user).ok_or(Refusal::new(
            "the kubeconfig's token or impersonated user holds a line break or another control character",
            "Write it on one line.",
        ))?;
        if cluster.disable_compression {
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let forwarder = self.proxy.as_ref().filter(|proxy| !kubeconfig.has_tls() && !proxy.is_socks());
        headers.extend(forwarder.and_then(Proxy::authorization).map(|value| (header::PROXY_AUTHORIZATION, value)));

        let login_text = basic(&user.username, &user.password);
        let proxy_secrets = self
            .proxy
            .iter()
            .flat_map(|proxy| &proxy.login)
            .flat_map(|(name, password)| [basic(name, password), password.clone()]);
        let secrets = [&user.token, &kubeconfig.user.token, &kubeconfig.user.password]
            .map(|it| it.trim().to_owned())
            .into_iter()
            .chain([login_text])
            .chain(proxy_secrets)
            .collect();
        let url = kubeconfig.url.to_string().trim_end_matches('/').to_owned();
        Ok(Session { pool, certificates, url, headers, login, ends: Instant::now() + SESSION, secrets })
    }
}

fn pool(connector: Connector) -> Pool {
    let client = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_CONNECTION)
        .http1_max_buf_size(READ_BUFFER_BYTES)
        .http2_initial_stream_window_size(STREAM_WINDOW_BYTES)
        .build(connector);
    let service = Decompression::new(client)
        .map_request(|request: Request<Bytes>| request.map(Full::new))
        .map_response(|response| response.map(Body::new))
        .map_err(|error| Fault::of_connection(&error, !error.is_connect()));
    Pool::new(service)
}

fn basic(name: &str, password: &str) -> String {
    BASE64_STANDARD.encode(format!("{name}:{password}"))
}

/// `None` if a value fits no header.
fn headers(user: &User) -> Option<HeaderMap> {
    let authorization = match (&*user.token, &*user.username) {
        ("", "") => String::new(),
        ("", name) => format!("Basic {}", basic(name, &user.password)),
        (token, _) => format!("Bearer {token}"),
    };
    let agent = concat!("fleet-agent-operator/", env!("CARGO_PKG_VERSION"));
    let mut headers = HeaderMap::new();
    let mut add = |name: &str, value: &str| {
        let value = HeaderValue::from_bytes(value.trim_matches([' ', '\t']).as_bytes()).ok()?;
        if !value.is_empty() {
            headers.try_append(HeaderName::try_from(name).ok()?, value).ok()?;
        }
        Some(())
    };
    add("user-agent", agent)?;
    add("authorization", &authorization)?;
    add("impersonate-user", &user.r#as)?;
    add("impersonate-uid", &user.as_uid)?;
    user.as_groups.iter().try_for_each(|group| add("impersonate-group", group))?;
    for (key, values) in &user.as_user_extra {
        let name = format!("impersonate-extra-{}", utf8_percent_encode(key, NOT_IN_HEADER_NAME));
        values.iter().try_for_each(|value| add(&name, value))?;
    }
    // Far from what a map can hold, so that a request can add its own.
    (headers.len() <= 1000).then_some(headers)
}

impl Session {
    /// The request has a path and a query, and no host.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        let uri = format!("{}{}", self.url, request.uri()).parse();
        *request.uri_mut() = uri.map_err(|error| Fault::Transport(format!("the URL is unusable: {error}")))?;
        request.headers_mut().extend(self.headers.clone());
        let response = self.pool.clone().oneshot(request).await?;
        if let Some(login) = self.login.as_ref().filter(|_| response.status() == 401) {
            login.refused();
        }
        Ok(response)
    }
}
