//! An AgentPolicy's spec, checked and parsed.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt as _};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{pod_template::PodTemplate, window::Window};
use crate::{
    api::{
        Key, Kind, ObjectExt,
        agent_policy::{AgentPolicySpec, AgentPolicyStatus, OnFailure, RolloutSpec, StoredPolicy},
    },
    fleet::{duration::GoDuration, gojson, image, schemas, version::Version},
    json::{self, JsonExt},
    problem::{Cause, Problem},
};

/// A policy as the cache keeps it.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub key: Key,
    pub uid: Box<str>,
    pub generation: i64,
    /// One that is invalid selects every Cluster, so that none slips past the policy.
    pub selector: Selector,
    pub priority: i32,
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
    pub image: Option<String>,
    pub pod_template: Option<PodTemplate>,
    pub holds_restarts: Option<bool>,
    pub windows: Option<Vec<Window>>,
    pub pace: Option<Pace>,
    /// Zero means never.
    pub rotates_after: Option<Duration>,
    pub moves_self_registered: Option<bool>,
    pub removes_agent: Option<bool>,
    pub removes_self_registered: Option<bool>,
    pub removal_timeout: Option<Duration>,
}

/// `spec.rollout`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pace {
    pub stages: Vec<(String, Selector)>,
    pub first: Option<Selector>,
    pub max_concurrent: i32,
    pub failure_budget: i32,
    pub soak: Duration,
    pub timeout: Duration,
    pub is_paused: bool,
    pub rolls_back: bool,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            stages: Vec::new(),
            first: None,
            max_concurrent: 5,
            failure_budget: 0,
            soak: Duration::ZERO,
            timeout: Duration::from_mins(10),
            is_paused: false,
            rolls_back: false,
        }
    }
}

impl Pace {
    /// The index of the first stage that selects these labels, or one past the last.
    pub fn stage_of(&self, labels: &BTreeMap<String, String>) -> usize {
        self.stages.iter().position(|(_, selector)| selector.matches(labels)).unwrap_or(self.stages.len())
    }
}

impl From<StoredPolicy> for Policy {
    fn from(stored: StoredPolicy) -> Self {
        let (key, uid, generation, spec) = (stored.key(), stored.uid().into(), stored.generation(), stored.spec.0);
        let selector = selector("clusterSelector", lone(&spec, "clusterSelector").unwrap_or_default());
        let priority = lone(&spec, "priority").unwrap_or_default();
        let rules = selector.clone().and_then(|_| rules(spec)).map_err(|fault| Self::invalid(&key, &fault));
        Self { key, uid, generation, selector: selector.unwrap_or_default(), priority, rules, status: stored.status }
    }
}

impl Policy {
    pub fn invalid(key: &Key, fault: &str) -> Problem {
        let remedy = "Correct that field. Its agents are left as they are until then.";
        Problem::new(Cause::InvalidPolicy, Kind::AgentPolicy.id(key), fault, remedy)
    }

    pub fn pace(&self) -> Option<&Pace> {
        self.rules.as_ref().ok()?.pace.as_ref()
    }

    /// Fails if the policy pins an agent that this Fleet controller cannot work with.
    pub fn check_pin(&self, controller: Option<Version>) -> Result<(), Problem> {
        let pinned = self.rules.as_ref().ok().and_then(|rules| Version::of_image(rules.image.as_ref()?));
        let fault = pinned.zip(controller).and_then(|(agent, controller)| agent.mismatch_with(controller));
        fault.map_or(Ok(()), |fault| Err(Self::invalid(&self.key, &format!("spec.image {fault}"))))
    }
}

/// A field that is needed even if the rest of the spec is invalid.
fn lone<T: DeserializeOwned>(spec: &Map<String, Value>, field: &str) -> Option<T> {
    T::deserialize(spec.get(field)?).ok()
}

fn selector(field: &str, given: LabelSelector) -> Result<Selector, String> {
    Selector::try_from(given).map_err(|_| format!("spec.{field} is not a valid label selector"))
}

fn duration(field: &str, text: Option<String>) -> Result<Option<Duration>, String> {
    let parsed = text.map(|text| text.parse::<GoDuration>()).transpose();
    let parsed = parsed.map_err(|_| format!("spec.{field} is not a duration such as 10m or 48h"))?;
    Ok(parsed.map(|duration| duration.positive().unwrap_or_default()))
}

fn rules(mut rest: Map<String, Value>) -> Result<Rules, String> {
    let mut default = |field: &str, of| {
        let canonical = rest.remove(field).map(|value| gojson::canonical(&value, of)).transpose();
        canonical.map_err(|error| error.under(&format!("spec.{field}")).to_string())
    };
    let (tolerations, env) = (default("tolerations", &schemas::TOLERATIONS)?, default("env", &schemas::ENV)?);
    let (affinity, resources) = (default("affinity", &schemas::AFFINITY)?, default("resources", &schemas::RESOURCES)?);
    let rest = Value::from(rest);
    let spec: AgentPolicySpec = serde_path_to_error::deserialize(&rest)
        .map_err(|error| format!("spec.{} {}", error.path(), json::expectation(error.inner())))?;
    // In a file that no API server has checked, a slip here would select every Cluster, or move a window.
    for part in ["/clusterSelector", "/windows", "/rollout/stages"] {
        if let Some(path) = json::dropped(rest.at(part), serde_json::json!(spec).at(part)) {
            return Err(format!("spec{}{path} is not a known field", part.replace('/', ".")));
        }
    }
    let window = |(at, given)| Window::parse(given).map_err(|fault| format!("spec.windows[{at}].{fault}"));
    Ok(Rules {
        tolerations,
        affinity,
        resources,
        env,
        hardened: spec.hardened,
        image: spec.image.map(|image| pinned_image(image.trim())).transpose()?,
        pod_template: spec.pod_template.map(|patch| PodTemplate::parse(patch.into())).transpose()?,
        holds_restarts: spec.hold_restarts,
        windows: spec.windows.map(|all| all.into_iter().enumerate().map(window).collect()).transpose()?,
        pace: spec.rollout.map(pace).transpose()?,
        rotates_after: duration("rotateCredentialsAfter", spec.rotate_credentials_after)?,
        moves_self_registered: spec.move_self_registered,
        removes_agent: spec.remove_agent_on_delete,
        removes_self_registered: spec.remove_self_registered_on_delete,
        removal_timeout: duration("removalTimeout", spec.removal_timeout)?,
    })
}

fn pinned_image(text: &str) -> Result<String, String> {
    if !image::is_reference(text) {
        return Err("spec.image is not an image such as rancher/fleet-agent:v0.16.1".to_owned());
    }
    match Version::of_image(text).filter(|version| !version.is_supported()) {
        Some(version) => Err(format!("spec.image {}", version.unsupported())),
        None => Ok(text.to_owned()),
    }
}

fn pace(rollout: RolloutSpec) -> Result<Pace, String> {
    let (defaults, mut stages) = (Pace::default(), Vec::<(String, Selector)>::new());
    for (at, stage) in rollout.stages.into_iter().flatten().enumerate() {
        // It becomes a label of metrics.
        let is_plain = stage.name.chars().all(|c| c.is_alphanumeric() || " -_.".contains(c)) && !stage.name.is_empty();
        if !is_plain || stages.iter().any(|(name, _)| *name == stage.name) {
            let rule = "must be unique, and hold only letters, digits, spaces, dots, hyphens and underscores";
            return Err(format!("spec.rollout.stages[{at}].name {rule}"));
        }
        stages.push((stage.name, selector(&format!("rollout.stages[{at}].selector"), stage.selector)?));
    }
    Ok(Pace {
        stages,
        first: rollout.first.map(|first| selector("rollout.first", first)).transpose()?,
        max_concurrent: rollout.max_concurrent.unwrap_or(defaults.max_concurrent).max(1),
        failure_budget: rollout.failure_budget.unwrap_or(defaults.failure_budget),
        soak: duration("rollout.soak", rollout.soak)?.unwrap_or(defaults.soak),
        timeout: duration("rollout.timeout", rollout.timeout)?.unwrap_or(defaults.timeout),
        is_paused: rollout.paused == Some(true),
        rolls_back: rollout.on_failure == Some(OnFailure::RollBack),
    })
}
