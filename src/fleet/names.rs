//! The names of Fleet's objects. They must match Fleet's to the byte, or adoption fails.

use rand::seq::IndexedRandom as _;
use sha2::{Digest as _, Sha256};

pub const DEFAULT_SYSTEM_NAMESPACE: &str = "cattle-fleet-system";
/// The name of both Fleet's ConfigMap and its Deployment.
pub const CONTROLLER: &str = "fleet-controller";
/// The Lease of Fleet's own agent management. While we hold it, that stays on standby.
pub const FLEET_LEASE: &str = "fleet-agentmanagement-lock";
/// The agent's workload, ServiceAccount, ConfigMap and credential Secret.
pub const AGENT: &str = "fleet-agent";
/// The agent's own container, and those that register and check in up to v0.11. Any other is someone else's.
pub const AGENT_CONTAINERS: [&str; 3] = [AGENT, "fleet-agent-register", "fleet-agent-clusterstatus"];
/// The fields of a pod that hold them.
pub const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];
pub const OS_LABEL: &str = "kubernetes.io/os";
pub const BOOTSTRAP_SECRET: &str = "fleet-agent-bootstrap";
/// Ours: holds the old credential from a re-registration until the agent is back.
pub const PREVIOUS_CREDENTIAL: &str = "fleet-agent-previous";
/// Ours: holds the local agent's workload while it is made anew.
pub const WORKLOAD_COPY: &str = "fleet-agent-workload";
/// No pull Secret may have one of these names.
pub const AGENT_SECRETS: [&str; 4] = [AGENT, BOOTSTRAP_SECRET, PREVIOUS_CREDENTIAL, WORKLOAD_COPY];
pub const PRIORITY_CLASS: &str = "fleet-agent-priority-class";
pub const DISRUPTION_BUDGET: &str = "fleet-agent-pod-disruption-budget";
pub const NETWORK_POLICY: &str = "default-allow-all";
pub const BUNDLE_DEPLOYMENT_ROLE: &str = "fleet-bundle-deployment";
pub const CONTENT_ROLE: &str = "fleet-content";
/// The local Cluster's workspace under Rancher, and by default.
pub const LOCAL_WORKSPACE: &str = "fleet-local";
pub const LOCAL_CLUSTER: &str = "local";

const MAX_LABEL_BYTES: usize = 63;

fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Joins with dashes. A result too long for a DNS label ends in a hash of the whole.
pub fn join(parts: &[&str]) -> String {
    let whole = parts.join("-");
    if whole.len() <= MAX_LABEL_BYTES {
        return whole;
    }
    let bytes = whole.as_bytes();
    let kept = if bytes[56].is_ascii_lowercase() || bytes[56].is_ascii_digit() { 57 } else { 56 };
    let hash = sha256_hex(bytes);
    format!("{}-{}", String::from_utf8_lossy(&bytes[..kept]), &hash[..MAX_LABEL_BYTES - kept - 1])
}

pub fn key_hash(text: &str) -> String {
    let bytes = text.as_bytes();
    sha256_hex(&bytes[..bytes.len().min(100)])[..12].to_owned()
}

/// The namespace on the management cluster that holds a Cluster's BundleDeployments.
pub fn cluster_namespace(workspace: &str, cluster: &str) -> String {
    join(&["cluster", workspace, cluster, &key_hash(&format!("{workspace}::{cluster}"))])
}

/// The namespace from which agents collect their credentials.
pub fn registration_namespace(system_namespace: &str) -> String {
    if system_namespace.contains("-system") {
        system_namespace.replace("-system", "-clusters-system")
    } else {
        format!("{system_namespace}-clusters-system")
    }
}

pub fn self_registered_cluster(client_id: &str) -> String {
    format!("cluster-{}", key_hash(client_id))
}

pub fn credential_secret(client_id: &str, client_random: &str) -> String {
    let hash = sha256_hex(format!("{client_id}{client_random}").as_bytes());
    format!("c-{}", &hash[..MAX_LABEL_BYTES - 2])
}

pub fn import_token(cluster: &str) -> String {
    join(&["import-token", cluster])
}

/// The ServiceAccount of a token or a registration.
pub fn account(owner: &str, owner_uid: &str) -> String {
    join(&[owner, owner_uid])
}

pub fn account_secret(account: &str) -> String {
    format!("{account}-token")
}

pub fn agent_bundle(cluster: &str) -> String {
    join(&[AGENT, cluster])
}

pub fn agent_role(agent_namespace: &str) -> String {
    join(&[agent_namespace, AGENT, "role"])
}

pub fn agent_role_binding(agent_namespace: &str) -> String {
    join(&[agent_namespace, AGENT, "role", "binding"])
}

/// The id of the agent's object set. `scope` is `spec.agentNamespace`, which may be empty.
pub fn agent_set(scope: &str) -> String {
    if scope.is_empty() { BOOTSTRAP_SECRET.to_owned() } else { join(&[BOOTSTRAP_SECRET, scope]) }
}

pub fn random_client_id() -> String {
    let alphabet = b"bcdfghjklmnpqrstvwxz2456789";
    (0..54).filter_map(|_| alphabet.choose(&mut rand::rng()).copied().map(char::from)).collect()
}

/// Whether a text can name a namespace.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= MAX_LABEL_BYTES && is_name_segment(text)
}

/// Whether a text can name a Secret or most other objects.
pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_name_segment)
}

fn is_name_segment(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
}
