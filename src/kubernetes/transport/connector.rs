//! Opens connections: TCP, then a proxy if there is one, then TLS.

use std::time::Duration;

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector, proxy::Tunnel};
use tower::{BoxError, Service, ServiceExt as _, timeout::Timeout, util::BoxCloneSyncService};

use super::{proxy::Proxy, tls};
use crate::kubernetes::error::{Fault, REQUEST_TIMEOUT};

/// As in client-go. It keeps a NAT from forgetting a quiet watch.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);

pub type Connector = BoxCloneSyncService<Uri, Box<dyn Stream>, BoxError>;

pub trait Stream: Read + Write + Connection + Send + Unpin {}

impl<T: Read + Write + Connection + Send + Unpin> Stream for T {}

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        (**self).connected()
    }
}

/// A connection to an HTTP proxy that is sent whole URLs, because plain HTTP needs no tunnel.
trait Forwarding: Read + Write + Send + Unpin {}

impl Forwarding for Box<dyn Stream> {}

impl Connection for Box<dyn Forwarding> {
    fn connected(&self) -> Connected {
        Connected::new().proxy(true)
    }
}

fn boxed<C>(connector: C) -> Connector
where
    C: Service<Uri, Response: Stream + 'static, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
{
    Connector::new(connector.map_response(|stream| Box::new(stream) as Box<dyn Stream>).map_err(Into::into))
}

pub fn new(tls: tls::Settings, proxy: Option<&Proxy>, has_tls: bool, offers_http2: bool) -> Connector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(TCP_KEEPALIVE));
    // It is shared out among a name's addresses, so that one that is silent does not hide the others.
    tcp.set_connect_timeout(Some(REQUEST_TIMEOUT + Duration::from_secs(1)));
    let tcp = boxed(tcp);
    let route = match proxy {
        None => tcp,
        Some(proxy) => {
            let address = proxy.address.clone();
            let route = if proxy.is_socks() {
                boxed(proxy.socks(tcp))
            } else if has_tls {
                let tunnel = Tunnel::new(address.clone(), tls.over(tcp));
                boxed(proxy.authorization().into_iter().fold(tunnel, Tunnel::with_auth))
            } else {
                let (to_proxy, address) = (boxed(tls.over(tcp)), address.clone());
                let to_proxy = to_proxy.map_request(move |_: Uri| address.clone());
                boxed(to_proxy.map_response(|stream| Box::new(stream) as Box<dyn Forwarding>))
            };
            boxed(route.map_err(move |error| Fault::of_proxy(&address, &*error)))
        }
    };
    // Only to the server: a tunnel through a proxy is asked for in HTTP/1.1.
    let tls = if offers_http2 { tls.offering_http2() } else { tls };
    // hyper lets a connection finish in the background if its request has found another.
    boxed(Timeout::new(tls.over(route), 2 * REQUEST_TIMEOUT))
}
