//! Flags and values that several commands take.

use std::time::Duration;

use crate::fleet::{duration::GoDuration, version::Version};

/// The flags that decide what agents get, which commands that predict a change take too.
#[derive(clap::Args, Clone, Default)]
pub struct AgentArguments {
    /// The Fleet version whose manifest agents get [default: that of the image's tag]
    #[arg(long, env = "OPERATOR_FLEET_VERSION", value_parser = supported_version, value_name = "VERSION")]
    pub fleet_version: Option<Version>,
    /// A credential plugin that downstream kubeconfigs may run, such as aws-iam-authenticator
    #[arg(long, env = "OPERATOR_ALLOW_EXEC", value_delimiter = ',', value_name = "COMMAND")]
    pub allow_exec: Vec<String>,
}

pub fn supported_version(text: &str) -> Result<Version, String> {
    let version = text.parse().ok().filter(|version: &Version| version.is_supported());
    version.ok_or_else(|| format!("not a version from {} to {}", Version::OLDEST.minor(), Version::NEWEST))
}

pub fn positive_duration(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(GoDuration::positive).ok_or("not a positive duration such as 30s, 10m or 2h")
}
