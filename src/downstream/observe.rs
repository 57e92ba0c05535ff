//! Reads what a plan needs to know about a cluster: a fixed set of objects, one after another on
//! one connection.

use crate::{
    agent::{observed::Observed, plan::priority_class_is_contested, settings::Settings},
    api::{Kind, ObjectId},
    fleet::{keys, names, objectset, version::Feature},
    runtime::{
        client::{Client, Selector},
        error::RequestError,
    },
};

/// Bounds the search for an agent that has moved more than once.
const MAX_FORMER_CANDIDATES: usize = 12;

pub struct Observer<'a> {
    client: &'a Client,
    pub live: Observed,
}

impl<'a> Observer<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, live: Observed::default() }
    }

    /// Returns whether the object exists.
    pub async fn read(&mut self, id: ObjectId) -> Result<bool, RequestError> {
        if self.live.get(&id).is_none()
            && let Some(object) = self.client.get(&id).await?
        {
            self.live.insert(object);
        }
        Ok(self.live.get(&id).is_some())
    }

    async fn list(&mut self, kind: Kind, selector: Selector<'_>) -> Result<(), RequestError> {
        self.client.list(kind, selector).await?.into_iter().for_each(|object| self.live.insert(object));
        Ok(())
    }

    /// Reads the agent, given whether its namespace exists and where else it may have lived.
    pub async fn read_all(
        &mut self,
        settings: &Settings,
        has_namespace: bool,
        hints: Vec<String>,
    ) -> Result<(), RequestError> {
        let namespace = settings.namespace.as_str();
        if has_namespace {
            self.read_agent(namespace, settings.version.has(Feature::SplitContainers)).await?;
            for name in settings.copied_pull_secrets() {
                self.read(Kind::Secret.named(namespace, name)).await?;
            }
            self.read(Kind::ServiceAccount.named(namespace, "default")).await?;
        } else {
            self.read_rbac(namespace).await?;
        }
        self.read_formers(settings, hints).await?;
        if has_namespace || !settings.priority_class.is_null() || !self.live.former_namespaces.is_empty() {
            self.read(Kind::PriorityClass.named("", names::PRIORITY_CLASS)).await?;
        }
        if priority_class_is_contested(settings, &self.live) {
            let fields = format!("metadata.name={}", names::AGENT);
            for kind in [Kind::Deployment, Kind::StatefulSet] {
                self.list(kind, Selector { fields: &fields, ..Selector::default() }).await?;
            }
        }
        Ok(())
    }

    pub async fn read_agent(&mut self, namespace: &str, may_have_service: bool) -> Result<(), RequestError> {
        // The agent stores its credential and then deletes the bootstrap Secret. Read in the other
        // order, both could seem to be missing.
        self.read(Kind::Secret.named(namespace, names::BOOTSTRAP_SECRET)).await?;
        self.read(Kind::Secret.named(namespace, names::AGENT)).await?;
        let [unscoped, scoped] = ["", namespace].map(|scope| objectset::hash(&names::agent_set(scope), "", "", ""));
        let ours = format!("{} in ({unscoped},{scoped})", keys::SET_HASH);
        self.list(Kind::Secret, Selector { namespace, labels: &ours, fields: "" }).await?;
        for kind in [Kind::ConfigMap, Kind::ServiceAccount, Kind::Deployment] {
            self.read(kind.named(namespace, names::AGENT)).await?;
        }
        if self.read(Kind::StatefulSet.named(namespace, names::AGENT)).await? || may_have_service {
            self.read(Kind::Service.named(namespace, names::AGENT)).await?;
        }
        self.read(Kind::NetworkPolicy.named(namespace, names::NETWORK_POLICY)).await?;
        self.read(Kind::PodDisruptionBudget.named(namespace, names::DISRUPTION_BUDGET)).await?;
        self.read_rbac(namespace).await?;
        // Last, so that a restart finds the newest pods.
        self.list(Kind::Pod, Selector { namespace, labels: &format!("app={}", names::AGENT), fields: "" }).await
    }

    async fn read_rbac(&mut self, namespace: &str) -> Result<(), RequestError> {
        self.read(Kind::ClusterRole.named("", &names::agent_role(namespace))).await?;
        self.read(Kind::ClusterRoleBinding.named("", &names::agent_role_binding(namespace))).await?;
        Ok(())
    }

    async fn has_workload(&mut self, namespace: &str) -> Result<bool, RequestError> {
        Ok(self.read(Kind::Deployment.named(namespace, names::AGENT)).await?
            || self.read(Kind::StatefulSet.named(namespace, names::AGENT)).await?)
    }

    /// A hint only says where to look. What is found there must prove to be this Cluster's, or nobody's.
    async fn read_formers(&mut self, settings: &Settings, mut hints: Vec<String>) -> Result<(), RequestError> {
        hints.extend(self.live.agent(&settings.namespace).state().namespaces);
        let mut tried = vec![settings.namespace.value.clone()];
        while let Some(namespace) = hints.pop().filter(|_| tried.len() <= MAX_FORMER_CANDIDATES) {
            if tried.contains(&namespace) || !names::is_dns_label(&namespace) {
                continue;
            }
            tried.push(namespace.clone());
            self.read(Kind::ConfigMap.named(&namespace, names::AGENT)).await?;
            let mut owner = Observed::default();
            let credential = self.client.get(&Kind::Secret.named(&namespace, names::AGENT)).await?;
            credential
                .into_iter()
                .chain(self.live.agent(&namespace).config_map().cloned())
                .for_each(|proof| owner.insert(proof));
            let former = owner.agent(&namespace);
            let has_lost_its_proofs = former.config_map().is_none() && former.credential().is_none();
            if former.belongs_to(&settings.cluster, &settings.client_id)
                || (has_lost_its_proofs && self.has_workload(&namespace).await?)
            {
                self.read_agent(&namespace, false).await?;
                hints.extend(self.live.agent(&namespace).state().namespaces);
                self.live.former_namespaces.push(namespace);
            }
        }
        Ok(())
    }
}
