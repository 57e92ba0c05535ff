//! Durations in Go's syntax, which Fleet uses in its config, flags and objects.

use std::{fmt, str::FromStr, time::Duration};

const MICROSECOND: u64 = 1_000;
const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GoDuration {
    nanos: i64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a duration such as 90s, 15m or 1h30m")]
pub struct InvalidDuration;

impl GoDuration {
    pub const ZERO: Self = Self { nanos: 0 };

    pub const fn seconds(seconds: i64) -> Self {
        Self { nanos: seconds * SECOND as i64 }
    }

    /// The duration if it is above zero.
    pub fn positive(self) -> Option<Duration> {
        u64::try_from(self.nanos).ok().filter(|nanos| *nanos > 0).map(Duration::from_nanos)
    }
}

impl FromStr for GoDuration {
    type Err = InvalidDuration;

    fn from_str(text: &str) -> Result<Self, InvalidDuration> {
        let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
        if rest == "0" {
            return Ok(Self::ZERO);
        }
        let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
        let mut total: i128 = 0;
        loop {
            let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or(InvalidDuration)?);
            let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
            total = total.saturating_add(term_nanos(number, unit).ok_or(InvalidDuration)?);
            rest = tail;
            if rest.is_empty() {
                let signed = if text.starts_with('-') { -total } else { total };
                return i64::try_from(signed).map(|nanos| Self { nanos }).map_err(|_| InvalidDuration);
            }
        }
    }
}

fn term_nanos(number: &str, unit: &str) -> Option<i128> {
    let unit = i128::from(match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => MICROSECOND,
        "ms" => MILLISECOND,
        "s" => SECOND,
        "m" => MINUTE,
        "h" => HOUR,
        _ => return None,
    });
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return None;
    }
    let fraction = &fraction[..fraction.len().min(18)];
    let value = |digits: &str| if digits.is_empty() { Some(0) } else { digits.parse::<u64>().ok() };
    let scale = 10_i128.pow(fraction.len() as u32);
    Some(i128::from(value(whole)?) * unit + i128::from(value(fraction)?) * unit / scale)
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanos = self.nanos.unsigned_abs();
        let sign = if self.nanos < 0 { "-" } else { "" };
        let seconds = || decimal(nanos % MINUTE, SECOND);
        match nanos {
            0 => f.write_str("0s"),
            1..MICROSECOND => write!(f, "{sign}{nanos}ns"),
            MICROSECOND..MILLISECOND => write!(f, "{sign}{}\u{b5}s", decimal(nanos, MICROSECOND)),
            MILLISECOND..SECOND => write!(f, "{sign}{}ms", decimal(nanos, MILLISECOND)),
            SECOND..MINUTE => write!(f, "{sign}{}s", seconds()),
            MINUTE..HOUR => write!(f, "{sign}{}m{}s", nanos / MINUTE, seconds()),
            HOUR.. => write!(f, "{sign}{}h{}m{}s", nanos / HOUR, nanos % HOUR / MINUTE, seconds()),
        }
    }
}

fn decimal(nanos: u64, unit: u64) -> String {
    let text = format!("{}.{:0width$}", nanos / unit, nanos % unit, width = unit.ilog10() as usize);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn what_is_written_reads_back(nanos: i64) {
            let duration = GoDuration { nanos };
            prop_assert_eq!(duration.to_string().parse(), Ok(duration));
        }
    }
}
