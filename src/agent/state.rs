//! What the live objects cannot tell, kept in one annotation on the agent's ConfigMap.
//!
//! This is stored data: later releases must read it, so fields may be added but never changed.

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::endpoint::normalised_url;
use crate::{api::ObjectExt, digest::Digest, fleet::names};

pub const ANNOTATION: &str = "fleet-agent-operator.io/state";
const VERSION: u32 = 1;
/// A namespace move leaves one entry. More than a few can only be a hostile cluster's doing.
const MAX_OTHER_NAMESPACES: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct State {
    pub version: u32,
    /// The `redeployAgentGeneration` that was served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<i64>,
    /// The digest of the CA that the agent was given. It may drop the CA from its credential.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    /// Other namespaces in which this agent has objects, during a move.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<Restart>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#move: Option<Move>,
    /// The [`owner_mark`] of the Cluster that last wrote the ConfigMap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

/// A restored or recreated Cluster has a new UID, so this tells it from the original.
pub fn owner_mark(cluster_uid: &str) -> String {
    Digest::of(cluster_uid).to_string()
}

/// A move to another management URL, CA or TLS mode, with what it takes to undo it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Move {
    /// A digest of the new URL, CA and TLS mode.
    pub to: String,
    pub since: String,
    /// The agent did not arrive, and is not sent there again unless a redeploy is forced.
    #[serde(rename = "rolledBack")]
    pub is_rolled_back: bool,
    /// Digests of the old credential's token and CA, and the old TLS mode.
    pub credential: String,
    pub ca: Option<String>,
    pub tls_mode: String,
    /// The endpoint stays, and only the credential is new.
    #[serde(rename = "rotation", skip_serializing_if = "std::ops::Not::not")]
    pub is_rotation: bool,
}

impl Move {
    /// The value of [`Move::to`].
    pub fn destination(url: &str, ca_digest: &str, tls_mode: &str) -> Digest {
        Digest::of_json(&json!([normalised_url(url), ca_digest, tls_mode]))
    }
}

/// A restart, recorded before it begins. It is over when the objects that it names are gone, so
/// there is no write to mark it done, and a crash can neither lose it nor repeat it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Restart {
    /// The UIDs of the pods to replace.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// The digest of their pod template. Once that changes, the rollout replaces them.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub template: String,
    /// The UID of the credential to set aside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<String>,
}

impl State {
    /// An annotation that is missing or unreadable says nothing, and so causes nothing.
    pub fn of(config_map: &ConfigMap) -> Self {
        let mut state: Self =
            config_map.annotation(ANNOTATION).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        state.namespaces.retain(|namespace| names::is_dns_label(namespace));
        state.namespaces.truncate(MAX_OTHER_NAMESPACES);
        state
    }

    pub fn written_to(&self, config_map: ConfigMap) -> ConfigMap {
        let text = serde_json::to_string(&Self { version: VERSION, ..self.clone() }).unwrap_or_default();
        config_map.with_annotation(ANNOTATION, &text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_reads_and_writes_unchanged() {
        let stored = r#"{"version":1,"generation":3,"ca":"none","namespaces":["old"],"step":{"pods":["p"],"template":"t","credential":"c"}}"#;
        let config_map = ConfigMap::default().with_annotation(ANNOTATION, stored);
        let state = State::of(&config_map);
        assert_eq!(state.generation, Some(3));
        assert_eq!(state.written_to(ConfigMap::default()), config_map);
    }
}
