//! Helpers for what stays JSON, such as the workload, because it must keep the fields that we do not know.

pub use json_patch::merge;
use serde_json::{Map, Value};

/// Reads by JSON pointer. A missing or mistyped value reads as empty, never as a panic.
pub trait JsonExt {
    fn at(&self, pointer: &str) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }
}

impl JsonExt for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

/// Sets the value at the end of a path of keys, creating objects on the way. `null` removes it.
pub fn set(root: &mut Value, keys: &[&str], value: Value) {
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
        set(fields.entry(*key).or_insert(Value::Null), rest, value);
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

/// What a field that does not decode should be. serde's whole message would quote the value, which may be a secret.
pub fn expectation(error: &serde_json::Error) -> String {
    let message = error.to_string();
    match (message.strip_prefix("missing field "), message.rsplit_once(", expected ")) {
        (Some(field), _) => format!("lacks {field}"),
        (_, Some((_, "i32" | "i64"))) => "must be a whole number".to_owned(),
        (_, Some((_, "a string"))) => "must be text, so put it in quotes".to_owned(),
        (_, Some((_, expected))) => format!("must be {expected}"),
        _ => "has the wrong type".to_owned(),
    }
}

/// The path of the first field that decoding has dropped, such as `.a[0].b`.
pub fn dropped(given: &Value, decoded: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields.iter().filter(|(_, value)| !value.is_null()).find_map(|(name, value)| {
            let rest = decoded.get(name).map_or(Some(String::new()), |kept| dropped(value, kept));
            Some(format!(".{name}{}", rest?))
        }),
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(at, item)| Some(format!("[{at}]{}", dropped(item, &decoded[at])?)))
        }
        _ => None,
    }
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
        set(&mut value, &["a", "b"], json!(1));
        set(&mut value, &["x", "y"], Value::Null);
        assert_eq!(value, json!({"a": {"b": 1}}));
    }

    /// With its `raw_value` feature serde_json parses the text under this key again, past every limit on size.
    #[test]
    fn a_text_is_never_parsed_as_more_json() {
        let smuggled = json!({"$serde_json::private::RawValue": "[1, 2]"});
        assert_eq!(serde_json::from_str::<Value>(&smuggled.to_string()).unwrap(), smuggled);
    }
}
