//! A swap's objects on the management cluster, and their names.

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::{
    api::{
        Cluster, JsonObject, Key, Kind, OPERATOR, ObjectExt, Reference, SecretExt, Write, marks, secret,
        swap::{self, SWAP_ANNOTATION, Swap},
    },
    digest::Digest,
    fleet::{keys, names},
};

/// The type of the Secret that [`Destination`] is kept in. No other Secret is ever sent to an agent.
const DESTINATION_TYPE: &str = "fleet-agent-operator.io/move";

/// Names a swap by its token, or a removal by its Cluster.
pub fn id(uid: &str) -> String {
    Digest::of(uid).hex()
}

pub fn token_key(cluster: &Key) -> Key {
    cluster.sibling(&names::join(&["way-back", cluster.name()]))
}

/// Its owner makes it a token for that Cluster alone.
pub fn begin(cluster: &Reference, swap: &Swap) -> Write {
    // It must outlast any time offline, and an installation may refuse tokens without a TTL.
    let token =
        JsonObject::new(Kind::ClusterRegistrationToken, &token_key(&cluster.id.key), json!({"ttl": "87600h0m0s"}));
    Write::create(
        &marks::owned_by(token, marks::owner_reference(cluster)).with_annotation(SWAP_ANNOTATION, &swap::stored(swap)),
    )
}

pub fn request_key(cluster: &Key, id: &str) -> Key {
    cluster.sibling(&format!("request-{id}"))
}

/// The registration behind a credential that we issue.
///
/// After a hand-back, Fleet must not revoke the agent's present credential in its favour. From v0.13 it leaves one with
/// our label alone. Older Fleets spare a request with the same `clientRandom`, so that is taken from `present`.
pub fn request(cluster: &Cluster, id: &str, present: Option<&JsonObject>) -> JsonObject {
    let random = present.map_or_else(|| names::random_client_id().into(), |it| it.spec["clientRandom"].clone());
    let spec = json!({"clientID": cluster.client_id, "clientRandom": random});
    let request = JsonObject::new(Kind::ClusterRegistration, &request_key(&cluster.key, id), spec);
    marks::owned_by(
        request.with_label(keys::CLUSTER_MANAGEMENT, OPERATOR),
        marks::owner_reference(&cluster.reference()),
    )
}

/// The account whose token tests a route. It has no rights: the API server only notes that it has been used.
pub fn route_test_account(cluster_namespace: &str, id: &str) -> Key {
    Key::new(cluster_namespace, &format!("route-test-{id}"))
}

/// Where a swap takes the agent, and with which credential.
#[derive(Default)]
pub struct Destination {
    /// `None` keeps what the agent has.
    pub url: Option<String>,
    pub ca: Option<String>,
    pub cluster: Key,
    pub cluster_namespace: String,
    pub token: String,
    pub route_test_token: String,
}

impl Destination {
    /// For another management cluster.
    pub fn to_secret(&self, key: &Key) -> Secret {
        let entries = [
            ("apiServerURL", self.url.as_deref().unwrap_or_default()),
            ("apiServerCA", self.ca.as_deref().unwrap_or_default()),
            ("clusterNamespace", self.cluster.namespace()),
            ("clusterName", self.cluster.name()),
            ("deploymentNamespace", &self.cluster_namespace),
            ("token", &self.token),
            ("routeTestToken", &self.route_test_token),
        ];
        secret::new(key, DESTINATION_TYPE, entries)
    }

    /// The error is what is wrong with the Secret.
    pub fn from_secret(secret: &Secret) -> Result<Self, String> {
        if secret.type_.as_deref() != Some(DESTINATION_TYPE) {
            return Err(format!("its type is not {DESTINATION_TYPE}"));
        }
        let entry = |key| Some(secret.entry(key)).filter(|it| !it.is_empty()).ok_or(format!("key {key} is missing"));
        Ok(Self {
            url: Some(entry("apiServerURL")?),
            ca: Some(secret.entry("apiServerCA")),
            cluster: Key::new(&entry("clusterNamespace")?, &entry("clusterName")?),
            cluster_namespace: entry("deploymentNamespace")?,
            token: entry("token")?,
            route_test_token: entry("routeTestToken")?,
        })
    }
}
