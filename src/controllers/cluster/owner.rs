//! Whose agent a live one is: another management cluster's, another Cluster's, or this Cluster's.

use super::reconciler::Reconciler;
use crate::{
    agent::{
        inputs::{Inputs, Record},
        ownership::{self, Claim, Ownership},
        settings::Source,
        snapshot::{Account, LiveAgent, Snapshot},
    },
    api::{Key, ObjectExt, SecretExt, fleet_agent::TakenOver},
    controllers::{credentials, error::Failure},
    digest::Digest,
    kubernetes::RequestError,
};

impl Reconciler<'_> {
    /// Fails if the agent is not ours to touch. Returns the URL of the management cluster that we are to take it from.
    pub async fn check_owner(&mut self, inputs: &mut Inputs, snapshot: &Snapshot) -> Result<Option<String>, Failure> {
        let (key, settings) = (&self.cluster.key, &inputs.desired.settings);
        let ownership = self.judge(inputs, snapshot, &settings.namespace).await?;
        // The other Cluster may be known to lead elsewhere by now.
        let leads_here = |holder: &Key| self.site_of(holder).is_none_or(|theirs| Some(theirs) == self.memory.site);
        let holder = self.other_holder(snapshot.agent(&settings.namespace)).filter(leads_here);
        self.memory.rival = holder.filter(|_| !matches!(ownership, Ownership::Lost(_)));
        inputs.sources.rival = self.rival_state();
        let taken_from = match ownership {
            Ownership::Ours => inputs.record.evidence.taken_over.take().and(None),
            Ownership::ToTake(url) => Some(url),
            Ownership::Lost(url) => {
                let (problem, redeploy_agent_generation) = (ownership::lost(key, &url), *settings.redeploy_generation);
                inputs.record.evidence.taken_over = Some(TakenOver { api_server_url: url, redeploy_agent_generation });
                return Err(problem.into());
            }
        };
        self.memory
            .rival
            .as_ref()
            .map_or(Ok(taken_from), |rival| Err(ownership::occupied(key, &settings.namespace, rival).into()))
    }

    pub async fn judge(
        &self,
        inputs: &Inputs,
        snapshot: &Snapshot,
        namespace: &str,
    ) -> Result<Ownership, RequestError> {
        let (Self { context, cluster, .. }, settings) = (self, inputs.settings());
        let (Record { status, report, evidence, .. }, caches) = (&inputs.record, &context.caches);
        let cluster_namespace = caches.namespace_of(cluster);
        let has_granted_credential = caches.requests_of_client(&cluster.client()).iter().any(|it| {
            it.is_granted
                && it.owner_uid.as_deref() == Some(cluster.uid())
                && caches.has_account(it, &cluster_namespace)
        });
        let claim = Claim {
            cluster: &cluster.key,
            cluster_uid: cluster.uid(),
            client_id: &cluster.client_id,
            // A held URL is the agent's own, whoever gave it that.
            wanted_url: if settings.url.source == Source::Deployed { "" } else { &settings.url },
            recorded_urls: [&status.api_server_url, &report.applied_url],
            generation: *settings.redeploy_generation,
            deployed_generation: status.agent_deployed_generation,
            has_granted_credential,
            is_settled: inputs.is_settled(),
            is_changing: !report.uid.is_empty() && report.applied_digest.is_none(),
            last_seen: (cluster.check_in.filter(|it| it.is_exact))
                .and_then(|it| it.heard_at.checked_add(snapshot.clock_offset).ok()),
            taken_over: evidence.taken_over.as_ref(),
        };
        for agent in ownership::agents_to_judge(snapshot, namespace) {
            let is_access_ours = match agent.access().and_then(|access| Account::of(&access.token)) {
                Some(account) => credentials::account_exists(context, &account).await?,
                None => false,
            };
            match ownership::judge(agent, is_access_ours, &claim) {
                Ownership::Ours => {}
                other => return Ok(other),
            }
        }
        Ok(Ownership::Ours)
    }

    /// The Cluster that the agent's credential or clientID names, if that is another one.
    pub fn other_holder(&self, agent: LiveAgent) -> Option<Key> {
        let (caches, own) = (&self.context.caches, &self.cluster.key);
        let by_client_id = || {
            let workspace = agent.bootstrap().map(|bootstrap| bootstrap.secret.entry("clusterNamespace"));
            caches.cluster_of_client(&Key::new(
                workspace.as_deref().unwrap_or(own.namespace()),
                &agent.config().client_id,
            ))
        };
        let by_credential = agent.credential().and_then(|credential| caches.clusters.get(&credential.cluster?));
        by_credential.or_else(by_client_id).map(|holder| holder.key.clone()).filter(|holder| holder != own)
    }

    fn site_of(&self, cluster: &Key) -> Option<Digest> {
        self.context.memories.peek(cluster, |memory| memory.site)
    }

    /// The generation of the Cluster that is in the way, and where it leads.
    pub fn rival_state(&self) -> Option<(i64, Option<Digest>)> {
        let rival = self.context.caches.clusters.get(self.memory.rival.as_ref()?)?;
        Some((rival.generation(), self.site_of(&rival.key)))
    }
}
