//! A connection to a downstream cluster that its Cluster is allowed to reach.

use std::time::Duration;

use serde_json::Value;

use super::{inputs::Inputs, owner, secret};
use crate::{
    agent::{
        endpoint::TlsMode,
        kubeconfig_rules::check_target,
        observed::Observed,
        ownership::{self, Ownership},
        plan::removal,
    },
    api::{Kind, Write},
    controllers::context::Failure,
    downstream::{observe::Observer, trouble::Explainer},
    json::JsonExt,
    runtime::{client::Client, error::RequestError, queue::Slot},
};

/// A cluster that takes longer to answer at all may be dead, and must not keep a healthy one waiting.
pub const FIRST_CONTACT: Duration = Duration::from_millis(250);
pub const PATIENCE: Duration = Duration::from_secs(2);

pub struct Link {
    pub client: Client,
    pub explainer: Explainer,
    /// It leads to the cluster that we run in.
    pub is_management: bool,
}

impl Link {
    /// `None` for a cluster that registered itself.
    pub async fn open(inputs: &mut Inputs<'_>, slot: &mut Slot) -> Result<Option<Self>, Failure> {
        let Some((secret, kubeconfig)) = inputs.kubeconfig().await? else { return Ok(None) };
        let (context, settings) = (inputs.context, &inputs.settings);
        let mut explainer = Explainer::new(&kubeconfig, &secret);
        explainer.hide(settings.env.items("").iter().map(|variable| variable.text("/value")));
        // Its UID identifies a cluster.
        let marker = Kind::Namespace.named("", "kube-system");
        let contact = async {
            let mut client = context.downstream(kubeconfig.client().await.map_err(|e| secret::refused(&secret, e))?);
            let mut reply = client.get(&marker).await;
            // Rancher puts its private CA in kubeconfigs even when a public one has signed its certificate.
            if reply.as_ref().is_err_and(RequestError::is_untrusted_certificate)
                && *settings.tls_mode == TlsMode::SystemStore
                && let Some(kubeconfig) = kubeconfig.without_ca()
                && let Ok(trusting_the_system) = kubeconfig.client().await
                && let Ok(found) = trusting_the_system.get(&marker).await
            {
                (client, reply) = (context.downstream(trusting_the_system), Ok(found));
            }
            reply.map(|found| (client, found)).map_err(|error| explainer.explain(&error))
        };
        let (client, theirs) = slot.lend(FIRST_CONTACT, contact).await?;
        let theirs = theirs.as_ref().map(Value::uid).filter(|uid| !uid.is_empty());
        let is_management = theirs.zip(context.caches.namespaces.get(&marker.key)).map(|(uid, ours)| *uid == *ours.uid);
        check_target(&inputs.cluster.key, is_management, &inputs.fleet.installation())?;
        Ok(Some(Self { client, explainer, is_management: is_management == Some(true) }))
    }

    /// What the failure of a write means.
    pub fn failure(&self, mut error: RequestError) -> Failure {
        if error.is_stale_view() || error.is_not_leading() {
            // Someone else wrote first. The next plan starts from what they left.
            error.redact(|text| self.explainer.redact(text));
            return Failure::Transient(error);
        }
        self.explainer.explain(&error).into()
    }

    /// The writes that remove the Cluster's agent from a namespace. Another Cluster's stays, and
    /// another management cluster's is a problem.
    pub async fn removal(&self, inputs: &Inputs<'_>, namespace: &str, slot: &mut Slot) -> Result<Vec<Write>, Failure> {
        let Inputs { context, cluster, .. } = *inputs;
        let mut observer = Observer::new(&self.client);
        let read = slot.lend(PATIENCE, observer.read_agent(namespace, true)).await;
        read.map_err(|error| self.explainer.explain(&error))?;
        let agent = observer.live.agent(namespace);
        if let Ownership::ToTake(url) | Ownership::Lost(url) = owner::judge(inputs, &observer.live, namespace).await? {
            return Err(ownership::not_ours(&cluster.key, &url).into());
        }
        let is_its_own = agent.belongs_to(&cluster.key, &cluster.client_id)
            && owner::other_holder(context, cluster, agent).is_none();
        Ok(if is_its_own { removal(&observer.live, namespace) } else { Vec::new() })
    }

    pub async fn observe(&self, inputs: &Inputs<'_>) -> Result<Observed, RequestError> {
        let Inputs { context, cluster, settings, .. } = inputs;
        let mut observer = Observer::new(&self.client);
        let has_namespace = observer.read(Kind::Namespace.named("", &settings.namespace)).await?;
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
