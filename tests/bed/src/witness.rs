//! A server that notes how a client came to it, and as whom. It also plays any kind of proxy, but dials nothing: what
//! is sent through a tunnel comes to itself again.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, ServerConnection, SignatureScheme, StreamOwned,
    client::danger::HandshakeSignatureValid,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject as _},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use sha2::{Digest as _, Sha256};

const REPLY: &str = "HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

#[derive(Default)]
struct Notes {
    tls: Option<Arc<ServerConfig>>,
    /// Of the first request.
    trail: Option<String>,
}

/// It lasts as long as the process.
pub struct Witness {
    pub server_port: u16,
    pub proxy_port: u16,
    notes: Arc<Mutex<Notes>>,
}

impl Witness {
    pub fn start() -> Self {
        let notes = Arc::<Mutex<Notes>>::default();
        let [server_port, proxy_port] = ["direct", "proxy"].map(|way| {
            let (listener, notes) = (TcpListener::bind("127.0.0.1:0").unwrap(), notes.clone());
            let port = listener.local_addr().unwrap().port();
            let serve = move |stream: TcpStream| {
                let notes = notes.clone();
                thread::spawn(move || serve(Box::new(stream), way.to_owned(), &notes));
            };
            thread::spawn(move || listener.incoming().flatten().for_each(serve));
            port
        });
        Self { server_port, proxy_port, notes }
    }

    /// The chain and the key are PEM.
    pub fn present(&self, chain: &str, key: &str, has_tls13: bool) {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).map(Result::unwrap).collect();
        let key = provider.key_provider.load_private_key(PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap());
        let config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[if has_tls13 { &TLS13 } else { &TLS12 }])
            .unwrap()
            .with_client_cert_verifier(Arc::new(Anyone))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key.unwrap()))));
        self.notes.lock().tls = Some(Arc::new(config));
    }

    /// How the first request since the last call came, if any did.
    pub fn take(&self) -> Option<String> {
        self.notes.lock().trail.take()
    }
}

trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

/// A stream with its first byte put back.
struct Rewound(Option<u8>, Box<dyn Stream>);

impl Read for Rewound {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.take() {
            Some(first) => [first].as_slice().read(buffer),
            None => self.1.read(buffer),
        }
    }
}

impl Write for Rewound {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

fn take(stream: &mut dyn Stream, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// A length, and then that many bytes.
fn counted(stream: &mut dyn Stream) -> io::Result<String> {
    let length = take(stream, 1)?[0];
    Ok(String::from_utf8_lossy(&take(stream, length.into())?).into_owned())
}

fn serve(mut stream: Box<dyn Stream>, trail: String, notes: &Mutex<Notes>) -> io::Result<()> {
    let first = take(&mut stream, 1)?[0];
    if first == 5 {
        let step = socks(&mut stream)?;
        return serve(stream, format!("{trail}, {step}"), notes);
    }
    let mut stream = Rewound(Some(first), stream);
    if first == 0x16 {
        let mut tls = ServerConnection::new(notes.lock().tls.clone().unwrap()).unwrap();
        while tls.is_handshaking() {
            tls.complete_io(&mut stream)?;
        }
        let certificate = tls.peer_certificates().map(|chain| hex::encode(&Sha256::digest(&chain[0])[..4]));
        let step = format!("TLS for {:?} with certificate {certificate:?}", tls.server_name().map(str::to_lowercase));
        return serve(Box::new(StreamOwned::new(tls, stream)), format!("{trail}, {step}"), notes);
    }
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.extend(take(&mut stream, 1)?);
    }
    let head = String::from_utf8_lossy(&head);
    let [method, target, ..] = head.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let headers =
        head.lines().filter_map(|line| line.split_once(": ")).map(|(name, value)| (name.to_lowercase(), value));
    let mut identity: Vec<_> =
        headers.filter(|(name, _)| name.ends_with("authorization") || name.starts_with("impersonate")).collect();
    identity.sort();
    let base = target.split("/version").next().and_then(|rest| rest.split("/api").next()).unwrap_or_default();
    let trail = format!("{trail}, {method} {base:?} {identity:?}");
    if method == "CONNECT" {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return serve(Box::new(stream), trail, notes);
    }
    notes.lock().trail.get_or_insert(trail);
    stream.write_all(REPLY.as_bytes())
}

/// RFC 1928 and 1929, after the first byte. It asks for a password if the client has one.
fn socks(stream: &mut dyn Stream) -> io::Result<String> {
    let has_login = counted(stream)?.contains('\u{2}');
    stream.write_all(&[5, if has_login { 2 } else { 0 }])?;
    let mut login = None;
    if has_login {
        take(stream, 1)?;
        login = Some((counted(stream)?, counted(stream)?));
        stream.write_all(&[1, 0])?;
    }
    let host = match take(stream, 4)?[3] {
        1 => Ipv4Addr::from(<[u8; 4]>::try_from(take(stream, 4)?).unwrap()).to_string(),
        _ => counted(stream)?,
    };
    let port = take(stream, 2)?;
    stream.write_all(&[5, 0, 0, 1, 127, 0, 0, 1, 0, 0])?;
    Ok(format!("SOCKS as {login:?} to {host} {port:?}"))
}

/// Takes any client certificate, or none.
#[derive(Debug)]
struct Anyone;

type Checked = Result<HandshakeSignatureValid, rustls::Error>;

impl ClientCertVerifier for Anyone {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
