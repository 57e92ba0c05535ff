//! The Secrets that a Cluster's agent depends on: its kubeconfig, and the pull Secrets to copy.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};

use super::{
    downstream::{kubeconfig_in, kubeconfig_text, refused},
    reconciler::Reconciler,
};
use crate::{
    agent::{
        endpoint::Endpoint,
        installation::Installation,
        kubeconfig_rules::{Audience, SecretSummary, check_reference},
        settings::Settings,
    },
    api::{Cluster, Key, Kind, ObjectExt, cluster::ProvisioningCluster, pool},
    controllers::{context::Context, error::Failure},
    digest::Digest,
    fleet::keys,
    kubernetes::{RequestError, Selector, kubeconfig::Kubeconfig},
    problem::{Cause, Problem},
};

/// Each Cluster has an equal share of this for keeping its kubeconfig, which spares a read in each check.
const KEPT_KUBECONFIG_BYTES: usize = 8 << 20;
/// A page of Secrets costs about as much as this many of them do when each is read by itself.
const SECRETS_PER_READ: usize = 10;

fn missing(secret: &Key, role: &str) -> Problem {
    Problem::new(Cause::SecretMissing, Kind::Secret.id(secret), format!("this {role} does not exist"), "Create it.")
}

fn ranchers_cluster(secret: &Secret) -> Option<&OwnerReference> {
    secret.owner(Kind::ProvisioningCluster).filter(|it| it.api_version == Kind::ProvisioningCluster.api_version())
}

fn summarise(context: &Context, secret: &Secret, provisioned: &str) -> SecretSummary {
    let (Endpoint { url, ca }, text) = (Endpoint::of_secret(secret), kubeconfig_text(secret));
    let kubeconfig = kubeconfig_in(secret, &context.options.allowed_commands);
    // No watch shows when Rancher names another workspace, so its word is asked for each time.
    let is_kept = provisioned.is_empty() && text.len() * context.caches.clusters.len() <= KEPT_KUBECONFIG_BYTES;
    SecretSummary {
        key: secret.key().shared(),
        revision: secret.revision(),
        created: secret.created(),
        is_ranchers: ranchers_cluster(secret).is_some(),
        endpoint: [url, ca].map(|text| pool::shared(&text)),
        audience: [secret.label(keys::REFERENCEABLE_FROM).unwrap_or_default(), provisioned].map(pool::shared),
        kubeconfig: (is_kept && kubeconfig.is_ok()).then(|| text.into()),
        server: kubeconfig.map(|kubeconfig| Digest::of(kubeconfig.server())).map_err(Box::new),
    }
}

/// At a start, lists the Secrets of each workspace that holds enough kubeconfigs. Any that this misses is read by its
/// Cluster's reconcile.
pub async fn read_ahead(context: &Context) {
    let (caches, mut wanted) = (&context.caches, BTreeMap::<String, usize>::new());
    let is_beside = |cluster: &Cluster, secret: &Key| cluster.namespace() == secret.namespace();
    for cluster in caches.clusters.values() {
        if cluster.kubeconfig_secret.as_ref().is_some_and(|secret| is_beside(&cluster, secret)) {
            *wanted.entry(cluster.namespace().to_owned()).or_default() += 1;
        }
    }
    wanted.retain(|namespace, count| {
        *count > 1 && *count * SECRETS_PER_READ >= caches.secrets.in_namespace(namespace).len()
    });
    let remember = |secret: Secret| {
        let key = secret.key();
        for (_, cluster) in caches.clusters.find(&key).iter().filter(|(_, cluster)| is_beside(cluster, &key)) {
            let mut memory = context.memories.recall(cluster);
            memory.secret = Some(summarise(context, &secret, ""));
            context.memories.keep(&cluster.key, memory);
        }
        None::<()>
    };
    for namespace in wanted.keys() {
        if let Err(error) = context.client.list_all(Selector { namespace, ..Selector::default() }, remember).await {
            tracing::debug!("{error}");
            break;
        }
    }
}

impl Reconciler<'_> {
    /// Brings the summary of the kubeconfig Secret up to date, and checks it.
    pub async fn refresh_secret(&mut self, installation: &Installation<'_>) -> Result<(), Failure> {
        let Some(key) = self.cluster.kubeconfig_secret.clone() else {
            self.memory.secret = None;
            return Ok(());
        };
        let revision = self.context.caches.secrets.get(&key).ok_or_else(|| self.missing(&key, installation))?.revision;
        if !self.memory.secret.as_ref().is_some_and(|it| it.is_current(&self.cluster.key, &key, revision, installation))
        {
            let (summary, secret) = self.read_secret(&key, installation).await?;
            (self.memory.secret, self.fresh_secret) = (Some(summary), Some(secret));
        }
        Ok(self.memory.secret.iter().try_for_each(|summary| summary.check(&self.cluster.key, installation))?)
    }

    pub async fn kubeconfig(&mut self, key: &Key, installation: &Installation<'_>) -> Result<Kubeconfig, Failure> {
        if let Some(secret) = self.fresh_secret.take() {
            return Ok(self.parse_kubeconfig(&secret)?);
        }
        if let Some(text) = self.memory.secret.as_ref().and_then(|summary| summary.kubeconfig.as_ref()) {
            let parsed = Kubeconfig::parse(text, &self.context.options.allowed_commands);
            return Ok(parsed.map_err(|refusal| refused(Kind::Secret.id(key), refusal))?);
        }
        // It may have been replaced since it was checked.
        let (summary, secret) = self.read_secret(key, installation).await?;
        summary.check(&self.cluster.key, installation)?;
        Ok(self.parse_kubeconfig(&secret)?)
    }

    fn missing(&self, secret: &Key, installation: &Installation) -> Problem {
        let refusal = check_reference(&self.cluster.key, secret, Audience::default(), installation).err();
        refusal.unwrap_or_else(|| missing(secret, "kubeconfig Secret"))
    }

    fn parse_kubeconfig(&self, secret: &Secret) -> Result<Kubeconfig, Problem> {
        kubeconfig_in(secret, &self.context.options.allowed_commands)
    }

    async fn read_secret(
        &self,
        key: &Key,
        installation: &Installation<'_>,
    ) -> Result<(SecretSummary, Secret), Failure> {
        let secret = self.context.secret(key).await?.ok_or_else(|| self.missing(key, installation))?;
        let is_unlabelled = secret.label(keys::REFERENCEABLE_FROM).unwrap_or_default().is_empty();
        let owner = ranchers_cluster(&secret).filter(|_| is_unlabelled && key.namespace() != self.cluster.namespace());
        let provisioned = match owner {
            Some(owner) => self.provisioned_workspace(key, owner).await?,
            None => String::new(),
        };
        Ok((summarise(self.context, &secret, &provisioned), secret))
    }

    /// When a cluster changes workspace its Secret stays behind, and only the newest Ranchers label it.
    async fn provisioned_workspace(&self, secret: &Key, owner: &OwnerReference) -> Result<String, RequestError> {
        let found = match self.context.client.get::<ProvisioningCluster>(&secret.sibling(&owner.name)).await {
            // Reported as any other refusal, or it would tell the workspace that the Secret exists.
            Err(error) if matches!(error.code(), Some(403 | 404)) => {
                tracing::warn!("{error}. Check the operator's RBAC for provisioning.cattle.io.");
                None
            }
            reply => reply?,
        };
        Ok(found
            .filter(|found| found.uid() == owner.uid)
            .map(|found| found.status.fleet_workspace_name)
            .unwrap_or_default())
    }

    /// All Clusters share them, so each revision is read once.
    pub async fn pull_secrets(&self, settings: &Settings) -> Result<Vec<Secret>, Failure> {
        let (context, mut secrets) = (self.context, Vec::new());
        for key in settings.copied_pull_secrets().iter().map(|name| context.fleet_key().sibling(name)) {
            let is_missing = || missing(&key, "image pull Secret");
            let revision = context.caches.secrets.get(&key).ok_or_else(is_missing)?.revision;
            let known = context.memories.pull_secrets.lock().get(&key).filter(|(at, _)| *at == revision).cloned();
            let secret = match known {
                Some((_, secret)) => secret,
                None => Arc::new(context.secret(&key).await?.ok_or_else(is_missing)?),
            };
            secrets.push((*secret).clone());
            context.memories.pull_secrets.lock().insert(key, (revision, secret));
        }
        Ok(secrets)
    }
}
