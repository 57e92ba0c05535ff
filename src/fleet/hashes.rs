//! The hashes in a Cluster's status. We write them so that Fleet can resume without a re-import.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;
use sha2::{Digest as _, Sha224};

use super::gojson::{self, Type};

fn sha224_hex(text: &str) -> String {
    hex::encode(Sha224::digest(text))
}

/// The hash of a canonical spec field. An absent field or an empty list has none.
pub fn spec_field(value: &Value, of: &Type) -> Option<String> {
    let is_absent = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    (!is_absent).then(|| sha224_hex(&gojson::encode(value, of)))
}

/// The hash of the management CA. An absent CA and an empty one differ.
pub fn api_server_ca(pem: Option<&[u8]>) -> String {
    match pem {
        Some(pem) => sha224_hex(&format!("\"{}\"", BASE64_STANDARD.encode(pem))),
        None => sha224_hex("null"),
    }
}

/// Tolerations in the order of Fleet's Bundle.
pub fn sorted_tolerations(tolerations: &[Value]) -> Vec<Value> {
    let mut sorted = tolerations.to_vec();
    sorted.sort_by_cached_key(|toleration| {
        let texts = ["key", "value", "operator", "effect"].map(|field| toleration[field].as_str().map(str::to_owned));
        (texts, toleration["tolerationSeconds"].as_i64())
    });
    sorted
}
