//! The only module that names the YAML library, so that it can be swapped.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Why a text is not YAML. It never quotes the text, which may hold secrets.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);

impl From<serde_yaml::Error> for SyntaxError {
    fn from(error: serde_yaml::Error) -> Self {
        let message = error.to_string();
        if !message.contains(['"', '`']) {
            return Self(message);
        }
        let fault = if message.contains("duplicate entry") { "a key is repeated" } else { "unexpected content" };
        Self(match error.location() {
            Some(at) => format!("{fault} at line {} column {}", at.line(), at.column()),
            None => fault.to_owned(),
        })
    }
}

/// Parses the first document of a YAML or JSON text. An empty text is `null`.
pub fn parse(text: &str) -> Result<Value, SyntaxError> {
    Ok(parse_all(text)?.into_iter().next().unwrap_or_default())
}

/// Parses every document of a YAML or JSON text, leaving out empty ones.
pub fn parse_all(text: &str) -> Result<Vec<Value>, SyntaxError> {
    let text = text.trim_start_matches('\u{feff}');
    // JSON goes first because YAML refuses some of it, such as surrogate pairs.
    let json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let mut documents = match json {
        Ok(documents) => documents,
        Err(_) => serde_yaml::Deserializer::from_str(text).map(Value::deserialize).collect::<Result<_, _>>()?,
    };
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// Like [`parse_all`], for files that people edit: it refuses a repeated key, and follows `<<`.
pub fn parse_unambiguous(text: &str) -> Result<Vec<Value>, SyntaxError> {
    let strictly = |document| {
        let mut value = serde_yaml::Value::deserialize(document)?;
        value.apply_merge()?;
        Ok(Value::deserialize(value)?)
    };
    let text = text.trim_start_matches('\u{feff}');
    match serde_yaml::Deserializer::from_str(text).map(strictly).collect::<Result<Vec<_>, SyntaxError>>() {
        Ok(documents) => Ok(documents.into_iter().filter(|document| !document.is_null()).collect()),
        Err(error) if error.0.contains("repeated") || !text.trim_start().starts_with(['{', '[']) => Err(error),
        // It may be JSON that YAML refuses, such as several objects in a row.
        Err(_) => parse_all(text),
    }
}

/// Writes a value as block YAML, with struct fields in their declared order.

pub fn to_string(value: &impl Serialize) -> String {
    serde_yaml::to_string(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_give_the_place_and_never_the_content() {
        for text in ["a: [hunter2\nb: c", "a: !!int hunter2", "a: !tag hunter2"] {
            let message = parse(text).unwrap_err().to_string();
            assert!(message.contains("line") && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn empty_documents_are_left_out() {
        assert_eq!(parse_all("---\n# nothing\n---\na: 1\n---\n").unwrap().len(), 1);
        assert!(parse("").unwrap().is_null());
    }
}
