//! AgentPolicy: optional defaults and rules for the agents of one workspace, or of the whole fleet.

use std::fmt;

use k8s_openapi::{
    api::core::v1::{Affinity, EnvVar, ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time},
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    custom::{Custom, Spec},
    kind::Kind,
};

pub const ACCEPTED: &str = "Accepted";
pub const ROLLOUT_COMPLETE: &str = "RolloutComplete";
/// The stage of the Clusters that no other selects.
pub const LAST_STAGE: &str = "(others)";
const DURATION: &str = r"^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h))+)$";

/// Each field is taken from the first policy that selects the Cluster and has it: the workspace's before those in
/// Fleet's system namespace, then by higher priority, then by name.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "fleet-agent-operator.io",
    version = "v1alpha1",
    kind = "AgentPolicy",
    namespaced,
    status = "AgentPolicyStatus",
    category = "fleet",
    doc = "Defaults and rules for the agents of its workspace, or of all if it is in Fleet's system namespace.",
    printcolumn = r#"{"name":"Accepted","type":"string","jsonPath":".status.conditions[?(@.type==\"Accepted\")].status"}"#,
    printcolumn = r#"{"name":"Rollout","type":"string","jsonPath":".status.rollout.phase"}"#,
    printcolumn = r#"{"name":"Updated","type":"integer","jsonPath":".status.rollout.updated"}"#,
    printcolumn = r#"{"name":"Changing","type":"integer","jsonPath":".status.rollout.changing"}"#,
    printcolumn = r#"{"name":"Waiting","type":"integer","jsonPath":".status.rollout.waiting"}"#,
    printcolumn = r#"{"name":"Failed","type":"integer","jsonPath":".status.rollout.failed"}"#,
    printcolumn = r#"{"name":"Aside","type":"integer","jsonPath":".status.rollout.setAside"}"#,
    printcolumn = r#"{"name":"Priority","type":"integer","priority":1,"jsonPath":".spec.priority"}"#,
    printcolumn = r#"{"name":"Next-Window","type":"string","priority":1,"jsonPath":".status.nextWindow"}"#,
    printcolumn = r#"{"name":"Next-Step","type":"string","priority":1,"jsonPath":".status.rollout.nextStep"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct AgentPolicySpec {
    /// The Clusters that the policy applies to. The default is all.
    pub cluster_selector: Option<LabelSelector>,
    /// Of two policies in one namespace, the higher wins. The default is 0.
    pub priority: Option<i32>,
    /// Pins the agent's image, whatever the fleet-controller ConfigMap names.
    pub image: Option<String>,
    /// A strategic merge patch for the agent's pod template, which is applied last.
    #[serde(default)]
    #[schemars(schema_with = "any_object")]
    pub pod_template: Option<Map<String, Value>>,
    /// Restarts of working agents begin only inside one of these. An empty list means at any time.
    #[schemars(length(max = 50))]
    pub windows: Option<Vec<WindowSpec>>,
    /// For Clusters without agentTolerations.
    pub tolerations: Option<Vec<Toleration>>,
    /// For Clusters without agentAffinity.
    pub affinity: Option<Affinity>,
    /// For Clusters without agentResources.
    pub resources: Option<ResourceRequirements>,
    /// For Clusters without agentEnvVars.
    pub env: Option<Vec<EnvVar>>,
    /// Makes the agent's pod fit the restricted Pod Security level.
    pub hardened: Option<bool>,
    /// Holds every restart that is neither forced nor needed to bring a lost agent back.
    pub hold_restarts: Option<bool>,
    /// Paces changes to the whole fleet's settings.
    pub rollout: Option<RolloutSpec>,
    /// Gives an agent a new credential once its present one is this old. 0 means never, which is the default.
    #[schemars(regex(pattern = DURATION))]
    pub rotate_credentials_after: Option<String>,
    /// Moves agents that registered themselves when the ConfigMap's management URL or CA changes.
    pub move_self_registered: Option<bool>,
    /// Removes the agent of an imported Cluster when that is deleted, and leaves its workloads.
    pub remove_agent_on_delete: Option<bool>,
    /// The same for an agent that registered itself, which is asked to remove itself.
    pub remove_self_registered_on_delete: Option<bool>,
    /// How long a cluster that does not answer can delay that deletion. The default is 10m.
    #[schemars(regex(pattern = DURATION))]
    pub removal_timeout: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutSpec {
    /// Groups of Clusters that change in this order, before all others. Nobody passes an unfinished stage.
    #[schemars(length(max = 50))]
    pub stages: Option<Vec<StageSpec>>,
    /// Selects the Clusters that go first within their stage. The others pass one that is set aside.
    pub first: Option<LabelSelector>,
    /// How many clusters may be changing or soaking at once. The default is 5.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_concurrent: Option<i32>,
    /// How many clusters may fail before the rollout halts. The default is 0.
    #[schemars(range(min = 0, max = 100_000))]
    pub failure_budget: Option<i32>,
    /// How long a cluster must stay well before the next takes its place. The default is 0.
    #[schemars(regex(pattern = DURATION))]
    pub soak: Option<String>,
    /// How long an agent has to check in after its change. The default is 10m.
    #[schemars(regex(pattern = DURATION))]
    pub timeout: Option<String>,
    /// Starts no further cluster.
    pub paused: Option<bool>,
    /// What happens when more have failed than the budget allows. The default is Halt.
    pub on_failure: Option<OnFailure>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct StageSpec {
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// A Cluster belongs to the first stage that selects it.
    pub selector: LabelSelector,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum OnFailure {
    Halt,
    RollBack,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WindowSpec {
    /// When the window opens, as five cron fields: "0 2 * * *".
    #[schemars(length(max = 200))]
    pub schedule: String,
    /// How long it stays open.
    #[schemars(regex(pattern = DURATION))]
    pub duration: String,
    /// A name such as Europe/Berlin. The default is UTC.
    pub time_zone: Option<String>,
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentPolicyStatus {
    pub observed_generation: i64,
    /// Accepted, and RolloutComplete if the policy has a rollout.
    pub conditions: Vec<Condition>,
    pub rollout: Option<RolloutStatus>,
    /// When the next of the policy's windows opens.
    pub next_window: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    /// Complete, Progressing, Paused, Halted, RollingBack or RolledBack.
    pub phase: String,
    /// What happens next, or what is needed.
    pub next_step: String,
    /// When the first cluster had its turn. It is cleared when the rollout is complete.
    pub started_at: Option<Time>,
    #[serde(flatten)]
    pub counts: Counts,
    /// The first of the failed ones.
    pub failed_clusters: Vec<String>,
    /// The same, with their causes.
    pub failures: Vec<Mention>,
    /// The first of those that are set aside.
    pub set_aside_clusters: Vec<Mention>,
    /// In order, and then all other Clusters. Empty if the policy has no stages.
    pub stages: Vec<StageStatus>,
    pub rollback: Option<RollbackStatus>,
}

// Every Cluster is in exactly one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    /// They have their settings, and have checked in with them.
    pub updated: i32,
    /// Changing, soaking or being rolled back.
    pub changing: i32,
    /// For a turn, a stage or a window.
    pub waiting: i32,
    pub failed: i32,
    /// Offline, paused, held, invalid, or yet to check in. These use no place and no budget.
    pub set_aside: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct StageStatus {
    pub name: String,
    pub finished: bool,
    #[serde(flatten)]
    pub counts: Counts,
    /// The first of the Clusters that keep it unfinished.
    pub unfinished_clusters: Vec<Mention>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct RollbackStatus {
    /// Agents that are back on what they last ran well with.
    pub returned: i32,
    /// Agents that are not back yet.
    pub remaining: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Mention {
    pub cluster: String,
    pub cause: String,
}

/// The values of [`RolloutStatus::phase`].
pub mod phase {
    pub const COMPLETE: &str = "Complete";
    pub const PROGRESSING: &str = "Progressing";
    pub const PAUSED: &str = "Paused";
    pub const HALTED: &str = "Halted";
    pub const ROLLING_BACK: &str = "RollingBack";
    pub const ROLLED_BACK: &str = "RolledBack";
}

impl AgentPolicyStatus {
    pub fn condition(&self, of_type: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == of_type)
    }
}

impl RolloutStatus {
    /// Whether more have failed than the budget allows.
    pub fn has_failed(&self) -> bool {
        [phase::HALTED, phase::ROLLING_BACK, phase::ROLLED_BACK].contains(&&*self.phase)
    }
}

impl Counts {
    /// By the names that metrics and commands show.
    pub fn named(self) -> [(&'static str, i32); 5] {
        let Self { updated, changing, waiting, failed, set_aside } = self;
        [
            ("updated", updated),
            ("changing", changing),
            ("waiting", waiting),
            ("failed", failed),
            ("setAside", set_aside),
        ]
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { updated, changing, waiting, failed, set_aside } = self;
        write!(f, "{updated} updated, {changing} changing, {waiting} waiting, {failed} failed, {set_aside} set aside")
    }
}

/// The spec before it is checked, so that an invalid one can be reported.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct StoredSpec(pub Map<String, Value>);

impl Spec for StoredSpec {
    const KIND: Kind = Kind::AgentPolicy;
}

pub type StoredPolicy = Custom<StoredSpec, AgentPolicyStatus>;
