//! Gathers what `resolve` needs, and the signs that tell whether the agent needs a look.

use std::{sync::Arc, time::Duration};

use arcstr::ArcStr;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::memory::{Memory, Signs};
use crate::{
    agent::{
        describe::{self, Described},
        endpoint::Endpoint,
        health,
        resolve::{self, resolve},
        settings::{Settings, Source},
    },
    api::{
        Key, Kind, RawObject,
        agent_policy::{self, Policy, Rules},
        bundle::BundleDeployment,
        cluster::Cluster,
        fleet_agent::{Phase, ReportSummary, Turn},
        pool,
    },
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

/// What we keep of a kubeconfig Secret. The credentials are read again for each look.
#[derive(Clone)]
pub struct SecretFacts {
    key: Key,
    pub revision: u64,
    /// The management URL and CA. Rancher puts the same into every Secret.
    endpoint: [ArcStr; 2],
    referenceable_from: ArcStr,
    /// A digest of the server's URL.
    server: Result<Digest, Box<Problem>>,
}

/// The workspace's policy, then the system namespace's. Both are valid.
pub struct Policies([Option<Arc<Policy>>; 2]);

impl Policies {
    pub fn of(context: &Context, cluster: &Key) -> Result<Self, Problem> {
        let keys = [cluster.sibling(agent_policy::NAME), context.fleet_key().sibling(agent_policy::NAME)];
        let policies = keys.map(|key| context.caches.policies.get(&key));
        policies.iter().flatten().try_for_each(|policy| policy.rules.as_ref().map(drop).map_err(Problem::clone))?;
        Ok(Self(policies))
    }

    fn rules(&self) -> [Option<&Rules>; 2] {
        self.0.each_ref().map(|policy| policy.as_ref()?.rules.as_ref().ok())
    }

    pub fn rule<T>(&self, pick: impl Fn(&Rules) -> Option<T>) -> Option<T> {
        self.rules().into_iter().flatten().find_map(pick)
    }
}

pub struct Inputs<'a> {
    pub context: &'a Context,
    pub cluster: &'a Cluster,
    pub fleet: Fleet<'a>,
    pub settings: Settings,
    pub described: Vec<Described>,
    pub pull_secrets: Vec<Value>,
    pub policies: Policies,
    pub report: Option<Arc<ReportSummary>>,
    /// Changes whenever the agent must get something else, or is somewhere else.
    pub digest: Digest,
    /// Under a paced rollout, a digest of what a Cluster with no settings of its own would get.
    pub shared: Option<Digest>,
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
        let Endpoint { url, ca } = Endpoint::of_secret(secret);
        Self {
            key: Key::of(secret).shared(),
            revision: secret.text("/metadata/resourceVersion").parse().unwrap_or_default(),
            endpoint: [url, ca].map(|text| pool::shared(&text)),
            referenceable_from: pool::shared(secret.label(keys::REFERENCEABLE_FROM)),
            server: parse_kubeconfig(context, secret)
                .map(|kubeconfig| Digest::of(kubeconfig.server()))
                .map_err(Box::new),
        }
    }

    fn endpoint(&self) -> Endpoint {
        let [url, ca] = self.endpoint.each_ref().map(ArcStr::to_string);
        Endpoint { url, ca }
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
        let policies = Policies::of(context, &cluster.key)?;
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
            policies: policies.rules(),
            secret: secret.as_ref().map(SecretFacts::endpoint).as_ref(),
            deployed: memory.held_endpoint.as_deref(),
        })?;
        if settings.url.source != Source::Deployed {
            memory.held_endpoint = None;
        }
        let mut pull_secrets = Vec::new();
        for name in settings.copied_pull_secrets() {
            pull_secrets.push(pull_secret(context, &context.fleet_key().sibling(name)).await?);
        }
        let report = context.caches.reports.get(&cluster.key).filter(|report| report.cluster_uid == cluster.uid);
        let shared =
            policies.rule(|rules| rules.pace.as_ref().map(|_| ())).and_then(|()| shared_digest(&fleet, &policies));
        let (described, digest) = Default::default();
        let mut inputs = Self {
            context,
            cluster,
            fleet,
            settings,
            described,
            pull_secrets,
            policies,
            report,
            digest,
            shared,
            secret,
            fresh_secret,
        };
        inputs.describe();
        memory.checkin_period = Some(inputs.checkin_period());
        Ok(inputs)
    }

    /// Resolves again, now that we have seen which URL and CA the agent has.
    pub fn hold_endpoint(&mut self, deployed: Option<&Endpoint>) -> Result<(), Problem> {
        self.settings = resolve(resolve::Inputs {
            installation: self.fleet.installation(),
            cluster: self.cluster,
            policies: self.policies.rules(),
            secret: self.secret.as_ref().map(SecretFacts::endpoint).as_ref(),
            deployed,
        })?;
        self.describe();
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

    fn describe(&mut self) {
        self.described = describe::describe(&self.settings);
        let server = self.secret.as_ref().and_then(|facts| facts.server.as_ref().ok()).map(Digest::to_string);
        let pulled: Vec<_> = self.pull_secrets.iter().map(|secret| [&secret["type"], &secret["data"]]).collect();
        self.digest =
            Digest::of_json(&json!([describe::digest(&self.settings, &self.described).to_string(), server, pulled]));
    }

    /// Whether the agent is known to have had these very settings.
    pub fn is_settled(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.applied_digest == Some(self.digest))
    }

    pub fn is_paused(&self) -> bool {
        self.cluster.spec().is_ok_and(|spec| spec["paused"] == true)
    }

    pub fn bundle_deployment(&self) -> Option<Arc<BundleDeployment>> {
        let namespace = self.context.caches.namespace_of(self.cluster);
        self.context.caches.bundle_deployments.get(&Key::new(&namespace, self.cluster.bundle().name()))
    }

    /// An agent keeps a longer interval until it has the shorter one, and has checked in since.
    pub fn checkin_period(&self) -> Duration {
        let wanted = self.settings.checkin_period();
        let heard_at = self.cluster.check_in.map(|check_in| check_in.heard_at(Timestamp::now()));
        let may_lag = |report: &&Arc<ReportSummary>| !self.is_settled() || heard_at <= report.changed_at;
        self.report.iter().filter(may_lag).fold(wanted, |wanted, report| wanted.max(report.checkin_period))
    }

    pub fn turn(&self) -> Option<&Turn> {
        self.report.as_ref()?.turn.as_deref()
    }

    /// When the Cluster's soak ends, if it is soaking.
    pub fn end_of_soak(&self) -> Option<Timestamp> {
        let since = self.turn().filter(|turn| turn.phase == Phase::Soaking)?.since.0;
        let soak = self.policies.rule(|rules| Some(rules.pace.as_ref()?.soak)).unwrap_or_default();
        Some(since.checked_add(soak).unwrap_or(Timestamp::MAX))
    }

    pub fn has_soaked(&self) -> bool {
        self.end_of_soak().is_some_and(|end| end <= Timestamp::now())
    }

    /// When the agent will count as silent. `None` if it has never checked in.
    pub fn silent_at(&self) -> Option<Timestamp> {
        let heard_at = self.cluster.check_in?.heard_at(Timestamp::now());
        Some(health::silent_at(heard_at, self.checkin_period()))
    }

    pub fn is_silent(&self) -> bool {
        self.silent_at().is_some_and(|time| time <= Timestamp::now())
    }

    pub fn bundle_sign(&self) -> Option<Digest> {
        let bundle = self.context.caches.bundles.get(&self.cluster.bundle());
        bundle.filter(|bundle| !bundle.is_deleting).map(|bundle| bundle.spec)
    }

    pub fn import_token_sign(&self) -> Digest {
        let token = self.context.caches.tokens.get(&self.cluster.import_token());
        Digest::of_json(&json!(token.as_ref().map(|token| (&token.uid, &token.status_secret))))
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
        let holds: Vec<&str> = self.holds(memory).into_iter().map(Into::into).collect();
        let delivery = json!([delivery.as_ref().map(|d| (&d.manifest_id, d.is_frozen)), holds]);
        Signs {
            wanted: self.digest,
            circumstances: Digest::of_json(&circumstances),
            bundle: self.bundle_sign(),
            delivery: Digest::of_json(&delivery),
            import_token: self.import_token_sign(),
            check_in: cluster.check_in.map(|check_in| check_in.last_seen),
            has_asked: !requests.is_empty(),
            has_credential_in_use: requests.iter().any(|request| caches.used_since(request, &namespace).is_some()),
            is_silent: self.is_silent(),
            has_turn: self.turn().is_some(),
            has_soaked: self.has_soaked(),
        }
    }
}

fn shared_digest(fleet: &Fleet, policies: &Policies) -> Option<Digest> {
    let blank = RawObject::from_value(&json!({"metadata": {}, "spec": {"kubeConfigSecret": "any"}})).ok()?;

    let inputs = resolve::Inputs {
        installation: fleet.installation(),
        cluster: &Cluster::from_raw(&blank, None),
        policies: policies.rules(),
        secret: None,
        deployed: None,
    };
    let Ok(settings) = resolve(inputs) else { return Some(Digest::default()) };
    Some(describe::digest(&settings, &describe::describe(&settings)))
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
