//! A TCP balancer in front of an API server.

use std::{
    io::{self, Read as _, Write as _},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
};

use parking_lot::Mutex;

use crate::Api;

/// It lasts as long as the process.
pub struct Relay {
    /// The upstream's user, through the relay.
    pub api: Api,
    target: Arc<Mutex<String>>,
    /// Connections from an earlier epoch are silent.
    epoch: Arc<AtomicU32>,
}

impl Relay {
    pub fn start(upstream: &Api) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let api = Api::new(&format!("https://{}", listener.local_addr().unwrap()), &upstream.ca, &upstream.token);
        let relay = Self { api, target: Arc::default(), epoch: Arc::default() };
        relay.lead_to(&upstream.server);
        let (target, epoch) = (relay.target.clone(), relay.epoch.clone());
        let connect = move |client: TcpStream| -> io::Result<()> {
            let server = TcpStream::connect(&*target.lock())?;
            pipe(client.try_clone()?, server.try_clone()?, epoch.clone());
            pipe(server, client, epoch.clone());
            Ok(())
        };
        thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(connect(client))));
        relay
    }

    /// For new connections.
    pub fn lead_to(&self, url: &str) {
        *self.target.lock() = url.replace("https://", "");
    }

    /// The open connections stay open and acknowledge what they get, but pass nothing on.
    pub fn silence(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }
}

fn pipe(mut from: TcpStream, mut to: TcpStream, epoch: Arc<AtomicU32>) {
    let (began, mut buffer) = (epoch.load(Relaxed), vec![0; 64 << 10]);
    let _ = to.set_nodelay(true);
    thread::spawn(move || {
        let is_live = || epoch.load(Relaxed) == began;
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if is_live() && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if is_live() {
            let _ = to.shutdown(Shutdown::Both);
        }
    });
}
