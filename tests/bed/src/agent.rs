//! The agent's half of registration, holding only the credentials that an agent holds.

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use crate::{Api, Json, Refusal, until, yaml};

/// One request for a credential.
pub struct Enrolment {
    /// Holds the registration token.
    pub api: Api,
    pub request: Value,
    secret: String,
}

#[derive(Clone)]
pub struct Credential {
    pub api: Api,
    /// The Cluster's `namespace/name`.
    pub cluster: String,
    pub cluster_namespace: String,
}

impl Enrolment {
    /// `values` are a token's, with the management URL and CA.
    pub fn request(values: &Value, client_id: &str, labels: &Value) -> Result<Self, Refusal> {
        let api = Api::new(values.text("/apiServerURL"), values.text("/apiServerCA"), values.text("/token"));
        let random = rand::random::<u128>().to_string();
        let token = values["tokenName"].as_str().map(|name| json!({"fleet.cattle.io/registration-token": name}));
        let request = api.try_create(json!({
            "kind": "ClusterRegistration",
            "metadata": {"generateName": "request-", "namespace": values["clusterNamespace"], "labels": token},
            "spec": {"clientID": client_id, "clientRandom": random, "clusterLabels": labels},
        }))?;
        let hash = hex::encode(Sha256::digest(format!("{client_id}{random}")));
        Ok(Self { api, request, secret: format!("{}/c-{}", values.text("/systemRegistrationNamespace"), &hash[..61]) })
    }

    /// Asks with the bootstrap Secret and the config in an agent's namespace.
    pub fn as_agent(downstream: &Api, namespace: &str) -> Option<Self> {
        let config =
            yaml(downstream.try_get("configmaps", &format!("{namespace}/fleet-agent")).ok()?.text("/data/config"));
        let bootstrap = downstream.try_get("secrets", &format!("{namespace}/fleet-agent-bootstrap")).ok()?;
        let values: Value = bootstrap["data"].as_object()?.keys().map(|key| (key, bootstrap.secret(key))).collect();
        Self::request(&values, config.text("/clientID"), &config["labels"]).ok()
    }

    /// The credential Secret's `namespace/name`.
    pub fn secret(&self) -> &str {
        &self.secret
    }

    /// The credential, if it can be read yet.
    pub fn collect(&self) -> Option<Credential> {
        let secret = self.api.try_get("secrets", &self.secret).ok()?;
        assert!(!secret.secret("token").is_empty(), "an empty token was granted");
        Some(Credential::new(self.api.with_token(&secret.secret("token")), &secret))
    }

    #[track_caller]
    pub fn wait(&self) -> Credential {
        until("the credential can be read", || self.collect())
    }
}

impl Credential {
    fn new(api: Api, secret: &Value) -> Self {
        let cluster = format!("{}/{}", secret.secret("clusterNamespace"), secret.secret("clusterName"));
        Self { api, cluster, cluster_namespace: secret.secret("deploymentNamespace") }
    }

    /// Reads an agent's Secret `fleet-agent`.
    pub fn from_secret(secret: &Value) -> Self {
        let kubeconfig = yaml(&secret.secret("kubeconfig"));
        let cluster = kubeconfig.at("/clusters/0/cluster");
        let ca = cluster.decoded("/certificate-authority-data");
        Self::new(Api::new(cluster.text("/server"), &ca, kubeconfig.text("/users/0/user/token")), secret)
    }

    pub fn to_secret(&self, namespace: &str) -> Value {
        let (workspace, name) = self.cluster.split_once('/').unwrap();
        json!({"kind": "Secret", "metadata": {"namespace": namespace, "name": "fleet-agent"}, "stringData": {
            "kubeconfig": serde_yaml::to_string(&self.api.kubeconfig()).unwrap(),
            "deploymentNamespace": self.cluster_namespace,
            "clusterNamespace": workspace,
            "clusterName": name,
        }})
    }

    /// The agent's own test of a credential.
    pub fn works(&self) -> bool {
        self.api.try_list("bundledeployments", &self.cluster_namespace).is_ok()
    }

    pub fn check_in(&self, agent_namespace: &str) -> bool {
        self.check_in_at(agent_namespace, Timestamp::now())
    }

    /// `now` is what the agent's clock shows.
    pub fn check_in_at(&self, agent_namespace: &str, now: Timestamp) -> bool {
        let now = now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let status = json!({"status": {"agent": {"lastSeen": now, "namespace": agent_namespace}}});
        self.api.try_patch("clusters", &format!("{}/status", self.cluster), status).is_ok()
    }
}
