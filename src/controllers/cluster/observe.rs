//! Step 3: takes a snapshot of the agent. Nothing here writes, so `--observe` and `plan` run it too.

use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::{
    clocks,
    downstream::{self, Downstream},
    reader::Reader,
    reconciler::Reconciler,
};
use crate::{
    agent::{
        bundle::LiveBundle,
        diff,
        endpoint::public_url,
        gate::gate,
        inputs::{Desired, Inputs},
        interim,
        kubeconfig_rules::check_target,
        render::{Manifests, render},
        settings::Source,
        snapshot::{Access, Snapshot},
    },
    api::{Cluster, Kind, ObjectExt, ObjectId, fleet_agent::READY},
    controllers::{credentials, error::Failure},
    digest::Digest,
    fleet::names,
    kubernetes::{RequestError, Transport, kubeconfig::Kubeconfig},
    problem::{Cause, Problem},
};

fn choose_interim(inputs: &mut Inputs, manifests: &mut Manifests, snapshot: &Snapshot) {
    if let Some(interim) = interim::choose(inputs, manifests, snapshot, Timestamp::now()) {
        *manifests = render(&interim.settings);
        inputs.interim = Some(Box::new(interim));
    }
}

impl Reconciler<'_> {
    /// If the snapshot calls for [interim] settings, their manifests replace the wanted ones.
    pub async fn observe(&mut self, inputs: &mut Inputs, manifests: &mut Manifests) -> Result<Snapshot, Failure> {
        let (context, downstream) = (self.context, self.connect(inputs).await?);
        let bundle = match inputs.sources.bundle {
            Some(_) => context.get_json(&Kind::Bundle.id(&self.cluster.bundle())).await?.map(LiveBundle::new),
            None => None,
        };
        let Some(mut downstream) = downstream else {
            let snapshot = Snapshot::of_bundle(bundle);
            choose_interim(inputs, manifests, &snapshot);
            return Ok(snapshot);
        };
        let mut reader = Reader::new(&downstream.client);
        let is_at_rest = inputs.is_settled() && inputs.record.report.ready_reason == READY && inputs.turn().is_none();
        let read = reader.read_all(inputs.settings(), self.possible_namespaces(inputs), is_at_rest).await;
        read.map_err(|error| downstream.explain(&error))?;
        let (mut snapshot, namespace) = (reader.snapshot, inputs.settings().namespace.value.clone());
        snapshot.bundle = bundle;
        snapshot.clock_offset = self.clock_offset(inputs, &downstream.client).await;
        if snapshot.agent(&namespace).state().r#move.is_some_and(|record| !record.is_rolled_back) {
            let wait = clocks::lease_wait(&downstream.client, inputs.settings()).await;
            snapshot.lease_wait = wait.map_err(|error| downstream.explain(&error))?;
        }

        self.memory.site = snapshot.object(&Kind::Namespace.named("", &namespace)).map(|found| Digest::of(found.uid()));
        snapshot.taken_from = self.check_owner(inputs, &snapshot).await?;
        self.check_same_site(inputs, &snapshot)?;
        if inputs.settings().url.is_empty() || inputs.settings().url.source == Source::Deployed {
            self.hold_endpoint(inputs, &snapshot)?;
        }
        let agent = snapshot.agent(&namespace);
        let [credential, bootstrap] = [agent.credential(), agent.bootstrap()].map(|access| Some(access?.token));
        if let Some(token) = &credential {
            snapshot.is_credential_revoked = credentials::is_revoked(context, token).await?;
        }
        if let Some(token) = &bootstrap {
            snapshot.is_bootstrap_stale = !self.is_import_token(token).await?;
        }
        downstream.hide(credential.into_iter().chain(bootstrap));
        let previous = snapshot.agent(&namespace).previous();
        if let Some(previous) = previous.filter(|_| diff::may_roll_back(inputs, &snapshot, Timestamp::now())) {
            snapshot.is_previous_dead = self.is_dead(inputs, &previous).await?;
        }
        self.check_releases(inputs, &snapshot, &downstream).await?;
        choose_interim(inputs, manifests, &snapshot);
        if let Some(write) = diff::admission_dry_run(inputs, manifests, &snapshot, Timestamp::now()) {
            let admitted = downstream.client.dry_run(&write).await;
            let failure = |error: RequestError| {
                if error.is_conflict() { downstream.failure(error) } else { downstream.explain(&error).into() }
            };
            match admitted.map_err(failure) {
                Ok(admitted) => snapshot.admitted = serde_json::from_value(admitted).ok(),
                Err(Failure::Problem(problem))
                    if self.can_keep_for_its_turn(&problem, inputs, manifests, &snapshot) => {}
                Err(failure) => {
                    self.downstream = Some(downstream);
                    return Err(failure);
                }
            }
        }
        self.downstream = Some(downstream);
        Ok(snapshot)
    }

    /// A paced change that is refused must fail in its turn. Reported earlier, it would only set its Cluster aside,
    /// and the rollout would go on. `plan` shows it at once.
    fn can_keep_for_its_turn(
        &self,
        problem: &Problem,
        inputs: &Inputs,
        manifests: &Manifests,
        snapshot: &Snapshot,
    ) -> bool {
        let now = Timestamp::now();
        problem.cause == Cause::Rejected
            && !self.context.options.is_observing
            && inputs.awaits_turn()
            && !inputs.sources.is_silent
            && gate(inputs, &diff::diff(inputs, manifests, snapshot, now), None, now).is_some()
    }

    /// `None` for a cluster that registered itself.
    pub async fn connect(&mut self, inputs: &Inputs) -> Result<Option<Downstream>, Failure> {
        let Some((downstream, marker)) = self.open(inputs, &downstream::marker()).await? else { return Ok(None) };
        let downstream = downstream.identified(self.context, marker);
        check_target(&self.cluster.key, downstream.is_management, &self.context.fleet()?.installation())?;
        Ok(Some(downstream))
    }

    /// Like [`Self::connect`], without asking where the kubeconfig leads. It reads this object first.
    pub async fn open<T: DeserializeOwned>(
        &mut self,
        inputs: &Inputs,
        first: &ObjectId,
    ) -> Result<Option<(Downstream, Option<T>)>, Failure> {
        let (Some(secret), fleet) = (self.cluster.kubeconfig_secret.clone(), self.context.fleet()?) else {
            return Ok(None);
        };
        let kubeconfig = self.kubeconfig(&secret, &fleet.installation()).await?;
        let (source, settings) = (Kind::Secret.id(&secret).to_string(), inputs.settings());
        let secrets = settings.variables().map(|(_, value)| value.into()).collect();
        Ok(Some(Downstream::open(self.context, source, kubeconfig, *settings.tls_mode, secrets, first).await?))
    }

    /// Where the agent may have lived before.
    fn possible_namespaces(&self, inputs: &Inputs) -> Vec<String> {
        let (status, bundle) = (&inputs.record.status, self.context.caches.bundles.get(&self.cluster.bundle()));
        // Fleet records an empty namespace for the default one.
        let is_default = status.agent_deployed_generation.is_some() && status.agent.namespace.is_empty();
        let recorded = if is_default { &self.context.options.system_namespace } else { &status.agent.namespace };
        let bundled = bundle.map(|bundle| bundle.agent_namespace.to_string()).unwrap_or_default();
        vec![recorded.clone(), inputs.record.report.applied_namespace.to_string(), bundled]
    }

    /// While nothing names a management URL, the agent keeps the URL and CA that it has.
    fn hold_endpoint(&mut self, inputs: &mut Inputs, snapshot: &Snapshot) -> Result<(), Problem> {
        let Desired { settings, pull_secrets, server, .. } = &mut inputs.desired;
        // Another management cluster's URL is not one to hold.
        let deployed = snapshot.deployed_endpoint(&settings.namespace).filter(|_| snapshot.taken_from.is_none());
        if deployed.is_some() || settings.url.source == Source::Deployed {
            settings.hold_endpoint(deployed.as_ref());
            inputs.desired = Desired::new(settings.clone(), std::mem::take(pull_secrets), *server);
        }
        self.memory.held_endpoint = deployed.map(Box::new);
        let (id, fault, remedy) = match self.cluster.kubeconfig_secret.as_ref().filter(|_| self.secret_due.is_some()) {
            _ if self.memory.held_endpoint.is_some() => return Ok(()),
            Some(secret) => (
                Kind::Secret.id(secret),
                "it is new, and has no apiServerURL yet",
                "If none comes, the ConfigMap's is used.",
            ),
            None => {
                let config_map = Kind::ConfigMap.named(&self.context.options.system_namespace, names::CONTROLLER);
                (config_map, "apiServerURL is not set", "Set it there, or in the kubeconfig Secret.")
            }
        };
        Err(Problem::new(Cause::WaitingForURL, id, fault, remedy))
    }

    /// Whether an old credential is sure not to work. Our network is not the agent's, so a server that we
    /// merely cannot reach proves nothing, but one that refuses the CA or the token does.
    async fn is_dead(
        &self,
        inputs: &Inputs,
        Access { endpoint, token, .. }: &Access<'_>,
    ) -> Result<bool, RequestError> {
        if credentials::is_revoked(self.context, token).await? {
            return Ok(true);
        }
        // The URL comes from the downstream cluster, which must not choose whom we call.
        let url = public_url(&endpoint.url);
        if url != public_url(&inputs.settings().url) && url != *inputs.record.report.applied_url {
            return Ok(false);
        }
        // Without TLS the token is not sent, so a 401 would prove nothing.
        let kubeconfig = Kubeconfig::for_token(&endpoint.url, &endpoint.ca, token).ok().filter(Kubeconfig::has_tls);
        let Some(Ok(transport)) = kubeconfig.map(Transport::new) else {
            return Ok(false);
        };
        let reply = self.context.downstream(transport).get::<Cluster>(&self.cluster.key).await;
        Ok(reply.is_err_and(|error| error.is_untrusted_certificate() || error.code() == Some(401)))
    }
}
