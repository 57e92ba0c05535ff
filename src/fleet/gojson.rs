//! JSON as Go writes a typed value: fields in struct order, empty ones left out.
//!
//! Values are described by a [`Type`] instead of Rust structs, so that fields added by a newer
//! Kubernetes pass through to the agent.

use std::fmt::Write as _;

use serde_json::{Map, Value};

use super::quantity::Quantity;
use crate::json;

pub enum Type {
    Text,
    Integer,
    Bool,
    Quantity,
    List(&'static Type),
    Map(&'static Type),
    Struct(&'static [Field]),
}

pub struct Field(pub &'static str, pub Presence, pub &'static Type);

#[derive(PartialEq, Eq)]
pub enum Presence {
    Always,
    /// Left out when empty or zero.
    IfNotEmpty,
    /// A Go pointer: left out only when absent, so `{}`, `0` and `false` stay.
    IfSet,
}

/// A value of the wrong type. It never quotes the value, which may be secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path} must be {expected}")]
pub struct TypeError {
    path: String,
    expected: &'static str,
}

impl TypeError {
    pub fn under(mut self, parent: &str) -> Self {
        self.path.insert_str(0, parent);
        self
    }
}

/// The value as it would be after a round trip through its Go type.
pub fn canonical(value: &Value, of: &Type) -> Result<Value, TypeError> {
    let mismatch = |expected| TypeError { path: String::new(), expected };
    match (of, value) {
        (Type::Text, Value::Null) => Ok("".into()),
        (Type::Text, Value::String(_)) | (Type::Bool, Value::Bool(_)) => Ok(value.clone()),
        (Type::Text, _) => Err(mismatch("a string")),
        (Type::Integer, Value::Null) => Ok(0.into()),
        (Type::Integer, _) => value.as_i64().map(Value::from).ok_or_else(|| mismatch("a whole number")),
        (Type::Bool, Value::Null) => Ok(false.into()),
        (Type::Bool, _) => Err(mismatch("true or false")),
        (Type::Quantity, Value::Null) => Ok("0".into()),
        (Type::Quantity, _) => quantity(value)
            .map(|quantity| quantity.canonical().into())
            .ok_or_else(|| mismatch("a quantity such as 100m or 128Mi")),
        (Type::List(_) | Type::Map(_), Value::Null) => Ok(Value::Null),
        (Type::List(of), Value::Array(items)) => items
            .iter()
            .enumerate()
            .map(|(index, item)| canonical(item, of).map_err(|error| error.under(&format!("[{index}]"))))
            .collect(),
        (Type::List(_), _) => Err(mismatch("a list")),
        (Type::Map(of), Value::Object(entries)) => entries
            .iter()
            .map(|(key, entry)| Ok((key, canonical(entry, of).map_err(|e| e.under(&format!(".{key}")))?)))
            .collect(),
        (Type::Struct(fields), Value::Null | Value::Object(_)) => canonical_struct(value, fields),
        (Type::Map(_) | Type::Struct(_), _) => Err(mismatch("an object")),
    }
}

pub fn quantity(value: &Value) -> Option<Quantity> {
    match value {
        Value::String(text) => text.trim().parse().ok(),
        Value::Number(number) => number.to_string().parse().ok(),
        _ => None,
    }
}

fn canonical_struct(value: &Value, fields: &[Field]) -> Result<Value, TypeError> {
    let mut result: Map<String, Value> = unknown_fields(value, fields)
        .filter(|(_, unknown)| !unknown.is_null())
        .map(|(key, unknown)| (key.clone(), unknown.clone()))
        .collect();
    for Field(name, presence, of) in fields {
        let given = &value[name];
        if given.is_null() && *presence != Presence::Always {
            continue;
        }
        let field = canonical(given, of).map_err(|error| error.under(&format!(".{name}")))?;
        if *presence != Presence::IfNotEmpty || !(json::is_empty(&field) || field == 0) {
            result.insert((*name).to_owned(), field);
        }
    }
    Ok(Value::Object(result))
}

fn unknown_fields<'a>(value: &'a Value, fields: &'a [Field]) -> impl Iterator<Item = (&'a String, &'a Value)> {
    let entries = value.as_object().into_iter().flatten();
    entries.filter(|(key, _)| !fields.iter().any(|field| field.0 == *key))
}

/// Go's bytes for a [`canonical`] value.
pub fn encode(value: &Value, of: &Type) -> String {
    let mut out = String::new();
    write_value(&mut out, value, of);
    out
}

fn write_value(out: &mut String, value: &Value, of: &Type) {
    let element = match of {
        Type::List(element) | Type::Map(element) => element,
        _ => &Type::Text,
    };
    match value {
        Value::String(text) => write_string(out, text),
        Value::Array(items) => {
            out.push('[');
            for (index, item) in items.iter().enumerate() {
                out.push_str(if index > 0 { "," } else { "" });
                write_value(out, item, element);
            }
            out.push(']');
        }
        Value::Object(_) => {
            let fields = if let Type::Struct(fields) = of { *fields } else { &[] };
            let known = fields.iter().filter_map(|Field(name, _, of)| Some((*name, value.get(name)?, *of)));
            let others = unknown_fields(value, fields).map(|(key, entry)| (key.as_str(), entry, element));
            out.push('{');
            for (index, (key, entry, of)) in known.chain(others).enumerate() {
                out.push_str(if index > 0 { "," } else { "" });
                write_string(out, key);
                out.push(':');
                write_value(out, entry, of);
            }
            out.push('}');
        }
        scalar => out.push_str(&scalar.to_string()),
    }
}

fn write_string(out: &mut String, text: &str) {
    for c in Value::from(text).to_string().chars() {
        if matches!(c, '<' | '>' | '&' | '\u{2028}' | '\u{2029}') {
            let _ = write!(out, "\\u{:04x}", u32::from(c));
        } else {
            out.push(c);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::schemas, *};

    #[test]
    fn a_wrong_type_is_named_by_its_path() {
        let error = canonical(&json!([{"name": "A"}, {"name": "B", "value": 7}]), &schemas::ENV).unwrap_err();
        assert_eq!(error.under("spec.agentEnvVars").to_string(), "spec.agentEnvVars[1].value must be a string");
    }

    #[test]
    fn unknown_fields_pass_through() {
        let given = json!([{"key": "", "future": {"a": 1}}]);
        assert_eq!(canonical(&given, &schemas::TOLERATIONS).unwrap(), json!([{"future": {"a": 1}}]));
    }
}
