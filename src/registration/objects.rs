//! The accounts, roles and Secrets behind a token or a registration.

use std::collections::BTreeMap;

use k8s_openapi::api::{core::v1::Secret, rbac::v1::ClusterRole};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{
        Cluster, JsonObject, Key, Kind, Object, ObjectExt, Registration, SecretExt, Token, marks,
        rbac::{self, binding, role, rule},
        secret::{self, ACCOUNT_ANNOTATION},
    },
    fleet::{
        config::Config,
        goyaml, keys, names, objectset,
        version::{Feature, Version},
    },
    json, yaml,
};

const FLEET_GROUP: &str = "fleet.cattle.io";

fn of_token(object: Object, token: &Token) -> Object {
    marks::managed(marks::in_owned_set(object, objectset::TOKEN_SET, &token.reference()))
}

fn of_request(object: Object, request: &Registration) -> Object {
    marks::managed(marks::in_owned_set(object, objectset::REGISTRATION_SET, &request.reference()))
}

/// The ClusterRoles to which every agent is bound.
pub fn shared_roles(version: Version, copies_resources: bool) -> [Object; 2] {
    let status_verbs: &[&str] =
        if version.has(Feature::AgentPatchesStatus) { &["update", "patch"] } else { &["update"] };
    let readable: &[&str] =
        if version.has(Feature::AgentReadsConfigMaps) { &["secrets", "configmaps"] } else { &["secrets"] };
    let mut rules = vec![
        rule(FLEET_GROUP, &["bundledeployments"], &["get", "list", "watch"]),
        rule(FLEET_GROUP, &["bundledeployments/status"], status_verbs),
        rule("", readable, &["get"]),
    ];
    if copies_resources && version.has(Feature::CopyResourcesVariable) {
        rules.push(rule("", &["configmaps"], &["get"]));
    }
    [(names::BUNDLE_DEPLOYMENT_ROLE, rules), (names::CONTENT_ROLE, vec![rule(FLEET_GROUP, &["contents"], &["get"])])]
        .map(|(name, rules)| {
            ClusterRole { metadata: Key::global(name).metadata(), rules: Some(rules), ..Default::default() }.into()
        })
}

/// The Secret that Kubernetes fills with a token for the account.
pub fn account_secret(account: &Key, account_uid: &str) -> Secret {
    let key = account.sibling(&names::account_secret(account.name()));
    let secret = secret::new(&key, "kubernetes.io/service-account-token", [])
        .with_annotation(ACCOUNT_ANNOTATION, account.name());
    marks::owned_by(secret, marks::owner_reference(&Kind::ServiceAccount.id(account).with_uid(account_uid)))
}

pub fn import_token(cluster: &Cluster) -> JsonObject {
    let token = JsonObject::new(Kind::ClusterRegistrationToken, &cluster.import_token(), json!({"ttl": "12h0m0s"}));
    marks::owned_by(token, marks::owner_reference(&cluster.reference()))
}

/// A token's account, which may do nothing but ask to register.
pub fn token_access(token: &Token) -> [Object; 3] {
    let account = token.account();
    let [name, binding_name] =
        [&["role"][..], &["to", "role"]].map(|end| names::join(&[&[account.name()], end].concat()));
    [
        rbac::account(&account).into(),
        role(&account.sibling(&name), rule(FLEET_GROUP, &["clusterregistrations"], &["create"]), None),
        binding(&account.sibling(&binding_name), Kind::Role, &name, &[account]),
    ]
    .map(|object| of_token(object, token))
}

/// A token's values for Fleet's agent chart.
#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenValues {
    pub token: String,
    #[serde(rename = "apiServerURL")]
    pub api_server_url: String,
    #[serde(rename = "apiServerCA")]
    pub api_server_ca: String,
    #[serde(flatten)]
    other: serde_json::Map<String, Value>,
}

impl TokenValues {
    /// Without the token itself.
    pub fn new(token: &Token, system_namespace: &str, config: &Config, version: Version) -> Self {
        let is_default = system_namespace == names::DEFAULT_SYSTEM_NAMESPACE;
        let other = json::without_nulls(json!({
            "clusterNamespace": token.namespace(),
            "internal": (!is_default).then(|| json!({"systemNamespace": system_namespace})),
            "systemRegistrationNamespace": names::registration_namespace(system_namespace),
            "tokenName": version.has(Feature::NamedTokens).then(|| token.name()),
        }));
        let (api_server_url, api_server_ca) =
            (config.api_server_url.clone(), config.api_server_ca.clone().unwrap_or_default());
        Self { api_server_url, api_server_ca, ..Self::deserialize(other).unwrap_or_default() }
    }

    /// Empty if the Secret is missing or unreadable.
    pub fn stored_in(secret: Option<&Secret>) -> Self {
        secret.and_then(|secret| Self::deserialize(yaml::parse(&secret.entry("values")).ok()?).ok()).unwrap_or_default()
    }

    pub fn secret(&self, token: &Token) -> Object {
        let entries = [("values", &*goyaml::document(&json!(self)))];
        of_token(secret::new(&token.key(), "fleet.cattle.io/cluster-registration-values", entries).into(), token)
    }

    /// Those for a bootstrap Secret, which has the agent's own URL and CA.
    pub fn entries(self) -> BTreeMap<String, String> {
        let texts = self.other.into_iter().filter_map(|(name, value)| Some((name, value.as_str()?.to_owned())));
        texts.chain([("token".to_owned(), self.token)]).collect()
    }
}

/// The Cluster for an agent that registers itself.
pub fn self_registered_cluster(request: &Registration, config: &Config) -> JsonObject {
    let name = names::self_registered_cluster(&request.client_id);
    // Bundles are targeted by label, so an agent must not claim those that Fleet and Rancher trust.
    let is_reserved = |label: &str| {
        label != keys::CREATED_BY_AGENT_POD
            && ["management.cattle.io/", "fleet.cattle.io/", "fleet-agent-operator.io/"]
                .iter()
                .any(|prefix| label.starts_with(prefix))
    };
    let mut labels: BTreeMap<String, String> = request.cluster_labels.clone();
    labels.retain(|label, _| !config.ignore_registration_labels && !is_reserved(label));
    let mut cluster =
        JsonObject::new(Kind::Cluster, &request.key.sibling(&name), json!({"clientID": request.client_id}));
    cluster.metadata.labels = Some(labels);
    cluster.with_label(keys::CLUSTER, &name).with_annotation(keys::REGISTERED_TOKEN, &request.token)
}

/// A registration's account, and what an agent may do with it.
pub fn agent_access(request: &Registration, cluster: &Key, cluster_namespace: &str) -> [Object; 5] {
    let (account, name) = ([request.account(cluster_namespace)], request.key.name());
    let annotated = rbac::account(&account[0])
        .with_annotation(keys::CLUSTER, cluster.name())
        .with_annotation(keys::REGISTRATION, name)
        .with_annotation(keys::REGISTRATION_NAMESPACE, request.key.namespace());
    [
        annotated.into(),
        role(&request.key, rule(FLEET_GROUP, &["clusters/status"], &["patch"]), Some(cluster.name())),
        binding(&request.key, Kind::Role, name, &account),
        binding(&Key::new(cluster_namespace, name), Kind::ClusterRole, names::BUNDLE_DEPLOYMENT_ROLE, &account),
        binding(&Key::global(&names::join(&[name, "content"])), Kind::ClusterRole, names::CONTENT_ROLE, &account),
    ]
    .map(|object| of_request(object, request))
}

/// All that the Cluster's next registration will create, for a dry run.
pub fn sample_grant(cluster: &Cluster, cluster_namespace: &str, system_namespace: &str) -> Vec<Object> {
    let (key, random) = (cluster.key.sibling("request-dry-run"), names::random_client_id());
    let spec = json!({"clientID": cluster.client_id, "clientRandom": random});
    let object = JsonObject::new(Kind::ClusterRegistration, &key, spec);
    let credential_secret = names::credential_secret(&cluster.client_id, &random).into();
    let request = Registration { key, uid: cluster.uid().into(), credential_secret, ..Registration::default() };
    let account = request.account(cluster_namespace);
    let secret = account_secret(&account, cluster.uid());
    let credential = credential(&request, system_namespace, &cluster.key, &secret);
    ([object.into(), secret.into(), credential].into_iter())
        .chain(agent_access(&request, &cluster.key, cluster_namespace))
        .chain(collection_access(&request, system_namespace, &[account]))
        .collect()
}

pub fn credential_key(request: &Registration, system_namespace: &str) -> Key {
    Key::new(&names::registration_namespace(system_namespace), &request.credential_secret)
}

/// Lets these accounts collect the credential. The name is the request's own, so that retiring one
/// request can never take away the next one's access.
pub fn collection_access(request: &Registration, system_namespace: &str, readers: &[Key]) -> [Object; 2] {
    let key = credential_key(request, system_namespace).sibling(&names::join(&[request.key.name(), "creds"]));
    [
        role(&key, rule("", &["secrets"], &["get"]), Some(&request.credential_secret)),
        binding(&key, Kind::Role, key.name(), readers),
    ]
    .map(|object| of_request(object, request))
}

pub fn credential(request: &Registration, system_namespace: &str, cluster: &Key, account_secret: &Secret) -> Object {
    let entries = [
        ("token", &*account_secret.entry("token")),
        ("deploymentNamespace", account_secret.namespace()),
        ("clusterNamespace", cluster.namespace()),
        ("clusterName", cluster.name()),
        ("systemNamespace", system_namespace),
    ];
    let secret = secret::new(&credential_key(request, system_namespace), "fleet.cattle.io/agent-credential", entries);
    of_request(secret.with_label(keys::CLUSTER, cluster.name()).into(), request)
}
