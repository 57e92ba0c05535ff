//! The parsers of what servers send.

use std::{io::Read as _, sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use flate2::{Compression, read::GzEncoder};
use rustls::{
    client::danger::ServerCertVerifier as _,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, UnixTime},
};
use serde_json::{Value, json};

use crate::{
    agent::{bundle::LiveBundle, endpoint, state::State},
    api::{Key, secret},
    cli::redaction::Redactor,
    controllers::caches::Caches,
    fleet::names,
    kubernetes::fuzzed::{Lean, Roots, Verifier, answer},
    limits::Size,
    swap::releases::{self, Release},
};

/// Takes the text for an object of every kind that we watch, with the annotations that we store.
pub fn object(text: &str) {
    let Ok(Lean(mut object)) = serde_json::from_str::<Lean<Value>>(text) else { return };
    assert!(values(&object) <= Size::of_json(text.as_bytes()).values);
    Caches::new("system").all().for_each(|cache| cache.assume(&object));
    if let Ok(config_map) = serde_json::from_value(json!({"metadata": object["metadata"]})) {
        assert!(State::of(&config_map).namespaces.iter().all(|namespace| names::is_dns_label(namespace)));
    }
    if let Ok(bundle) = serde_json::from_value(object.clone()) {
        assert!(LiveBundle::new(bundle).manifest_id().starts_with("s-"));
    }
    let mut redactor = Redactor::default();
    redactor.redact(&mut object);
    redactor.scrubber().expect("the secrets are few").scrub_object(&mut object);
}

fn values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(values).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(|field| 1 + values(field)).sum::<usize>(),
        _ => 1,
    }
}

/// The text is Helm's record, before it is packed.
pub fn release(text: &str) {
    let mut packed = Vec::new();
    GzEncoder::new(text.as_bytes(), Compression::none()).read_to_end(&mut packed).expect("memory can be read");
    let record = secret::new(&Key::new("shop", "record"), "", [("release", &*BASE64_STANDARD.encode(packed))]);
    if let Ok(Some(release)) = Release::of_secret(&record, "agent") {
        assert!(!release.to_string().contains(char::is_control));
        let installed = [release];
        assert!(releases::lost(&installed, &installed).is_empty());
    }
}

/// The body of a refusal, which is also taken for a line of a log.
pub fn reply(bytes: &[u8]) {
    let (mut head, ()) = http::Response::new(()).into_parts();
    head.status = http::StatusCode::FORBIDDEN;
    let answer = answer(&head, bytes);
    assert!(answer.is_from_kubernetes || answer.object.is_none());
    let line = Redactor::default().scrubber().expect("there are no secrets").line(&answer.words);
    assert!(!line.trim_end_matches('\n').contains(char::is_control));
}

/// The bytes are taken for a PEM bundle, and for a server's certificate.
pub fn certificate(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let doubled = endpoint::certificates(&format!("{text}\n{text}"));
    assert!(endpoint::certificates(&text).is_subset(&doubled));
    let der = CertificateDer::from(bytes.to_vec());
    let is_trusted_by = |roots: Vec<CertificateDer<'static>>| {
        let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
        let verifier = Verifier { roots: Some(Arc::new(Roots::new(roots))), algorithms };
        let name = "localhost".try_into().expect("it is a host name");
        // Within the lifetime of the seed.
        let now = UnixTime::since_unix_epoch(Duration::from_secs(2_000_000_000));
        verifier.verify_server_cert(&der, std::slice::from_ref(&der), &name, &[], now).is_ok()
    };
    assert!(!is_trusted_by(Vec::new()));
    // Only this reaches our own rules, since a changed certificate has no good signature.
    is_trusted_by(vec![der.clone()]);
}
