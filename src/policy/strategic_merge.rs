//! Kubernetes's strategic merge patch, for pod templates. No crate has it, and a self-registered agent's cluster
//! cannot be asked to apply one.

use serde_json::{Map, Value};

use crate::json::JsonExt;

pub const DIRECTIVE: &str = "$patch";

/// The field that identifies an item of a list. Any other list is replaced whole.
pub fn merge_key(list: &str) -> Option<&'static str> {
    Some(match list {
        "containers" | "initContainers" | "ephemeralContainers" | "volumes" | "env" => "name",
        "imagePullSecrets" | "resourceClaims" | "schedulingGates" => "name",
        "ports" => "containerPort",
        "volumeMounts" => "mountPath",
        "volumeDevices" => "devicePath",
        "hostAliases" => "ip",
        "topologySpreadConstraints" => "topologyKey",
        _ => return None,
    })
}

/// The patched value, which is `null` if the patch deletes it. New items go to the end of their list.
pub fn merged(original: &Value, patch: &Value) -> Value {
    let Value::Object(changes) = patch else { return patch.clone() };
    let mut fields = match patch[DIRECTIVE].as_str() {
        Some("delete") => return Value::Null,
        Some("replace") => Map::new(),
        _ => original.as_object().cloned().unwrap_or_default(),
    };
    for (name, change) in changes.iter().filter(|(name, _)| *name != DIRECTIVE) {
        let old = fields.remove(name).unwrap_or_default();
        let new = match merge_key(name).zip(change.as_array()) {
            Some((key, items)) => merged_list(old.items(""), items, key),
            None => merged(&old, change),
        };
        fields.extend((!new.is_null()).then(|| (name.clone(), new)));
    }
    fields.into()
}

fn merged_list(original: &[Value], patch: &[Value], key: &str) -> Value {
    let replaces_the_list = |item: &&Value| item[DIRECTIVE] == "replace" && item[key].is_null();
    let mut items = if patch.iter().any(|item| replaces_the_list(&item)) { Vec::new() } else { original.to_vec() };
    for change in patch.iter().filter(|item| !replaces_the_list(item)) {
        let mut matching = items.iter_mut().filter(|item| item[key] == change[key]).peekable();
        match matching.peek() {
            Some(_) => matching.for_each(|item| *item = merged(item, change)),
            None => items.push(merged(&Value::Null, change)),
        }
        items.retain(|item| !item.is_null());
    }
    crate::json::or_null(items)
}
