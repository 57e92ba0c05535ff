//! What must hold before a Cluster first gives an imported cluster's agent a credential.

use k8s_openapi::api::core::v1::Secret;
use kube::core::PartialObjectMeta;

use super::{downstream::Downstream, reconciler::Reconciler};
use crate::{
    agent::{inputs::Inputs, snapshot::Snapshot},
    api::{Kind, ObjectExt, cluster::ALLOW_UNINSTALL_ANNOTATION},
    controllers::error::Failure,
    kubernetes::Selector,
    limits,
    problem::{Cause, Problem},
    swap::releases::{self, Release},
};

impl Reconciler<'_> {
    /// A Cluster that registered itself and has gained a kubeconfig must find its agent there. A second agent would
    /// take the Cluster's identity and workloads, and the first would be revoked.
    pub fn check_same_site(&self, inputs: &Inputs, snapshot: &Snapshot) -> Result<(), Problem> {
        let is_alive =
            inputs.sources.credential.record.is_some() && inputs.heard_at.is_some() && !inputs.sources.is_silent;
        let is_found = snapshot.agents(&inputs.settings().namespace).any(|agent| agent.access().is_some());
        let Some(secret) = self.cluster.kubeconfig_secret.as_ref().filter(|_| is_alive && !is_found) else {
            return Ok(());
        };
        let fault = format!("its agent checks in, but is not in the cluster that Secret {secret} leads to");
        let remedy = "Correct the kubeconfig. If the cluster was rebuilt, it is imported once the old agent is silent.";
        Err(Problem::new(Cause::Conflict, self.cluster.id(), fault, remedy))
    }

    /// Fails while the agent, once it is ours, would uninstall a workload that it has from elsewhere.
    pub async fn check_releases(
        &self,
        inputs: &Inputs,
        snapshot: &Snapshot,
        downstream: &Downstream,
    ) -> Result<(), Failure> {
        let (namespace, record) = (inputs.settings().namespace.as_str(), &inputs.record);
        // Its workloads may also have outlasted an agent that was removed, or the last management cluster.
        let is_first = record.status.agent_deployed_generation.is_none()
            && !record.has_credential_in_use
            && snapshot.object(&Kind::Namespace.named("", namespace)).is_some()
            && (snapshot.agent(namespace).access().is_none() || snapshot.is_credential_revoked);
        if inputs.sources.may_uninstall || !(is_first || snapshot.taken_from.is_some()) {
            return Ok(());
        }
        let installed = self.installed_releases(downstream, namespace).await?;
        if releases::lost(&installed, &[]).is_empty() {
            return Ok(());
        }
        let own = Selector { namespace: &self.cluster_namespace(), ..Selector::default() };
        let offered = self.context.client.list_json(Kind::BundleDeployment, own).await?;
        match releases::lost(&installed, &Release::of_deployments(&offered))[..] {
            [] => Ok(()),
            ref lost => {
                Err(self.would_uninstall(&format!("its agent would uninstall {}", releases::listed(lost))).into())
            }
        }
    }

    async fn installed_releases(&self, downstream: &Downstream, namespace: &str) -> Result<Vec<Release>, Problem> {
        let selector = Selector { labels: releases::SELECTOR, ..Selector::default() };
        let listed = downstream.client.list::<PartialObjectMeta<Secret>>(selector).await;
        let keys = releases::newest(&listed.map_err(|error| downstream.explain(&error))?);
        if keys.len() > limits::HELM_RELEASES {
            let fault =
                format!("its cluster has more than {} Helm releases, which are not checked", limits::HELM_RELEASES);
            return Err(self.would_uninstall(&fault));
        }
        let mut installed = Vec::new();
        for key in keys {
            // One at a time, because together they can be far past the limit on a check's replies.
            let secret = self.context.downstream(downstream.client.transport()).get::<Secret>(&key).await;
            let Some(secret) = secret.map_err(|error| downstream.explain(&error))? else { continue };
            let too_large =
                |excess| self.would_uninstall(&format!("the release in Secret {key} {excess}, and is not checked"));
            installed.extend(Release::of_secret(&secret, namespace).map_err(too_large)?);
        }
        Ok(installed)
    }

    fn would_uninstall(&self, fault: &str) -> Problem {
        let remedy = format!(
            "Deploy the same Bundles to this Cluster from here. To go ahead all the same, annotate the Cluster with \
            {ALLOW_UNINSTALL_ANNOTATION}=true."
        );
        Problem::new(Cause::WouldUninstall, self.cluster.id(), fault, &remedy)
    }
}
