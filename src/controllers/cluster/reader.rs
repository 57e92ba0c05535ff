//! Reads what a diff needs to know about a cluster: a fixed set of objects.
//!
//! Those of an agent at rest are asked for all at once. While it changes, their order matters.

use futures::{
    FutureExt as _,
    future::{BoxFuture, join_all},
};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Namespace, Pod, Secret, Service, ServiceAccount},
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
    rbac::v1::{ClusterRole, ClusterRoleBinding},
    scheduling::v1::PriorityClass,
};
use tokio::sync::Semaphore;

use crate::{
    agent::{
        diff::priority_class_is_contested,
        settings::Settings,
        snapshot::Snapshot,
        workload::{KINDS, Workload},
    },
    api::{Key, Kind, Object, ObjectId},
    fleet::{keys, names, objectset, version::Feature},
    kubernetes::{Client, Readable, RequestError, Selector, slots},
};

/// Bounds the search for an agent that has moved more than once.
const MAX_FORMER_CANDIDATES: usize = 12;

/// Evicted pods pile up by the hundred, and say nothing about the agent.
const UNFINISHED: &str = "status.phase!=Failed,status.phase!=Succeeded";

/// How many checks may send their reads at once. Without HTTP/2 each read takes a connection.
static AT_ONCE: Semaphore = Semaphore::const_new(32);

/// A request that has not been sent, and the objects that it will find.
type Read<'a> = BoxFuture<'a, Result<Vec<Object>, RequestError>>;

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

    fn get<K: Readable + Into<Object>>(&self, namespace: &str, name: &str) -> Read<'a> {
        let (client, id) = (self.client, Kind::of::<K>().named(namespace, name));
        self.unless_known(&id.clone(), async move { Ok(client.get::<K>(&id.key).await?.map(Into::into)) })
    }

    fn get_workload(&self, kind: Kind, namespace: &str) -> Read<'a> {
        let (client, id) = (self.client, kind.named(namespace, names::AGENT));
        self.unless_known(&id.clone(), async move { Ok(client.get_json::<Workload>(&id).await?.map(Into::into)) })
    }

    fn unless_known(
        &self,
        id: &ObjectId,
        get: impl Future<Output = Result<Option<Object>, RequestError>> + Send + 'a,
    ) -> Read<'a> {
        let is_known = self.snapshot.object(id).is_some();
        async move { Ok(if is_known { Vec::new() } else { Vec::from_iter(get.await?) }) }.boxed()
    }

    fn list<K: Readable + Into<Object>>(&self, namespace: &str, labels: String, fields: &'static str) -> Read<'a> {
        let (client, namespace) = (self.client, namespace.to_owned());
        let keep = |object: K| Some(object.into());
        async move { client.list_all(Selector { namespace: &namespace, labels: &labels, fields }, keep).await }.boxed()
    }

    fn list_pods(&self, namespace: &str) -> Read<'a> {
        self.list::<Pod>(namespace, format!("app={}", names::AGENT), UNFINISHED)
    }

    async fn in_turn(&mut self, reads: impl IntoIterator<Item = Read<'a>>) -> Result<(), RequestError> {
        for read in reads {
            read.await?.into_iter().for_each(|object| self.snapshot.insert(object));
        }
        Ok(())
    }

    fn has(&self, kind: Kind, namespace: &str, name: &str) -> bool {
        self.snapshot.object(&kind.named(namespace, name)).is_some()
    }

    /// `hints` are the namespaces where the agent may have lived before.
    pub async fn read_all(
        &mut self,
        settings: &Settings,
        hints: Vec<String>,
        is_at_rest: bool,
    ) -> Result<(), RequestError> {
        let namespace = settings.namespace.as_str();
        if is_at_rest && self.read_at_once(settings).await? {
            self.read_formers(settings, hints).await?;
        } else {
            self.in_turn([self.get::<Namespace>("", namespace)]).await?;
            let has_namespace = self.has(Kind::Namespace, "", namespace);
            if has_namespace {
                self.read_agent(namespace, settings.version.has(Feature::SplitContainers)).await?;
                self.in_turn(self.surroundings(settings)).await?;
            } else {
                self.in_turn(self.rbac(namespace)).await?;
            }
            self.read_formers(settings, hints).await?;
            if has_namespace || settings.priority_class.is_some() || !self.snapshot.former_namespaces.is_empty() {
                self.in_turn([self.get::<PriorityClass>("", names::PRIORITY_CLASS)]).await?;
            }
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

    /// Returns `false`, and keeps nothing, if the agent is not as it was left, or too many checks are doing this.
    async fn read_at_once(&mut self, settings: &Settings) -> Result<bool, RequestError> {
        let Ok(_permit) = AT_ONCE.try_acquire() else { return Ok(false) };
        let (namespace, has_service) = (settings.namespace.as_str(), settings.version.has(Feature::SplitContainers));
        let mut reads =
            vec![self.get::<Namespace>("", namespace), self.get::<PriorityClass>("", names::PRIORITY_CLASS)];
        reads.extend(self.agent(namespace).into_iter().chain(self.surroundings(settings)));
        reads.extend(has_service.then(|| self.get::<Service>(namespace, names::AGENT)));
        reads.push(self.list_pods(namespace));
        for found in slots::together(join_all(reads)).await {
            found?.into_iter().for_each(|object| self.snapshot.insert(object));
        }
        let is_as_left = self.has(Kind::Namespace, "", namespace)
            && self.has(Kind::Secret, namespace, names::AGENT)
            && (has_service || !self.has(Kind::StatefulSet, namespace, names::AGENT));
        if !is_as_left {
            *self = Self::new(self.client);
        }
        Ok(is_as_left)
    }

    pub async fn read_agent(&mut self, namespace: &str, may_have_service: bool) -> Result<(), RequestError> {
        self.in_turn(self.agent(namespace)).await?;
        if may_have_service || self.has(Kind::StatefulSet, namespace, names::AGENT) {
            self.in_turn([self.get::<Service>(namespace, names::AGENT)]).await?;
        }
        // Last, so that a restart finds the newest pods.
        self.read_pods(namespace).await
    }

    pub async fn read_pods(&mut self, namespace: &str) -> Result<(), RequestError> {
        self.in_turn([self.list_pods(namespace)]).await
    }

    pub async fn read_credential(&mut self, namespace: &str) -> Result<(), RequestError> {
        self.in_turn([self.get::<Secret>(namespace, names::AGENT)]).await
    }

    /// All but its Service and its pods.
    fn agent(&self, namespace: &str) -> Vec<Read<'a>> {
        let [unscoped, scoped] = ["", namespace].map(|scope| objectset::hash(&names::agent_set(scope), "", "", ""));
        let own = [
            // The agent stores its credential and then deletes the bootstrap Secret. Read in the other
            // order, both could seem to be missing.
            self.get::<Secret>(namespace, names::BOOTSTRAP_SECRET),
            self.get::<Secret>(namespace, names::AGENT),
            self.list::<Secret>(namespace, format!("{} in ({unscoped},{scoped})", keys::SET_HASH), ""),
            self.get::<ConfigMap>(namespace, names::AGENT),
            self.get::<ServiceAccount>(namespace, names::AGENT),
            self.get_workload(Kind::Deployment, namespace),
            self.get_workload(Kind::StatefulSet, namespace),
            self.get::<NetworkPolicy>(namespace, names::NETWORK_POLICY),
            self.get::<PodDisruptionBudget>(namespace, names::DISRUPTION_BUDGET),
        ];
        own.into_iter().chain(self.rbac(namespace)).collect()
    }

    fn rbac(&self, namespace: &str) -> [Read<'a>; 2] {
        [
            self.get::<ClusterRole>("", &names::agent_role(namespace)),
            self.get::<ClusterRoleBinding>("", &names::agent_role_binding(namespace)),
        ]
    }

    fn surroundings(&self, settings: &Settings) -> Vec<Read<'a>> {
        let pull_secrets = settings.copied_pull_secrets().iter().map(|it| self.get::<Secret>(&settings.namespace, it));
        pull_secrets.chain([self.get::<ServiceAccount>(&settings.namespace, "default")]).collect()
    }

    async fn has_workload(&mut self, namespace: &str) -> Result<bool, RequestError> {
        self.in_turn(KINDS.map(|kind| self.get_workload(kind, namespace))).await?;
        Ok(self.snapshot.agent(namespace).workloads().next().is_some())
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
            self.in_turn([self.get::<ConfigMap>(&namespace, names::AGENT)]).await?;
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
