//! Reads what a diff needs to know about a cluster: a fixed set of objects, one after another on
//! one connection.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Namespace, Pod, Secret, Service, ServiceAccount},
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
    rbac::v1::{ClusterRole, ClusterRoleBinding},
    scheduling::v1::PriorityClass,
};

use crate::{
    agent::{
        diff::priority_class_is_contested,
        settings::Settings,
        snapshot::Snapshot,
        workload::{KINDS, Workload},
    },
    api::{Key, Kind, Object},
    fleet::{keys, names, objectset, version::Feature},
    kubernetes::{Client, Readable, RequestError, Selector},
};

/// Bounds the search for an agent that has moved more than once.
const MAX_FORMER_CANDIDATES: usize = 12;

/// Evicted pods pile up by the hundred, and say nothing about the agent.
const UNFINISHED: &str = "status.phase!=Failed,status.phase!=Succeeded";

pub struct Reader<'a> {
    client: &'a Client,
    pub snapshot: Snapshot,
}

impl<'a> Reader<'a> {
    pub fn new(client: &'a Client) -> Self {
        let mut snapshot = Snapshot::default();
        snapshot.is_downstream = true;
        Self { client, snapshot }
    }

    /// Returns whether the object exists.
    async fn read<K: Readable + Into<Object>>(&mut self, namespace: &str, name: &str) -> Result<bool, RequestError> {
        let id = Kind::of::<K>().named(namespace, name);
        if self.snapshot.object(&id).is_none() {
            self.client.get::<K>(&id.key).await?.into_iter().for_each(|object| self.snapshot.insert(object));
        }
        Ok(self.snapshot.object(&id).is_some())
    }

    async fn read_workload(&mut self, kind: Kind, namespace: &str) -> Result<bool, RequestError> {
        let id = kind.named(namespace, names::AGENT);
        if self.snapshot.object(&id).is_none() {
            self.client.get_json::<Workload>(&id).await?.into_iter().for_each(|object| self.snapshot.insert(object));
        }
        Ok(self.snapshot.object(&id).is_some())
    }

    async fn list<K: Readable + Into<Object>>(&mut self, selector: Selector<'_>) -> Result<(), RequestError> {
        let found = self.client.list::<K>(selector).await?;
        found.into_iter().for_each(|object| self.snapshot.insert(object));
        Ok(())
    }

    /// `hints` are the namespaces where the agent may have lived before.
    pub async fn read_all(&mut self, settings: &Settings, hints: Vec<String>) -> Result<(), RequestError> {
        let namespace = settings.namespace.as_str();
        let has_namespace = self.read::<Namespace>("", namespace).await?;
        if has_namespace {
            self.read_agent(namespace, settings.version.has(Feature::SplitContainers)).await?;
            for name in settings.copied_pull_secrets() {
                self.read::<Secret>(namespace, name).await?;
            }
            self.read::<ServiceAccount>(namespace, "default").await?;
        } else {
            self.read_rbac(namespace).await?;
        }
        self.read_formers(settings, hints).await?;
        if has_namespace || settings.priority_class.is_some() || !self.snapshot.former_namespaces.is_empty() {
            self.read::<PriorityClass>("", names::PRIORITY_CLASS).await?;
        }
        if priority_class_is_contested(settings, &self.snapshot) {
            let fields = format!("metadata.name={}", names::AGENT);
            for kind in KINDS {
                let found = self.client.list_json(kind, Selector { fields: &fields, ..Selector::default() }).await?;
                found.iter().filter_map(Object::from_json).for_each(|workload| self.snapshot.insert(workload));
            }
        }
        Ok(())
    }

    pub async fn read_agent(&mut self, namespace: &str, may_have_service: bool) -> Result<(), RequestError> {
        // The agent stores its credential and then deletes the bootstrap Secret. Read in the other
        // order, both could seem to be missing.
        self.read::<Secret>(namespace, names::BOOTSTRAP_SECRET).await?;
        self.read::<Secret>(namespace, names::AGENT).await?;
        let [unscoped, scoped] = ["", namespace].map(|scope| objectset::hash(&names::agent_set(scope), "", "", ""));
        let ours = format!("{} in ({unscoped},{scoped})", keys::SET_HASH);
        self.list::<Secret>(Selector { namespace, labels: &ours, fields: "" }).await?;
        self.read::<ConfigMap>(namespace, names::AGENT).await?;
        self.read::<ServiceAccount>(namespace, names::AGENT).await?;
        self.read_workload(Kind::Deployment, namespace).await?;
        if self.read_workload(Kind::StatefulSet, namespace).await? || may_have_service {
            self.read::<Service>(namespace, names::AGENT).await?;
        }
        self.read::<NetworkPolicy>(namespace, names::NETWORK_POLICY).await?;
        self.read::<PodDisruptionBudget>(namespace, names::DISRUPTION_BUDGET).await?;
        self.read_rbac(namespace).await?;
        // Last, so that a restart finds the newest pods.
        self.list::<Pod>(Selector { namespace, labels: &format!("app={}", names::AGENT), fields: UNFINISHED }).await
    }

    async fn read_rbac(&mut self, namespace: &str) -> Result<(), RequestError> {
        self.read::<ClusterRole>("", &names::agent_role(namespace)).await?;
        self.read::<ClusterRoleBinding>("", &names::agent_role_binding(namespace)).await?;
        Ok(())
    }

    async fn has_workload(&mut self, namespace: &str) -> Result<bool, RequestError> {
        Ok(self.read_workload(Kind::Deployment, namespace).await?
            || self.read_workload(Kind::StatefulSet, namespace).await?)
    }

    /// A hint only says where to look. What is found there must prove to be this Cluster's, or nobody's.
    async fn read_formers(&mut self, settings: &Settings, mut hints: Vec<String>) -> Result<(), RequestError> {
        hints.extend(self.snapshot.agent(&settings.namespace).state().namespaces);
        let mut tried = vec![settings.namespace.value.clone()];
        while let Some(namespace) = hints.pop().filter(|_| tried.len() <= MAX_FORMER_CANDIDATES) {
            if tried.contains(&namespace) || !names::is_dns_label(&namespace) {
                continue;
            }
            tried.push(namespace.clone());
            self.read::<ConfigMap>(&namespace, names::AGENT).await?;
            // A credential is kept out of the snapshot until it has proved to be ours.
            let (mut owner, key) = (Snapshot::default(), Key::new(&namespace, names::AGENT));
            self.client.get::<Secret>(&key).await?.into_iter().for_each(|proof| owner.insert(proof));
            self.snapshot.agent(&namespace).config_map().into_iter().for_each(|proof| owner.insert(proof.clone()));
            let former = owner.agent(&namespace);
            let has_lost_its_proofs = former.config_map().is_none() && former.credential().is_none();
            if former.belongs_to(&settings.cluster, &settings.client_id)
                || (has_lost_its_proofs && self.has_workload(&namespace).await?)
            {
                self.read_agent(&namespace, false).await?;
                hints.extend(self.snapshot.agent(&namespace).state().namespaces);
                self.snapshot.former_namespaces.push(namespace);
            }
        }
        Ok(())
    }
}
