//! Every kind that the operator touches, and where the API serves it.

use serde_json::{Value, json};

use super::Key;
use crate::json;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
pub enum Kind {
    Namespace,
    ConfigMap,
    Secret,
    ServiceAccount,
    Service,
    Pod,
    ResourceQuota,
    Deployment,
    StatefulSet,
    Role,
    RoleBinding,
    ClusterRole,
    ClusterRoleBinding,
    NetworkPolicy,
    PodDisruptionBudget,
    PriorityClass,
    Lease,
    Event,
    Cluster,
    /// Rancher's kind of the same name. An object of it parses as Fleet's, so it must reach no cache.
    ProvisioningCluster,
    ClusterGroup,
    ClusterRegistration,
    ClusterRegistrationToken,
    Bundle,
    BundleDeployment,
    GitRepo,
    FleetAgent,
    AgentPolicy,
}

impl Kind {
    pub fn name(self) -> &'static str {
        if self == Self::ProvisioningCluster { Self::Cluster } else { self }.into()
    }

    pub fn api_version(self) -> &'static str {
        use Kind::*;
        match self {
            Namespace | ConfigMap | Secret | ServiceAccount | Service | Pod | ResourceQuota => "v1",
            Deployment | StatefulSet => "apps/v1",
            Role | RoleBinding | ClusterRole | ClusterRoleBinding => "rbac.authorization.k8s.io/v1",
            NetworkPolicy => "networking.k8s.io/v1",
            PodDisruptionBudget => "policy/v1",
            PriorityClass => "scheduling.k8s.io/v1",
            Lease => "coordination.k8s.io/v1",
            Event => "events.k8s.io/v1",
            Cluster
            | ClusterGroup
            | ClusterRegistration
            | ClusterRegistrationToken
            | Bundle
            | BundleDeployment
            | GitRepo => "fleet.cattle.io/v1alpha1",
            ProvisioningCluster => "provisioning.cattle.io/v1",
            FleetAgent | AgentPolicy => "fleet-agent-operator.io/v1alpha1",
        }
    }

    pub fn group(self) -> &'static str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn version(self) -> &'static str {
        self.api_version().split_once('/').map_or("v1", |(_, version)| version)
    }

    pub fn is_ours(self) -> bool {
        self.group() == Self::FleetAgent.group()
    }

    pub fn plural(self) -> String {
        let singular = self.name().to_ascii_lowercase();
        match singular.strip_suffix('y') {
            Some(stem) => format!("{stem}ies"),
            None if singular.ends_with('s') => format!("{singular}es"),
            None => format!("{singular}s"),
        }
    }

    /// An object of this kind with the given name and top-level fields.
    pub fn object(self, key: &Key, fields: Value) -> Value {
        let mut object = json::without_nulls(fields);
        let namespace = json::or_null(key.namespace());
        let identity = json!({
            "apiVersion": self.api_version(),
            "kind": self.name(),
            "metadata": {"name": key.name(), "namespace": namespace},
        });
        json::merge(&mut object, &identity);
        object
    }
}
