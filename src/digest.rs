//! Short digests, which stand in for values that are secret or too large to keep.

use std::fmt;

use serde_json::Value;
use sha2::{Digest as _, Sha256};

/// The first 64 bits of a SHA-256. Stored in objects, so the algorithm must never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(u64);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let hash = Sha256::digest(bytes.as_ref());
        Self(hash.iter().take(8).fold(0, |sum, byte| sum << 8 | u64::from(*byte)))
    }

    /// The digest of compact JSON with sorted keys.
    pub fn of_json(value: &Value) -> Self {
        Self::of(value.to_string())
    }

    /// The digest of a struct's JSON, with the fields in their declared order.
    pub fn of_fields(value: &impl serde::Serialize) -> Self {
        Self::of(serde_json::to_vec(value).unwrap_or_default())
    }

    /// For use in a name.
    pub fn hex(self) -> String {
        format!("{:016x}", self.0)
    }

    /// Evenly spread from 0 to 1.
    pub fn fraction(self) -> f64 {
        f64::from((self.0 >> 32) as u32) / 2_f64.powi(32)
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text.strip_prefix("sha256:")?, 16).ok().map(Self)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_digests_keep_their_format() {
        assert_eq!(Digest::of("abc").to_string(), "sha256:ba7816bf8f01cfea");
        assert_eq!(Digest::parse("sha256:ba7816bf8f01cfea"), Some(Digest::of("abc")));
    }

    #[test]
    fn key_order_does_not_matter() {
        let value = serde_json::from_str(r#"{"b":1,"a":2}"#).unwrap();
        assert_eq!(Digest::of_json(&value), Digest::of(r#"{"a":2,"b":1}"#));
    }
}
