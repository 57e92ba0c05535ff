//! What a cluster's admission webhooks make of our objects.
//!
//! A webhook may store something other than we sent, such as the image from a mirror. While it is
//! down, a dry run no longer shows that, and its work would look like damage. So each such pair of a
//! wanted and a stored object is remembered, as a digest.

use serde_json::{Value, json};

use super::{bundle::is_workload, compare};
use crate::{api::ObjectId, digest::Digest};

/// `None` if the cluster has stored what we wanted. Of a workload, only the pod template counts.
pub fn digest(wanted: &Value, stored: &Value) -> Option<Digest> {
    let [ours, theirs] = [wanted, stored].map(|object| match is_workload(wanted) {
        true => json!(compare::workload::template_view(object)),
        false => compare::owned_view(wanted, object),
    });
    (ours != theirs).then(|| Digest::of_json(&json!([ObjectId::of(wanted).to_string(), ours, theirs])))
}
