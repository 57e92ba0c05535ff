//! Reading and building objects as JSON.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize as _;
use serde_json::Value;

pub trait Json {
    /// The value at a JSON pointer, or `null`.
    fn at(&self, pointer: &str) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    /// `namespace/name`, or the name alone.
    fn key(&self) -> String {
        format!("{}/{}", self.namespace(), self.name()).trim_start_matches('/').to_owned()
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn decoded(&self, pointer: &str) -> String {
        String::from_utf8(BASE64_STANDARD.decode(self.text(pointer)).unwrap()).unwrap()
    }

    /// One entry of a Secret.
    fn secret(&self, key: &str) -> String {
        self.decoded(&format!("/data/{key}"))
    }

    fn condition(&self, of_type: &str) -> &Value {
        self.items("/status/conditions").iter().find(|condition| condition["type"] == of_type).unwrap_or(&Value::Null)
    }
}

impl Json for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn yaml(text: &str) -> Value {
    serde_yaml::from_str(text).unwrap()
}

pub fn documents(text: &str) -> Vec<Value> {
    let all = serde_yaml::Deserializer::from_str(text).map(|document| Value::deserialize(document).unwrap());
    all.filter(|document| !document.is_null()).collect()
}

/// Applies a JSON merge patch.
pub fn merge(target: &mut Value, patch: Value) {
    let Value::Object(changes) = patch else { return *target = patch };
    if !target.is_object() {
        *target = Value::Object(Default::default());
    }
    for (key, change) in changes {
        match change {
            Value::Null => drop(target.as_object_mut().unwrap().remove(&key)),
            change => merge(&mut target[key], change),
        }
    }
}
