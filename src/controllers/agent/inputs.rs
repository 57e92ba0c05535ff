//! Gathers what `resolve` needs, and the signs that tell whether the agent needs a look.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::memory::{Memory, Signs};
use crate::{
    agent::{
        describe::{self, Described},
        endpoint::Endpoint,
        health,
        plan::Hold,
        resolve::{self, resolve},
        settings::{Settings, Source},
    },
    api::{Key, Kind, bundle::BundleDeployment, cluster::Cluster},
    controllers::{
        Context,
        context::{Failure, Fleet},
    },
    digest::Digest,
    downstream::kubeconfig::{Kubeconfig, Refusal},
    fleet::{config::Config, keys},
    json::JsonExt,
    problem::{Cause, Problem},
};

/// Where `allowUnlabeledKubeConfigSecretNamespaces` lets a Secret be, besides names that start with `cluster-`.
const UNLABELLED_NAMESPACES: [&str; 6] = [
    "fleet-local",
    "fleet-default",
    "cattle-fleet-system",
    "fleet-system",
    "cattle-fleet-clusters-system",
    "fleet-clusters-system",
];
/// A Helm upgrade changes Fleet's objects within seconds. A longer difference is meant.
const UPGRADE_WINDOW: Duration = Duration::from_secs(10 * 60);

/// What we keep of a kubeconfig Secret. The credentials are read again for each look.
#[derive(Clone)]
pub struct SecretFacts {
    key: Key,
    pub revision: u64,
    endpoint: Endpoint,
    referenceable_from: Box<str>,
    /// A digest of the server's URL.
    server: Result<Digest, Box<Problem>>,
}

pub struct Inputs<'a> {
    pub context: &'a Context,
    pub cluster: &'a Cluster,
    pub fleet: Fleet<'a>,
    pub settings: Settings,
    pub described: Vec<Described>,
    pub pull_secrets: Vec<Value>,
    secret: Option<SecretFacts>,
    /// The kubeconfig Secret, if this reconcile has read it already.
    fresh_secret: Option<Value>,
}

fn missing(secret: &Key, role: &str) -> Problem {
    Problem::new(
        Cause::SecretMissing,
        Kind::Secret.id(secret),
        format_args!("this {role} does not exist"),
        "Create it.",
    )
}

pub fn refused(secret: &Key, refusal: Refusal) -> Problem {
    Problem::new(Cause::InvalidKubeconfig, Kind::Secret.id(secret), refusal.fault, refusal.remedy)
}

fn parse_kubeconfig(context: &Context, secret: &Value) -> Result<Kubeconfig, Problem> {
    let parsed = match secret.secret_text("value") {
        text if text.trim().is_empty() => {
            Err(Refusal { fault: "key \"value\" is missing or empty".to_owned(), remedy: "Put the kubeconfig there." })
        }
        text => Kubeconfig::parse(&text, &context.options.allowed_commands),
    };
    parsed.map_err(|refusal| refused(&Key::of(secret), refusal))
}

impl SecretFacts {
    fn of(context: &Context, secret: &Value) -> Self {
        Self {
            key: Key::of(secret),
            revision: secret.text("/metadata/resourceVersion").parse().unwrap_or_default(),
            endpoint: Endpoint::of_secret(secret),
            referenceable_from: secret.label(keys::REFERENCEABLE_FROM).into(),
            server: parse_kubeconfig(context, secret)
                .map(|kubeconfig| Digest::of(kubeconfig.server()))
                .map_err(Box::new),
        }
    }

    fn check(&self, cluster: &Key, config: &Config) -> Result<(), Problem> {
        let (home, workspace) = (self.key.namespace(), cluster.namespace());
        let is_exempt = config.allow_unlabeled_secret_namespaces
            && self.referenceable_from.is_empty()
            && (UNLABELLED_NAMESPACES.contains(&home) || home.starts_with("cluster-"));
        if home != workspace && *self.referenceable_from != *workspace && !is_exempt {
            return Err(not_allowed(&self.key, workspace));
        }
        self.server.as_ref().map(drop).map_err(|problem| (**problem).clone())
    }
}

fn not_allowed(secret: &Key, workspace: &str) -> Problem {
    let fault = format!("it is in another namespace, and not labelled for {workspace}");
    let remedy = format!("Label it {}={workspace}.", keys::REFERENCEABLE_FROM);
    Problem::new(Cause::SecretNotAllowed, Kind::Secret.id(secret), fault, &remedy)
}

impl<'a> Inputs<'a> {
    pub async fn gather(context: &'a Context, cluster: &'a Cluster, memory: &mut Memory) -> Result<Self, Failure> {
        let fleet = context.fleet()?;
        let mut fresh_secret = None;
        match &cluster.kubeconfig_secret {
            None => memory.secret = None,
            Some(key) => {
                let current = context.caches.secrets.get(key).ok_or_else(|| missing(key, "kubeconfig Secret"))?;
                if memory.secret.as_ref().is_none_or(|known| known.key != *key || known.revision != current.revision) {
                    let secret = context.secret(key).await?.ok_or_else(|| missing(key, "kubeconfig Secret"))?;
                    memory.secret = Some(SecretFacts::of(context, &secret));
                    fresh_secret = Some(secret);
                }
            }
        }
        let secret = memory.secret.clone();
        secret.iter().try_for_each(|facts| facts.check(&cluster.key, &fleet.config))?;

        let settings = resolve(resolve::Inputs {
            installation: fleet.installation(),
            cluster,
            secret: secret.as_ref().map(|facts| &facts.endpoint),
            deployed: memory.held_endpoint.as_deref(),
        })?;
        if settings.url.source != Source::Deployed {
            memory.held_endpoint = None;
        }
        memory.checkin_period = Some(settings.checkin_period());
        let mut pull_secrets = Vec::new();
        for name in settings.copied_pull_secrets() {
            pull_secrets.push(pull_secret(context, &context.fleet_key().sibling(name)).await?);
        }
        let described = describe::describe(&settings);
        Ok(Self { context, cluster, fleet, settings, described, pull_secrets, secret, fresh_secret })
    }

    /// Resolves again, now that we have seen which URL and CA the agent has.
    pub fn hold_endpoint(&mut self, deployed: Option<&Endpoint>) -> Result<(), Problem> {
        self.settings = resolve(resolve::Inputs {
            installation: self.fleet.installation(),
            cluster: self.cluster,
            secret: self.secret.as_ref().map(|facts| &facts.endpoint),
            deployed,
        })?;
        self.described = describe::describe(&self.settings);
        if !self.settings.url.is_empty() {
            return Ok(());
        }
        let (config_map, fault) = (self.fleet.installation().config_map(), "apiServerURL is not set");
        Err(Problem::new(Cause::WaitingForURL, config_map, fault, "Set it there, or in the kubeconfig Secret."))
    }

    /// `None` for a cluster that registered itself.
    pub async fn kubeconfig(&mut self) -> Result<Option<(Key, Kubeconfig)>, Failure> {
        let Some(key) = self.cluster.kubeconfig_secret.clone() else { return Ok(None) };
        let secret = match self.fresh_secret.take() {
            Some(secret) => secret,
            None => self.context.secret(&key).await?.ok_or_else(|| missing(&key, "kubeconfig Secret"))?,
        };
        // It may have been replaced since it was checked.
        SecretFacts::of(self.context, &secret).check(&self.cluster.key, &self.fleet.config)?;
        Ok(Some((key, parse_kubeconfig(self.context, &secret)?)))
    }

    /// Changes whenever the agent must get something else, or is somewhere else.
    pub fn digest(&self) -> Digest {
        let server = self.secret.as_ref().and_then(|facts| facts.server.as_ref().ok()).map(Digest::to_string);
        let pulled: Vec<_> = self.pull_secrets.iter().map(|secret| [&secret["type"], &secret["data"]]).collect();
        Digest::of_json(&json!([describe::digest(&self.settings, &self.described).to_string(), server, pulled]))
    }

    pub fn is_paused(&self) -> bool {
        self.cluster.spec().is_ok_and(|spec| spec["paused"] == true)
    }

    pub fn bundle_deployment(&self) -> Option<Arc<BundleDeployment>> {
        let namespace = self.context.caches.namespace_of(self.cluster);
        self.context.caches.bundle_deployments.get(&Key::new(&namespace, self.cluster.bundle().name()))
    }

    /// When the agent will count as silent. `None` if it has never checked in.
    pub fn silent_at(&self) -> Option<Timestamp> {
        let heard_at = self.cluster.check_in?.heard_at(Timestamp::now());
        Some(health::silent_at(heard_at, self.settings.checkin_period()))
    }

    pub fn is_silent(&self) -> bool {
        self.silent_at().is_some_and(|time| time <= Timestamp::now())
    }

    /// During an upgrade Fleet's ConfigMap and Deployment change one after the other. Acting on the
    /// first would restart every agent twice.
    pub fn hold(&self) -> Option<Hold> {
        let version = Some(&self.settings.version).filter(|version| version.source == Source::ImageTag)?;
        let versions = [self.fleet.controller.as_ref()?.version()?.minor(), version.minor()];
        let mut skew = self.context.agents.skew.lock();
        skew.take_if(|(known, _)| *known != versions);
        let (_, since) = skew.get_or_insert((versions, Timestamp::now()));
        let until = since.checked_add(UPGRADE_WINDOW).ok()?;
        (versions[0] != versions[1] && until > Timestamp::now()).then_some(Hold::FleetUpgrade { until })
    }

    pub fn bundle_sign(&self) -> Option<Digest> {
        let bundle = self.context.caches.bundles.get(&self.cluster.bundle());
        bundle.filter(|bundle| !bundle.is_deleting).map(|bundle| bundle.spec)
    }

    pub fn import_token_sign(&self) -> Digest {
        let token = self.context.caches.tokens.get(&self.cluster.import_token());
        Digest::of_json(&json!(token.as_ref().map(|token| [&token.uid, &token.status_secret])))
    }

    pub fn signs(&self, memory: &Memory) -> Signs {
        let Self { context, cluster, .. } = *self;
        let caches = &context.caches;
        let namespace = caches.namespace_of(cluster);
        let requests = caches.requests_of_client(&cluster.key.sibling(&cluster.client_id));
        let delivery = self.bundle_deployment();
        let status = cluster.status();
        let rival = memory.rival.as_ref().and_then(|rival| caches.clusters.get(rival));
        let circumstances = json!([
            self.secret.as_ref().map(|facts| facts.revision),
            self.is_paused(),
            self.fleet.config.leave_bundles_alone,
            caches.bundles.get(&cluster.bundle()).is_some_and(|bundle| bundle.is_deleting),
            Some(status.text("/agent/namespace")).filter(|seen| !seen.is_empty() && *seen != *self.settings.namespace),
            rival.map(|rival| (rival.generation, context.agents.site_of(&rival.key).map(|site| site.to_string()))),
        ]);
        let delivery = json!([delivery.as_ref().map(|d| (&d.manifest_id, d.is_frozen)), self.hold().is_some()]);
        Signs {
            wanted: self.digest(),
            circumstances: Digest::of_json(&circumstances),
            bundle: self.bundle_sign(),
            delivery: Digest::of_json(&delivery),
            import_token: self.import_token_sign(),
            check_in: cluster.check_in.map(|check_in| check_in.last_seen),
            has_credential_in_use: requests.iter().any(|request| caches.used_since(request, &namespace).is_some()),
            is_silent: self.is_silent(),
        }
    }
}

async fn pull_secret(context: &Context, key: &Key) -> Result<Value, Failure> {
    let revision = context.caches.secrets.get(key).ok_or_else(|| missing(key, "image pull Secret"))?.revision;
    let known = context.agents.pull_secrets.lock().get(key).filter(|(known, _)| *known == revision).cloned();
    if let Some((_, secret)) = known {
        return Ok((*secret).clone());
    }
    let secret = context.secret(key).await?.ok_or_else(|| missing(key, "image pull Secret"))?;
    context.agents.pull_secrets.lock().insert(key.clone(), (revision, Arc::new(secret.clone())));
    Ok(secret)
}
