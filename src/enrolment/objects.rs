//! The accounts, roles and Secrets behind a token or a registration.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    api::{
        Key, Kind, RawObject, cluster::Cluster, registration::Registration, secret::ACCOUNT_ANNOTATION, token::Token,
    },
    fleet::{
        config::Config,
        goyaml, keys, names,
        objectset::{self, Owner},
        version::{Feature, Version},
    },
    json::{self, JsonExt},
    yaml,
};

const FLEET_GROUP: &str = "fleet.cattle.io";

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

fn role_for_one(key: &Key, mut rule: Value, name: &str) -> Value {
    rule["resourceNames"] = json!([name]);
    Kind::Role.object(key, json!({"rules": [rule]}))
}

fn binding(key: &Key, role_kind: Kind, role: &str, accounts: &[Key]) -> Value {
    let kind = if key.namespace().is_empty() { Kind::ClusterRoleBinding } else { Kind::RoleBinding };
    let subject =
        |account: &Key| json!({"kind": "ServiceAccount", "name": account.name(), "namespace": account.namespace()});
    let role = json!({"apiGroup": role_kind.group(), "kind": role_kind.name(), "name": role});
    kind.object(key, json!({"roleRef": role, "subjects": accounts.iter().map(subject).collect::<Value>()}))
}

fn of_token(object: Value, token: &Token) -> Value {
    objectset::managed(objectset::mark_owned(object, objectset::TOKEN_SET, &token.as_owner()))
}

fn of_request(object: Value, request: &Registration) -> Value {
    objectset::managed(objectset::mark_owned(object, objectset::REGISTRATION_SET, &request.as_owner()))
}

/// The ClusterRoles to which every agent is bound.
pub fn shared_roles(version: Version, copies_resources: bool) -> [Value; 2] {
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
        .map(|(name, rules)| Kind::ClusterRole.object(&Key::global(name), json!({"rules": rules})))
}

/// The Secret that Kubernetes fills with a token for the account.
pub fn account_secret(account: &Key, account_uid: &str) -> Value {
    let owner = objectset::owner_reference(&Owner { kind: Kind::ServiceAccount, key: account, uid: account_uid });
    Kind::Secret.object(
        &account.sibling(&names::account_secret(account.name())),
        json!({
            "metadata": {"annotations": {ACCOUNT_ANNOTATION: account.name()}, "ownerReferences": [owner]},
            "type": "kubernetes.io/service-account-token",
        }),
    )
}

pub fn import_token(cluster: &Cluster) -> Value {
    let metadata = json!({"ownerReferences": [objectset::owner_reference(&cluster.as_owner())]});
    Kind::ClusterRegistrationToken
        .object(&cluster.import_token(), json!({"metadata": metadata, "spec": {"ttl": "12h0m0s"}}))
}

/// A token's account, which may do nothing but ask to register.
pub fn token_access(token: &Token) -> [Value; 3] {
    let account = token.account();
    let role = names::join(&[account.name(), "role"]);
    let rules = json!({"rules": [rule(FLEET_GROUP, &["clusterregistrations"], &["create"])]});
    let binding_key = account.sibling(&names::join(&[account.name(), "to", "role"]));
    [
        Kind::ServiceAccount.object(&account, json!({})),
        Kind::Role.object(&account.sibling(&role), rules),
        binding(&binding_key, Kind::Role, &role, &[account]),
    ]
    .map(|object| of_token(object, token))
}

/// The values for Fleet's agent chart, without the token itself.
pub fn token_values(token: &Token, system_namespace: &str, config: &Config, version: Version) -> Value {
    let is_default = system_namespace == names::DEFAULT_SYSTEM_NAMESPACE;
    json::without_nulls(json!({
        "apiServerCA": config.api_server_ca.as_deref().unwrap_or_default(),
        "apiServerURL": config.api_server_url,
        "clusterNamespace": token.key.namespace(),
        "internal": (!is_default).then(|| json!({"systemNamespace": system_namespace})),
        "systemRegistrationNamespace": names::registration_namespace(system_namespace),
        "tokenName": version.has(Feature::NamedTokens).then(|| token.key.name()),
    }))
}

pub fn values_secret(token: &Token, values: &Value) -> Value {
    let data = json::secret_data([("values", goyaml::document(values).as_str())]);
    let fields = json!({"type": "fleet.cattle.io/cluster-registration-values", "data": data});
    of_token(Kind::Secret.object(&token.key, fields), token)
}

/// What a values Secret holds, or `null`.
pub fn stored_values(secret: Option<&Value>) -> Value {
    secret.and_then(|secret| yaml::parse(&secret.secret_text("values")).ok()).unwrap_or_default()
}

/// The Cluster for an agent that registers itself.
pub fn self_registered_cluster(request: &Registration, config: &Config) -> Value {
    let name = names::self_registered_cluster(&request.client_id);
    // Bundles are targeted by label, so an agent must not claim those that Fleet and Rancher trust.
    let is_reserved = |label: &str| {
        label != keys::CREATED_BY_AGENT_POD
            && ["management.cattle.io/", "fleet.cattle.io/"].iter().any(|prefix| label.starts_with(prefix))
    };
    let mut labels: BTreeMap<String, String> = request.cluster_labels.clone();
    labels.retain(|label, _| !config.ignore_registration_labels && !is_reserved(label));
    labels.insert(keys::CLUSTER.to_owned(), name.clone());
    let metadata = json!({"labels": labels, "annotations": {keys::REGISTERED_TOKEN: request.token}});
    Kind::Cluster
        .object(&request.key.sibling(&name), json!({"metadata": metadata, "spec": {"clientID": request.client_id}}))
}

/// A registration's account, and what an agent may do with it.
pub fn agent_access(request: &Registration, cluster: &Key, cluster_namespace: &str) -> [Value; 5] {
    let (account, name) = ([request.account(cluster_namespace)], request.key.name());
    let annotations = json!({
        keys::CLUSTER: cluster.name(),
        keys::REGISTRATION: name,
        keys::REGISTRATION_NAMESPACE: request.key.namespace(),
    });
    [
        Kind::ServiceAccount.object(&account[0], json!({"metadata": {"annotations": annotations}})),
        role_for_one(&request.key, rule(FLEET_GROUP, &["clusters/status"], &["patch"]), cluster.name()),
        binding(&request.key, Kind::Role, name, &account),
        binding(&Key::new(cluster_namespace, name), Kind::ClusterRole, names::BUNDLE_DEPLOYMENT_ROLE, &account),
        binding(&Key::global(&names::join(&[name, "content"])), Kind::ClusterRole, names::CONTENT_ROLE, &account),
    ]
    .map(|object| of_request(object, request))
}

/// All that the Cluster's next registration will create, for a dry run.
pub fn sample_grant(cluster: &Cluster, cluster_namespace: &str, system_namespace: &str) -> Vec<Value> {
    let (key, random) = (cluster.key.sibling("request-dry-run"), names::random_client_id());
    let spec = json!({"clientID": cluster.client_id, "clientRandom": random});
    let object = Kind::ClusterRegistration.object(&key, json!({"spec": spec}));
    let mut stored = object.clone();
    json::set(&mut stored, "/metadata/uid", cluster.uid.as_str().into());
    let request = RawObject::from_value(&stored).ok().and_then(|raw| Registration::from_raw(&raw, None));
    let Some(request) = request else { return Vec::new() };
    let account = request.account(cluster_namespace);
    let secret = account_secret(&account, &cluster.uid);
    let credential = credential(&request, system_namespace, &cluster.key, &secret);
    ([object, secret, credential].into_iter())
        .chain(agent_access(&request, &cluster.key, cluster_namespace))
        .chain(collection_access(&request, system_namespace, &[account]))
        .collect()
}

pub fn credential_key(request: &Registration, system_namespace: &str) -> Key {
    Key::new(&names::registration_namespace(system_namespace), &request.credential_secret)
}

/// Lets these accounts collect the credential. The name is the request's own, so that retiring one
/// request can never take away the next one's access.
pub fn collection_access(request: &Registration, system_namespace: &str, readers: &[Key]) -> [Value; 2] {
    let key = credential_key(request, system_namespace).sibling(&names::join(&[request.key.name(), "creds"]));
    [
        role_for_one(&key, rule("", &["secrets"], &["get"]), &request.credential_secret),
        binding(&key, Kind::Role, key.name(), readers),
    ]
    .map(|object| of_request(object, request))
}

pub fn credential(request: &Registration, system_namespace: &str, cluster: &Key, account_secret: &Value) -> Value {
    let data = json::secret_data([
        ("token", account_secret.secret_text("token").as_str()),
        ("deploymentNamespace", account_secret.text("/metadata/namespace")),
        ("clusterNamespace", cluster.namespace()),
        ("clusterName", cluster.name()),
        ("systemNamespace", system_namespace),
    ]);
    let labels = json!({keys::CLUSTER: cluster.name()});
    let fields = json!({"metadata": {"labels": labels}, "type": "fleet.cattle.io/agent-credential", "data": data});
    of_request(Kind::Secret.object(&credential_key(request, system_namespace), fields), request)
}
