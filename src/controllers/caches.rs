//! Everything that we watch on the management cluster, and the lookups that spare us scans.

use std::sync::Arc;

use crate::{
    api::{
        Key, Kind, ObjectId, RawObject,
        agent_policy::Policy,
        bundle::{AgentBundle, BundleDeployment},
        cluster::Cluster,
        fleet_agent::ReportSummary,
        member::Member,
        registration::Registration,
        secret::{NamespaceMeta, SecretMeta},
        token::Token,
    },
    fleet::{config::Config, keys, names, tuning::FleetController},
    json::JsonExt,
    runtime::cache::{AnyCache, Cache, Scope, Status},
};

/// The parsed ConfigMap, or why it does not parse.
pub type LoadedConfig = Result<Arc<Config>, String>;

pub struct Caches {
    pub config: Cache<LoadedConfig>,
    pub controller: Cache<FleetController>,
    pub clusters: Cache<Cluster>,
    pub reports: Cache<ReportSummary>,
    pub policies: Cache<Policy>,
    pub bundles: Cache<AgentBundle>,
    pub bundle_deployments: Cache<BundleDeployment>,
    pub tokens: Cache<Token>,
    pub registrations: Cache<Registration>,
    pub namespaces: Cache<NamespaceMeta>,
    pub secrets: Cache<SecretMeta>,
    /// The accounts, roles and bindings of tokens and registrations.
    pub members: [Cache<Member>; 4],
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

pub fn load_config(raw: &RawObject) -> LoadedConfig {
    match RawObject::json(&raw.data).text("/config").trim() {
        "" => Err("key \"config\" is missing or empty".to_owned()),
        _ => Config::parse(RawObject::json(&raw.data).text("/config")).map(Arc::new).map_err(|error| error.to_string()),
    }
}

impl Caches {
    pub fn new(system_namespace: &str) -> Self {
        let all = Scope::default;
        let metadata = || Scope { is_metadata_only: true, ..all() };
        let in_a_set = || Scope { labels: Some(keys::SET_HASH), ..all() };
        let fleets_own = || Scope {
            namespace: system_namespace.to_owned(),
            fields: Some(format!("metadata.name={}", names::CONTROLLER)),
            ..all()
        };
        let members = |kind| {
            Cache::new(kind, in_a_set(), |raw, _| Member::from_raw(raw))
                .indexed(|member| vec![by::owner(&member.owner)])
        };
        Self {
            config: Cache::new(Kind::ConfigMap, fleets_own(), |raw, _| Some(load_config(raw))),
            controller: Cache::new(Kind::Deployment, fleets_own(), |raw, _| {
                Some(FleetController::from_deployment_spec(&RawObject::json(&raw.spec)))
            }),
            clusters: Cache::new(Kind::Cluster, all(), |raw, old| Some(Cluster::from_raw(raw, old))).indexed(
                |cluster| {
                    let client =
                        (!cluster.client_id.is_empty()).then(|| by::client(&cluster.key.sibling(&cluster.client_id)));
                    let token = cluster.registered_token.as_ref().map(|name| by::token(&cluster.key.sibling(name)));
                    client.into_iter().chain(token).chain(cluster.kubeconfig_secret.clone()).collect()
                },
            ),
            reports: Cache::new(Kind::FleetAgent, all(), |raw, _| Some(ReportSummary::from_raw(raw))),
            policies: Cache::new(Kind::AgentPolicy, all(), |raw, _| Some(Policy::from_raw(raw))),
            bundles: Cache::new(Kind::Bundle, in_a_set(), |raw, _| AgentBundle::from_raw(raw)),
            bundle_deployments: Cache::new(Kind::BundleDeployment, all(), |raw, _| BundleDeployment::from_raw(raw)),
            tokens: Cache::new(Kind::ClusterRegistrationToken, all(), |raw, _| Some(Token::from_raw(raw))),
            registrations: Cache::new(Kind::ClusterRegistration, all(), Registration::from_raw).indexed(|request| {
                let pending = (!request.is_granted).then(|| by::pending(request.key.namespace()));
                pending.into_iter().chain(request.cluster.clone()).chain([by::client(&request.client())]).collect()
            }),
            namespaces: Cache::new(Kind::Namespace, metadata(), |raw, _| Some(NamespaceMeta::from_raw(raw)))
                .indexed(|namespace| namespace.cluster.iter().cloned().collect()),
            secrets: Cache::new(Kind::Secret, metadata(), |raw, old| Some(SecretMeta::from_raw(raw, old))).indexed(
                |secret| {
                    let owner = secret.member.iter().map(|member| by::owner(&member.owner));
                    owner.chain(secret.legacy_account().cloned()).collect()
                },
            ),
            members: [Kind::ServiceAccount, Kind::Role, Kind::RoleBinding, Kind::ClusterRoleBinding].map(members),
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

    /// The Clusters of a workspace that have a clientID, oldest first. The first one owns it.
    pub fn clusters_of_client(&self, client: &Key) -> Vec<Arc<Cluster>> {
        let mut clusters: Vec<_> = self.clusters.find(&by::client(client)).into_iter().map(|(_, c)| c).collect();
        clusters.sort_by(|a, b| a.seniority().cmp(&b.seniority()));
        clusters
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
        let claimed = self.namespaces.get(&Key::global(&cluster.namespace));
        match claimed.is_some_and(|namespace| namespace.cluster.as_ref() == Some(&cluster.key)) {
            true => cluster.namespace.to_string(),
            false => cluster.default_namespace(),
        }
    }

    pub fn cluster_of_namespace(&self, namespace: &str) -> Option<Arc<Cluster>> {
        self.clusters.get(self.namespaces.get(&Key::global(namespace))?.cluster.as_ref()?)
    }

    pub fn has_account(&self, request: &Registration, cluster_namespace: &str) -> bool {
        self.member(&Kind::ServiceAccount.id(&request.account(cluster_namespace))).is_some()
    }

    /// Whether the API server has marked the account's token as used.
    pub fn is_used(&self, account: &Key) -> bool {
        let secret = self.secrets.get(&account.sibling(&names::account_secret(account.name())));
        secret.is_some_and(|secret| secret.account_token.as_ref().is_some_and(|token| token.used.is_some()))
    }

    /// When we learnt that the request's credential has been used.
    pub fn used_since(&self, request: &Registration, cluster_namespace: &str) -> Option<std::time::Instant> {
        self.token_secrets(request, cluster_namespace).filter_map(|secret| secret.account_token.as_ref()?.used).min()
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
