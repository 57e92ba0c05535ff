//! Every kind that the operator touches, and where the API serves it.

use kube::{Resource, api::ApiResource};
use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Deserialize,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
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
    /// Rancher's kind `Cluster`.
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
    pub fn of<K: Resource<DynamicType = ()>>() -> Self {
        match (K::kind(&()).parse().expect("every type that we use has its variant"), K::group(&())) {
            (Self::Cluster, group) if group != Self::Cluster.group() => Self::ProvisioningCluster,
            (kind, _) => kind,
        }
    }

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

    pub fn is_fleets(self) -> bool {
        self.group() == Self::Bundle.group()
    }

    pub fn plural(self) -> String {
        let singular = self.name().to_ascii_lowercase();
        match singular.strip_suffix('y') {
            Some(stem) => format!("{stem}ies"),
            None if singular.ends_with('s') => format!("{singular}es"),
            None => format!("{singular}s"),
        }
    }

    /// For requests whose kind is known only at run time.
    pub fn resource(self) -> ApiResource {
        let [group, version, api_version, kind] =
            [self.group(), self.version(), self.api_version(), self.name()].map(str::to_owned);
        ApiResource { group, version, api_version, kind, plural: self.plural() }
    }
}
