//! Gathers what `resolve` needs, and the signs that tell whether the agent needs a look.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    memory::{Memory, Signs},
    secret::{self, SecretFacts, missing},
};
use crate::{
    agent::{
        describe::{self, Described},
        endpoint::Endpoint,
        health, kubeconfig_rules, rancher,
        resolve::{self, resolve},
        settings::{Settings, Source},
        status,
        unknown_version::{KnownImage, known_version},
    },
    api::{
        Key, Kind, RawObject,
        agent_policy::{self, Policy, Rules},
        bundle::BundleDeployment,
        cluster::Cluster,
        fleet_agent::{Evidence, Phase, ReportSummary, Turn},
    },
    controllers::{
        Context,
        context::{Failure, Fleet},
        known_image,
    },
    digest::Digest,
    downstream::kubeconfig::Kubeconfig,
    json::JsonExt,
    problem::{Cause, Problem},
};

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
    /// As of the last look, and updated by this one.
    pub evidence: Evidence,
    /// Changes whenever the agent must get something else, or is somewhere else.
    pub digest: Digest,
    /// Under a paced rollout, a digest of what a Cluster with no settings of its own would get.
    pub shared: Option<Digest>,
    pub stand_ins: StandIns,
    secret: Option<SecretFacts>,
    /// The kubeconfig Secret, if this reconcile has read it already.
    fresh_secret: Option<Value>,
}

/// What takes the place of inputs that cannot be used just now.
pub struct StandIns {
    /// Until then the Secret is expected to get a URL and CA, and the agent keeps its own.
    pub secret_due: Option<Timestamp>,
    known_image: Option<KnownImage>,
}

impl StandIns {
    async fn find(
        context: &Context,
        cluster: &Cluster,
        fleet: &Fleet<'_>,
        secret: Option<&SecretFacts>,
        report: Option<&ReportSummary>,
    ) -> Result<Self, Failure> {
        let report = report.filter(|report| report.was_ever_applied());
        let bare = secret.filter(|secret| !secret.has_endpoint()).map(|secret| rancher::BareSecret {
            created: secret.created,
            is_ranchers_local: secret.is_ranchers && rancher::is_local(cluster, &fleet.config),
            had_endpoint: report.map(|report| report.has_own_endpoint),
        });
        let secret_due = bare.as_ref().and_then(rancher::endpoint_expected_until).filter(|end| *end > Timestamp::now());
        let own_image = report.map(|report| &report.applied_image).filter(|image| known_version(image).is_some());
        let known_image = match (fleet.installation().unknown_version(), own_image) {
            (None, _) => None,
            (Some(_), Some(image)) => Some(KnownImage::Own(image.to_string())),
            (Some(_), None) => known_image::recall(context, fleet).await?.map(KnownImage::Shared),
        };
        Ok(Self { secret_due, known_image })
    }

    fn resolve(
        &self,
        fleet: &Fleet,
        cluster: &Cluster,
        policies: &Policies,
        secret: Option<&SecretFacts>,
        deployed: Option<&Endpoint>,
    ) -> Result<Settings, Problem> {
        resolve(resolve::Inputs {
            secret: secret.map(SecretFacts::endpoint).as_ref(),
            deployed,
            expects_secret: self.secret_due.is_some(),
            known_image: self.known_image.as_ref(),
            ..resolve::Inputs::new(fleet.installation(), cluster, policies.rules())
        })
    }
}

/// Brings the facts of the kubeconfig Secret up to date, and checks them. Returns the Secret if it had to be read.
async fn refresh_secret(
    context: &Context,
    cluster: &Cluster,
    fleet: &Fleet<'_>,
    memory: &mut Memory,
) -> Result<Option<Value>, Failure> {
    let (name, installation) = (&cluster.key, fleet.installation());
    let Some(key) = &cluster.kubeconfig_secret else {
        memory.secret = None;
        return Ok(None);
    };
    let current =
        context.caches.secrets.get(key).ok_or_else(|| secret::missing_kubeconfig(name, key, &installation))?;
    let mut fresh = None;
    if !memory.secret.as_ref().is_some_and(|known| known.is_current(name, key, current.revision, &installation)) {
        let (facts, secret) = secret::read(context, name, key, &installation).await?;
        (memory.secret, fresh) = (Some(facts), Some(secret));
    }
    memory.secret.iter().try_for_each(|facts| facts.check(name, &installation))?;
    Ok(fresh)
}

impl<'a> Inputs<'a> {
    pub async fn gather(context: &'a Context, cluster: &'a Cluster, memory: &mut Memory) -> Result<Self, Failure> {
        let fleet = context.fleet()?;
        let policies = Policies::of(context, &cluster.key)?;
        let fresh_secret = refresh_secret(context, cluster, &fleet, memory).await?;
        let secret = memory.secret.clone();
        let report = context.caches.reports.get(&cluster.key).filter(|report| report.cluster_uid == cluster.uid);
        let stand_ins = StandIns::find(context, cluster, &fleet, secret.as_ref(), report.as_deref()).await?;
        let settings =
            stand_ins.resolve(&fleet, cluster, &policies, secret.as_ref(), memory.held_endpoint.as_deref())?;
        if settings.url.source != Source::Deployed {
            memory.held_endpoint = None;
        }
        let mut pull_secrets = Vec::new();
        for name in settings.copied_pull_secrets() {
            pull_secrets.push(pull_secret(context, &context.fleet_key().sibling(name)).await?);
        }
        let shared =
            policies.rule(|rules| rules.pace.as_ref().map(|_| ())).and_then(|()| shared_digest(&fleet, &policies));
        let evidence = memory.evidence.as_deref().or(report.as_ref().and_then(|report| report.evidence.as_deref()));
        let (evidence, (described, digest)) = (evidence.cloned().unwrap_or_default(), Default::default());
        let mut inputs = Self {
            context,
            cluster,
            fleet,
            settings,
            described,
            pull_secrets,
            policies,
            report,
            evidence,
            digest,
            shared,
            stand_ins,
            secret,
            fresh_secret,
        };
        inputs.describe();
        memory.checkin_period = Some(inputs.checkin_period());
        Ok(inputs)
    }

    /// Resolves again, now that we have seen which URL and CA the agent has.
    pub fn hold_endpoint(&mut self, deployed: Option<&Endpoint>) -> Result<(), Problem> {
        self.settings =
            self.stand_ins.resolve(&self.fleet, self.cluster, &self.policies, self.secret.as_ref(), deployed)?;
        self.describe();
        if !self.settings.url.is_empty() {
            return Ok(());
        }
        if let Some(secret) = self.cluster.kubeconfig_secret.as_ref().filter(|_| self.stand_ins.secret_due.is_some()) {
            let (fault, remedy) = ("it is new, and has no apiServerURL yet", "If none comes, the ConfigMap's is used.");
            return Err(Problem::new(Cause::WaitingForURL, Kind::Secret.id(secret), fault, remedy));
        }
        let (config_map, fault) = (self.fleet.installation().config_map(), "apiServerURL is not set");
        Err(Problem::new(Cause::WaitingForURL, config_map, fault, "Set it there, or in the kubeconfig Secret."))
    }

    /// `None` for a cluster that registered itself.
    pub async fn kubeconfig(&mut self) -> Result<Option<(Key, Kubeconfig)>, Failure> {
        let Some(key) = self.cluster.kubeconfig_secret.clone() else { return Ok(None) };
        let secret = match self.fresh_secret.take() {
            Some(secret) => secret,
            None => {
                // It may have been replaced since it was checked.
                let (cluster, installation) = (&self.cluster.key, self.fleet.installation());
                let (facts, secret) = secret::read(self.context, cluster, &key, &installation).await?;
                facts.check(cluster, &installation)?;
                secret
            }
        };
        Ok(Some((key, secret::parse_kubeconfig(self.context, &secret)?)))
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

    /// Like [`Self::is_settled`], but takes Fleet's word where we have none of our own.
    pub fn has_its_settings(&self) -> bool {
        let url = self.settings.url.as_str();
        let can_tell = !url.is_empty() && self.report.as_ref().is_some_and(|report| report.was_ever_applied());
        self.is_settled() || (!can_tell && status::is_recorded_as_imported(self.cluster, url))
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
            self.settings.unknown_version.is_some(),
            kubeconfig_rules::may_target_management(&cluster.key, &self.fleet.installation()),
            context.signing_keys.last_refused().map(|key| key.to_string()),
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

    let blank = Cluster::from_raw(&blank, None);
    let inputs = resolve::Inputs::new(fleet.installation(), &blank, policies.rules());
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
