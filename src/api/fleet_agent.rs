//! FleetAgent: the operator's report on one Cluster's agent.

use std::collections::BTreeMap;

use arcstr::ArcStr;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Kind, RawObject, pool};
use crate::digest::Digest;

pub const READY: &str = "Ready";
pub const DEPLOYED: &str = "Deployed";
pub const HEALTHY: &str = "Healthy";
const CONDITIONS: [&str; 3] = [READY, DEPLOYED, HEALTHY];

/// There is nothing to set: edit the Cluster of the same name.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "fleet-agent-operator.io",
    version = "v1alpha1",
    kind = "FleetAgent",
    namespaced,
    status = "FleetAgentStatus",
    category = "fleet",
    doc = "The operator's report on the agent of the Cluster with the same name. It holds no secrets.",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.applied.version"}"#,
    printcolumn = r#"{"name":"Change","type":"string","jsonPath":".status.changes[0].kind"}"#,
    printcolumn = r#"{"name":"Because","type":"string","jsonPath":".status.changes[0].reasons[0].field"}"#,
    printcolumn = r#"{"name":"Changed","type":"date","jsonPath":".status.changes[0].time"}"#,
    printcolumn = r#"{"name":"Image","type":"string","priority":1,"jsonPath":".status.applied.image"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
pub struct FleetAgentSpec {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FleetAgentStatus {
    /// The generation of the Cluster that this report describes.
    pub observed_generation: i64,
    /// Ready, Deployed and Healthy. Their observedGeneration is the Cluster's.
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub details: Details,
    /// What the agent was last given, or found to have.
    pub applied: Option<Applied>,
    /// The last ten changes, newest first.
    pub changes: Vec<Change>,
    /// Why a change is held, if one is.
    pub hold: Option<Held>,
    /// The cluster's place in a fleet-wide change, from when it may begin until it has proved itself.
    pub turn: Option<Turn>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    /// The effective settings. While the input is invalid, these are the last valid ones.
    pub settings: Vec<Setting>,
    /// Things worth knowing that stop nothing.
    pub notes: Vec<String>,
    /// Set while the agent is on an earlier management URL or CA: Moving, or NeedsHand if it registered itself.
    pub old_endpoint: Option<String>,
    #[serde(flatten)]
    pub evidence: Evidence,
}

/// What an earlier look has shown, and a later one may be unable to. It only ever prevents writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Evidence {
    /// Set once another management cluster has taken the agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken_over: Option<TakenOver>,
    /// A digest for each object that the cluster's admission has changed, of what was wanted and what was stored.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub admitted: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TakenOver {
    /// The other management cluster's URL. Empty if the agent's objects did not tell.
    #[serde(rename = "apiServerURL")]
    pub api_server_url: String,
    /// The Cluster's at that time. Raising it takes the agent back.
    pub redeploy_agent_generation: i64,
}

/// Twice the number of objects that an agent usually has.
const MAX_ADMITTED: usize = 16;

impl Evidence {
    pub fn note_admitted(&mut self, digest: Option<Digest>) {
        if let Some(digest) = digest.map(|digest| digest.to_string()).filter(|it| !self.admitted.contains(it)) {
            self.admitted.insert(0, digest);
            self.admitted.truncate(MAX_ADMITTED);
        }
    }

    /// For keeping: most agents have none.
    pub fn boxed(&self) -> Option<Box<Self>> {
        (*self != Self::default()).then(|| Box::new(self.clone()))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Held {
    pub reason: String,
    /// When the hold ends at the latest.
    pub until: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct Turn {
    pub phase: Phase,
    pub since: Time,
    /// The digest of the settings that the turn is for.
    pub target: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum Phase {
    Admitted,
    Changing,
    Soaking,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct Setting {
    pub name: String,
    /// The value, or its digest if it may be secret.
    pub value: String,
    /// Where the value comes from.
    pub source: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Applied {
    /// Covers every setting. It can spare a look at the cluster, but never causes a write.
    pub digest: String,
    pub image: String,
    /// The Fleet version whose manifest the agent has.
    pub version: String,
    pub namespace: String,
    #[serde(rename = "apiServerURL")]
    pub api_server_url: String,
    /// A digest.
    #[serde(rename = "apiServerCA")]
    pub api_server_ca: String,
    /// For an agent that registered itself, a digest of the registration that the URL and CA go with.
    pub registration: Option<String>,
    /// Under a paced rollout, a digest of the settings that the Cluster shares with its workspace.
    pub shared: Option<String>,
    /// The longest interval at which the agent may still be checking in.
    #[serde(rename = "checkinSeconds")]
    pub checkin_seconds: i64,
    /// The source of each setting that was not built in.
    pub sources: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Change {
    pub time: Time,
    /// Update, Restart, Rollout or Reregister.
    pub kind: String,
    /// It put back what the agent had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repair: bool,
    pub reasons: Vec<ChangeReason>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChangeReason {
    /// The setting or object that differed.
    pub field: String,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old_source: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_source: Option<String>,
}

/// What the cache keeps of a FleetAgent: enough to tell that a report need not be written, and to
/// write its conditions without a read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReportSummary {
    pub uid: Box<str>,
    pub cluster_uid: ArcStr,
    pub conditions: Digest,
    pub settings: Digest,
    pub applied: Digest,
    pub applied_digest: Option<Digest>,
    pub applied_namespace: ArcStr,
    pub applied_image: ArcStr,
    /// Whether the applied URL or CA came from the kubeconfig Secret, or was held for want of any.
    pub has_own_endpoint: bool,
    pub evidence: Option<Box<Evidence>>,
    /// The applied URL and CA.
    pub endpoint: [ArcStr; 2],
    pub registration: Option<Digest>,
    pub shared: Option<Digest>,
    pub checkin_period: std::time::Duration,
    pub changed_at: Option<jiff::Timestamp>,
    pub turn: Option<Box<Turn>>,
    pub work_deadline: Option<jiff::Timestamp>,
    pub repairs: Option<Box<Streak>>,
    /// In the order of [`CONDITIONS`].
    marks: [Mark; 3],
}

/// A condition without its message. It is blank if there is no such condition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Mark {
    status: ArcStr,
    reason: ArcStr,
    since: jiff::Timestamp,
}

/// Repairs of the same thing, one after another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Streak {
    pub field: Digest,
    pub count: u32,
    pub last: jiff::Timestamp,
}

/// A repair that held for this long has helped.
const LASTING: jiff::SignedDuration = jiff::SignedDuration::from_hours(8);

fn streak(changes: &[Change]) -> Option<Streak> {
    let field =
        |change: &Change| change.reasons.first().filter(|_| change.repair).map(|reason| Digest::of(&reason.field));
    let newest = changes.first()?;
    let repeats = changes
        .windows(2)
        .take_while(|pair| field(&pair[1]) == field(newest) && pair[0].time.0.duration_since(pair[1].time.0) < LASTING);
    Some(Streak { field: field(newest)?, count: repeats.count() as u32 + 1, last: newest.time.0 })
}

impl ReportSummary {
    pub fn from_raw(raw: &RawObject) -> Self {
        let status: FleetAgentStatus = RawObject::lenient(&raw.status);
        let mark = |condition: &Condition| Mark {
            status: pool::shared(&condition.status),
            reason: pool::shared(&condition.reason),
            since: condition.last_transition_time.0,
        };
        let applied = status.applied.clone().unwrap_or_default();
        Self {
            uid: raw.uid().into(),
            cluster_uid: raw.owner(Kind::Cluster).map(|owner| pool::shared(&owner.uid)).unwrap_or_default(),
            conditions: conditions_digest(&status.conditions),
            settings: digest(&status.details),
            applied: digest(&applied),
            applied_digest: Digest::parse(&applied.digest),
            applied_namespace: pool::shared(&applied.namespace),
            applied_image: pool::shared(&applied.image),
            has_own_endpoint: (["apiServerURL", "apiServerCA"].iter().filter_map(|name| applied.sources.get(*name)))
                .any(|source| matches!(source.as_str(), "Secret" | "Deployed")),
            evidence: status.details.evidence.boxed(),
            endpoint: [&applied.api_server_url, &applied.api_server_ca].map(|text| pool::shared(text)),
            registration: applied.registration.as_deref().and_then(Digest::parse),
            shared: applied.shared.as_deref().and_then(Digest::parse),
            checkin_period: std::time::Duration::from_secs(applied.checkin_seconds.try_into().unwrap_or_default()),
            changed_at: status.changes.first().map(|change| change.time.0),
            turn: status.turn.clone().map(Box::new),
            work_deadline: status
                .hold
                .as_ref()
                .filter(|hold| hold.reason == "WorkInProgress")
                .and_then(|hold| Some(hold.until.as_ref()?.0)),
            repairs: streak(&status.changes).map(Box::new),
            marks: CONDITIONS.map(|of_type| status.condition(of_type).map(mark).unwrap_or_default()),
        }
    }

    /// Whether the agent has ever been found with all its settings.
    pub fn was_ever_applied(&self) -> bool {
        !self.applied_namespace.is_empty()
    }

    /// The reason of the Ready condition.
    pub fn state(&self) -> &str {
        &self.marks[0].reason
    }

    pub fn deployed_reason(&self) -> &str {
        &self.marks[1].reason
    }

    pub fn conditions_without_messages(&self) -> Vec<Condition> {
        let condition = |(of_type, mark): (&str, &Mark)| Condition {
            type_: of_type.to_owned(),
            status: mark.status.to_string(),
            reason: mark.reason.to_string(),
            message: String::new(),
            observed_generation: None,
            last_transition_time: Time(mark.since),
        };
        CONDITIONS.into_iter().zip(&self.marks).map(condition).collect()
    }
}

impl FleetAgentStatus {
    pub fn condition(&self, of_type: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == of_type)
    }
}

pub fn digest(part: &impl Serialize) -> Digest {
    Digest::of(serde_json::to_vec(part).unwrap_or_default())
}

/// Leaves out the transition times, which a new report inherits.
pub fn conditions_digest(conditions: &[Condition]) -> Digest {
    let timeless = conditions.iter().map(|c| (&c.type_, &c.status, &c.reason, &c.message, c.observed_generation));
    digest(&timeless.collect::<Vec<_>>())
}
