//! A Cluster's kubeconfig Secret: reading it, and what we keep of it between reconciles.

use arcstr::ArcStr;
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    agent::{
        endpoint::Endpoint,
        kubeconfig_rules::{Audience, check_reference},
        resolve::Installation,
    },
    api::{Key, Kind, pool},
    controllers::{Context, context::Failure},
    digest::Digest,
    downstream::kubeconfig::{Kubeconfig, Refusal},
    fleet::keys,
    json::JsonExt,
    problem::{Cause, Problem},
    runtime::error::RequestError,
};

/// The credentials are not kept, and are read again for each look.
#[derive(Clone)]
pub struct SecretFacts {
    key: Key,
    pub revision: u64,
    pub created: Timestamp,
    /// One of Rancher's provisioning Clusters owns it.
    pub is_ranchers: bool,
    /// The management URL and CA. Rancher puts the same into every Secret.
    endpoint: [ArcStr; 2],
    /// The two parts of its [`Audience`].
    labelled: ArcStr,
    provisioned: ArcStr,
    /// A digest of the server's URL.
    pub server: Result<Digest, Box<Problem>>,
}

pub fn missing(secret: &Key, role: &str) -> Problem {
    let fault = format!("this {role} does not exist");
    Problem::new(Cause::SecretMissing, Kind::Secret.id(secret), fault, "Create it.")
}

pub fn missing_kubeconfig(cluster: &Key, secret: &Key, installation: &Installation) -> Problem {
    let refusal = check_reference(cluster, secret, Audience::default(), installation).err();
    refusal.unwrap_or_else(|| missing(secret, "kubeconfig Secret"))
}

pub fn refused(secret: &Key, refusal: Refusal) -> Problem {
    Problem::new(Cause::InvalidKubeconfig, Kind::Secret.id(secret), refusal.fault, refusal.remedy)
}

pub fn parse_kubeconfig(context: &Context, secret: &Value) -> Result<Kubeconfig, Problem> {
    let parsed = match secret.secret_text("value") {
        text if text.trim().is_empty() => {
            Err(Refusal { fault: "key \"value\" is missing or empty".to_owned(), remedy: "Put the kubeconfig there." })
        }
        text => Kubeconfig::parse(&text, &context.options.allowed_commands),
    };
    parsed.map_err(|refusal| refused(&Key::of(secret), refusal))
}

/// Reads the Secret past the cache. The caller must still [check](SecretFacts::check) it.
pub async fn read(
    context: &Context,
    cluster: &Key,
    key: &Key,
    installation: &Installation<'_>,
) -> Result<(SecretFacts, Value), Failure> {
    let secret = context.secret(key).await?.ok_or_else(|| missing_kubeconfig(cluster, key, installation))?;
    let is_provisioning =
        |owner: &&Value| owner["kind"] == "Cluster" && owner["apiVersion"] == Kind::ProvisioningCluster.api_version();
    let owner = secret.items("/metadata/ownerReferences").iter().find(is_provisioning);
    let labelled = secret.label(keys::REFERENCEABLE_FROM);
    let provisioned = match owner.filter(|_| labelled.is_empty() && key.namespace() != cluster.namespace()) {
        Some(owner) => provisioned_workspace(context, key, owner).await?,
        None => String::new(),
    };
    let Endpoint { url, ca } = Endpoint::of_secret(&secret);
    let facts = SecretFacts {
        key: key.shared(),
        revision: secret.text("/metadata/resourceVersion").parse().unwrap_or_default(),
        created: secret.time("/metadata/creationTimestamp").unwrap_or_default(),
        is_ranchers: owner.is_some(),
        endpoint: [url, ca].map(|text| pool::shared(&text)),
        labelled: pool::shared(labelled),
        provisioned: pool::shared(&provisioned),
        server: parse_kubeconfig(context, &secret).map(|kubeconfig| Digest::of(kubeconfig.server())).map_err(Box::new),
    };
    Ok((facts, secret))
}

/// When a cluster changes workspace its Secret stays behind, and only the newest Ranchers label it.
async fn provisioned_workspace(context: &Context, secret: &Key, owner: &Value) -> Result<String, RequestError> {
    let id = Kind::ProvisioningCluster.id(&secret.sibling(owner.text("/name")));
    let found = match context.client.get(&id).await {
        // Reported as any other refusal, or it would tell the workspace that the Secret exists.
        Err(error) if matches!(error.code(), Some(403 | 404)) => {
            tracing::warn!("{error}. Check the operator's RBAC for provisioning.cattle.io.");
            None
        }
        reply => reply?,
    };
    let found = found.filter(|found| found.uid() == owner.text("/uid")).unwrap_or_default();
    Ok(found.text("/status/fleetWorkspaceName").to_owned())
}

impl SecretFacts {
    pub fn endpoint(&self) -> Endpoint {
        let [url, ca] = self.endpoint.each_ref().map(ArcStr::to_string);
        Endpoint { url, ca }
    }

    pub fn has_endpoint(&self) -> bool {
        self.endpoint.iter().any(|part| !part.trim().is_empty())
    }

    /// Whether these facts need no new read. We do not watch Rancher's Clusters, so a refusal is never final.
    pub fn is_current(&self, cluster: &Key, key: &Key, revision: u64, installation: &Installation) -> bool {
        (&self.key, self.revision) == (key, revision)
            && !(self.is_ranchers && self.check_reference(cluster, installation).is_err())
    }

    fn check_reference(&self, cluster: &Key, installation: &Installation) -> Result<(), Problem> {
        let audience = Audience { labelled: &self.labelled, provisioned: &self.provisioned };
        check_reference(cluster, &self.key, audience, installation)
    }

    pub fn check(&self, cluster: &Key, installation: &Installation) -> Result<(), Problem> {
        self.check_reference(cluster, installation)?;
        self.server.as_ref().map(drop).map_err(|problem| (**problem).clone())
    }
}
