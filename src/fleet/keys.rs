//! The labels and annotations that Fleet's controllers and agents agree on.

pub const MANAGED: &str = "fleet.cattle.io/managed";
pub const CLUSTER: &str = "fleet.cattle.io/cluster";
pub const CLUSTER_NAMESPACE: &str = "fleet.cattle.io/cluster-namespace";
pub const CLUSTER_MANAGEMENT: &str = "fleet.cattle.io/cluster-management";
pub const REGISTRATION: &str = "fleet.cattle.io/cluster-registration";
pub const REGISTRATION_NAMESPACE: &str = "fleet.cattle.io/cluster-registration-namespace";
pub const REGISTRATION_TOKEN: &str = "fleet.cattle.io/registration-token";
pub const REGISTERED_TOKEN: &str = "fleet.cattle.io/registered-token";
pub const CREATED_BY_AGENT_POD: &str = "fleet.cattle.io/created-by-agent-pod";
pub const REFERENCEABLE_FROM: &str = "fleet.cattle.io/kubeconfig-referenceable-from";
pub const NON_MANAGED_AGENT: &str = "fleet.cattle.io/non-managed-agent";
pub const DISPLAY_NAME: &str = "management.cattle.io/cluster-display-name";

pub const SET_HASH: &str = "objectset.rio.cattle.io/hash";
pub const SET_ID: &str = "objectset.rio.cattle.io/id";
pub const SET_APPLIED: &str = "objectset.rio.cattle.io/applied";
pub const SET_PRUNE: &str = "objectset.rio.cattle.io/prune";
pub const SET_OWNER_GVK: &str = "objectset.rio.cattle.io/owner-gvk";
pub const SET_OWNER_NAME: &str = "objectset.rio.cattle.io/owner-name";
pub const SET_OWNER_NAMESPACE: &str = "objectset.rio.cattle.io/owner-namespace";
