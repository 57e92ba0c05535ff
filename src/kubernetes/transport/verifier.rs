//! Whether a server's certificate is trusted. webpki builds and checks the chain, and this adds Go's rules.
//!
//! Go is stricter in that a CA must itself be valid and entitled to sign. It is kinder in that the server's certificate
//! may be in the CA bundle itself, or be marked as a CA, as `openssl req -x509` marks it.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, OtherError, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{
        CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime,
    },
};
use webpki::{EndEntityCert, Error, ExtendedKeyUsageValidator, KeyPurposeIdIter, RawPublicKeyEntity, VerifiedPath};
use x509_parser::{
    certificate::X509Certificate,
    extensions::{GeneralName, ParsedExtension},
    x509::X509Version,
};

use crate::kubernetes::error::Fault;

#[derive(Debug)]
pub struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    /// One for each certificate, in the same order.
    anchors: Vec<TrustAnchor<'static>>,
}

impl Roots {
    /// Leaves out what does not parse.
    pub fn new(all: Vec<CertificateDer<'static>>) -> Self {
        let with_anchor = |der: CertificateDer<'static>| {
            let anchor = parse(&der).and(webpki::anchor_from_trusted_cert(&der)).ok()?.to_owned();
            Some((der, anchor))
        };
        let (certificates, anchors) = all.into_iter().filter_map(with_anchor).unzip();
        Self { certificates, anchors }
    }

    pub fn is_empty(&self) -> bool {
        self.anchors.is_empty()
    }

    /// A renewed CA has the name and key of the old one, so there can be several.
    fn certificates_of(&self, is_wanted: impl Fn(&TrustAnchor) -> bool) -> impl Iterator<Item = &[u8]> {
        self.anchors.iter().zip(&self.certificates).filter(move |(anchor, _)| is_wanted(anchor)).map(|(_, der)| &**der)
    }
}

#[derive(Debug)]
pub struct Verifier {
    /// `None` trusts anyone.
    pub roots: Option<Arc<Roots>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

/// [`check_chain`] checks the purposes, since webpki does not know `anyExtendedKeyUsage`.
struct AnyPurpose;

impl ExtendedKeyUsageValidator for AnyPurpose {
    fn validate(&self, _: KeyPurposeIdIter<'_, '_>) -> Result<(), Error> {
        Ok(())
    }
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Error> {
    x509_parser::parse_x509_certificate(der).map(|(_, certificate)| certificate).map_err(|_| Error::BadDer)
}

/// Go's rules for each certificate of a chain whose signatures are good. The server's comes first.
fn check_chain(chain: &[&[u8]], now: UnixTime) -> Result<(), Error> {
    for (place, der) in chain.iter().enumerate() {
        let certificate = parse(der)?;
        let [not_before, not_after] = [certificate.validity.not_before, certificate.validity.not_after].map(|time| {
            UnixTime::since_unix_epoch(std::time::Duration::from_secs(time.timestamp().try_into().unwrap_or_default()))
        });
        if now < not_before {
            return Err(Error::CertNotValidYet { time: now, not_before });
        } else if now > not_after {
            return Err(Error::CertExpired { time: now, not_after });
        }
        let (is_issuer, mut is_ca) = (place > 0, certificate.version == X509Version::V1);
        for extension in certificate.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::BasicConstraints(it)
                    if it.path_len_constraint.is_some_and(|most| place > most as usize + 1) =>
                {
                    return Err(Error::PathLenConstraintViolated);
                }
                ParsedExtension::BasicConstraints(it) => is_ca = it.ca,
                ParsedExtension::KeyUsage(it) if is_issuer && !it.key_cert_sign() => {
                    return Err(Error::EndEntityUsedAsCa);
                }
                ParsedExtension::ExtendedKeyUsage(it) if !(it.any || it.server_auth) => {
                    return Err(Error::EmptyEkuExtension);
                }
                ParsedExtension::PolicyConstraints(it) if it.require_explicit_policy.is_some() => {
                    return Err(Error::UnsupportedCriticalExtension);
                }
                ParsedExtension::ParseError { .. } => return Err(Error::MalformedExtensions),
                other if extension.critical && !is_understood(other) => {
                    return Err(Error::UnsupportedCriticalExtension);
                }
                _ => {}
            }
        }
        if is_issuer && !is_ca {
            return Err(Error::EndEntityUsedAsCa);
        }
    }
    Ok(())
}

/// Whether Go lets an extension be critical.
fn is_understood(extension: &ParsedExtension) -> bool {
    use GeneralName::{DNSName, IPAddress, RFC822Name, URI};
    use ParsedExtension::*;
    match extension {
        NameConstraints(it) => (it.permitted_subtrees.iter().chain(&it.excluded_subtrees).flatten())
            .all(|subtree| matches!(subtree.base, DNSName(_) | IPAddress(_) | RFC822Name(_) | URI(_))),
        KeyUsage(_) | ExtendedKeyUsage(_) | SubjectAlternativeName(_) | CRLDistributionPoints(_) => true,
        CertificatePolicies(_) | PolicyConstraints(_) | PolicyMappings(_) | InhibitAnyPolicy(_) => true,
        _ => false,
    }
}

/// The first success, or else the last failure.
fn any(mut results: impl Iterator<Item = Result<(), Error>>) -> Result<(), Error> {
    let mut last = Err(Error::UnknownIssuer);
    while let Some(result) = results.next().filter(|_| last.is_err()) {
        last = result;
    }
    last
}

fn check_signature(
    signer: &[u8],
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> Result<(), Error> {
    let key = SubjectPublicKeyInfoDer::from(parse(signer)?.tbs_certificate.subject_pki.raw);
    let key = RawPublicKeyEntity::try_from(&key)?;
    any(algorithms.iter().map(|algorithm| key.verify_signature(*algorithm, message, signature)))
        .map_err(|_| Error::InvalidSignatureForPublicKey)
}

impl Verifier {
    fn verify(
        &self,
        roots: &Roots,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        now: UnixTime,
    ) -> Result<(), Error> {
        let server = EndEntityCert::try_from(der)?;
        let by_gos_rules = |path: &VerifiedPath| {
            let between: Vec<CertificateDer> = path.intermediate_certificates().map(|it| it.der()).collect();
            let below: Vec<&[u8]> = [&**der].into_iter().chain(between.iter().map(|it| &**it)).collect();
            let cas = roots.certificates_of(|anchor| anchor == path.anchor());
            any(cas.map(|ca| check_chain(&[&below[..], &[ca]].concat(), now)))
        };
        let (all, anchors) = (self.algorithms.all, &roots.anchors);
        match server.verify_for_usage(all, anchors, intermediates, now, AnyPurpose, None, Some(&by_gos_rules)) {
            Ok(_) => {}
            Err(_) if roots.certificates.contains(der) => check_chain(&[der], now)?,
            // Only webpki can check a CA's name constraints, so such a CA does not count here.
            Err(Error::CaUsedAsEndEntity) => {
                let parsed = parse(der)?;
                let (message, signature) = (parsed.tbs_certificate.as_ref(), &parsed.signature_value.data);
                let cas = roots.certificates_of(|it| *it.subject == *server.issuer() && it.name_constraints.is_none());
                any(cas.map(|ca| check_signature(ca, all, message, signature).and(check_chain(&[der, ca], now))))?;
            }
            Err(error) => return Err(error),
        }
        server.verify_is_valid_for_subject_name(name)
    }
}

fn untrusted(error: &Error) -> rustls::Error {
    let fault = match error {
        Error::UnknownIssuer | Error::InvalidSignatureForPublicKey => "is not signed by a trusted CA",
        Error::CertNotValidForName(_) | Error::UnsupportedCertVersion => "is not for this host name",
        Error::CertExpired { .. } => "or its CA has expired",
        Error::CertNotValidYet { .. } => "or its CA is not valid yet",
        Error::EndEntityUsedAsCa | Error::PathLenConstraintViolated => "is signed by one that may not sign it",
        Error::EmptyEkuExtension => "or its CA is not meant for servers",
        other => &format!("is refused: {other}"),
    };
    rustls::Error::Other(OtherError(Arc::new(Fault::Untrusted(fault.to_owned()))))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verified = self.roots.iter().try_for_each(|roots| self.verify(roots, server, intermediates, name, now));
        verified.map(|()| ServerCertVerified::assertion()).map_err(|error| untrusted(&error))
    }

    // rustls's own functions for these two refuse a version 1 certificate, even if anyone is trusted.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        check_signature(server, algorithms.map_or(&[], |(_, algorithms)| algorithms), message, signed.signature())
            .map(|()| HandshakeSignatureValid::assertion())
            .map_err(|_| rustls::CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = parse(server).map_err(|error| untrusted(&error))?.tbs_certificate.subject_pki.raw;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
