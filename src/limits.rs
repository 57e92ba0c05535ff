//! Limits on outside data, far above real use. A parsed value can take a hundred times the memory of
//! its text, so values are counted before anything is parsed.

/// How much a text holds, with its YAML aliases expanded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub bytes: usize,
    pub values: usize,
}

/// A kubeconfig, a config, or other text inside an object. A real one has a few hundred values.
pub const EMBEDDED_TEXT: Size = Size { bytes: 2 << 20, values: 50_000 };
/// Room for `kubectl get -o yaml` of several thousand Clusters.
pub const FILE: Size = Size { bytes: 64 << 20, values: 4_000_000 };
/// etcd stores at most 1.5 MiB per object, unless it is told otherwise.
pub const MANAGEMENT_REPLY: Size = Size { bytes: 64 << 20, values: 2_000_000 };
/// A page of a list that has more than one object.
pub const PAGE: Size = Size { bytes: 2 << 20, values: 100_000 };
/// All the replies of a downstream cluster during one check.
pub const DOWNSTREAM_REPLIES: Size = Size { bytes: 8 << 20, values: 100_000 };
/// A server's reason for a refusal, which is searched once for each secret that it might repeat.
pub const MESSAGE_BYTES: usize = 32 << 10;
pub const DEPTH: usize = 100;
/// A real one has a few kB.
pub const KUBECONFIG_BYTES: usize = 256 << 10;
/// The spec of a ClusterRegistration.
pub const REGISTRATION_BYTES: usize = 32 << 10;
/// What Helm stores of a release, once it is unpacked. It is read as a stream.
pub const HELM_RELEASE_BYTES: usize = 64 << 20;
/// The Helm releases of a cluster whose agent is taken over.
pub const HELM_RELEASES: usize = 2000;
pub const DEFAULT_CLUSTERS_PER_TOKEN: usize = 25_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Excess {
    #[error("is larger than {} MiB", .0 >> 20)]
    Bytes(usize),
    #[error("holds more than {0} values")]
    Values(usize),
    #[error("is nested more than {DEPTH} levels deep")]
    Depth,
}

impl Size {
    /// Counts a JSON text without parsing it. The parser limits the depth.
    pub fn of_json(text: &[u8]) -> Self {
        let (mut values, mut is_quoted, mut is_escaped) = (1, false, false);
        for byte in text {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = is_quoted,
                b'"' => is_quoted = !is_quoted,
                b',' | b':' | b'[' | b'{' if !is_quoted => values += 1,
                _ => {}
            }
        }
        Self { bytes: text.len(), values }
    }

    /// Adds to it, unless that takes it past the limit.
    pub fn grow(&mut self, more: Self, limit: Self) -> Result<(), Excess> {
        *self = Self { bytes: self.bytes.saturating_add(more.bytes), values: self.values.saturating_add(more.values) };
        self.check(limit)
    }

    pub fn check(self, limit: Self) -> Result<(), Excess> {
        match () {
            () if self.bytes > limit.bytes => Err(Excess::Bytes(limit.bytes)),
            () if self.values > limit.values => Err(Excess::Values(limit.values)),
            () => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_in_a_string_is_no_value() {
        assert_eq!(Size::of_json(br#"{"a,\"[": [1, "\\", 3]}"#).values, 6);
    }
}
