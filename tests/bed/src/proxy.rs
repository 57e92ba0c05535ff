//! A proxy in front of an API server, which can serve it under a path and make requests go wrong.
//!
//! Clients send no credential over plain HTTP, so it signs in for them, as `kubectl proxy` does.

use std::{
    io::{self, BufRead as _, BufReader, Read, Write as _},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::RwLock;
use serde_json::{Value, json};

use crate::Api;

pub struct Call {
    pub method: String,
    /// With its query, and without the proxy's prefix.
    pub path: String,
    pub body: String,
}

impl Call {
    /// Dry runs and Leases do not count.
    pub fn is_write(&self) -> bool {
        self.method != "GET" && !self.path.contains("dryRun") && !self.path.contains("/leases")
    }

    pub fn is_watch(&self) -> bool {
        self.path.contains("watch=true")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    None,
    DropRequest,
    /// The server carries the request out, and its reply is lost.
    DropReply,
    Delay(Duration),
    /// Answers with this status. The server never sees the request.
    Refuse(u16),
    /// Answers 429, with a `Retry-After` of so many seconds.
    Throttle(u32),
    /// Answers with this text, as something that is not Kubernetes would.
    Reply(u16, String),
    /// Tells a watch that its history has been compacted, and anything else 410.
    Expired,
    Hang,
    /// Sends a byte now and then, for ever.
    Drip,
    /// Sends as fast as it can, for ever.
    Flood,
}

type Rule = Box<dyn Fn(&Call) -> Fault + Send + Sync>;

struct Shared {
    upstream: Api,
    prefix: String,
    rule: RwLock<Rule>,
    /// Watches whose path has this text get no events for now, which gives their client an old view.
    stalled: RwLock<Option<String>>,
    /// A watch ends when this changes.
    epoch: AtomicU32,
    connections: AtomicUsize,
    is_closed: AtomicBool,
}

pub struct Proxy {
    shared: Arc<Shared>,
    port: u16,
}

const TICK: Duration = Duration::from_millis(20);

impl Proxy {
    pub fn start(upstream: &Api, prefix: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Shared {
            upstream: upstream.clone(),
            prefix: prefix.to_owned(),
            rule: RwLock::new(Box::new(|_| Fault::None)),
            stalled: RwLock::default(),
            epoch: AtomicU32::default(),
            connections: AtomicUsize::default(),
            is_closed: AtomicBool::default(),
        });
        let proxy = Self { shared: shared.clone(), port: listener.local_addr().unwrap().port() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| shared.is_open()) {
                shared.connections.fetch_add(1, Ordering::Relaxed);
                let shared = shared.clone();
                std::thread::spawn(move || shared.serve(stream));
            }
        });
        proxy
    }

    /// The upstream's user, through the proxy.
    pub fn api(&self) -> Api {
        let Shared { upstream, prefix, .. } = &*self.shared;
        Api::new(&format!("http://127.0.0.1:{}{prefix}", self.port), &upstream.ca, &upstream.token)
    }

    pub fn kubeconfig(&self) -> String {
        self.api().kubeconfig().to_string()
    }

    pub fn rule(&self, rule: impl Fn(&Call) -> Fault + Send + Sync + 'static) {
        *self.shared.rule.write() = Box::new(rule);
    }

    pub fn always(&self, fault: Fault) {
        self.rule(move |_| fault.clone());
    }

    pub fn stall_watches(&self, of: Option<&str>) {
        *self.shared.stalled.write() = of.map(str::to_owned);
    }

    /// Ends every open watch at its next event, which is lost, and every request that hangs.
    pub fn cut(&self) {
        self.shared.epoch.fetch_add(1, Ordering::Relaxed);
    }

    pub fn connections(&self) -> usize {
        self.shared.connections.load(Ordering::Relaxed)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::Relaxed);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Fault {
    pub fn webhook_down() -> Self {
        let message = "Internal error occurred: failed calling webhook \"guard.example\": connection refused";
        Self::Reply(500, json!({"kind": "Status", "code": 500, "message": message}).to_string())
    }

    /// What Rancher's proxy answers to a user who may not see the cluster.
    pub fn rancher_forbids() -> Self {
        let message =
            "clusters.management.cattle.io \"c-1\" is forbidden: User \"u-1\" cannot get resource \"clusters\"";
        Self::Reply(403, json!({"type": "error", "status": "403", "message": message}).to_string())
    }
}

fn head(status: u16) -> String {
    head_with(status, "")
}

fn head_with(status: u16, headers: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nConnection: close\r\n{headers}\r\n")
}

/// Like Kubernetes's own, it names the object.
fn refusal(code: u16, call: &Call) -> Value {
    let name = call.path.split('?').next().and_then(|path| path.rsplit('/').next());
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected", "details": {"name": name}})
}

impl Shared {
    fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::Relaxed)
    }

    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut reader = BufReader::new(stream.try_clone()?);
        let lines: Vec<String> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let headers: Vec<(&str, &str)> = lines.iter().skip(1).filter_map(|line| line.split_once(": ")).collect();
        let length = headers.iter().find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
        let mut body = String::new();
        reader.take(length.map_or(0, |(_, length)| length.parse().unwrap())).read_to_string(&mut body)?;
        let [method, target, _] = lines.first().map_or("", String::as_str).split(' ').collect::<Vec<_>>()[..] else {
            return Ok(());
        };
        let Some(path) = target.strip_prefix(&self.prefix) else { return stream.write_all(head(404).as_bytes()) };
        let call = Call { method: method.to_owned(), path: path.to_owned(), body };

        let epoch = self.epoch.load(Ordering::Relaxed);
        let goes_on = || self.is_open() && self.epoch.load(Ordering::Relaxed) == epoch;
        let fault = self.rule.read()(&call);
        match &fault {
            Fault::None | Fault::DropReply => {}
            Fault::Delay(delay) => std::thread::sleep(*delay),
            Fault::DropRequest => return Ok(()),
            Fault::Reply(status, text) => return write!(stream, "{}{text}", head(*status)),
            Fault::Refuse(code) => return write!(stream, "{}{}", head(*code), refusal(*code, &call)),
            Fault::Throttle(seconds) => {
                return write!(
                    stream,
                    "{}{}",
                    head_with(429, &format!("Retry-After: {seconds}\r\n")),
                    refusal(429, &call)
                );
            }
            Fault::Expired if call.is_watch() => {
                return writeln!(stream, "{}{}", head(200), json!({"type": "ERROR", "object": refusal(410, &call)}));
            }
            Fault::Expired => return write!(stream, "{}{}", head(410), refusal(410, &call)),
            Fault::Hang | Fault::Drip | Fault::Flood => {
                let (start, each) = match fault {
                    Fault::Hang => (String::new(), 0),
                    Fault::Drip => (head(200), 1),
                    _ => (head(200), 1 << 20),
                };
                stream.write_all(start.as_bytes())?;
                while goes_on() {
                    stream.write_all(&vec![b' '; each])?;
                    std::thread::sleep(TICK);
                }
                return Ok(());
            }
        }

        let mut request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.upstream.server));
        for (name, value) in headers
            .iter()
            .filter(|(name, _)| ["authorization", "content-type", "accept"].contains(&&*name.to_lowercase()))
        {
            request = request.header(*name, *value);
        }
        let has_token = request.headers_ref().is_some_and(|headers| headers.contains_key("authorization"));
        if !has_token {
            request = request.header("authorization", format!("Bearer {}", self.upstream.token));
        }
        let agent = &self.upstream.agent;
        let reply = match method {
            "GET" => agent.run(agent.configure_request(request.body(()).unwrap()).timeout_global(None).build()),
            _ => agent.run(request.body(&call.body).unwrap()),
        };
        let mut reply = reply.map_err(io::Error::other)?;
        if fault == Fault::DropReply {
            return Ok(());
        }
        let mark = reply.headers().get("audit-id").map(|id| format!("Audit-Id: {}\r\n", id.to_str().unwrap()));
        stream.write_all(head_with(reply.status().as_u16(), &mark.unwrap_or_default()).as_bytes())?;
        let (mut source, mut buffer) = (reply.body_mut().as_reader(), vec![0; 64 << 10]);
        loop {
            let length = source.read(&mut buffer)?;
            while call.is_watch() && goes_on() && self.stalled.read().as_ref().is_some_and(|part| path.contains(part)) {
                std::thread::sleep(TICK);
            }
            if length == 0 || (call.is_watch() && !goes_on()) {
                return Ok(());
            }
            stream.write_all(&buffer[..length])?;
        }
    }
}
