//! Helpers for objects kept as JSON, which preserves the fields that we do not know.

mod parse;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde_json::{Map, Value};

pub use self::parse::{Plain, parse, parse_without};

/// Reads by JSON pointer. A missing or mistyped value reads as empty, never as a panic.
pub trait JsonExt {
    fn at(&self, pointer: &str) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn time(&self, pointer: &str) -> Option<Timestamp> {
        self.text(pointer).parse().ok()
    }

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn label(&self, key: &str) -> &str {
        self.at("/metadata/labels")[key].as_str().unwrap_or_default()
    }

    fn annotation(&self, key: &str) -> &str {
        self.at("/metadata/annotations")[key].as_str().unwrap_or_default()
    }

    fn is_deleting(&self) -> bool {
        !self.at("/metadata/deletionTimestamp").is_null()
    }

    /// One decoded entry of a Secret's `data`.
    fn secret_text(&self, key: &str) -> String {
        decode_base64(self.at("/data")[key].as_str().unwrap_or_default())
    }
}

impl JsonExt for Value {
    fn at(&self, pointer: &str) -> &Value {
        // Our pointers hold no escapes or indexes, so this skips the allocations of `Value::pointer`.
        pointer.split('/').skip(1).fold(self, |value, key| &value[key])
    }
}

pub fn decode_base64(encoded: &str) -> String {
    String::from_utf8_lossy(&BASE64_STANDARD.decode(encoded).unwrap_or_default()).into_owned()
}

/// The `data` of a Secret with these entries.
pub fn secret_data<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Value {
    let encoded: BTreeMap<_, _> = entries.into_iter().map(|(key, text)| (key, BASE64_STANDARD.encode(text))).collect();
    encoded.into_iter().collect()
}

/// Sets the value at a pointer, creating objects on the way. `null` removes it.
pub fn set(root: &mut Value, pointer: &str, value: Value) {
    let keys: Vec<&str> = pointer.split('/').skip(1).collect();
    set_path(root, &keys, value);
}

/// Like [`set`], for keys that hold a slash.
pub fn set_path(root: &mut Value, keys: &[&str], value: Value) {
    let Some((key, rest)) = keys.split_first() else {
        *root = value;
        return;
    };
    if value.is_null() && root.get(key).is_none() {
        return;
    }
    if !root.is_object() {
        *root = Value::Object(Map::new());
    }
    let Value::Object(fields) = root else { return };
    if rest.is_empty() && value.is_null() {
        fields.remove(*key);
    } else {
        set_path(fields.entry(*key).or_insert(Value::Null), rest, value);
    }
}

/// Applies a JSON merge patch (RFC 7386).
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else {
        *target = patch.clone();
        return;
    };
    if !target.is_object() {
        *target = Value::Object(Map::new());
    }
    let Value::Object(fields) = target else { return };
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(Value::Null), change);
        }
    }
}

/// The merge patch that turns `from` into `to`, or `None` if they are equal.
pub fn merge_patch(from: &Value, to: &Value) -> Option<Value> {
    if from == to {
        return None;
    }
    let (Value::Object(old), Value::Object(new)) = (from, to) else {
        return Some(to.clone());
    };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter_map(|(key, value)| Some((key.clone(), merge_patch(&from[key], value)?)));
    let patch: Map<String, Value> = removed.chain(changed).collect();
    (!patch.is_empty()).then_some(Value::Object(patch))
}

/// Whether a value is null, `false`, or an empty text, list or object.
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

/// The value, or `null` if it is empty.
pub fn or_null(value: impl Into<Value>) -> Value {
    Some(value.into()).filter(|value| !is_empty(value)).unwrap_or_default()
}

/// Removes the `null` fields of an object, so that `json!` can spell optional ones.
pub fn without_nulls(mut value: Value) -> Value {
    if let Value::Object(fields) = &mut value {
        fields.retain(|_, field| !field.is_null());
    }
    value
}

/// A time as Kubernetes writes it: UTC, in whole seconds.
pub fn timestamp(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_merge_patch_adds_changes_and_removes() {
        let mut from = json!({"a": {"b": 1, "c": 2}, "list": [1, 2], "same": true});
        let to = json!({"a": {"b": 3, "d": {}}, "list": [2], "same": true});
        let patch = merge_patch(&from, &to).unwrap();
        assert_eq!(patch, json!({"a": {"b": 3, "c": null, "d": {}}, "list": [2]}));
        merge(&mut from, &patch);
        assert_eq!(from, to);
    }

    #[test]
    fn setting_survives_values_of_the_wrong_type() {
        let mut value = json!({"a": 7});
        set(&mut value, "/a/b", json!(1));
        set(&mut value, "/x/y", Value::Null);
        assert_eq!(value, json!({"a": {"b": 1}}));
        assert_eq!(value.text("/a/b/c"), "");
    }
}
