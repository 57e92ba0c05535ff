//! Everything that we watch on the management cluster, and the lookups that spare us scans.

use std::sync::Arc;

use k8s_openapi::api::{
    core::v1::{ConfigMap, Namespace, Secret, ServiceAccount},
    rbac::v1::{ClusterRoleBinding, Role, RoleBinding},
};
use kube::{core::PartialObjectMeta, runtime::reflector::Store};

use crate::{
    api::{
        Cluster, Key, Kind, Object, ObjectExt, ObjectId, Registration, Token, Write,
        agent_policy::StoredPolicy,
        bundle::{AgentBundle, BundleDeployment},
        member::Member,
        namespace::NamespaceMeta,
        secret::SecretMeta,
        summary::FleetAgentSummary,
    },
    fleet::{config::Config, keys, names, tuning::FleetController},
    kubernetes::{
        Readable, Selector,
        cache::{AnyCache, Cache, Status},
    },
    policy::Policy,
};

/// The parsed ConfigMap, or why it does not parse.
pub type LoadedConfig = Result<Arc<Config>, String>;

pub struct Caches {
    pub config: Cache<LoadedConfig>,
    pub controller: Cache<FleetController>,
    pub clusters: Cache<Cluster>,
    pub reports: Cache<FleetAgentSummary>,
    pub policies: Cache<Policy>,
    pub bundles: Cache<AgentBundle>,
    pub bundle_deployments: Cache<BundleDeployment>,
    pub tokens: Cache<Token>,
    pub registrations: Cache<Registration>,
    pub namespaces: Cache<NamespaceMeta>,
    pub secrets: Cache<SecretMeta>,
    /// The accounts, roles and bindings of tokens and registrations.
    pub members: [Cache<Member>; 4],
    /// The objects of `clusters` and `tokens`, as their controllers see them.
    pub cluster_store: Store<Cluster>,
    pub token_store: Store<Token>,
}

/// Index keys. Each has a prefix that no name can have, so that one cache can hold several indexes.
pub mod by {
    use super::{Key, ObjectId};

    /// A workspace and a clientID.
    pub fn client(client: &Key) -> Key {
        Key::new(&format!("client:{}", client.namespace()), client.name())
    }

    /// The requests of a workspace that are not granted.
    pub fn pending(workspace: &str) -> Key {
        Key::new("pending:", workspace)
    }

    /// The Clusters that a token has registered.
    pub fn token(token: &Key) -> Key {
        Key::new(&format!("token:{}", token.namespace()), token.name())
    }

    pub fn owner(owner: &ObjectId) -> Key {
        Key::new(&format!("{}:{}", owner.kind, owner.key.namespace()), owner.key.name())
    }
}

pub fn load_config(map: ConfigMap) -> LoadedConfig {
    let text = map.data.unwrap_or_default().remove("config").filter(|text| !text.trim().is_empty());
    Config::parse(&text.ok_or("key \"config\" is missing or empty")?).map(Arc::new).map_err(|error| error.to_string())
}

fn members<K: Readable + Into<Object>>(selector: Selector) -> Cache<Member> {
    Cache::new(selector, |object: K| Member::of(&object.into())).indexed(|member| vec![by::owner(&member.owner)])
}

impl Caches {
    pub fn new(system_namespace: &str) -> Self {
        let (all, fields) = (Selector::default(), &format!("metadata.name={}", names::CONTROLLER));
        let (in_a_set, fleets_own) =
            (Selector { labels: keys::SET_HASH, ..all }, Selector { namespace: system_namespace, fields, ..all });
        let clusters = Cache::new(all, Some).carrying_over(Cluster::carry_over).indexed(|cluster| {
            let client = (!cluster.client_id.is_empty()).then(|| by::client(&cluster.client()));
            let token = cluster.registered_token().map(|name| by::token(&cluster.key.sibling(name)));
            client.into_iter().chain(token).chain(cluster.kubeconfig_secret.clone()).collect()
        });
        let ((clusters, cluster_store), (tokens, token_store)) =
            (clusters.with_store(), Cache::new(all, Some).with_store());
        Self {
            config: Cache::new(fleets_own, |map| Some(load_config(map))),
            controller: Cache::new(fleets_own, |deployment| Some(FleetController::from_deployment(deployment))),
            clusters,
            reports: Cache::new(all, |stored| Some(FleetAgentSummary::of(&stored))),
            policies: Cache::new(all, |stored: StoredPolicy| Some(stored.into())),
            bundles: Cache::new(in_a_set, AgentBundle::of)
                .indexed(|it| Vec::from_iter(it.is_errand.then(|| it.cluster.clone()))),
            bundle_deployments: Cache::new(all, BundleDeployment::of),
            tokens,
            registrations: Cache::new(all, Registration::of).carrying_over(Registration::carry_over).indexed(
                |request| {
                    let pending = (!request.is_granted).then(|| by::pending(request.key.namespace()));
                    pending.into_iter().chain(request.cluster.clone()).chain([by::client(&request.client())]).collect()
                },
            ),
            namespaces: Cache::new(all, |namespace: PartialObjectMeta<Namespace>| Some(NamespaceMeta::of(&namespace)))
                .indexed(|namespace| namespace.cluster.iter().cloned().collect()),
            secrets: Cache::new(all, |secret: PartialObjectMeta<Secret>| Some(SecretMeta::of(&secret)))
                .carrying_over(SecretMeta::carry_over)
                .indexed(|secret| {
                    let owner = secret.member.iter().map(|member| by::owner(&member.owner));
                    owner.chain(secret.legacy_account().cloned()).collect()
                }),
            members: [
                members::<ServiceAccount>,
                members::<Role>,
                members::<RoleBinding>,
                members::<ClusterRoleBinding>,
            ]
            .map(|new| new(in_a_set)),
            cluster_store,
            token_store,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &dyn AnyCache> {
        let single: [&dyn AnyCache; 11] = [
            &self.policies,
            &self.config,
            &self.controller,
            &self.clusters,
            &self.reports,
            &self.bundles,
            &self.bundle_deployments,
            &self.tokens,
            &self.registrations,
            &self.namespaces,
            &self.secrets,
        ];
        single.into_iter().chain(self.members.iter().map(|cache| cache as &dyn AnyCache))
    }

    pub fn of(&self, kind: Kind) -> Option<&dyn AnyCache> {
        self.all().find(|cache| cache.kind() == kind)
    }

    pub fn member(&self, id: &ObjectId) -> Option<Member> {
        match self.members.iter().find(|cache| cache.kind() == id.kind) {
            Some(cache) => cache.get(&id.key).as_deref().cloned(),
            None => self.secrets.get(&id.key)?.member.as_deref().cloned(),
        }
    }

    /// Accounts come first, so that deleting in this order revokes a credential at once.
    pub fn members_of(&self, owner: &ObjectId) -> Vec<(ObjectId, Member)> {
        let index_key = by::owner(owner);
        let mut found = Vec::new();
        for cache in &self.members {
            found.extend(
                cache.find(&index_key).into_iter().map(|(key, member)| (cache.kind().id(&key), (*member).clone())),
            );
        }
        let secrets = self.secrets.find(&index_key).into_iter();
        found.extend(secrets.filter_map(|(key, secret)| Some((Kind::Secret.id(&key), *secret.member.clone()?))));
        found
    }

    /// Of the Clusters that share a workspace and a clientID, the oldest owns it.
    pub fn cluster_of_client(&self, client: &Key) -> Option<Arc<Cluster>> {
        let clusters = self.clusters.find(&by::client(client)).into_iter();
        clusters.min_by_key(|(key, cluster)| (cluster.created(), key.clone())).map(|(_, cluster)| cluster)
    }

    /// Not that of an earlier Cluster of the same name.
    pub fn report_of(&self, cluster: &Cluster) -> Option<Arc<FleetAgentSummary>> {
        self.reports.get(&cluster.key).filter(|report| *report.cluster_uid == *cluster.uid())
    }

    /// The BundleDeployment of the Cluster's agent itself.
    pub fn agent_deployment(&self, cluster: &Cluster) -> Option<Arc<BundleDeployment>> {
        self.bundle_deployments.get(&Key::new(&self.namespace_of(cluster), cluster.bundle().name()))
    }

    /// Oldest first.
    pub fn requests_of_client(&self, client: &Key) -> Vec<Arc<Registration>> {
        let mut requests: Vec<_> = self.registrations.find(&by::client(client)).into_iter().map(|(_, r)| r).collect();
        requests.sort_by_key(|request| request.order());
        requests
    }

    /// The Cluster's namespace. Its agent is given the Secrets there, and can write the status, so
    /// the status is believed only if that namespace was made for this Cluster.
    pub fn namespace_of(&self, cluster: &Cluster) -> String {
        let claimed = self.namespaces.get(&Key::global(&cluster.claimed_namespace));
        match claimed.is_some_and(|namespace| namespace.cluster.as_ref() == Some(&cluster.key)) {
            true => cluster.claimed_namespace.to_string(),
            false => cluster.default_namespace(),
        }
    }

    pub fn cluster_of_namespace(&self, namespace: &str) -> Option<Arc<Cluster>> {
        self.clusters.get(self.namespaces.get(&Key::global(namespace))?.cluster.as_ref()?)
    }

    pub fn has_account(&self, request: &Registration, cluster_namespace: &str) -> bool {
        self.member(&Kind::ServiceAccount.id(&request.account(cluster_namespace))).is_some()
    }

    /// The account goes first, so that a request that is gone means a credential that is dead.
    pub fn revocation_of(&self, request: &Registration, cluster_namespace: &str) -> Vec<Write> {
        let id = Kind::ServiceAccount.id(&request.account(cluster_namespace));
        let account = self.member(&id).map(|account| id.with_uid(account.uid));
        account.into_iter().chain([request.reference()]).map(Write::delete).collect()
    }

    /// Whether the API server has marked the account's token as used.
    pub fn is_used(&self, account: &Key) -> bool {
        let secret = self.secrets.get(&account.sibling(&names::account_secret(account.name())));
        secret.is_some_and(|secret| secret.used().is_some())
    }

    /// When we learnt that the request's credential has been used.
    pub fn used_since(&self, request: &Registration, cluster_namespace: &str) -> Option<std::time::Instant> {
        self.token_secrets(request, cluster_namespace).filter_map(|secret| secret.used()).min()
    }

    /// The Secrets that hold a token for the request's account.
    pub fn token_secrets(
        &self,
        request: &Registration,
        cluster_namespace: &str,
    ) -> impl Iterator<Item = Arc<SecretMeta>> {
        let account = request.account(cluster_namespace);
        let usual = self.secrets.get(&account.sibling(&names::account_secret(account.name())));
        self.secrets.find(&account).into_iter().map(|(_, secret)| secret).chain(usual)
    }
}

/// Waits for the first list of a cache. `on_failure` hears why it is late.
pub async fn loaded(cache: &dyn AnyCache, mut on_failure: impl FnMut(&str)) {
    let is_loaded = |status: &Status| {
        if let Status::Failing(why) | Status::NotInstalled(why) = status {
            on_failure(why);
        }
        *status == Status::Loaded
    };
    let _ = cache.status().wait_for(is_loaded).await;
}

/// Waits for one attempt at the first list. Before we are installed, our own kinds count as empty.
pub async fn first_attempt(cache: &dyn AnyCache) -> Result<(), String> {
    match cache.status().wait_for(|status| *status != Status::Loading).await.as_deref() {
        Ok(Status::NotInstalled(_)) if cache.kind().is_ours() => Ok(()),
        Ok(Status::Failing(why) | Status::NotInstalled(why)) => Err(why.clone()),
        _ => Ok(()),
    }
}
