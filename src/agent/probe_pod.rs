//! A pod to try in a dry run. A workload's own dry run does not show whether Pod Security, quotas and
//! pod webhooks would admit its pods.

use serde_json::{Value, json};

use crate::{
    api::{Key, Kind},
    fleet::{names, quantity::Quantity},
    json::JsonExt,
};

/// Policies often refuse a pod that has no owner. In a dry run, the owner need not exist.
const ANY_UID: &str = "00000000-0000-0000-0000-000000000000";
const EXCEEDED_QUOTA: &str = " is forbidden: exceeded quota: ";

/// A pod as the workload's controller would create it.
pub fn of(workload: &Value) -> Value {
    let kind = if workload["kind"] == "StatefulSet" { "StatefulSet" } else { "ReplicaSet" };
    let owner =
        json!({"apiVersion": "apps/v1", "kind": kind, "name": names::AGENT, "uid": ANY_UID, "controller": true});
    let template = workload.at("/spec/template");
    let metadata = json!({
        "labels": template.at("/metadata/labels"),
        "annotations": template.at("/metadata/annotations"),
        "ownerReferences": [owner],
    });
    let key = Key::of(workload).sibling("fleet-agent-dry-run");
    Kind::Pod.object(&key, json!({"metadata": metadata, "spec": template["spec"]}))
}

/// The ResourceQuota that has no room, if that is why the pod was refused. Quotas are checked last,
/// so all else has then admitted it.
pub fn full_quota(refusal: &str) -> Option<&str> {
    refusal.split_once(EXCEEDED_QUOTA)?.1.split(',').next()
}

/// Whether the pod fits the namespace's quotas once `old` has gone. `full` is the one that refused it.
pub fn fits_in_place_of(pod: &Value, old: &Value, quotas: &[Value], full: &str) -> bool {
    let has_room = |quota: &Value| {
        quota.at("/status/hard").as_object().into_iter().flatten().all(|(resource, hard)| {
            let freed = usage(old, resource).unwrap_or_default();
            // A LimitRange fills in for the new pod what it did for the old one.
            let needed = usage(pod, resource).unwrap_or(freed);
            let [used, hard] = [&quota.at("/status/used")[resource], hard].map(|it| amount(it).unwrap_or_default());
            needed == 0 || used.saturating_sub(freed).max(0).saturating_add(needed) <= hard
        })
    };
    // Only Kubernetes's refusal tells that a quota with a scope covers the pod.
    let applies = |quota: &&Value| {
        quota.name() == full || (quota.at("/spec/scopes").is_null() && quota.at("/spec/scopeSelector").is_null())
    };
    quotas.iter().any(|quota| quota.name() == full) && quotas.iter().filter(applies).all(has_room)
}

fn amount(quantity: &Value) -> Option<i128> {
    quantity.as_str()?.parse().ok().map(|quantity: Quantity| quantity.nanos())
}

/// What a pod counts towards one resource of a quota. `None` if its spec does not say.
fn usage(pod: &Value, resource: &str) -> Option<i128> {
    let (side, name) = match resource.split_once('.') {
        _ if matches!(resource, "pods" | "count/pods") => return amount(&"1".into()),
        Some((side @ ("limits" | "requests"), name)) => (side, name),
        _ => ("requests", resource),
    };
    let of = |container: &Value| {
        let resources = &container["resources"];
        amount(&resources[side][name]).or_else(|| amount(&resources["limits"][name]))
    };
    let together = pod.items("/spec/containers").iter().filter_map(of).reduce(i128::saturating_add);
    together.max(pod.items("/spec/initContainers").iter().filter_map(of).max())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(memory: Option<&str>) -> Value {
        json!({"spec": {"containers": [{"resources": {"limits": {"memory": memory}}}]}})
    }

    fn quota(name: &str, resource: &str, used: &str, hard: &str) -> Value {
        json!({"metadata": {"name": name}, "status": {"used": {resource: used}, "hard": {resource: hard}}})
    }

    #[test]
    fn the_quota_is_read_from_kubernetes_refusal() {
        let refusal =
            "pods \"a\" is forbidden: exceeded quota: small, requested: pods=1, used: pods=1, limited: pods=1";
        assert_eq!(full_quota(refusal), Some("small"));
        assert_eq!(full_quota("pods \"a\" is forbidden: failed quota: small: must specify limits.cpu"), None);
    }

    #[test]
    fn a_pod_fits_if_the_old_one_leaves_enough_room_in_every_quota() {
        let fits = |memory, quotas: &[Value]| fits_in_place_of(&pod(memory), &pod(Some("1Gi")), quotas, "full");
        assert!(fits(None, &[quota("full", "pods", "1", "1")]) && !fits(None, &[quota("full", "pods", "1", "0")]));
        for resource in ["limits.memory", "requests.memory", "memory"] {
            let quotas = [quota("full", "pods", "1", "1"), quota("other", resource, "1536Mi", "2Gi")];
            assert!(fits(None, &quotas) && fits(Some("1536Mi"), &quotas) && !fits(Some("2Gi"), &quotas), "{resource}");
        }
        let mut scoped = quota("other", "pods", "0", "0");
        scoped["spec"] = json!({"scopes": ["Terminating"]});
        assert!(fits(None, &[quota("full", "pods", "1", "1"), scoped, quota("unrelated", "secrets", "9", "1")]));
        assert!(!fits(None, &[]));
    }
}
