//! The Bundle through which an agent removes itself, and the steps of that.
//!
//! The step is an annotation of that Bundle. Later releases must read it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::charts::Parcel;
use crate::{
    api::{JsonObject, Kind, ObjectExt, bundle::Errand},
    fleet::names,
    time,
};

const TEMPLATE: &str = include_str!("templates/removal.yaml");
const ANNOTATION: &str = "fleet-agent-operator.io/removal";
/// What Fleet's agent chart calls its ClusterRole, whatever the namespace.
const CHART_ROLE: &str = "fleet-agent-system-fleet-agent-role";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Step {
    /// The agent's ClusterRole becomes the owner of its other objects.
    Adopting,
    /// That ClusterRole has left the chart.
    Deleting,
    /// Fleet passed that on at this time. An agent that has removed itself cannot say so.
    Delivered(Timestamp),
}

pub struct Facts {
    /// The agent still has its own BundleDeployment, from which it would install itself again.
    pub has_own_deployment: bool,
    pub step: Option<Step>,
    /// The BundleDeployment has the Bundle's present content, and the agent has applied that.
    pub is_delivered: bool,
    pub is_applied: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Write(Step),
    /// For what, as the rest of a sentence.
    Wait(&'static str),
    /// The agent needs its credential until then, to fetch the last chart.
    DoneAt(Timestamp),
}

pub fn next(facts: &Facts, grace: Duration, now: Timestamp) -> Next {
    match facts.step {
        None if facts.has_own_deployment => Next::Wait("Fleet to withdraw the agent's own Bundle"),
        None => Next::Write(Step::Adopting),
        Some(Step::Delivered(at)) => Next::DoneAt(time::after(at, grace)),
        Some(_) if !facts.is_delivered => Next::Wait("Fleet to pass on the Bundle that removes the agent"),
        Some(Step::Adopting) if !facts.is_applied => Next::Wait("the agent to apply the Bundle that removes it"),
        Some(Step::Adopting) => Next::Write(Step::Deleting),
        Some(Step::Deleting) => Next::Write(Step::Delivered(now)),
    }
}

pub fn step_of(bundle: &JsonObject) -> Option<Step> {
    serde_json::from_str(bundle.annotation(ANNOTATION)?).ok()
}

pub fn bundle(parcel: &Parcel, step: Step) -> JsonObject {
    let namespace = parcel.agent_namespace;
    let object = |(kind, namespace, name): (Kind, &str, &str)| json!({"apiVersion": kind.api_version(), "kind": kind.name(), "namespace": namespace, "name": name});
    let (binding, chart_binding) = (names::agent_role_binding(namespace), format!("{CHART_ROLE}-binding"));
    let objects = [
        (Kind::Deployment, namespace, names::AGENT),
        (Kind::StatefulSet, namespace, names::AGENT),
        (Kind::Service, namespace, names::AGENT),
        (Kind::ServiceAccount, namespace, names::AGENT),
        (Kind::ConfigMap, namespace, names::AGENT),
        (Kind::Secret, namespace, names::AGENT),
        (Kind::Secret, namespace, names::BOOTSTRAP_SECRET),
        (Kind::NetworkPolicy, namespace, names::NETWORK_POLICY),
        (Kind::PodDisruptionBudget, namespace, names::DISRUPTION_BUDGET),
        (Kind::ClusterRoleBinding, "", &binding),
    ];
    let chart_rights = [(Kind::ClusterRole, "", CHART_ROLE), (Kind::ClusterRoleBinding, "", &chart_binding)];
    let values = json!({
        "role": names::agent_role(namespace),
        "isFinal": step != Step::Adopting,
        "objects": Value::from_iter(objects.map(object)),
        "chartBinding": chart_binding,
        "chartRights": Value::from_iter(chart_rights.map(object)),
    });
    // As a file of the chart they are part of the content, whose delivery a BundleDeployment shows.
    let files = [("templates/objects.yaml", TEMPLATE), ("values.yaml", &*values.to_string())];
    let mut bundle = parcel.bundle(Errand::Removal, &files).with_annotation(ANNOTATION, &json!(step).to_string());
    bundle.spec["keepResources"] = true.into();
    bundle
}
