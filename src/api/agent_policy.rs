//! AgentPolicy: optional defaults and rules for the agents of one workspace, or of the whole fleet.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1::{Affinity, EnvVar, ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector},
};
use kube::{CustomResource, core::Selector};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    custom::{Custom, Spec},
    key::Key,
    kind::Kind,
    object::ObjectExt,
};
use crate::{
    fleet::{duration::GoDuration, gojson, schemas},
    problem::{Cause, Problem},
};

/// The only name that a policy can have, so that a namespace has at most one.
pub const NAME: &str = "default";
const DURATION: &str = r"^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h))+)$";

/// Each field of a workspace's policy wins over the same field of the one in Fleet's system namespace.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "fleet-agent-operator.io",
    version = "v1alpha1",
    kind = "AgentPolicy",
    namespaced,
    status = "AgentPolicyStatus",
    category = "fleet",
    validation = Rule::new(format!("self.metadata.name == '{NAME}'")).message(format!("an AgentPolicy must be named {NAME}").as_str()),
    doc = "Defaults and rules for the agents of its workspace, or of all if it is in Fleet's system namespace.",
    printcolumn = r#"{"name":"Accepted","type":"string","jsonPath":".status.conditions[?(@.type==\"Accepted\")].status"}"#,
    printcolumn = r#"{"name":"Rollout","type":"string","jsonPath":".status.rollout.phase"}"#,
    printcolumn = r#"{"name":"Updated","type":"integer","jsonPath":".status.rollout.updated"}"#,
    printcolumn = r#"{"name":"Changing","type":"integer","jsonPath":".status.rollout.changing"}"#,
    printcolumn = r#"{"name":"Waiting","type":"integer","jsonPath":".status.rollout.waiting"}"#,
    printcolumn = r#"{"name":"Failed","type":"integer","jsonPath":".status.rollout.failed"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct AgentPolicySpec {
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
    /// Removes the agent of an imported Cluster when that is deleted, and leaves its workloads.
    pub remove_agent_on_delete: Option<bool>,
    /// How long a cluster that does not answer can delay that deletion. The default is 10m.
    #[schemars(regex(pattern = DURATION))]
    pub removal_timeout: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutSpec {
    /// Selects the Clusters that go first.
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
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentPolicyStatus {
    pub observed_generation: i64,
    /// Accepted.
    pub conditions: Vec<Condition>,
    pub rollout: Option<RolloutStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    /// Complete, Progressing, Paused or Halted.
    pub phase: String,
    pub updated: i32,
    /// Changing or soaking.
    pub changing: i32,
    pub waiting: i32,
    pub failed: i32,
    /// Offline, paused, held or invalid. These use no place and no budget.
    pub set_aside: i32,
    /// The first of the failed ones.
    pub failed_clusters: Vec<String>,
}

/// A policy as the cache keeps it.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub key: Key,
    pub uid: Box<str>,
    pub generation: i64,
    pub rules: Result<Rules, Problem>,
    pub status: AgentPolicyStatus,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    // These four are in the form that a Cluster's have.
    pub tolerations: Option<Value>,
    pub affinity: Option<Value>,
    pub resources: Option<Value>,
    pub env: Option<Value>,
    pub hardened: Option<bool>,
    pub holds_restarts: Option<bool>,
    pub pace: Option<Pace>,
    pub removes_agent: Option<bool>,
    pub removal_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pace {
    pub first: Option<Selector>,
    pub max_concurrent: i32,
    pub failure_budget: i32,
    pub soak: Duration,
    pub timeout: Duration,
    pub is_paused: bool,
}

/// The spec before it is checked, so that an invalid one can be reported.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct StoredSpec(Map<String, Value>);

impl Spec for StoredSpec {
    const KIND: Kind = Kind::AgentPolicy;
}

pub type StoredPolicy = Custom<StoredSpec, AgentPolicyStatus>;

impl From<StoredPolicy> for Policy {
    fn from(stored: StoredPolicy) -> Self {
        let (id, uid, generation) = (stored.id(), stored.uid().into(), stored.generation());
        let remedy = "Correct that field. Its agents are left as they are until then.";
        let rules = rules(stored.spec.0).map_err(|fault| Problem::new(Cause::InvalidPolicy, &id, fault, remedy));
        Self { key: id.key, uid, generation, rules, status: stored.status }
    }
}

/// The policies that apply to one Cluster: its workspace's, then the system namespace's.
#[derive(Default)]
pub struct PolicySet(pub [Option<Arc<Policy>>; 2]);

impl PolicySet {
    pub fn for_cluster(cluster: &Key, system_namespace: &str, find: impl Fn(&Key) -> Option<Arc<Policy>>) -> Self {
        Self([cluster.namespace(), system_namespace].map(|namespace| find(&Key::new(namespace, NAME))))
    }

    /// Fails if one of them is invalid.
    pub fn checked(self) -> Result<Self, Problem> {
        self.0.iter().flatten().try_for_each(|policy| policy.rules.as_ref().map(drop).map_err(Problem::clone))?;
        Ok(self)
    }

    /// The workspace's value and the fleet's.
    pub fn each<T>(&self, pick: impl Fn(&Rules) -> Option<T>) -> [Option<T>; 2] {
        self.0.each_ref().map(|policy| pick(policy.as_ref()?.rules.as_ref().ok()?))
    }

    /// The workspace's value, else the fleet's.
    pub fn rule<T>(&self, pick: impl Fn(&Rules) -> Option<T>) -> Option<T> {
        self.each(pick).into_iter().flatten().next()
    }

    /// The policy that paces the Cluster's rollouts.
    pub fn pacer(&self) -> Option<&Policy> {
        self.0.iter().flatten().map(Arc::as_ref).find(|policy| policy.pace().is_some())
    }
}

impl Policy {
    pub fn pace(&self) -> Option<&Pace> {
        self.rules.as_ref().ok()?.pace.as_ref()
    }
}

fn duration(field: &str, text: Option<String>) -> Result<Option<Duration>, String> {
    let parsed = text.map(|text| text.parse::<GoDuration>()).transpose();
    let parsed = parsed.map_err(|_| format!("spec.{field} is not a duration such as 10m"))?;
    Ok(parsed.map(|duration| duration.positive().unwrap_or_default()))
}

fn rules(mut rest: Map<String, Value>) -> Result<Rules, String> {
    let mut default = |field: &str, of| {
        let canonical = rest.remove(field).map(|value| gojson::canonical(&value, of)).transpose();
        canonical.map_err(|error| error.under(&format!("spec.{field}")).to_string())
    };
    let (tolerations, env) = (default("tolerations", &schemas::TOLERATIONS)?, default("env", &schemas::ENV)?);
    let (affinity, resources) = (default("affinity", &schemas::AFFINITY)?, default("resources", &schemas::RESOURCES)?);
    let spec: AgentPolicySpec = serde_path_to_error::deserialize(Value::from(rest))
        .map_err(|error| format!("spec.{} has the wrong type", error.path()))?;
    let pace = |rollout: RolloutSpec| {
        let first = rollout.first.map(Selector::try_from).transpose();
        Ok::<_, String>(Pace {
            first: first.map_err(|_| "spec.rollout.first is not a valid label selector")?,
            max_concurrent: rollout.max_concurrent.unwrap_or(5).max(1),
            failure_budget: rollout.failure_budget.unwrap_or_default(),
            soak: duration("rollout.soak", rollout.soak)?.unwrap_or_default(),
            timeout: duration("rollout.timeout", rollout.timeout)?.unwrap_or(Duration::from_secs(600)),
            is_paused: rollout.paused == Some(true),
        })
    };
    Ok(Rules {
        tolerations,
        affinity,
        resources,
        env,
        hardened: spec.hardened,
        holds_restarts: spec.hold_restarts,
        pace: spec.rollout.map(pace).transpose()?,
        removes_agent: spec.remove_agent_on_delete,
        removal_timeout: duration("removalTimeout", spec.removal_timeout)?,
    })
}
