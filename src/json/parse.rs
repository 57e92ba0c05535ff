//! Builds values from outside text.
//!
//! serde_json's own builder gives one key a meaning: it parses the text under it as more JSON, which
//! no limit on values or depth has seen. This one drops that key.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// `null` if the text is not JSON.
pub fn parse(text: impl AsRef<[u8]>) -> Value {
    parse_without(text.as_ref(), &[])
}

/// Like [`parse`], but spends no memory on the value at the end of a path of keys.
pub fn parse_without(text: &[u8], path: &[&str]) -> Value {
    let mut parser = serde_json::Deserializer::from_slice(text);
    Builder { without: path }
        .deserialize(&mut parser)
        .and_then(|value| parser.end().map(|()| value))
        .unwrap_or_default()
}

/// For other parsers, in place of a [`Value`].
pub struct Plain(pub Value);

impl<'de> Deserialize<'de> for Plain {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        Builder::default().deserialize(parser).map(Self)
    }
}

#[derive(Default)]
struct Builder<'a> {
    without: &'a [&'a str],
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any valid JSON value")
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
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

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| source.next_element_seed(Builder::default()).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let rest = self.without.split_first().filter(|(next, _)| **next == key).map(|(_, rest)| rest);
            if rest.is_some_and(<[_]>::is_empty) || key == RESERVED_KEY {
                source.next_value::<IgnoredAny>()?;
            } else {
                fields.insert(key, source.next_value_seed(Builder { without: rest.unwrap_or_default() })?);
            }
        }
        Ok(fields.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_kind_of_value_is_kept_and_broken_text_is_null() {
        let value = json!({"a": [null, true, -1, u64::MAX, 0.5, "\"é\n"], "": {}});
        assert_eq!(parse(value.to_string()), value);
        for broken in ["", "{} x", r#"{"a": ]}"#, &("[".repeat(200) + &"]".repeat(200))] {
            assert_eq!(parse(broken), Value::Null);
        }
    }

    #[test]
    fn only_the_value_at_the_path_is_left_out() {
        let parse = |text: &str| parse_without(text.as_bytes(), &["a", "b"]);
        assert_eq!(parse(r#"{"a": {"b": [1], "c": 2}, "b": 3}"#), json!({"a": {"c": 2}, "b": 3}));
        assert_eq!(parse(r#"{"a": [{"b": 1}]}"#), json!({"a": [{"b": 1}]}));
    }

    #[test]
    fn a_text_is_never_parsed_as_more_json() {
        let text = r#"{"a": {"\u0024serde_json::private::RawValue": "[1, 2]"}}"#;
        assert_eq!(serde_json::from_str::<Value>(text).unwrap(), json!({"a": [1, 2]}), "the key has changed");
        assert_eq!(parse(text), json!({"a": {}}));
        assert_eq!(crate::yaml::parse(text).unwrap(), json!({"a": {}}));
        assert_eq!(crate::yaml::parse(&format!("a: {{'{RESERVED_KEY}': '[1]'}}")).unwrap(), json!({"a": {}}));
        assert_eq!(crate::yaml::parse_unambiguous(text).unwrap(), [json!({"a": {}})]);
    }
}
