//! The only module that names the YAML libraries, so that they can be swapped.

use serde::{Serialize, de::IgnoredAny};
use serde_json::Value;
use serde_saphyr::{
    DuplicateKeyPolicy, Error, ExternalMessageSource, MergeKeyPolicy,
    budget::BudgetBreach,
    granit_parser::{ErrorKind, Event, Parser, ScalarStyle},
};

use crate::limits::{self, Excess, Size};

/// Why a text is not YAML. It never quotes the text, which may hold secrets.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);

impl From<Excess> for SyntaxError {
    fn from(excess: Excess) -> Self {
        Self(format!("it {excess}"))
    }
}

/// Of the library's own messages, only the scanner's are known to leave the text out.
fn explain(error: &Error, limit: Size) -> SyntaxError {
    let fault = match error {
        Error::AliasError { error, .. } => return explain(error, limit),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => return Excess::Depth.into(),
        Error::Budget {
            breach: BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. }, ..
        } => {
            return Excess::Bytes(limit.bytes).into();
        }
        Error::Budget { breach: BudgetBreach::RecordedAnchorEvents { .. }, .. } => "anchors hold too many values",
        Error::Budget { .. } => return Excess::Values(limit.values).into(),
        Error::ExternalMessage { source, msg, .. } if let ExternalMessageSource::Parser(scan) = &**source => {
            match scan.kind() {
                ErrorKind::RecursionLimitExceeded => return Excess::Depth.into(),
                ErrorKind::UnexpectedCharacter { .. } => "unexpected character",
                _ => msg,
            }
        }
        Error::DuplicateMappingKey { .. } => "a key is repeated",
        Error::NonFiniteFloat { .. } => "a number that is not finite needs quotes",
        Error::UnknownAnchor { .. } => "unknown anchor",
        _ => "unexpected content",
    };
    let place = error.location().map(|at| format!(" at line {} column {}", at.line(), at.column()));
    SyntaxError(fault.to_owned() + &place.unwrap_or_default())
}

fn parse_yaml(
    text: &str,
    limit: Size,
    repeats: DuplicateKeyPolicy,
    merges: MergeKeyPolicy,
) -> Result<Vec<Value>, SyntaxError> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: limit.values,
            max_total_scalar_bytes: limit.bytes,
            max_depth: limits::DEPTH,
            // Stops a short file of nested aliases long before it has built millions of values.
            max_recorded_anchor_events: 100_000 + text.len() / 8,
            max_recorded_anchor_bytes: limit.bytes,
            // The count of nodes bounds these, and their defaults would refuse a large file.
            max_events: usize::MAX,
            max_documents: usize::MAX,
            max_anchors: usize::MAX,
            max_aliases: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: usize::MAX },
        duplicate_keys: repeats,
        merge_keys: merges,
        // `no`, `010` and `1_000` stay text, so that a name or a label keeps its spelling.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        underscored_numbers_as_strings: true,
        null_as_string: true,
        ignore_binary_tag_for_string: true,
        bom_inside_document_as_content: true,
        // Or a long run of comments would be refused.
        emit_comments: false,
        with_snippet: false,
    };
    let parse = |text: &str| serde_saphyr::from_str_multiple_with_options(text, options.clone());
    match parse(text) {
        Err(Error::NonFiniteFloat { .. }) => parse(&with_huge_numbers_quoted(text)),
        parsed => parsed,
    }
    .map_err(|error| explain(&error, limit))
}

/// Go takes a commit hash such as `12e4567` for text, so kubectl and Fleet write it without quotes.
fn with_huge_numbers_quoted(text: &str) -> String {
    let (mut quoted, mut copied) = (String::new(), 0);
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok).take(2 * limits::FILE.values) {
        if let (Event::Scalar(word, ScalarStyle::Plain, ..), Some(range)) = (event, span.byte_range())
            && word.parse().is_ok_and(f64::is_infinite)
        {
            quoted += &format!("{}'{word}'", &text[copied..range.start]);
            copied = range.end;
        }
    }
    quoted + &text[copied..]
}

/// `None` if the text is not a series of JSON values.
fn parse_json(text: &str, limit: Size) -> Result<Option<Vec<Value>>, Excess> {
    Size { bytes: text.len(), values: 0 }.check(limit)?;
    let skimmed: Result<Vec<IgnoredAny>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let Ok(documents) = skimmed else { return Ok(None) };
    Size::of_json(text.as_bytes()).grow(Size { bytes: 0, values: documents.len() }, limit)?;
    Ok(serde_json::Deserializer::from_str(text).into_iter().filter_map(Result::transpose).map(Result::ok).collect())
}

/// UTF-8, or UTF-16 as PowerShell writes it.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        _ if bytes.len() > limits::FILE.bytes => {
            return Err(format!("it is larger than {} MiB. Split it.", limits::FILE.bytes >> 20));
        }
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => u16::from_be_bytes,
        _ => {
            return std::str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
                let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
                format!("line {line} is not UTF-8. Save the file as UTF-8.")
            });
        }
    };
    let (pairs, rest) = bytes.as_chunks();
    let text =
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| rest.is_empty());
    text.ok_or_else(|| "it is broken UTF-16. Save the file as UTF-8.".to_owned())
}

/// Parses the first document of a YAML or JSON text. An empty text is `null`.
pub fn parse(text: &str) -> Result<Value, SyntaxError> {
    Ok(parse_all(text)?.into_iter().next().unwrap_or_default())
}

/// Parses every document of a YAML or JSON text, leaving out empty ones.
pub fn parse_all(text: &str) -> Result<Vec<Value>, SyntaxError> {
    parse_embedded(text, MergeKeyPolicy::AsOrdinary)
}

/// Like [`parse`], but it follows `<<`.
pub fn parse_with_merges(text: &str) -> Result<Value, SyntaxError> {
    Ok(parse_embedded(text, MergeKeyPolicy::Merge)?.into_iter().next().unwrap_or_default())
}

fn parse_embedded(text: &str, merges: MergeKeyPolicy) -> Result<Vec<Value>, SyntaxError> {
    let (text, limit) = (text.trim_start_matches('\u{feff}'), limits::EMBEDDED_TEXT);
    // JSON goes first because YAML refuses some of it, such as several objects in a row.
    match parse_json(text, limit)? {
        Some(documents) => Ok(documents),
        None => parse_yaml(text, limit, DuplicateKeyPolicy::PassThrough, merges),
    }
}

/// Like [`parse_all`], for files that people edit: it refuses a repeated key, and follows `<<`.
pub fn parse_unambiguous(text: &str) -> Result<Vec<Value>, SyntaxError> {
    let (text, limit) = (text.trim_start_matches('\u{feff}'), limits::FILE);
    match parse_yaml(text, limit, DuplicateKeyPolicy::Error, MergeKeyPolicy::Merge) {
        // It may be JSON that YAML refuses.
        Err(error) if !error.0.contains("repeated") => parse_json(text, limit)?.ok_or(error),
        result => result,
    }
}

/// Writes a value as block YAML, with struct fields in their declared order.
pub fn to_string(value: &impl Serialize) -> String {
    serde_yaml::to_string(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn errors_give_the_place_and_never_the_content() {
        for text in ["a: [hunter2\nb: c", "a: !!int hunter2", "a: *hunter2", "hunter2: 1\nhunter2: 2"] {
            let message = parse_unambiguous(text).unwrap_err().to_string();
            assert!(message.contains("line") && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn text_past_a_limit_is_refused() {
        let laughs: String =
            (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9))).collect();
        for (text, fault) in [
            (format!("a0: &a0 x\n{laughs}"), "values"),
            (format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000)), "larger than"),
            ("a: &a [*a, *a]".to_owned(), "line 1"),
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
    fn no_default_budget_refuses_a_long_file() {
        let document = format!("---\na: &a {{b: 1}}\nc:\n{}{}", "#\n".repeat(40), "- <<: *a\n".repeat(30));
        let documents = parse_unambiguous(&document.repeat(2000)).unwrap();
        assert_eq!((documents.len(), &documents[1999]["c"][29]), (2000, &json!({"b": 1})));
    }

    #[test]
    fn doubtful_scalars_keep_their_spelling() {
        let parsed = parse("[no, y, 010, 1_000, 2026-01-02, !!binary aGk=, {~: 0x1f, 1: ~}]").unwrap();
        assert_eq!(parsed, json!(["no", "y", "010", "1_000", "2026-01-02", "aGk=", {"~": 31, "1": null}]));
        assert_eq!(
            parse("é: [12e4567, a 1e999]\nb: 1e999 # c").unwrap(),
            json!({"é": ["12e4567", "a 1e999"], "b": "1e999"})
        );
        assert!(parse("a: .inf").unwrap_err().to_string().contains("needs quotes"));
    }

    #[test]
    fn a_repeated_key_is_refused_only_in_files() {
        assert_eq!(parse("a: 1\na: 2").unwrap(), json!({"a": 2}));
        assert_eq!(parse_unambiguous("a: 1\na: 2").unwrap_err().to_string(), "a key is repeated at line 2 column 1");
    }

    #[test]
    fn empty_documents_are_left_out() {
        assert_eq!(parse_all("---\n# nothing\n---\na: 1\n---\n").unwrap().len(), 1);
        assert!(parse("").unwrap().is_null());
    }
}
