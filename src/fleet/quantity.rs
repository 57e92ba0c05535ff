//! Kubernetes resource quantities, spelled as Fleet's Go types spell them.

use std::str::FromStr;

const NANOS_PER_UNIT: i128 = 1_000_000_000;
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// Steps of 1000, from 1e-9 up.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a quantity such as 100m, 1.5 or 128Mi")]
pub struct InvalidQuantity;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scale {
    /// A power of 1024.
    Binary(u32),
    /// A power of ten, written as a suffix.
    Decimal(i32),
    /// A power of ten, written as `e3`.
    Exponent(i32),
}

#[derive(Clone, Debug)]
pub struct Quantity {
    nanos: i128,
    scale: Scale,
    /// Go keeps some inputs as they were typed, and the status hashes depend on it.
    kept_text: Option<String>,
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let number_end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(number_end);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.is_empty() && fraction.is_empty() {
            return Err(InvalidQuantity);
        }
        let whole = Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
        let digits = format!("{whole}{fraction}");
        let mantissa: i128 = digits.parse().map_err(|_| InvalidQuantity)?;
        let places = i32::try_from(fraction.len()).map_err(|_| InvalidQuantity)?;
        let scale = parse_scale(suffix).ok_or(InvalidQuantity)?;

        let (magnitude, keeps_text) = match scale {
            Scale::Binary(power) => (
                mantissa.checked_mul(1024_i128.pow(power)).and_then(|scaled| shift(scaled, 9 - places)),
                places == 0 && digits.len() + 3 * power as usize <= 14 && mantissa % 8 != 0,
            ),
            Scale::Decimal(exponent) | Scale::Exponent(exponent) => {
                let exponent = exponent - places;
                let is_plain = digits.len() <= 18 && !digits.starts_with('0') && !digits.ends_with("000");
                (shift(mantissa, exponent + 9), is_plain && exponent % 3 == 0 && exponent >= -9)
            }
        };
        let magnitude = magnitude.ok_or(InvalidQuantity)?;
        let nanos = if text.starts_with('-') { -magnitude } else { magnitude };
        Ok(Self { nanos, scale, kept_text: keeps_text.then(|| text.to_owned()) })
    }
}

fn parse_scale(suffix: &str) -> Option<Scale> {
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    if let Some(step) = position(&DECIMAL_SUFFIXES) {
        return Some(Scale::Decimal(step as i32 * 3 - 9));
    }
    if let Some(power) = position(&BINARY_SUFFIXES) {
        return Some(Scale::Binary(power as u32));
    }
    suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok().map(|exponent| Scale::Exponent(exponent.into()))
}

/// Multiplies by a power of ten, rounding up.
fn shift(value: i128, exponent: i32) -> Option<i128> {
    match (10_i128.checked_pow(exponent.unsigned_abs()), exponent >= 0) {
        (factor, true) => value.checked_mul(factor?),
        (Some(divisor), false) => Some(value / divisor + i128::from(value % divisor != 0)),
        (None, false) => Some(i128::from(value != 0)),
    }
}

impl Quantity {
    /// The amount, in billionths.
    pub fn nanos(&self) -> i128 {
        self.nanos
    }

    /// The text that Go writes for this quantity.
    pub fn canonical(&self) -> String {
        match &self.kept_text {
            Some(text) => text.clone(),
            None => spell(self.nanos, self.scale),
        }
    }

    /// One text per amount, however it was spelled, rounded up to thousandths as the API server does.
    pub fn normalised(&self) -> String {
        let millis = shift(self.nanos.abs(), -6).unwrap_or_default() * self.nanos.signum();
        let nanos = millis.saturating_mul(1_000_000);
        let (decimal, binary) = (spell(nanos, Scale::Decimal(0)), spell(nanos, Scale::Binary(0)));
        if binary.len() < decimal.len() { binary } else { decimal }
    }
}

fn spell(nanos: i128, scale: Scale) -> String {
    if nanos == 0 {
        return "0".to_owned();
    }
    let reduce = |mut value: i128, base: i128, max_steps: usize| {
        let mut steps = 0;
        while value % base == 0 && steps < max_steps {
            value /= base;
            steps += 1;
        }
        (value, steps)
    };
    match scale {
        Scale::Binary(_) if nanos % NANOS_PER_UNIT == 0 && nanos.abs() >= 1024 * NANOS_PER_UNIT => {
            let (value, steps) = reduce(nanos / NANOS_PER_UNIT, 1024, BINARY_SUFFIXES.len() - 1);
            format!("{value}{}", BINARY_SUFFIXES[steps])
        }
        Scale::Exponent(_) => match reduce(nanos, 1000, usize::MAX) {
            (value, 3) => value.to_string(),
            (value, steps) => format!("{value}e{}", steps as i32 * 3 - 9),
        },
        Scale::Binary(_) | Scale::Decimal(_) => {
            let (value, steps) = reduce(nanos, 1000, DECIMAL_SUFFIXES.len() - 1);
            format!("{value}{}", DECIMAL_SUFFIXES[steps])
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn spellings_of_one_amount_normalise_alike() {
        for text in ["1Gi", "1024Mi", "1073741824", "1073741.824k", "1073741824e0"] {
            assert_eq!(text.parse::<Quantity>().unwrap().normalised(), "1Gi");
        }
        assert_eq!("0.0001".parse::<Quantity>().unwrap().normalised(), "1m");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2048))]

        #[test]
        fn the_canonical_text_keeps_the_amount(text in "[-+]?[0-9]{0,25}(\\.[0-9]{0,25})?([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,5}|x)?") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert_eq!(quantity.canonical().parse::<Quantity>().unwrap().nanos, quantity.nanos);
                prop_assert!(!quantity.normalised().is_empty());
            }
        }
    }
}
