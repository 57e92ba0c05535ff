//! Kubernetes Events. Callers send one per change of state, so there is nothing to aggregate.
//!
//! kube's recorder would merge Events that differ only in their note, and hide the second reason.

use jiff::Timestamp;
use serde_json::json;

use crate::{
    api::{Kind, OPERATOR, Write},
    fleet::objectset::{Owner, owner_reference},
    problem::printable,
    runtime::client::Client,
};

const MAX_NOTE_BYTES: usize = 1024;
const MAX_NAME_PREFIX_BYTES: usize = 200;

#[derive(Clone, Copy, strum::IntoStaticStr)]
pub enum Severity {
    Normal,
    Warning,
}

/// Logs the message and attaches it to the object. A refused Event is no reason to stop.
pub async fn publish(client: &Client, regarding: &Owner<'_>, severity: Severity, reason: &str, message: &str) {
    let note = printable(message, MAX_NOTE_BYTES);
    match severity {
        Severity::Normal => tracing::info!(reason, "{note}"),
        Severity::Warning => tracing::warn!(reason, "{note}"),
    }
    let now = Timestamp::now();
    let name = regarding.key.name();
    let prefix = name[..name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
    let mut reference = owner_reference(regarding);
    reference["namespace"] = regarding.key.namespace().into();
    let event = Kind::Event.object(
        &regarding.key.sibling(&format!("{prefix}.{:x}", now.as_nanosecond())),
        json!({
            "eventTime": now.strftime("%Y-%m-%dT%H:%M:%S%.6fZ").to_string(),
            "type": <&str>::from(severity),
            "reason": reason,
            "action": "Reconcile",
            "note": note,
            "regarding": reference,
            "reportingController": OPERATOR,
            "reportingInstance": OPERATOR,
        }),
    );
    if let Err(error) = client.send(&Write::Create(event)).await {
        tracing::debug!("{error}");
    }
}
