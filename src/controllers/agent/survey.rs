//! Looks at an agent and plans its change. Nothing here writes, so `--observe` and `plan` run it too.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::{
    inputs::{self, Inputs},
    memory::Memory,
};
use crate::{
    agent::{
        bundle::LiveBundle,
        endpoint::{TlsMode, public_url},
        observed::{Access, LiveAgent, Observed},
        plan::{Hold, Plan, Situation, may_roll_back, plan, removal},
        render::TokenValues,
        settings::Source,
    },
    api::{Key, Kind, Write, cluster::Cluster},
    controllers::{Context, context::Failure, members},
    digest::Digest,
    downstream::{kubeconfig::Kubeconfig, observe::Observer, trouble::Explainer},
    json::JsonExt,
    problem::{Cause, Problem},
    runtime::{client::Client, error::RequestError, queue::Slot},
};

/// A cluster that takes longer to answer at all may be dead, and must not keep a healthy one waiting.
const FIRST_CONTACT: Duration = Duration::from_millis(250);
pub const PATIENCE: Duration = Duration::from_secs(2);

/// A connection to a downstream cluster.
pub struct Link {
    pub client: Client,
    pub explainer: Explainer,
    /// The agent's namespace, as the first request found it.
    first_reply: Option<Option<Value>>,
}

impl Link {
    /// `None` for a cluster that registered itself.
    pub async fn open(inputs: &mut Inputs<'_>, slot: &mut Slot) -> Result<Option<Self>, Failure> {
        let Some((secret, kubeconfig)) = inputs.kubeconfig().await? else { return Ok(None) };
        let (context, settings) = (inputs.context, &inputs.settings);
        let mut explainer = Explainer::new(&kubeconfig, &secret);
        explainer.hide(settings.env.items("").iter().map(|variable| variable.text("/value")));
        let namespace = Kind::Namespace.named("", &settings.namespace);
        let contact = async {
            let mut client = context.downstream(kubeconfig.client().await.map_err(|e| inputs::refused(&secret, e))?);
            let mut reply = client.get(&namespace).await;
            // Rancher puts its private CA in kubeconfigs even when a public one has signed its certificate.
            if reply.as_ref().is_err_and(RequestError::is_untrusted_certificate)
                && *settings.tls_mode == TlsMode::SystemStore
                && let Some(kubeconfig) = kubeconfig.without_ca()
                && let Ok(trusting_the_system) = kubeconfig.client().await
                && let Ok(found) = trusting_the_system.get(&namespace).await
            {
                (client, reply) = (context.downstream(trusting_the_system), Ok(found));
            }
            reply.map(|found| (client, found)).map_err(|error| explainer.explain(&error))
        };
        let (client, found) = slot.lend(FIRST_CONTACT, contact).await?;
        Ok(Some(Self { client, explainer, first_reply: Some(found) }))
    }

    /// The writes that remove the Cluster's agent from a namespace. Another Cluster's stays.
    pub async fn removal(
        &self,
        context: &Context,
        cluster: &Cluster,
        namespace: &str,
    ) -> Result<Vec<Write>, RequestError> {
        let mut observer = Observer::new(&self.client);
        observer.read_agent(namespace, true).await?;
        let agent = observer.live.agent(namespace);
        let is_its_own =
            agent.belongs_to(&cluster.key, &cluster.client_id) && other_holder(context, cluster, agent).is_none();
        Ok(if is_its_own { removal(&observer.live, namespace) } else { Vec::new() })
    }

    async fn observe(&mut self, inputs: &Inputs<'_>) -> Result<Observed, RequestError> {
        let Inputs { context, cluster, settings, .. } = inputs;
        let mut observer = Observer::new(&self.client);
        let has_namespace = match self.first_reply.take() {
            Some(found) => found.map(|namespace| observer.live.insert(namespace)).is_some(),
            None => observer.read(Kind::Namespace.named("", &settings.namespace)).await?,
        };
        let status = cluster.status();
        let hints = [
            // Fleet records an empty namespace for the default one.
            (!status["agentDeployedGeneration"].is_null() && status.text("/agent/namespace").is_empty())
                .then(|| context.options.system_namespace.clone()),
            Some(status.text("/agent/namespace").to_owned()),
            context.caches.reports.get(&cluster.key).map(|report| report.applied_namespace.to_string()),
            context.caches.bundles.get(&cluster.bundle()).map(|bundle| bundle.agent_namespace.to_string()),
        ];
        observer.read_all(settings, has_namespace, hints.into_iter().flatten().collect()).await?;
        Ok(observer.live)
    }
}

/// Everything that a plan is made from, besides the inputs.
#[derive(Default)]
pub struct Survey {
    live: Option<Observed>,
    bundle: Option<LiveBundle>,
    is_credential_revoked: bool,
    is_bootstrap_stale: bool,
    is_previous_dead: bool,
    holds: Vec<Hold>,
    admitted: Option<Value>,
}

impl Survey {
    pub async fn take(
        inputs: &mut Inputs<'_>,
        link: Option<&mut Link>,
        memory: &mut Memory,
        slot: &mut Slot,
    ) -> Result<(Self, Plan), Failure> {
        let (context, cluster) = (inputs.context, inputs.cluster);
        let mut survey = Self { holds: inputs.holds(memory), ..Self::default() };
        if context.caches.bundles.get(&cluster.bundle()).is_some() {
            survey.bundle = context.read(&Kind::Bundle.id(&cluster.bundle())).await?.map(LiveBundle::new);
        }
        let Some(link) = link else {
            let plan = survey.plan(inputs, None);
            return Ok((survey, plan));
        };

        let live = slot.lend(PATIENCE, link.observe(inputs)).await.map_err(|error| link.explainer.explain(&error))?;
        let namespace = inputs.settings.namespace.value.clone();
        let agent = live.agent(&namespace);
        memory.site = live.get(&Kind::Namespace.named("", &namespace)).map(|found| Digest::of(found.uid()));
        memory.rival = rival(inputs, agent, memory.site);
        if let Some(rival) = &memory.rival {
            let fault = format!("namespace {namespace} of its cluster holds the agent of Cluster {rival}");
            let remedy = "Delete one of the two, or give it another spec.agentNamespace.";
            return Err(Problem::new(Cause::Conflict, Kind::Cluster.id(&cluster.key), fault, remedy).into());
        }
        if inputs.settings.url.is_empty() || inputs.settings.url.source == Source::Deployed {
            memory.held_endpoint = live.deployed_endpoint(&namespace).map(Box::new);
            inputs.hold_endpoint(memory.held_endpoint.as_deref())?;
            survey.holds = inputs.holds(memory);
        }
        if let Some(credential) = agent.credential() {
            survey.is_credential_revoked = is_revoked(context, &credential).await?;
        }
        survey.is_bootstrap_stale = agent.bootstrap().is_some_and(|bootstrap| !holds_import_token(inputs, &bootstrap));
        link.explainer.hide([agent.credential(), agent.bootstrap()].into_iter().flatten().map(|access| access.token));
        survey.live = Some(live);

        let previous = survey.live.as_ref().and_then(|live| live.agent(&namespace).previous());
        if let Some(previous) =
            previous.filter(|_| survey.with_situation(inputs, None, |situation| may_roll_back(&situation)))
        {
            survey.is_previous_dead = slot.lend(FIRST_CONTACT, is_dead(inputs, &previous)).await?;
        }
        let mut plan = survey.plan(inputs, None);
        if let Some(rehearsal) = &plan.rehearsal {
            match slot.lend(PATIENCE, link.client.dry_run(rehearsal)).await {
                Ok(admitted) => survey.admitted = Some(admitted),
                Err(error) if error.is_conflict() => return Err(Failure::Transient(error)),
                Err(error) => return Err(link.explainer.explain(&error).into()),
            }
            plan = survey.plan(inputs, None);
        }
        Ok((survey, plan))
    }

    pub fn plan(&self, inputs: &Inputs, token: Option<&TokenValues>) -> Plan {
        self.with_situation(inputs, token, plan)
    }

    fn with_situation<T>(&self, inputs: &Inputs, token: Option<&TokenValues>, decide: impl Fn(Situation) -> T) -> T {
        let workspace = inputs.context.caches.namespaces.get(&Key::global(inputs.cluster.key.namespace()));
        let bundle_owner = workspace.as_ref().filter(|w| !w.is_deleting && !inputs.fleet.config.leave_bundles_alone);
        decide(Situation {
            settings: &inputs.settings,
            now: Timestamp::now(),
            live: self.live.as_ref(),
            status: &inputs.cluster.status(),
            is_paused: inputs.is_paused(),
            is_silent: inputs.is_silent(),
            holds: &self.holds,
            is_settled: inputs.is_settled(),
            move_deadline: inputs.context.options.move_deadline,
            is_previous_dead: self.is_previous_dead,
            bundle_owner: bundle_owner.map(|workspace| &*workspace.uid),
            bundle: self.bundle.as_ref(),
            bundle_deployment: inputs.bundle_deployment().as_deref(),
            pull_secrets: &inputs.pull_secrets,
            is_credential_revoked: self.is_credential_revoked,
            is_bootstrap_stale: self.is_bootstrap_stale,
            token,
            admitted: self.admitted.as_ref(),
        })
    }
}

/// The other Cluster whose agent this is, unless that Cluster is known to lead elsewhere by now.
fn rival(inputs: &Inputs, agent: LiveAgent, site: Option<Digest>) -> Option<Key> {
    let holder = other_holder(inputs.context, inputs.cluster, agent)?;
    inputs.context.agents.site_of(&holder).is_none_or(|theirs| Some(theirs) == site).then_some(holder)
}

/// The Cluster that the agent's credential or clientID names, if that is another one.
fn other_holder(context: &Context, cluster: &Cluster, agent: LiveAgent) -> Option<Key> {
    let by_client_id = || {
        let workspace = agent.bootstrap().map(|bootstrap| bootstrap.secret.secret_text("clusterNamespace"));
        let client =
            Key::new(workspace.as_deref().unwrap_or(cluster.key.namespace()), agent.config().text("/clientID"));
        context.caches.clusters_of_client(&client).into_iter().next()
    };
    let by_credential = agent.credential().and_then(|credential| context.caches.clusters.get(&credential.cluster?));
    by_credential.or_else(by_client_id).map(|holder| holder.key.clone()).filter(|holder| *holder != cluster.key)
}

/// Whether the account behind a credential is gone. The caches may lag, so that is confirmed first.
async fn is_revoked(context: &Context, credential: &Access<'_>) -> Result<bool, RequestError> {
    let Some(account) = credential.account() else { return Ok(false) };
    let id = Kind::ServiceAccount.id(&account.secret.sibling(account.secret.name().trim_end_matches("-token")));
    let is_known = || {
        let secret = context.caches.secrets.get(&account.secret);
        secret
            .is_some_and(|secret| secret.account_token.as_ref().is_some_and(|token| *token.account_uid == account.uid))
    };
    if is_known() && context.caches.member(&id).is_some_and(|member| member.uid.to_string() == account.uid) {
        return Ok(false);
    }
    let Some(secret) = context.read(&Kind::Secret.id(&account.secret)).await? else { return Ok(true) };
    let owner = account.secret.sibling(secret.annotation(crate::api::secret::ACCOUNT_ANNOTATION));
    Ok(context.read(&Kind::ServiceAccount.id(&owner)).await?.is_none_or(|live| live.uid() != account.uid))
}

/// Whether an old credential is sure not to work. Our network is not the agent's, so a server that we
/// merely cannot reach proves nothing, but one that refuses the CA or the token does.
async fn is_dead(inputs: &Inputs<'_>, previous: &Access<'_>) -> Result<bool, RequestError> {
    if is_revoked(inputs.context, previous).await? {
        return Ok(true);
    }
    // The URL comes from the downstream cluster, which must not choose whom we call.
    let url = public_url(&previous.endpoint.url);
    let is_known = url == public_url(&inputs.settings.url)
        || inputs.report.as_ref().is_some_and(|report| *report.endpoint[0] == url);
    let Some(kubeconfig) = is_known.then(|| Kubeconfig::for_token(&previous.endpoint, &previous.token)) else {
        return Ok(false);
    };
    let Ok(client) = kubeconfig.client().await else { return Ok(false) };
    let reply = client.get(&Kind::Cluster.id(&inputs.cluster.key)).await;
    Ok(reply.is_err_and(|error| error.is_untrusted_certificate() || error.code() == Some(401)))
}

fn holds_import_token(inputs: &Inputs, bootstrap: &Access) -> bool {
    let caches = &inputs.context.caches;
    let token = caches.tokens.get(&inputs.cluster.import_token()).filter(|token| token.is_live(Timestamp::now()));
    token.zip(bootstrap.account()).is_some_and(|(token, account)| {
        let current = caches.member(&Kind::ServiceAccount.id(&token.account()));
        account.secret == members::token_secret(&token.account())
            && current.is_some_and(|sa| sa.uid.to_string() == account.uid)
    })
}
