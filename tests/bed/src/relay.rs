//! A TCP balancer in front of an API server.

use std::{
    io::{self, Read as _, Write as _},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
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
    round_trip: Arc<Mutex<Duration>>,
    connections: Arc<AtomicU32>,
}

impl Relay {
    pub fn start(upstream: &Api) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let api = Api::new(&format!("https://{}", listener.local_addr().unwrap()), &upstream.ca, &upstream.token);
        let (target, epoch, round_trip, connections) = Default::default();
        let relay = Self { api, target, epoch, round_trip, connections };
        relay.lead_to(&upstream.server);
        let (target, epoch) = (relay.target.clone(), relay.epoch.clone());
        let (round_trip, connections) = (relay.round_trip.clone(), relay.connections.clone());
        let connect = move |client: TcpStream| -> io::Result<()> {
            let server = TcpStream::connect(&*target.lock())?;
            connections.fetch_add(1, Relaxed);
            let round_trip = *round_trip.lock();
            let open = Instant::now() + round_trip;
            pipe(client.try_clone()?, server.try_clone()?, epoch.clone(), open, round_trip / 2);
            pipe(server, client, epoch.clone(), open, round_trip / 2);
            Ok(())
        };
        thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(connect(client))));
        relay
    }

    /// For new connections.
    pub fn lead_to(&self, url: &str) {
        *self.target.lock() = url.replace("https://", "");
    }

    /// New connections then take one round trip to open, and their data half of one each way.
    pub fn set_round_trip(&self, round_trip: Duration) {
        *self.round_trip.lock() = round_trip;
    }

    pub fn connections(&self) -> u32 {
        self.connections.load(Relaxed)
    }

    /// The open connections stay open and acknowledge what they get, but pass nothing on.
    pub fn silence(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }
}

fn pipe(mut from: TcpStream, mut to: TcpStream, epoch: Arc<AtomicU32>, open: Instant, delay: Duration) {
    let (began, (sender, on_the_line)) = (epoch.load(Relaxed), mpsc::channel());
    let _ = to.set_nodelay(true);
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now().max(open) + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let is_live = || epoch.load(Relaxed) == began;
        for (arrival, data) in on_the_line {
            thread::sleep(arrival.saturating_duration_since(Instant::now()));
            if is_live() && to.write_all(&data).is_err() {
                break;
            }
        }
        if is_live() {
            let _ = to.shutdown(Shutdown::Both);
        }
    });
}
