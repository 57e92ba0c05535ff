//! Fleet's versions, and the one table of how they differ.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Version {
    major: u32,
    minor: u32,
    /// [`ANY_PATCH`] when only the minor version is named.
    patch: u32,
}

const ANY_PATCH: u32 = u32::MAX;

const fn v(minor: u32, patch: u32) -> Version {
    Version { major: 0, minor, patch }
}

/// Something that only some versions of Fleet have.
#[derive(Clone, Copy, Debug)]
pub enum Feature {
    /// Registration and check-in run in containers of their own, in a StatefulSet.
    SplitContainers,
    DebugDropsSecurityContext,
    WorkerVariables,
    ElectionVariables,
    /// Replicas and election timings can be chosen.
    AgentTuning,
    CopyResourcesVariable,
    RecreateOnHostNetwork,
    GvkMappingVariable,
    PullSecrets,
    SortedTolerations,
    /// The Bundle's pod template spells out `creationTimestamp: null`.
    NullCreationTimestamp,
    /// The Bundle and its target spell out `ignore: {}`.
    EmptyIgnoreOptions,
    /// Tokens carry their name, and agents put it on their registration.
    NamedTokens,
    AgentPatchesStatus,
    AgentReadsConfigMaps,
    GarbageCollectionStatus,
    LocalClusterTolerations,
    /// Fleet no longer imports a Cluster anew at each start when its Secret overrides the URL or CA.
    SecretAwareConfigCheck,
    /// A Bundle's Helm values travel in a Secret.
    ValuesInSecrets,
}

impl Version {
    pub const OLDEST: Self = v(10, 0);
    pub const NEWEST: Self = v(16, ANY_PATCH);

    pub fn has(self, feature: Feature) -> bool {
        let (first, last) = match feature {
            Feature::SplitContainers => (Self::OLDEST, v(11, ANY_PATCH)),
            Feature::DebugDropsSecurityContext => (Self::OLDEST, v(10, ANY_PATCH)),
            Feature::EmptyIgnoreOptions => (Self::OLDEST, v(12, ANY_PATCH)),
            Feature::NullCreationTimestamp => (Self::OLDEST, v(13, ANY_PATCH)),
            Feature::GarbageCollectionStatus => (v(10, 2), Self::NEWEST),
            Feature::AgentPatchesStatus => (v(10, 5), Self::NEWEST),
            Feature::WorkerVariables => (v(11, 3), Self::NEWEST),
            Feature::ElectionVariables => (v(12, 0), Self::NEWEST),
            Feature::LocalClusterTolerations => (v(12, 0), Self::NEWEST),
            Feature::AgentTuning => (v(13, 0), Self::NEWEST),
            Feature::SecretAwareConfigCheck => (v(13, 0), Self::NEWEST),
            Feature::CopyResourcesVariable => (v(14, 0), v(15, ANY_PATCH)),
            Feature::SortedTolerations => (v(14, 1), Self::NEWEST),
            Feature::RecreateOnHostNetwork => (v(14, 2), Self::NEWEST),
            Feature::GvkMappingVariable => (v(15, 2), Self::NEWEST),
            Feature::PullSecrets => (v(16, 0), Self::NEWEST),
            Feature::NamedTokens => (v(16, 0), Self::NEWEST),
            Feature::AgentReadsConfigMaps => (v(16, 0), Self::NEWEST),
            Feature::ValuesInSecrets if self.minor == 10 => (v(10, 11), Self::NEWEST),
            Feature::ValuesInSecrets if self.minor == 11 => (v(11, 6), Self::NEWEST),
            Feature::ValuesInSecrets => (v(12, 1), Self::NEWEST),
        };
        (first..=last).contains(&self)
    }

    pub fn is_supported(self) -> bool {
        (Self::OLDEST..=Self::NEWEST).contains(&self)
    }

    /// The rest of a sentence about an image of a version that is not supported.
    pub fn unsupported(self) -> String {
        format!("is Fleet {self}, but this operator knows {} to {}", Self::OLDEST.minor(), Self::NEWEST)
    }

    /// Why an agent of this version cannot work with that controller, as the rest of a sentence about its image.
    pub fn mismatch_with(self, controller: Self) -> Option<String> {
        let has_values = |version: Self| version.has(Feature::ValuesInSecrets);
        let why = match () {
            () if self.minor() > controller.minor() => "is newer, and needs fields and rights that this Fleet lacks",
            () if (has_values(controller) || controller > Self::NEWEST) && !has_values(self) => {
                "would install charts without their values, which only v0.10.11, v0.11.6, v0.12.1 and later read \
                from Secrets"
            }
            () => return None,
        };
        Some(format!("is Fleet {self}, and Fleet's controller is {controller}. That agent {why}"))
    }

    /// The version without its patch number.
    pub fn minor(self) -> Self {
        Self { patch: ANY_PATCH, ..self }
    }

    pub fn of_image(image: &str) -> Option<Self> {
        super::image::tag(image)?.parse().ok()
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a version such as v0.16 or v0.16.1")]
pub struct InvalidVersion;

impl FromStr for Version {
    type Err = InvalidVersion;

    fn from_str(text: &str) -> Result<Self, InvalidVersion> {
        let release = text.strip_prefix('v').unwrap_or(text).split(['-', '+', '_']).next().unwrap_or_default();
        let numbers: Result<Vec<u32>, _> = release.split('.').map(str::parse).collect();
        match numbers.map_err(|_| InvalidVersion)?[..] {
            [major, minor] => Ok(Self { major, minor, patch: ANY_PATCH }),
            [major, minor, patch] => Ok(Self { major, minor, patch }),
            _ => Err(InvalidVersion),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}.{}", self.major, self.minor)?;
        if self.patch == ANY_PATCH { Ok(()) } else { write!(f, ".{}", self.patch) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_from_image_tags() {
        assert_eq!(Version::of_image("rancher/fleet-agent:v0.14.2-rc.1"), Some(v(14, 2)));
        assert_eq!(Version::of_image("localhost:5000/fleet-agent:0.10.2@sha256:ab"), Some(v(10, 2)));
        assert_eq!(Version::of_image("rancher/fleet-agent:dev"), None);
        assert_eq!(Version::of_image("rancher/fleet-agent:20260101"), None);
    }

    #[test]
    fn a_minor_version_means_its_newest_patch() {
        assert!("v0.14".parse::<Version>().unwrap().has(Feature::RecreateOnHostNetwork));
        assert!(!v(14, 1).has(Feature::RecreateOnHostNetwork));
    }

    #[test]
    fn an_agent_may_be_older_than_its_controller_unless_it_would_lose_helm_values() {
        for (agent, controller, fits) in [
            (v(13, 15), v(16, 1), true),
            (v(16, 3), v(16, 1), true),
            (v(16, 0), v(15, 6), false),
            (v(12, 0), v(12, 1), false),
            (v(11, 5), v(17, 0), false),
            (v(10, 11), v(16, 1), true),
            (v(10, 2), v(11, 5), true),
        ] {
            assert_eq!(agent.mismatch_with(controller).is_none(), fits, "{agent} with {controller}");
        }
    }

    #[test]
    fn versions_outside_the_table_are_unsupported() {
        for (text, supported) in
            [("0.9.9", false), ("0.10.0", true), ("0.16.99", true), ("0.17.0", false), ("1.12.0", false)]
        {
            assert_eq!(text.parse::<Version>().unwrap().is_supported(), supported, "{text}");
        }
    }
}
