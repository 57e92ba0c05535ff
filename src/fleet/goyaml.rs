//! YAML in the style of Fleet's Bundles.
//!
//! Fleet derives a deployment's identity from these bytes, so any other style would cost every
//! agent a Helm upgrade when Fleet takes over again. No Rust library folds and quotes this way.

use std::fmt::Write as _;

use serde_json::Value;

/// Long text breaks at the first space past this column.
const WIDTH: usize = 80;

pub fn document(value: &Value) -> String {
    let mut writer = Writer::default();
    writer.block(value, 0);
    writer.out.push('\n');
    writer.out
}

/// Several documents as Fleet joins them, with a blank line before each separator.
pub fn documents<'a>(values: impl IntoIterator<Item = &'a Value>) -> String {
    values.into_iter().map(document).collect::<Vec<_>>().join("\n---\n")
}

/// JSON that means the same when it is read as YAML, as the agent reads its config.
pub fn flow(value: &Value) -> String {
    let escaped = |c: char| match u32::from(c) {
        code @ ..0x10000 if !is_printable(c) => format!("\\u{code:04x}"),
        _ => c.to_string(),
    };
    value.to_string().chars().map(escaped).collect()
}

#[derive(Default)]
struct Writer {
    out: String,
}

impl Writer {
    fn new_line(&mut self, indent: usize) {
        self.out.push('\n');
        self.out.extend(std::iter::repeat_n(' ', indent));
    }

    fn column(&self) -> usize {
        self.out.rsplit('\n').next().map_or(0, |line| line.chars().count())
    }

    /// Writes a value whose first line has already been started at `indent`.
    fn block(&mut self, value: &Value, indent: usize) {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                for (index, (key, field)) in fields.iter().enumerate() {
                    if index > 0 {
                        self.new_line(indent);
                    }
                    self.text(key, None);
                    self.out.push(':');
                    self.field(field, indent);
                }
            }
            Value::Array(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    if index > 0 {
                        self.new_line(indent);
                    }
                    self.out.push_str("- ");
                    self.block(item, indent + 2);
                }
            }
            Value::String(text) => self.text(text, Some(indent)),
            other => self.out.push_str(&other.to_string()),
        }
    }

    fn field(&mut self, value: &Value, key_indent: usize) {
        let indent = if value.is_array() { key_indent } else { key_indent + 2 };
        match value {
            Value::Object(fields) if !fields.is_empty() => self.new_line(indent),
            Value::Array(items) if !items.is_empty() => self.new_line(indent),
            _ => self.out.push(' '),
        }
        self.block(value, indent);
    }

    /// `indent` is where continuation lines start. Keys have none, and stay on one line.
    fn text(&mut self, text: &str, indent: Option<usize>) {
        let needs_escapes = text.chars().any(|c| c != '\n' && !is_printable(c));
        if text.contains('\n') {
            match indent {
                Some(indent) if !needs_escapes && fits_a_literal(text) => self.literal(text, indent),
                _ => self.double_quoted(text, indent),
            }
        } else if needs_escapes || reads_as_another_type(text) {
            self.double_quoted(text, indent);
        } else if is_plain(text) {
            self.folded(text, indent);
        } else {
            self.out.push('\'');
            self.folded(&text.replace('\'', "''"), indent);
            self.out.push('\'');
        }
    }

    fn folded(&mut self, text: &str, indent: Option<usize>) {
        let bytes = text.as_bytes();
        for (at, c) in text.char_indices() {
            let is_lone_space =
                c == ' ' && at > 0 && bytes[at - 1] != b' ' && bytes.get(at + 1).is_some_and(|next| *next != b' ');
            match indent {
                Some(indent) if is_lone_space && self.column() > WIDTH => self.new_line(indent),
                _ => self.out.push(c),
            }
        }
    }

    fn double_quoted(&mut self, text: &str, indent: Option<usize>) {
        let mut escaped = String::new();
        for c in text.chars() {
            let _ = match (c, u32::from(c)) {
                ('"' | '\\', _) => write!(escaped, "\\{c}"),
                ('\n', _) => write!(escaped, "\\n"),
                ('\t', _) => write!(escaped, "\\t"),
                ('\r', _) => write!(escaped, "\\r"),
                ('\u{2028}', _) => write!(escaped, "\\L"),
                ('\u{2029}', _) => write!(escaped, "\\P"),
                _ if is_printable(c) => write!(escaped, "{c}"),
                (_, code @ ..0x100) => write!(escaped, "\\x{code:02X}"),
                (_, code @ ..0x10000) => write!(escaped, "\\u{code:04X}"),
                (_, code) => write!(escaped, "\\U{code:08X}"),
            };
        }
        self.out.push('"');
        self.folded(&escaped, indent);
        self.out.push('"');
    }

    fn literal(&mut self, text: &str, indent: usize) {
        self.out.push_str(if text.ends_with('\n') { "|" } else { "|-" });
        for line in text.lines() {
            self.new_line(if line.is_empty() { 0 } else { indent });
            self.out.push_str(line);
        }
    }
}

fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~' | '\u{a0}'..='\u{fffd}') && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}')
}

fn fits_a_literal(text: &str) -> bool {
    !text.starts_with([' ', '\n']) && !text.ends_with(' ') && !text.ends_with("\n\n") && !text.contains(" \n")
}

fn is_plain(text: &str) -> bool {
    let starts_with_indicator = text.starts_with(|c| " #,[]{}&*!|>'\"%@`".contains(c))
        || ["- ", "? ", "---", "..."].iter().any(|indicator| text.starts_with(indicator))
        || matches!(text, "-" | "?");
    !starts_with_indicator && !text.ends_with([' ', ':']) && !text.contains(": ") && !text.contains(" #")
}

/// Whether YAML 1.1 would read the bare text as a bool, null, number or time.
fn reads_as_another_type(text: &str) -> bool {
    const WORDS: [&str; 16] =
        ["", "~", "null", "y", "yes", "n", "no", "on", "off", "true", "false", "<<", ".nan", ".inf", "+.inf", "-.inf"];
    if WORDS.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return true;
    }
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return false;
    }
    let number = text.strip_prefix(['+', '-']).unwrap_or(text).replace('_', "").to_ascii_lowercase();
    let is_made_of = |text: &str, extra: &str| text.chars().all(|c| c.is_ascii_digit() || extra.contains(c));
    let is_float = is_made_of(&number, ".e+-") && number.parse::<f64>().is_ok();
    let is_radix = ["0x", "0o", "0b"].iter().filter_map(|prefix| number.strip_prefix(prefix));
    let is_radix = is_radix.into_iter().any(|digits| !digits.is_empty() && is_made_of(digits, "abcdef"));
    let is_base_60 = number.split_once(':').is_some_and(|(head, tail)| {
        let places = tail.split('.').next().unwrap_or_default().split(':');
        is_made_of(head, "") && places.map(str::parse::<u8>).all(|place| place.is_ok_and(|place| place < 60))
    });
    let is_date = number.get(4..5) == Some("-") && number.matches('-').count() >= 2 && is_made_of(&number, "-t:.z+ ");
    is_float || is_radix || is_base_60 || is_date
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::yaml;

    #[test]
    fn text_that_looks_like_another_type_is_quoted() {
        for text in ["yes", "Off", "1_000", "1e3", "0x1F", "12:30", "2026-01-02", "", "~"] {
            assert_eq!(document(&json!({"a": text})), format!("a: \"{text}\"\n"));
        }
        for text in ["15m0s", "127.0.0.1", "127.0.0.1:8080", "--debug", "1Gi", "inf"] {
            assert_eq!(document(&json!({"a": text})), format!("a: {text}\n"));
        }
    }

    #[test]
    fn json_hides_what_yaml_would_take_for_a_line_break() {
        assert_eq!(flow(&json!({"a": "é\u{85}\u{2028}"})), r#"{"a":"é\u0085\u2028"}"#);
    }

    fn any_text() -> impl Strategy<Value = String> {
        prop_oneof![any::<String>(), "[-+.:#'\"\\\\ \n\t0-9a-fxe_{}?*]{0,12}", "([a-z'#:-]{1,9}[ \n]{1,2}){0,40}x?"]
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(4096))]

        #[test]
        fn any_text_stays_text(key in "[ -~]{0,20}", text in any_text()) {
            let value = json!({"a": [{key: text, "~last": [text]}]});
            prop_assert_eq!(yaml::parse_all(&documents([&value, &value])).unwrap(), [value.clone(), value]);
        }
    }
}
