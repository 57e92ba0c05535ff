//! A kubeconfig's CA, client certificate and key, taken as Go takes them.

use std::sync::{Arc, LazyLock};

use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName};
use pem::Pem;
use rustls::{
    ClientConfig,
    client::Resumption,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName},
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::verifier::{Roots, Verifier};
use crate::kubernetes::{error::Refusal, kubeconfig::Cluster};

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));
static SYSTEM_ROOTS: LazyLock<Arc<Roots>> =
    LazyLock::new(|| Arc::new(Roots::new(rustls_native_certs::load_native_certs().certs)));

pub struct Settings {
    config: Arc<ClientConfig>,
    server_name: Arc<dyn ResolveServerName + Send + Sync>,
}

fn unusable(fault: &str) -> Refusal {
    Refusal::malformed(format!("the kubeconfig's {fault}"))
}

impl Settings {
    /// The certificate and the key are PEM, or empty.
    pub fn new(cluster: &Cluster, (certificate, key): (&[u8], &[u8])) -> Result<Self, Refusal> {
        let roots = match &*cluster.certificate_authority_data {
            _ if cluster.insecure_skip_tls_verify => None,
            [] => Some(SYSTEM_ROOTS.clone()),
            bundle => {
                let roots = Some(Roots::new(certificates(bundle))).filter(|roots| !roots.is_empty());
                Some(Arc::new(roots.ok_or_else(|| unusable("CA holds no certificate in PEM"))?))
            }
        };
        let verifier = Verifier { roots, algorithms: PROVIDER.signature_verification_algorithms };
        let versions = ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions();
        let builder = versions.map_err(|error| Refusal::malformed(error.to_string()))?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match certificate {
            [] => builder.with_no_client_auth(),
            _ => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity(certificate, key)?))),
        };
        // A resumed session would outlive the certificates that were checked for it.
        config.resumption = Resumption::disabled();
        let server_name: Arc<dyn ResolveServerName + Send + Sync> = match &*cluster.tls_server_name {
            "" => Arc::new(DefaultServerNameResolver::default()),
            name => {
                let name = ServerName::try_from(name.to_owned());
                Arc::new(FixedServerNameResolver::new(name.map_err(|_| unusable("tls-server-name is no host name"))?))
            }
        };
        Ok(Self { config: Arc::new(config), server_name })
    }

    pub fn offering_http2(mut self) -> Self {
        Arc::make_mut(&mut self.config).alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        self
    }

    /// Adds TLS to connections for `https` URLs. As in Go, a proxy's are checked like the server's.
    pub fn over<C>(&self, connector: C) -> HttpsConnector<C> {
        HttpsConnector::new(connector, self.config.clone(), false, self.server_name.clone())
    }
}

/// One at a time, because Go skips a broken block and the text between blocks.
fn blocks(bytes: &[u8]) -> Vec<Pem> {
    const START: &str = "-----BEGIN ";
    let text = String::from_utf8_lossy(bytes);
    text.split(START).skip(1).filter_map(|rest| pem::parse(format!("{START}{rest}")).ok()).collect()
}

pub fn certificates(bytes: &[u8]) -> Vec<CertificateDer<'static>> {
    blocks(bytes).into_iter().filter(|block| block.tag() == "CERTIFICATE").map(|it| it.into_contents().into()).collect()
}

/// rustls's own check that the two belong together refuses version 1 certificates, which MicroK8s issues.
fn identity(certificate: &[u8], key: &[u8]) -> Result<CertifiedKey, Refusal> {
    let chain = certificates(certificate);
    let leaf = chain.first().and_then(|der| x509_parser::parse_x509_certificate(der).ok());
    let (_, leaf) = leaf.ok_or_else(|| unusable("client certificate is not a certificate in PEM"))?;
    let key = blocks(key).into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
    let key = key.and_then(|block| PrivateKeyDer::try_from(block.into_contents()).ok());
    let key = key.and_then(|der| PROVIDER.key_provider.load_private_key(der).ok()).ok_or_else(|| {
        unusable("client key is not an unencrypted PEM key for ECDSA, Ed25519, or RSA of at least 2048 bits")
    })?;
    if key.public_key().is_none_or(|public| *public != *leaf.public_key().raw) {
        return Err(unusable("client key does not belong to its certificate"));
    }
    Ok(CertifiedKey::new(chain, key))
}
