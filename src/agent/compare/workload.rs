//! The parts of a workload that are ours. Their absence is compared too, so a removal is a change.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{normalise, with_marks};
use crate::{
    agent::render::{CONTAINER_NAMES, OS_LABEL, VOLUME_NAMES},
    fleet::{
        image,
        tuning::{COPY_RESOURCES_VARIABLE, GVK_MAPPING_VARIABLE},
    },
    json::{self, JsonExt, or_null},
};

const POD_FIELDS: [&str; 7] = [
    "serviceAccountName",
    "hostNetwork",
    "affinity",
    "tolerations",
    "priorityClassName",
    "imagePullSecrets",
    "securityContext",
];
const CONTAINER_FIELDS: [&str; 7] =
    ["image", "imagePullPolicy", "command", "args", "env", "resources", "securityContext"];
const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

/// The settings in which two workloads differ.
#[derive(Debug, Default)]
pub struct Differences {
    /// These replace the pods.
    pub template: Vec<&'static str>,
    pub other: Vec<&'static str>,
}

impl Differences {
    pub fn is_empty(&self) -> bool {
        self.template.is_empty() && self.other.is_empty()
    }
}

pub fn differences(wanted: &Value, live: &Value) -> Differences {
    let (ours, theirs) = (template_view(wanted), template_view(live));
    let mut template: Vec<_> = ours.keys().chain(theirs.keys()).filter(|k| ours.get(*k) != theirs.get(*k)).collect();
    template.sort_unstable();
    template.dedup();
    let mut template: Vec<&str> = template.into_iter().copied().collect();
    if wanted["kind"] != live["kind"] || template.contains(&"containers") {
        // Another layout shifts every field of the containers, which would bury the real causes.
        template.retain(|field| *field == "image" && first_image(wanted) != first_image(live));
        template.push("fleetVersion");
    }
    let is_recreate = |workload: &Value| workload.text("/spec/strategy/type") == "Recreate";
    let other =
        [("replicas", replicas(wanted) != replicas(live)), ("strategy", is_recreate(wanted) != is_recreate(live))];
    Differences { template, other: other.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect() }
}

pub fn replicas(workload: &Value) -> i64 {
    workload.at("/spec/replicas").as_i64().unwrap_or(1)
}

pub fn scaled(workload: &Value, replicas: i64) -> Value {
    let mut scaled = workload.clone();
    json::set(&mut scaled, "/spec/replicas", replicas.into());
    scaled
}

pub fn first_image(workload: &Value) -> &str {
    ours(workload.at("/spec/template/spec/containers"), &CONTAINER_NAMES).next().map_or("", |c| c.text("/image"))
}

fn ours<'a>(list: &'a Value, names: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    list.items("").iter().filter(|item| names.contains(&item.text("/name")))
}

/// The normalised pod template, keyed by the setting behind each part.
pub fn template_view(workload: &Value) -> BTreeMap<&'static str, Vec<Value>> {
    let pod = workload.at("/spec/template/spec");
    let mut view: BTreeMap<&'static str, Vec<Value>> = BTreeMap::new();
    let mut add = |setting, value: Value| view.entry(setting).or_default().push(or_null(value));
    add("serviceAccount", pod["serviceAccountName"].clone());
    add("hostNetwork", pod["hostNetwork"].clone());
    add("nodeSelector", pod["nodeSelector"][OS_LABEL].clone());
    add("affinity", normalise::affinity(&pod["affinity"]));
    add("tolerations", normalise::tolerations(&pod["tolerations"]));
    add("priorityClass", pod["priorityClassName"].clone());
    add("imagePullSecrets", normalise::set(pod.items("/imagePullSecrets")));
    add("securityContext", pod["securityContext"].clone());
    add("volumes", normalise::set(&ours(&pod["volumes"], &VOLUME_NAMES).cloned().collect::<Vec<_>>()));

    let mut containers: Vec<&Value> =
        CONTAINER_LISTS.iter().flat_map(|list| ours(&pod[list], &CONTAINER_NAMES)).collect();
    containers.sort_by_key(|container| container.text("/name"));
    for container in containers {
        let policy = Some(container.text("/imagePullPolicy")).filter(|policy| !policy.is_empty());
        add("containers", container["name"].clone());
        add("image", container["image"].clone());
        add("imagePullPolicy", policy.unwrap_or(image::default_pull_policy(container.text("/image"))).into());
        add("debug", [container.items("/command"), container.items("/args")].concat().into());
        add("resources", normalise::resources(&container["resources"]));
        add("securityContext", container["securityContext"].clone());
        add("volumes", normalise::set(&ours(&container["volumeMounts"], &VOLUME_NAMES).cloned().collect::<Vec<_>>()));
        for variable in normalise::env(&container["env"]).items("") {
            add(setting_of_variable(variable.text("/name")), json!([container["name"], variable]));
        }
    }
    view
}

fn setting_of_variable(name: &str) -> &'static str {
    match name {
        "AGENT_SCOPE" => "namespace",
        "CHECKIN_INTERVAL" => "checkinInterval",
        "BUNDLEDEPLOYMENT_RECONCILER_WORKERS" => "bundleDeploymentWorkers",
        "DRIFT_RECONCILER_WORKERS" => "driftWorkers",
        "CATTLE_ELECTION_LEASE_DURATION" => "leaseDuration",
        "CATTLE_ELECTION_RETRY_PERIOD" => "retryPeriod",
        "CATTLE_ELECTION_RENEW_DEADLINE" => "renewDeadline",
        GVK_MAPPING_VARIABLE => "gvkErrorMapping",
        COPY_RESOURCES_VARIABLE => "copyResourcesDownstream",
        _ => "env",
    }
}

/// `live` with our parts replaced. An equivalent template is left as it is, or the pods would go.
pub fn merged(wanted: &Value, live: &Value) -> Value {
    let differences = differences(wanted, live);
    let mut merged = with_marks(live, wanted);
    json::set(&mut merged, "/spec/replicas", replicas(wanted).into());
    if differences.other.contains(&"strategy") {
        let strategy = wanted.at("/spec/strategy/type").as_str().unwrap_or("RollingUpdate");
        json::set(&mut merged, "/spec/strategy", json!({"type": strategy}));
    }
    if !differences.template.is_empty() {
        let pod = merged_pod(wanted.at("/spec/template/spec"), live.at("/spec/template/spec"));
        json::set(&mut merged, "/spec/template/spec", pod);
    }
    merged
}

/// Whether a pod template holds anything that is not ours. A live one may, but a Bundle's must not.
pub fn has_foreign_parts(wanted: &Value, other: &Value) -> bool {
    let pod = wanted.at("/spec/template/spec");
    merged_pod(pod, other.at("/spec/template/spec")) != *pod
}

fn merged_pod(wanted: &Value, live: &Value) -> Value {
    let mut pod = with_fields(live, wanted, &POD_FIELDS);
    json::set_path(&mut pod, &["nodeSelector", OS_LABEL], wanted["nodeSelector"][OS_LABEL].clone());
    json::set(&mut pod, "/volumes", with_foreign(wanted.items("/volumes").to_vec(), &live["volumes"], &VOLUME_NAMES));
    for list in CONTAINER_LISTS {
        let containers = wanted[list].items("").iter().map(|container| {
            let existing = live[list].items("").iter().find(|other| other["name"] == container["name"]);
            existing.map_or_else(|| container.clone(), |existing| merged_container(container, existing))
        });
        json::set_path(&mut pod, &[list], with_foreign(containers.collect(), &live[list], &CONTAINER_NAMES));
    }
    pod
}

fn merged_container(wanted: &Value, live: &Value) -> Value {
    let mut container = with_fields(live, wanted, &CONTAINER_FIELDS);
    let mounts = with_foreign(wanted.items("/volumeMounts").to_vec(), &live["volumeMounts"], &VOLUME_NAMES);
    json::set(&mut container, "/volumeMounts", mounts);
    container
}

fn with_fields(live: &Value, wanted: &Value, fields: &[&str]) -> Value {
    let mut merged = live.clone();
    for field in fields {
        json::set_path(&mut merged, &[field], wanted[field].clone());
    }
    merged
}

fn with_foreign(mut items: Vec<Value>, live: &Value, our_names: &[&str]) -> Value {
    items.extend(live.items("").iter().filter(|item| !our_names.contains(&item.text("/name"))).cloned());
    or_null(items)
}
