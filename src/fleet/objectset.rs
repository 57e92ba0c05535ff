//! Object sets: the labels and annotations by which Fleet finds and prunes what it made.

use sha1::{Digest as _, Sha1};

pub const TOKEN_SET: &str = "cluster-group-token";
pub const REGISTRATION_SET: &str = "cluster-registration";
pub const BUNDLE_SET: &str = "fleet-manage-agent";
pub const BOOTSTRAP_SET: &str = "fleet-bootstrap";
pub const BOOTSTRAP_DATA_SET: &str = "fleet-bootstrap-data";
/// Ours: the Bundles that swap a credential or remove an agent.
pub const ERRAND_SET: &str = "fleet-agent-operator";

pub fn hash(id: &str, owner_gvk: &str, owner_name: &str, owner_namespace: &str) -> String {
    hex::encode(Sha1::digest([id, owner_gvk, owner_name, owner_namespace].concat()))
}
