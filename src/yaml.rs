//! The only module that names the YAML library, so that it can be swapped.

use std::collections::HashMap;

use libyaml_safer::{EventData, Parser};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

use crate::{
    json::Plain,
    limits::{self, Excess, Size},
};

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

impl From<Excess> for SyntaxError {
    fn from(excess: Excess) -> Self {
        Self(format!("it {excess}"))
    }
}

/// The same structure, in a spelling that the streaming parser survives. It panics if a block scalar or
/// an escape ends the text, and at a comma straight after a tag.
fn padded(text: &str) -> String {
    let mut padded = String::with_capacity(text.len() + 1);
    let mut rest = text;
    while let Some((before, after)) = rest.split_once(',') {
        let word = before.rsplit([' ', '\n', '<']).next().unwrap_or_default();
        let may_be_a_tag = word.contains('!') || word.ends_with('>');
        // A colon and a space would start a value.
        let gap = if word.ends_with(':') { "_ " } else { " " };
        padded.extend([before, if may_be_a_tag { gap } else { "" }, ","]);
        rest = after;
    }
    padded + rest + "\n"
}

/// The line and column after the last character.
fn end_of(text: &str) -> (u64, u64) {
    let last_line = text.rsplit('\n').next().unwrap_or_default();
    (text.split('\n').count() as u64, last_line.chars().count() as u64 + 1)
}

/// serde_yaml takes quadratic time over deep nesting, and copies a text for each alias of it. So a
/// streaming parser measures first.
fn measure(text: &str, limit: Size) -> Result<(), SyntaxError> {
    let (padded, mut parser) = (padded(text), Parser::new());
    parser.set_input(padded.as_bytes());
    let (mut total, mut anchors) = (Size::default(), HashMap::new());
    // The lists and maps that are open, each with its anchor and the total at its start.
    let mut open: Vec<(Option<String>, Size)> = Vec::new();
    loop {
        let event = parser.parse().map_err(|error| {
            let place = error.problem_mark().map_or((1, 1), |at| (at.line + 1, at.column + 1));
            let (line, column) = place.min(end_of(text));
            SyntaxError(format!("{} at line {line} column {column}", error.problem()))
        })?;
        let size = match event.data {
            EventData::StreamEnd => return Ok(()),
            EventData::Alias { anchor } => anchors.get(&anchor).copied().unwrap_or_default(),
            EventData::Scalar { anchor, value, .. } => {
                let size = Size { bytes: value.len(), values: 1 };
                anchors.extend(anchor.map(|anchor| (anchor, size)));
                size
            }
            EventData::SequenceStart { anchor, .. } | EventData::MappingStart { anchor, .. } => {
                // An alias of it from inside would never end.
                anchors.extend(anchor.clone().map(|anchor| (anchor, limit)));
                open.push((anchor, total));
                Size { bytes: 0, values: 1 }
            }
            EventData::SequenceEnd | EventData::MappingEnd => {
                if let Some((Some(anchor), start)) = open.pop() {
                    let size = Size { bytes: total.bytes - start.bytes, values: total.values - start.values };
                    // An inner anchor of the same name is the later one.
                    anchors.entry(anchor).and_modify(|known| *known = if *known == limit { size } else { *known });
                }
                continue;
            }
            _ => continue,
        };
        total.grow(size, limit)?;
        if open.len() > limits::DEPTH {
            return Err(Excess::Depth.into());
        }
    }
}

/// `None` if the text is not a series of JSON values.
fn parse_json(text: &str, limit: Size) -> Result<Option<Vec<Value>>, Excess> {
    Size { bytes: text.len(), values: 0 }.check(limit)?;
    let skimmed: Result<Vec<IgnoredAny>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let Ok(documents) = skimmed else { return Ok(None) };
    Size::of_json(text.as_bytes()).grow(Size { bytes: 0, values: documents.len() }, limit)?;
    let documents = serde_json::Deserializer::from_str(text).into_iter();
    Ok(documents.map(|document| document.ok().map(|Plain(value)| value)).collect())
}

/// Parses the first document of a YAML or JSON text. An empty text is `null`.
pub fn parse(text: &str) -> Result<Value, SyntaxError> {
    Ok(parse_all(text)?.into_iter().next().unwrap_or_default())
}

/// Parses every document of a YAML or JSON text, leaving out empty ones.
pub fn parse_all(text: &str) -> Result<Vec<Value>, SyntaxError> {
    let text = text.trim_start_matches('\u{feff}');
    // JSON goes first because YAML refuses some of it, such as surrogate pairs.
    let mut documents = match parse_json(text, limits::EMBEDDED_TEXT)? {
        Some(documents) => documents,
        None => {
            measure(text, limits::EMBEDDED_TEXT)?;
            let documents = serde_yaml::Deserializer::from_str(text).map(Plain::deserialize);
            documents.map(|document| document.map(|Plain(value)| value)).collect::<Result<_, _>>()?
        }
    };
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// Like [`parse_all`], for files that people edit: it refuses a repeated key, and follows `<<`.
pub fn parse_unambiguous(text: &str) -> Result<Vec<Value>, SyntaxError> {
    let strictly = |document| {
        let mut value = serde_yaml::Value::deserialize(document)?;
        value.apply_merge()?;
        Ok(Plain::deserialize(value)?.0)
    };
    let text = text.trim_start_matches('\u{feff}');
    let as_yaml =
        measure(text, limits::FILE).and_then(|()| serde_yaml::Deserializer::from_str(text).map(strictly).collect());
    let mut documents: Vec<Value> = match as_yaml {
        // It may be JSON that YAML refuses, such as several objects in a row.
        Err(error) if !error.0.contains("repeated") => parse_json(text, limits::FILE)?.ok_or(error)?,
        result => result?,
    };
    documents.retain(|document| !document.is_null());
    Ok(documents)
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
    fn text_past_a_limit_is_refused_before_it_is_built() {
        let laughs: String =
            (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9))).collect();
        for (text, fault) in [
            (format!("a0: &a0 x\n{laughs}"), "values"),
            (format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000)), "larger than"),
            ("a: &a [*a, *a]".to_owned(), "it "),
            ("[".repeat(1 << 20), "nested"),
            ("[\"]\",".repeat(200_000), "nested"),
            ("- ".repeat(500_000), "nested"),
        ] {
            for result in [parse_all(&text), parse_unambiguous(&text)] {
                assert!(result.unwrap_err().to_string().contains(fault), "{fault}");
            }
        }
        assert!(parse(&format!("[{}0]", "0,".repeat(60_000))).unwrap_err().to_string().contains("50000 values"));
        assert_eq!(parse("a: &a [1]\nb: *a").unwrap()["b"][0], 1);
    }

    #[test]
    fn text_that_would_panic_the_streaming_parser_is_read_or_refused() {
        assert_eq!(parse("a: |\n  no line break").unwrap()["a"], "no line break");
        assert_eq!(parse("[!!str, 'a!', b>, !<tag:yaml.org,2002:str>, c]").unwrap()[1], "a!");
        assert_eq!(parse("a: b!:,c").unwrap()["a"], "b!:,c");
        for text in ["a: \"\\", "[!tag, a]", "[!tag:, a]"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert!(parse("a: 'b").unwrap_err().to_string().ends_with("at line 1 column 6"));
    }

    #[test]
    fn empty_documents_are_left_out() {
        assert_eq!(parse_all("---\n# nothing\n---\na: 1\n---\n").unwrap().len(), 1);
        assert!(parse("").unwrap().is_null());
    }
}
