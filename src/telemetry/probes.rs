//! `/healthz`, `/readyz` and `/metrics`.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Response, StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{net::TcpListener, task::JoinSet};

use super::metrics::Metrics;

const MAX_CONNECTIONS: usize = 256;
/// Each connection serves one request, so an idle one is a stuck one.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the endpoints serve.
pub struct Telemetry {
    pub metrics: Metrics,
    /// With the reason, if not ready. A replica on standby is ready, or a rolling update could never replace the leader.
    pub readiness: Mutex<Result<(), String>>,
}

impl Default for Telemetry {
    fn default() -> Self {
        Self { metrics: Metrics::default(), readiness: Mutex::new(Err("starting".to_owned())) }
    }
}

pub async fn serve(listener: TcpListener, telemetry: Arc<Telemetry>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let telemetry = telemetry.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(request.uri().path(), &telemetry)))
        });
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connections.spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection));
    }
}

fn respond(path: &str, telemetry: &Telemetry) -> Response<String> {
    let text = |status, body: &str| (status, "text/plain; charset=utf-8", format!("{body}\n"));
    let readiness = telemetry.readiness.lock().clone();
    let (status, content_type, body) = match (path, readiness) {
        ("/metrics", _) => (StatusCode::OK, OPEN_METRICS, telemetry.metrics.encode()),
        ("/healthz", _) | ("/readyz", Ok(())) => text(StatusCode::OK, "ok"),
        ("/readyz", Err(why)) => text(StatusCode::SERVICE_UNAVAILABLE, &why),
        _ => text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}
