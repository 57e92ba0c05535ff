//! Looks at an agent and plans its change. Nothing here writes, so `--observe` and `plan` run it too.

use jiff::Timestamp;
use serde_json::Value;

use super::{
    import_token,
    inputs::Inputs,
    link::{FIRST_CONTACT, Link, PATIENCE},
    memory::Memory,
    owner,
};
use crate::{
    agent::{
        bundle::LiveBundle,
        endpoint::public_url,
        observed::{Access, Observed},
        ownership::{self, Ownership},
        plan::{Hold, Plan, Situation, may_roll_back, plan},
        render::TokenValues,
        settings::Source,
    },
    api::{Key, Kind, fleet_agent::TakenOver},
    controllers::{context::Failure, credentials},
    digest::Digest,
    downstream::kubeconfig::Kubeconfig,
    json::JsonExt,
    runtime::{error::RequestError, queue::Slot},
};

/// Everything that a plan is made from, besides the inputs.
#[derive(Default)]
pub struct Survey {
    live: Option<Observed>,
    bundle: Option<LiveBundle>,
    /// The URL of the management cluster whose agent we are to take.
    pub taken_from: Option<String>,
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
        survey.taken_from = check_owner(inputs, &live, memory).await?;
        if inputs.settings.url.is_empty() || inputs.settings.url.source == Source::Deployed {
            // Another management cluster's URL is not one to hold.
            memory.held_endpoint =
                live.deployed_endpoint(&namespace).filter(|_| survey.taken_from.is_none()).map(Box::new);
            inputs.hold_endpoint(memory.held_endpoint.as_deref())?;
            survey.holds = inputs.holds(memory);
        }
        if let Some(credential) = agent.credential() {
            survey.is_credential_revoked = credentials::is_revoked(context, &credential).await?;
        }
        if let Some(bootstrap) = agent.bootstrap() {
            survey.is_bootstrap_stale = !import_token::is_live(context, cluster, &bootstrap.token).await?;
        }
        link.explainer.hide([agent.credential(), agent.bootstrap()].into_iter().flatten().map(|access| access.token));
        survey.live = Some(live);

        let previous = survey.live.as_ref().and_then(|live| live.agent(&namespace).previous());
        if let Some(previous) =
            previous.filter(|_| survey.with_situation(inputs, None, |situation| may_roll_back(&situation)))
        {
            survey.is_previous_dead = slot.lend(FIRST_CONTACT, is_dead(inputs, &previous)).await?;
        }
        let mut plan = survey.plan(inputs, None);
        if let Some(write) = &plan.workload_dry_run {
            match slot.lend(PATIENCE, link.client.dry_run(write)).await {
                Ok(admitted) => survey.admitted = Some(admitted),
                Err(error) if error.is_conflict() => return Err(Failure::Transient(error)),
                Err(error) => return Err(link.explainer.explain(&error).into()),
            }
            plan = survey.plan(inputs, None);
        }
        inputs.evidence.note_admitted(plan.admitted);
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
            cluster_uid: &inputs.cluster.uid,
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
            taken_from: self.taken_from.as_deref(),
            is_bootstrap_stale: self.is_bootstrap_stale,
            token,
            admitted: self.admitted.as_ref(),
            admitted_before: &inputs.evidence.admitted,
        })
    }
}

/// Fails if the agent is not ours to touch. Returns the URL of the management cluster that we are to take it from.
async fn check_owner(inputs: &mut Inputs<'_>, live: &Observed, memory: &mut Memory) -> Result<Option<String>, Failure> {
    let (key, namespace) = (&inputs.cluster.key, inputs.settings.namespace.as_str());
    memory.rival = None;
    let taken_from = match owner::judge(inputs, live, namespace).await? {
        Ownership::Ours => {
            inputs.evidence.taken_over = None;
            None
        }
        Ownership::ToTake(url) => Some(url),
        Ownership::Lost(url) => {
            let (problem, generation) = (ownership::lost(key, &url), *inputs.settings.redeploy_generation);
            inputs.evidence.taken_over = Some(TakenOver { api_server_url: url, redeploy_agent_generation: generation });
            return Err(problem.into());
        }
    };
    memory.rival = owner::rival(inputs, live.agent(namespace), memory.site);
    memory.rival.as_ref().map_or(Ok(taken_from), |rival| Err(ownership::occupied(key, namespace, rival).into()))
}

/// Whether an old credential is sure not to work. Our network is not the agent's, so a server that we
/// merely cannot reach proves nothing, but one that refuses the CA or the token does.
async fn is_dead(inputs: &Inputs<'_>, previous: &Access<'_>) -> Result<bool, RequestError> {
    if credentials::is_revoked(inputs.context, previous).await? {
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
