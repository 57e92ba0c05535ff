//! Compares an object with a live one on the fields that are ours, and writes only those.

pub mod normalise;
pub mod workload;

use serde_json::Value;

use crate::{
    api::{Kind, ObjectId, Write},
    fleet::keys,
    json::{self, JsonExt},
};

/// The fields that we own, by kind. Workloads have [their own rules](workload).
fn owned_fields(wanted: &Value) -> &'static [&'static str] {
    match ObjectId::of(wanted).kind {
        Kind::Role | Kind::ClusterRole => &["/rules"],
        Kind::RoleBinding | Kind::ClusterRoleBinding => &["/subjects", "/roleRef"],
        Kind::ServiceAccount if wanted.name() == "default" => &["/automountServiceAccountToken"],
        Kind::Secret => &["/type", "/data"],
        Kind::Service => &["/spec/selector"],
        Kind::NetworkPolicy => &["/spec"],
        Kind::PodDisruptionBudget => &["/spec/selector", "/spec/minAvailable", "/spec/maxUnavailable"],
        _ => &[],
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || (!value.is_boolean() && json::is_empty(value))
}

fn differs_at(wanted: &Value, live: &Value, field: &str) -> bool {
    let (wanted, live) = (wanted.at(field), live.at(field));
    wanted != live && !(is_blank(wanted) && is_blank(live))
}

/// The fields of `object` that we own in `wanted`, with what is blank left out.
pub fn owned_view(wanted: &Value, object: &Value) -> Value {
    owned_fields(wanted).iter().map(|field| Some(object.at(field)).filter(|value| !is_blank(value)).cloned()).collect()
}

pub fn differs(wanted: &Value, live: &Value) -> bool {
    owned_fields(wanted).iter().any(|field| differs_at(wanted, live, field))
}

/// The writes that make `live` match, if any. An immutable field takes a delete and a create.
pub fn converge(wanted: &Value, live: Option<&Value>) -> Vec<Write> {
    let Some(live) = live else {
        // Kubernetes makes the `default` account by itself, at a moment of its choosing.
        let is_racy = matches!(ObjectId::of(wanted).kind, Kind::ServiceAccount);
        return vec![if is_racy { Write::Upsert(wanted.clone()) } else { Write::Create(wanted.clone()) }];
    };
    if !differs(wanted, live) {
        return Vec::new();
    }
    if live["immutable"] == true || ["/roleRef", "/type"].iter().any(|field| differs_at(wanted, live, field)) {
        return vec![Write::delete(live), Write::Create(wanted.clone())];
    }
    let mut merged = with_marks(live, wanted);
    for field in owned_fields(wanted) {
        json::set(&mut merged, field, wanted.at(field).clone());
    }
    Write::change(live, &merged).into_iter().collect()
}

/// `live` with our labels, annotations and owner. Fleet's record of what it last applied goes,
/// since it would no longer be true.
pub fn with_marks(live: &Value, wanted: &Value) -> Value {
    let mut merged = live.clone();
    json::merge(&mut merged["metadata"], &wanted["metadata"]);
    json::set_path(&mut merged, &["metadata", "annotations", keys::SET_APPLIED], Value::Null);
    merged
}
