//! Decodes an object without the parts through which anyone could make it undecodable.
//!
//! One object that does not decode fails its whole list or watch. The API server stores deeper nesting than serde_json
//! reads, and any time in `managedFields`, which are also most of an object's size. Of those, only the time of an
//! agent's check-in is kept.

use std::{borrow::Cow, fmt};

use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value, json};

use crate::{json::JsonExt, limits};

const CHECK_IN: &str = "/fieldsV1/f:status/f:agent/f:lastSeen";
const CHECK_IN_KEYS: [&str; 6] = ["manager", "time", "fieldsV1", "f:status", "f:agent", "f:lastSeen"];

#[derive(Clone, Debug)]
pub struct Lean<K>(pub K);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lean<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Pruned { depth: 0, only: None }.deserialize(deserializer)?;
        // serde's own message would quote the value, which may be a secret.
        K::deserialize(object).map(Self).map_err(|_| D::Error::custom("a field has the wrong type"))
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Lean<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

/// Who last wrote a Cluster's `status.agent.lastSeen`, and when.
fn check_in(managers: &Value) -> Option<Value> {
    let entry = managers.items("").iter().find(|entry| !entry.at(CHECK_IN).is_null())?;
    Some(json!({"manager": entry.text("/manager"), "time": entry.text("/time").parse::<jiff::Timestamp>().ok()?}))
}

/// Builds a value, with `null` for what lies too deep.
#[derive(Clone, Copy)]
struct Pruned {
    depth: usize,
    /// The keys to keep, if not all.
    only: Option<&'static [&'static str]>,
}

impl<'de> DeserializeSeed<'de> for Pruned {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth > limits::DEPTH {
            return IgnoredAny::deserialize(deserializer).map(|_| Value::Null);
        }
        deserializer.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> Visitor<'de> for Pruned {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            if self.only.is_some_and(|kept| !kept.contains(&&*key)) {
                entries.next_value::<IgnoredAny>()?;
            } else if self.depth == 2 && key == "managedFields" {
                let managers = entries.next_value_seed(Self { only: Some(&CHECK_IN_KEYS), ..self })?;
                fields.extend(check_in(&managers).map(|entry| (key, json!([entry]))));
            } else {
                fields.insert(key, entries.next_value_seed(self)?);
            }
        }
        Ok(fields.into())
    }
}
