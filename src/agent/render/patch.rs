//! What a policy's `podTemplate` adds to the parts of the workload that settings decide.
//!
//! The additions are noted in an annotation of the workload, which restarts no pod. They tell which other fields to
//! compare, and which to take away when the patch changes.

use serde_json::{Map, Value, json};

use super::places::{Place, VOLUME_NAMES, places};
use crate::{
    agent::{
        field::{Field, Part},
        workload::{Workload, name_of},
    },
    api::ObjectExt,
    fleet::names::{AGENT_CONTAINERS, CONTAINER_LISTS, OS_LABEL},
    json::{self, JsonExt, or_null},
    policy::strategic_merge::merge_key,
};

const ANNOTATION: &str = "fleet-agent-operator.io/pod-template";
/// Others may add entries to these, so only ours are taken away. Any other field goes whole, with its defaults.
const SHARED_MAPS: [&str; 3] = ["labels", "annotations", "nodeSelector"];

/// `null` if there are none.
pub fn additions(workload: &Workload) -> Value {
    let noted = workload.annotation(ANNOTATION).and_then(|text| serde_json::from_str::<Map<_, _>>(text).ok());
    or_null(noted.unwrap_or_default())
}

pub fn with_additions(mut workload: Workload, additions: &Value) -> Workload {
    if additions.is_null() {
        workload.metadata.annotations.iter_mut().for_each(|all| drop(all.remove(ANNOTATION)));
        return workload;
    }
    workload.with_annotation(ANNOTATION, &additions.to_string())
}

/// A patched template without the places that are compared in any case.
pub fn additions_in(template: &Value) -> Value {
    let (mut metadata, mut pod) = (template["metadata"].clone(), template["spec"].clone());
    json::set(&mut metadata, &["labels", "app"], Value::Null);
    for (field, place) in places() {
        if let Place::Pod(key) = place {
            leave_out(&mut pod, field, key);
        }
    }
    for list in CONTAINER_LISTS {
        let containers: Vec<Value> = pod[list].items("").iter().filter_map(container_additions).collect();
        json::set(&mut pod, &[list], or_null(containers));
    }
    let metadata = json!({"labels": or_null(metadata["labels"].clone()), "annotations": metadata["annotations"]});
    or_null(json::without_nulls(json!({"metadata": or_null(json::without_nulls(metadata)), "spec": or_null(pod)})))
}

fn container_additions(container: &Value) -> Option<Value> {
    let mut rest = container.clone();
    if AGENT_CONTAINERS.contains(&name_of(container)) {
        for (field, place) in places().chain([(Field::Env, Place::Container("env"))]) {
            if let Place::Container(key) = place
                && key != "name"
            {
                leave_out(&mut rest, field, key);
            }
        }
    }
    (rest.as_object()?.len() > 1).then_some(rest)
}

fn leave_out(holder: &mut Value, field: Field, key: &str) {
    let mut rest = holder[key].clone();
    match (field, &mut rest) {
        (Field::Part(Part::NodeSelector), Value::Object(labels)) => drop(labels.remove(OS_LABEL)),
        (Field::Part(Part::Volumes), Value::Array(items)) => items.retain(|it| !VOLUME_NAMES.contains(&name_of(it))),
        (_, whole) => *whole = Value::Null,
    }
    json::set(holder, &[key], or_null(rest));
}

/// What a template has in the fields that the additions name.
pub fn project(value: &Value, additions: &Value) -> Value {
    let Value::Object(fields) = additions else { return value.clone() };
    let field = |(name, added): (&String, &Value)| {
        let projected = match merge_key(name).zip(added.as_array()) {
            Some((key, items)) => {
                let live = |item: &Value| value[name].items("").iter().find(|live| live[key] == item[key]);
                items.iter().map(|item| project(live(item).unwrap_or(&Value::Null), item)).collect()
            }
            None => project(&value[name], added),
        };
        (name.clone(), projected)
    };
    fields.iter().map(field).collect()
}

/// Takes the additions out of a template.
pub fn remove(value: &mut Value, additions: &Value) {
    for (name, added) in additions.as_object().into_iter().flatten().filter(|(name, _)| *name != "name") {
        let mut rest = value[name].clone();
        match (merge_key(name), &mut rest) {
            (Some(key), Value::Array(items)) => items.retain_mut(|item| {
                let added = added.items("").iter().find(|added| added[key] == item[key]);
                let is_ours = CONTAINER_LISTS.contains(&&**name) && AGENT_CONTAINERS.contains(&name_of(item));
                added.filter(|_| is_ours).inspect(|added| remove(item, added));
                is_ours || added.is_none()
            }),
            (_, Value::Object(entries)) if SHARED_MAPS.contains(&&**name) => {
                entries.retain(|key, _| added.get(key).is_none());
            }
            (_, part) if name == "metadata" || name == "spec" => remove(part, added),
            (_, whole) => *whole = Value::Null,
        }
        json::set(value, &[name], or_null(rest));
    }
}
