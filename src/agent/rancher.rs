//! What Rancher and Harvester expect of an agent, beyond what Fleet's API says.

use jiff::{SignedDuration, Timestamp};

use crate::{
    api::{Cluster, ObjectExt},
    fleet::{config::Config, names},
};

/// Rancher puts this on every Cluster that it makes.
const CLUSTER_LABEL: &str = "management.cattle.io/cluster-name";
/// The second write usually follows within a second.
const SECOND_WRITE: SignedDuration = SignedDuration::from_secs(30);
/// Rancher is sure to make it for its local Cluster, but may be restarting, as in an upgrade.
const RANCHERS_SECOND_WRITE: SignedDuration = SignedDuration::from_mins(10);

pub fn is_ranchers(cluster: &Cluster) -> bool {
    cluster.label(CLUSTER_LABEL).is_some()
}

/// Whether it is the Cluster through which the management cluster manages itself.
pub fn is_local(cluster: &Cluster, config: &Config) -> bool {
    let workspaces = [Some(names::LOCAL_WORKSPACE), config.bootstrap.workspace()];
    cluster.key.name() == names::LOCAL_CLUSTER && workspaces.contains(&Some(cluster.key.namespace()))
}

/// A kubeconfig Secret that names neither a management URL nor a CA.
pub struct BareSecret {
    pub created: Timestamp,
    /// Rancher made it, for the local Cluster.
    pub is_ranchers_local: bool,
    /// Whether the agent's URL or CA last came from its Secret. `None` if nothing is recorded.
    pub had_endpoint: Option<bool>,
}

/// Rancher replaces a Secret, and adds the URL and CA in a second write. Falling back to the
/// ConfigMap in between would move the agent twice. Returns until when they are waited for.
pub fn endpoint_expected_until(secret: &BareSecret) -> Option<Timestamp> {
    let patience = match (secret.had_endpoint, secret.is_ranchers_local) {
        (Some(true), true) => RANCHERS_SECOND_WRITE,
        (Some(true), false) | (None, true) => SECOND_WRITE,
        (Some(false), _) | (None, false) => return None,
    };
    secret.created.checked_add(patience).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_waited_for_only_where_one_is_likely_to_come() {
        let seconds = |is_ranchers_local, had_endpoint| {
            let secret = BareSecret { created: Timestamp::UNIX_EPOCH, is_ranchers_local, had_endpoint };
            endpoint_expected_until(&secret).map(Timestamp::as_second)
        };
        assert_eq!([seconds(true, Some(true)), seconds(true, None)], [Some(600), Some(30)]);
        assert_eq!([seconds(false, Some(true)), seconds(false, None)], [Some(30), None]);
        assert_eq!(seconds(true, Some(false)), None);
    }
}
