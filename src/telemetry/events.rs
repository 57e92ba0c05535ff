//! Kubernetes Events. Callers send one per change of state, so there is nothing to aggregate.
//!
//! kube's recorder would merge Events that differ only in their note, and hide the second reason.

use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};

use crate::{
    api::{OPERATOR, Reference, Write},
    kubernetes::Client,
    problem::printable,
};

const MAX_NOTE_BYTES: usize = 1024;
const MAX_NAME_PREFIX_BYTES: usize = 200;

#[derive(Clone, Copy, strum::IntoStaticStr)]
pub enum Severity {
    Normal,
    Warning,
}

/// Logs the message and attaches it to the object. A refused Event is no reason to stop.
pub async fn publish(client: &Client, regarding: Reference, severity: Severity, reason: &str, message: &str) {
    let note = printable(message, MAX_NOTE_BYTES);
    match severity {
        Severity::Normal => tracing::info!(reason, "{note}"),
        Severity::Warning => tracing::warn!(reason, "{note}"),
    }
    let now = Timestamp::now();
    let Reference { id, uid } = regarding;
    let name = id.key.name();
    let prefix = name[..name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
    let text = |text: &str| Some(text.to_owned());
    let event = Event {
        metadata: id.key.sibling(&format!("{prefix}.{:x}", now.as_nanosecond())).metadata(),
        event_time: Some(MicroTime(now)),
        type_: text(severity.into()),
        reason: text(reason),
        action: text("Reconcile"),
        note: Some(note),
        regarding: Some(ObjectReference {
            api_version: text(id.kind.api_version()),
            kind: text(id.kind.name()),
            namespace: text(id.key.namespace()),
            name: text(name),
            uid: Some(uid),
            ..ObjectReference::default()
        }),
        reporting_controller: text(OPERATOR),
        reporting_instance: text(OPERATOR),
        ..Event::default()
    };
    if let Err(error) = client.send(&Write::create(&event)).await {
        tracing::debug!("{error}");
    }
}
