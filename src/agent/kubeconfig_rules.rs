//! Which kubeconfig Secret a Cluster may use, and where it may lead.
//!
//! Whoever can create a Cluster gets a cluster-admin agent wherever its kubeconfig leads. These rules
//! keep the users of one workspace from another's clusters, and from the management cluster.

use std::sync::Arc;

use arcstr::ArcStr;
use jiff::Timestamp;

use super::{endpoint::Endpoint, installation::Installation};
use crate::{
    api::{Key, Kind},
    digest::Digest,
    fleet::{keys, names},
    problem::{Cause, Problem},
};

/// Where `allowUnlabeledKubeConfigSecretNamespaces` lets a Secret be, besides the installation's own namespaces.
const WAIVED_NAMESPACES: [&str; 4] =
    [names::LOCAL_WORKSPACE, "fleet-default", names::DEFAULT_SYSTEM_NAMESPACE, "fleet-system"];

/// Whom a Secret is meant for. One that does not exist has the default.
#[derive(Clone, Copy, Default)]
pub struct Audience<'a> {
    /// The workspace in its label.
    pub labelled: &'a str,
    /// The workspace in the status of its owner, if that is one of Rancher's provisioning Clusters.
    pub provisioned: &'a str,
}

/// What is kept of a kubeconfig Secret between reconciles.
#[derive(Clone)]
pub struct SecretSummary {
    pub key: Key,
    pub revision: u64,
    pub created: Timestamp,
    /// One of Rancher's provisioning Clusters owns it.
    pub is_ranchers: bool,
    /// The management URL and CA. Rancher puts the same into every Secret.
    pub endpoint: [ArcStr; 2],
    /// The two parts of its [`Audience`].
    pub audience: [ArcStr; 2],
    /// A digest of the server's URL.
    pub server: Result<Digest, Box<Problem>>,
    /// `None` if it is read again for each check.
    pub kubeconfig: Option<Arc<[u8]>>,
}

impl SecretSummary {
    pub fn endpoint(&self) -> Endpoint {
        let [url, ca] = self.endpoint.each_ref().map(ArcStr::to_string);
        Endpoint { url, ca }
    }

    pub fn has_endpoint(&self) -> bool {
        self.endpoint.iter().any(|part| !part.trim().is_empty())
    }

    /// Whether the Secret needs no new read. We do not watch Rancher's Clusters, so a refusal is never final.
    pub fn is_current(&self, cluster: &Key, key: &Key, revision: u64, installation: &Installation) -> bool {
        let is_refused = || self.check(cluster, installation).is_err_and(|it| it.cause == Cause::SecretNotAllowed);
        (&self.key, self.revision) == (key, revision) && !(self.is_ranchers && is_refused())
    }

    pub fn check(&self, cluster: &Key, installation: &Installation) -> Result<(), Problem> {
        let [labelled, provisioned] = &self.audience;
        check_reference(cluster, &self.key, Audience { labelled, provisioned }, installation)?;
        self.server.as_ref().map(drop).map_err(|problem| (**problem).clone())
    }
}

fn is_fleets_own(namespace: &str, installation: &Installation) -> bool {
    namespace == installation.system_namespace
        || namespace == names::registration_namespace(installation.system_namespace)
}

/// The refusal is the same whatever its cause, so that it does not tell which Secrets exist.
pub fn check_reference(
    cluster: &Key,
    secret: &Key,
    audience: Audience,
    installation: &Installation,
) -> Result<(), Problem> {
    let (home, workspace) = (secret.namespace(), cluster.namespace());
    let is_waived = installation.config.allow_unlabeled_secret_namespaces
        && (WAIVED_NAMESPACES.contains(&home) || is_fleets_own(home, installation));
    let is_shared = match audience.labelled {
        "" => is_waived || audience.provisioned == workspace,
        labelled => labelled == workspace,
    };
    if home == workspace || is_shared {
        return Ok(());
    }
    let fault = format!("it is in another namespace, and is missing or not labelled for {workspace}");
    let remedy = format!("Label it {}={workspace}.", keys::REFERENCEABLE_FROM);
    Err(Problem::new(Cause::SecretNotAllowed, Kind::Secret.id(secret), fault, &remedy))
}

pub fn may_target_management(cluster: &Key, installation: &Installation) -> bool {
    installation.config.bootstrap.workspace() == Some(cluster.namespace())
        || is_fleets_own(cluster.namespace(), installation)
}

/// `is_management` is `None` if the two clusters could not be compared.
pub fn check_target(cluster: &Key, is_management: Option<bool>, installation: &Installation) -> Result<(), Problem> {
    if is_management == Some(false) || may_target_management(cluster, installation) {
        return Ok(());
    }
    let (fault, remedy) = match is_management {
        Some(_) => (
            "its kubeconfig targets the management cluster, or a copy that has the same kube-system UID",
            "Point it at another cluster, or create the Cluster in the ConfigMap's bootstrap.namespace.",
        ),
        None => (
            "namespace kube-system was not found, so it is not known whether its kubeconfig targets the management cluster",
            "Check the kubeconfig's server.",
        ),
    };
    Err(Problem::new(Cause::TargetNotAllowed, Kind::Cluster.id(cluster), fault, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::{config::Config, tuning::Tuning};

    fn with<T>(config: &str, check: impl Fn(&Installation) -> T) -> T {
        let (config, process) = (&Config::parse(config).unwrap(), &Tuning::default());
        check(&Installation { system_namespace: "my-system", config, process, controller: None, forced_version: None })
    }

    fn may_use(config: &str, home: &str, labelled: &str, provisioned: &str) -> bool {
        let (cluster, secret) = (Key::new("team", "edge"), Key::new(home, "kubeconfig"));
        with(config, |fleet| check_reference(&cluster, &secret, Audience { labelled, provisioned }, fleet).is_ok())
    }

    #[test]
    fn a_secret_elsewhere_needs_a_label_or_ranchers_word_and_the_label_wins() {
        assert!(may_use("{}", "team", "other", ""));
        assert!(may_use("{}", "elsewhere", "team", "") && may_use("{}", "elsewhere", "", "team"));
        for (labelled, provisioned) in [("", ""), ("other", ""), ("", "other"), ("other", "team")] {
            assert!(!may_use("{}", "fleet-default", labelled, provisioned));
        }
    }

    #[test]
    fn the_waiver_covers_unlabelled_secrets_in_fleets_namespaces_alone() {
        let waiver = "allowUnlabeledKubeConfigSecretNamespaces: true";
        for home in ["fleet-local", "fleet-default", "cattle-fleet-system", "my-system", "my-clusters-system"] {
            assert!(may_use(waiver, home, "", "") && !may_use(waiver, home, "other", ""), "{home}");
        }
        assert!(!may_use(waiver, "cluster-fleet-default-edge-1", "", "") && !may_use(waiver, "elsewhere", "", ""));
    }

    #[test]
    fn only_fleets_own_namespaces_may_target_the_management_cluster_whatever_the_waiver() {
        let config = "{allowUnlabeledKubeConfigSecretNamespaces: true, bootstrap: {namespace: hub}}";
        let allows = |workspace, is_management| {
            with(config, |fleet| check_target(&Key::new(workspace, "local"), is_management, fleet).is_ok())
        };
        assert!(["hub", "my-system", "my-clusters-system"].iter().all(|workspace| allows(workspace, Some(true))));
        assert!(!allows("fleet-default", Some(true)) && !allows("fleet-local", Some(true)));
        assert!(allows("fleet-default", Some(false)) && !allows("fleet-default", None));
    }
}
