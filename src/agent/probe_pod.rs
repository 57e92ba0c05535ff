//! A pod to try in a dry run. A workload's own dry run does not show whether Pod Security, quotas and
//! pod webhooks would admit its pods.

use k8s_openapi::{
    api::core::v1::{Container, Pod, ResourceQuota},
    apimachinery::pkg::{api::resource, apis::meta::v1::OwnerReference},
};

use super::workload::Workload;
use crate::{
    api::{JsonObject, Kind, ObjectExt},
    fleet::{names, quantity::Quantity},
    json::JsonExt,
};

/// Policies often refuse a pod that has no owner. In a dry run, the owner need not exist.
const ANY_UID: &str = "00000000-0000-0000-0000-000000000000";
const EXCEEDED_QUOTA: &str = " is forbidden: exceeded quota: ";

/// A pod as the workload's controller would create it.
pub fn of(workload: &Workload) -> JsonObject {
    let owner = OwnerReference {
        api_version: "apps/v1".to_owned(),
        kind: if workload.kind == Kind::StatefulSet { "StatefulSet" } else { "ReplicaSet" }.to_owned(),
        name: names::AGENT.to_owned(),
        uid: ANY_UID.to_owned(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let mut pod =
        JsonObject::new(Kind::Pod, &workload.key().sibling("fleet-agent-dry-run"), workload.pod_spec().clone());
    let marks: kube::api::ObjectMeta =
        serde_json::from_value(workload.template().at("/metadata").clone()).unwrap_or_default();
    (pod.metadata.labels, pod.metadata.annotations) = (marks.labels, marks.annotations);
    crate::api::marks::owned_by(pod, owner)
}

/// The ResourceQuota that has no room, if that is why the pod was refused. Quotas are checked last,
/// so all else has then admitted it.
pub fn full_quota(refusal: &str) -> Option<&str> {
    refusal.split_once(EXCEEDED_QUOTA)?.1.split(',').next()
}

/// Whether the pod fits the namespace's quotas once `old` has gone. `full` is the one that refused it.
pub fn fits_in_place_of(pod: &Pod, old: &Pod, quotas: &[ResourceQuota], full: &str) -> bool {
    let has_room = |quota: &ResourceQuota| {
        let status = quota.status.clone().unwrap_or_default();
        status.hard.iter().flatten().all(|(resource, hard)| {
            let freed = usage(old, resource).unwrap_or_default();
            // A LimitRange fills in for the new pod what it did for the old one.
            let needed = usage(pod, resource).unwrap_or(freed);
            let used = status.used.as_ref().and_then(|used| amount(used.get(resource)?)).unwrap_or_default();
            needed == 0 || used.saturating_sub(freed).max(0).saturating_add(needed) <= amount(hard).unwrap_or_default()
        })
    };
    // Only Kubernetes's refusal tells that a quota with a scope covers the pod.
    let applies = |quota: &&ResourceQuota| {
        quota.name() == full
            || quota.spec.as_ref().is_none_or(|spec| spec.scopes.is_none() && spec.scope_selector.is_none())
    };
    quotas.iter().any(|quota| quota.name() == full) && quotas.iter().filter(applies).all(has_room)
}

fn amount(quantity: &resource::Quantity) -> Option<i128> {
    quantity.0.parse().ok().map(|quantity: Quantity| quantity.nanos())
}

/// What a pod counts towards one resource of a quota. `None` if its spec does not say.
fn usage(pod: &Pod, resource: &str) -> Option<i128> {
    let (side, name) = match resource.split_once('.') {
        _ if matches!(resource, "pods" | "count/pods") => return amount(&resource::Quantity("1".into())),
        Some((side @ ("limits" | "requests"), name)) => (side, name),
        _ => ("requests", resource),
    };
    let of = |container: &Container| {
        let resources = container.resources.as_ref()?;
        let requests = resources.requests.as_ref().filter(|_| side == "requests");
        requests.into_iter().chain(&resources.limits).find_map(|amounts| amount(amounts.get(name)?))
    };
    let spec = pod.spec.as_ref()?;
    let together = spec.containers.iter().filter_map(of).reduce(i128::saturating_add);
    together.max(spec.init_containers.iter().flatten().filter_map(of).max())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn pod(memory: Option<&str>) -> Pod {
        let limits = memory.map(|memory| json!({"memory": memory}));
        from_value(json!({"spec": {"containers": [{"resources": {"limits": limits}}]}})).unwrap()
    }

    fn quota(name: &str, resource: &str, used: &str, hard: &str) -> ResourceQuota {
        let status = json!({"used": {resource: used}, "hard": {resource: hard}});
        from_value(json!({"metadata": {"name": name}, "status": status})).unwrap()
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
        let fits = |memory, quotas: &[ResourceQuota]| fits_in_place_of(&pod(memory), &pod(Some("1Gi")), quotas, "full");
        assert!(fits(None, &[quota("full", "pods", "1", "1")]) && !fits(None, &[quota("full", "pods", "1", "0")]));
        for resource in ["limits.memory", "requests.memory", "memory"] {
            let quotas = [quota("full", "pods", "1", "1"), quota("other", resource, "1536Mi", "2Gi")];
            assert!(fits(None, &quotas) && fits(Some("1536Mi"), &quotas) && !fits(Some("2Gi"), &quotas), "{resource}");
        }
        let mut scoped = quota("other", "pods", "0", "0");
        scoped.spec.get_or_insert_default().scopes = Some(vec!["Terminating".into()]);
        assert!(fits(None, &[quota("full", "pods", "1", "1"), scoped, quota("unrelated", "secrets", "9", "1")]));
        assert!(!fits(None, &[]));
    }
}
