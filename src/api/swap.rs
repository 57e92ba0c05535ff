//! What is stored about the credential of an agent that we cannot reach, and about its replacement.
//!
//! Later releases must read both records, so fields may be added but never changed.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// On a self-registered Cluster, a [`CredentialRecord`].
pub const CREDENTIAL_ANNOTATION: &str = "fleet-agent-operator.io/credential";
/// On a swap's token, the [`Swap`]. On the agent's pod template and its Secret, the id of the swap behind them.
pub const SWAP_ANNOTATION: &str = "fleet-agent-operator.io/swap";
/// On a Cluster, the name of the Secret that holds a credential for another management cluster.
pub const MOVE_TO_ANNOTATION: &str = "fleet-agent-operator.io/move-to";
/// What that other cluster has seen, which ours cannot: [`ROUTE_WORKS`], and then [`ARRIVED`].
pub const MOVE_PROGRESS_ANNOTATION: &str = "fleet-agent-operator.io/move-progress";
pub const ROUTE_WORKS: &str = "RouteWorks";
/// Takes the place of [`ROUTE_WORKS`] while the other cluster lacks one of the workloads.
pub const WOULD_UNINSTALL: &str = "WouldUninstall";
pub const ARRIVED: &str = "Arrived";

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CredentialRecord {
    /// The `redeployAgentGeneration` that was served.
    pub generation: i64,
    /// A digest of the registration that the URL and CA go with.
    pub registration: String,
    /// The management URL, and a digest of the CA.
    pub url: String,
    pub ca: String,
    /// A move has taken the agent there. Otherwise they are only what was configured when it registered.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_arrived: bool,
    /// The id of the last swap that has ended, and of the last that has restarted the agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_move: Option<FailedMove>,
}

/// It is not tried again until the destination changes or, for a URL or CA, the generation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct FailedMove {
    pub to: String,
    pub generation: i64,
    pub ending: Ending,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Swap {
    pub purpose: Purpose,
    /// The Cluster's `redeployAgentGeneration` when it began.
    pub generation: i64,
    /// For a move, a digest of the URL and CA. For a departure, the name of its Secret.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub to: String,
    /// A move sets those that change. The agent keeps its own for the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    pub step: Step,
    /// When the step began.
    pub since: Timestamp,
    /// Since when the test of the route has run while the agent was in touch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tried_at: Option<Timestamp>,
}

/// The names of these three are public: they appear in reports and metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, strum::EnumIter, strum::IntoStaticStr)]
pub enum Purpose {
    /// For a raised `redeployAgentGeneration`.
    Rotation,
    /// For `rotateCredentialsAfter`.
    ScheduledRotation,
    /// To another URL or CA of this management cluster.
    Move,
    /// To another management cluster.
    Departure,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Deserialize,
    Serialize,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
pub enum Step {
    TestingRoute,
    Issuing,
    /// From here on the credential may be on the site, so the swap can no longer be called off.
    Shipping,
    Restarting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, strum::EnumIter, strum::IntoStaticStr)]
pub enum Ending {
    Arrived,
    /// The new credential did not work, and the agent has registered again on its old route.
    FellBack,
    RouteFailed,
    Cancelled,
}

impl Purpose {
    pub fn has_new_route(self) -> bool {
        matches!(self, Self::Move | Self::Departure)
    }
}

/// The text of either annotation.
pub fn stored(record: &impl Serialize) -> String {
    let mut fields = json!(record);
    fields["version"] = Value::from(VERSION);
    fields.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_formats_read_and_write_unchanged() {
        let record = r#"{"ca":"none","ended":"a","failedMove":{"ending":"FellBack","generation":2,"to":"t"},"generation":1,"hasArrived":true,"registration":"r","restart":"b","url":"u","version":1}"#;
        assert_eq!(stored(&serde_json::from_str::<CredentialRecord>(record).unwrap()), record);
        let swap = r#"{"ca":"c","generation":1,"purpose":"Move","since":"2026-01-01T00:00:00Z","step":"TestingRoute","to":"t","triedAt":"2026-01-01T00:00:01Z","url":"u","version":1}"#;
        assert_eq!(stored(&serde_json::from_str::<Swap>(swap).unwrap()), swap);
    }
}
