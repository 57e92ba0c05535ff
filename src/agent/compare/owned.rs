//! Compares an object with a live one on the fields that are ours, and writes only those.

use serde_json::{Value, json};

use super::template;
use crate::{
    api::{Object, ObjectExt, Write, marks},
    digest::Digest,
    json,
};

/// The fields that we own, with `null` for what is blank. Workloads have [their own rules](template).
fn owned_fields(object: &Object) -> Vec<Value> {
    let fields = match object {
        Object::Role(it) => json!([it.rules]),
        Object::ClusterRole(it) => json!([it.rules]),
        Object::RoleBinding(it) => json!([it.subjects, it.role_ref]),
        Object::ClusterRoleBinding(it) => json!([it.subjects, it.role_ref]),
        Object::ServiceAccount(it) if it.name() == "default" => json!([it.automount_service_account_token]),
        Object::Secret(it) => json!([it.type_, it.data]),
        Object::Service(it) => json!([it.spec.as_ref().map(|spec| &spec.selector)]),
        Object::NetworkPolicy(it) => json!([it.spec]),
        Object::PodDisruptionBudget(it) => {
            json!(it.spec.clone().map_or_else(Default::default, |it| (
                it.selector,
                it.min_available,
                it.max_unavailable
            )))
        }
        _ => json!([]),
    };
    let blank_to_null = |field: &Value| if field.is_boolean() { field.clone() } else { json::or_null(field.clone()) };
    fields.as_array().into_iter().flatten().map(blank_to_null).collect()
}

/// Gives `live` the fields that we own. Returns `false` if one of them is immutable.
fn take_owned_fields(live: &mut Object, wanted: Object) -> bool {
    match (live, wanted) {
        (Object::Role(live), Object::Role(wanted)) => live.rules = wanted.rules,
        (Object::ClusterRole(live), Object::ClusterRole(wanted)) => live.rules = wanted.rules,
        (Object::RoleBinding(live), Object::RoleBinding(wanted)) if live.role_ref == wanted.role_ref => {
            live.subjects = wanted.subjects
        }
        (Object::ClusterRoleBinding(live), Object::ClusterRoleBinding(wanted)) if live.role_ref == wanted.role_ref => {
            live.subjects = wanted.subjects
        }
        (Object::ServiceAccount(live), Object::ServiceAccount(wanted)) => {
            live.automount_service_account_token = wanted.automount_service_account_token
        }
        (Object::Secret(live), Object::Secret(wanted))
            if live.type_ == wanted.type_ && live.immutable != Some(true) =>
        {
            live.data = wanted.data
        }
        (Object::Service(live), Object::Service(wanted)) => {
            live.spec.get_or_insert_default().selector = wanted.spec.and_then(|spec| spec.selector)
        }
        (Object::NetworkPolicy(live), Object::NetworkPolicy(wanted)) => live.spec = wanted.spec,
        (Object::PodDisruptionBudget(live), Object::PodDisruptionBudget(mut wanted)) => {
            let theirs = live.spec.take().and_then(|spec| spec.unhealthy_pod_eviction_policy);
            wanted.spec.get_or_insert_default().unhealthy_pod_eviction_policy = theirs;
            live.spec = wanted.spec;
        }
        _ => return false,
    }
    true
}

pub fn differs(wanted: &Object, live: &Object) -> bool {
    owned_fields(wanted) != owned_fields(live)
}

/// The writes that make `live` match, if any. An immutable field takes a delete and a create.
pub fn converge(wanted: &Object, live: Option<&Object>) -> Vec<Write> {
    let Some(live) = live else {
        // Kubernetes makes the `default` account by itself, at a moment of its choosing.
        return vec![if let Object::ServiceAccount(_) = wanted {
            Write::upsert(wanted)
        } else {
            Write::create(wanted)
        }];
    };
    if !differs(wanted, live) {
        return Vec::new();
    }
    let mut merged = marks::adopted(live, wanted);
    match take_owned_fields(&mut merged, wanted.clone()) {
        true => Write::change(live, &merged).into_iter().collect(),
        false => vec![Write::delete(live.reference()), Write::create(wanted)],
    }
}

/// Identifies a pair of a wanted object and what a cluster's admission made of it. `None` if they do not differ.
///
/// A webhook may store something other than we sent, such as the image from a mirror. While it is down, a dry run no
/// longer shows that, and its work would look like damage. So FleetAgents store these digests.
pub fn admitted_digest(wanted: &Object, stored: &Object) -> Option<Digest> {
    let [ours, theirs] = [wanted, stored].map(|object| match object {
        Object::JsonObject(workload) => json!(template::view(workload)),
        other => owned_fields(other).into(),
    });
    (ours != theirs).then(|| Digest::of_json(&json!([wanted.id().to_string(), ours, theirs])))
}
