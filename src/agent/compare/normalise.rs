//! One form for every way of writing the same thing, the API server's defaults included.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    agent::{
        settings::effective_interval,
        workload::{name_of, variables},
    },
    fleet::{duration::GoDuration, gojson, schemas},
    json::{self, JsonExt},
};

fn canonical(value: &Value, of: &gojson::Type) -> Value {
    gojson::canonical(value, of).unwrap_or_else(|_| value.clone())
}

fn sorted(mut items: Vec<Value>) -> Vec<Value> {
    items.sort_by_cached_key(Value::to_string);
    items
}

/// A list in which neither order nor repetition matters.
pub fn set(items: &[Value]) -> Value {
    let mut items = sorted(items.to_vec());
    items.dedup();
    items.into()
}

pub fn tolerations(list: &Value) -> Value {
    let mut items = canonical(list, &schemas::TOLERATIONS).items("").to_vec();
    for toleration in items.iter_mut().filter(|toleration| toleration["operator"].is_null()) {
        json::set(toleration, &["operator"], "Equal".into());
    }
    set(&items)
}

/// Every list in an affinity is unordered. Repeats stay, because weights add up.
pub fn affinity(affinity: &Value) -> Value {
    fn sort_lists(value: Value) -> Value {
        match value {
            Value::Array(items) => sorted(items.into_iter().map(sort_lists).collect()).into(),
            Value::Object(fields) => fields.into_iter().map(|(key, field)| (key, sort_lists(field))).collect(),
            scalar => scalar,
        }
    }
    without_empty_fields(sort_lists(canonical(affinity, &schemas::AFFINITY)))
}

pub fn resources(resources: &Value) -> Value {
    let mut resources = canonical(resources, &schemas::RESOURCES);
    for list in ["limits", "requests"] {
        let amounts = resources.get_mut(list).and_then(Value::as_object_mut).into_iter().flatten();
        amounts.for_each(|(_, amount)| normalise_quantity(amount));
    }
    resources
}

fn normalise_quantity(amount: &mut Value) {
    if let Some(quantity) = gojson::quantity(amount) {
        *amount = quantity.normalised().into();
    }
}

/// The variables by name, where the last wins. Order counts only if one refers to another.
pub fn env(list: &Value) -> Value {
    let list: Value = canonical(list, &schemas::ENV).items("").iter().map(variable).collect();
    if variables(&list).any(|(_, value)| value.contains("$(")) {
        return list;
    }
    let by_name: BTreeMap<&str, &Value> = list.items("").iter().map(|variable| (name_of(variable), variable)).collect();
    by_name.into_values().cloned().collect()
}

fn variable(given: &Value) -> Value {
    let mut variable = given.clone();
    if given.text("/valueFrom/fieldRef/apiVersion") == "v1" {
        json::set(&mut variable, &["valueFrom", "fieldRef", "apiVersion"], Value::Null);
    }
    if given.at("/valueFrom/fileKeyRef/optional") == false {
        json::set(&mut variable, &["valueFrom", "fileKeyRef", "optional"], Value::Null);
    }
    if let Some(divisor) = variable.pointer_mut("/valueFrom/resourceFieldRef/divisor") {
        normalise_quantity(divisor);
    }
    let duration = given.text("/value").parse::<GoDuration>();
    match (name_of(given), duration) {
        ("CHECKIN_INTERVAL", Ok(interval)) => variable["value"] = effective_interval(interval).to_string().into(),
        (name, Ok(timing)) if name.starts_with("CATTLE_ELECTION_") => variable["value"] = timing.to_string().into(),
        _ => {}
    }
    variable
}

pub fn priority(value: impl Into<i64>, preemption_policy: Option<&str>) -> Value {
    let policy = preemption_policy.filter(|policy| !policy.is_empty()).unwrap_or("PreemptLowerPriority");
    json!({"value": value.into(), "preemptionPolicy": policy})
}

fn without_empty_fields(mut value: Value) -> Value {
    if let Value::Object(fields) = &mut value {
        fields.retain(|_, field| !json::is_empty(field));
    }
    value
}
