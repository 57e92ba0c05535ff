//! Whose agent a live one is: another management cluster's, another Cluster's, or this Cluster's.

use super::inputs::Inputs;
use crate::{
    agent::{
        observed::{LiveAgent, Observed},
        ownership::{self, Claim, Ownership},
        settings::Source,
    },
    api::{Key, cluster::Cluster},
    controllers::{Context, credentials},
    digest::Digest,
    json::JsonExt,
    runtime::error::RequestError,
};

pub async fn judge(inputs: &Inputs<'_>, live: &Observed, namespace: &str) -> Result<Ownership, RequestError> {
    let Inputs { context, cluster, settings, report, .. } = inputs;
    let (caches, status) = (&context.caches, cluster.status());
    let cluster_namespace = caches.namespace_of(cluster);
    let has_granted_credential = caches.requests_of_client(&cluster.key.sibling(&cluster.client_id)).iter().any(|it| {
        it.is_granted && it.owner_uid.as_ref() == Some(&cluster.uid) && caches.has_account(it, &cluster_namespace)
    });
    let claim = Claim {
        cluster: &cluster.key,
        cluster_uid: &cluster.uid,
        client_id: &cluster.client_id,
        // A held URL is the agent's own, whoever gave it that.
        wanted_url: if settings.url.source == Source::Deployed { "" } else { &settings.url },
        recorded_urls: [status.text("/apiServerURL"), report.as_ref().map_or("", |report| &report.endpoint[0])],
        generation: *settings.redeploy_generation,
        deployed_generation: status["agentDeployedGeneration"].as_i64(),
        has_granted_credential,
        is_settled: inputs.is_settled(),
        is_changing: report.as_ref().is_some_and(|report| report.applied_digest.is_none()),
        last_seen: cluster.check_in.map(|check_in| check_in.last_seen),
        taken_over: inputs.evidence.taken_over.as_ref(),
    };
    for agent in ownership::agents_to_judge(live, namespace) {
        let is_access_ours = match agent.access().and_then(|access| access.account()) {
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

/// The other Cluster whose agent this is, unless that Cluster is known to lead elsewhere by now.
pub fn rival(inputs: &Inputs, agent: LiveAgent, site: Option<Digest>) -> Option<Key> {
    let holder = other_holder(inputs.context, inputs.cluster, agent)?;
    inputs.context.agents.site_of(&holder).is_none_or(|theirs| Some(theirs) == site).then_some(holder)
}

/// The Cluster that the agent's credential or clientID names, if that is another one.
pub fn other_holder(context: &Context, cluster: &Cluster, agent: LiveAgent) -> Option<Key> {
    let by_client_id = || {
        let workspace = agent.bootstrap().map(|bootstrap| bootstrap.secret.secret_text("clusterNamespace"));
        let client =
            Key::new(workspace.as_deref().unwrap_or(cluster.key.namespace()), agent.config().text("/clientID"));
        context.caches.clusters_of_client(&client).into_iter().next()
    };
    let by_credential = agent.credential().and_then(|credential| context.caches.clusters.get(&credential.cluster?));
    by_credential.or_else(by_client_id).map(|holder| holder.key.clone()).filter(|holder| *holder != cluster.key)
}
