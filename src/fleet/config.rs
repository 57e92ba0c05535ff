//! The `config` key of the `fleet-controller` ConfigMap, read as leniently as Fleet reads it.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;

use super::duration::GoDuration;
use crate::yaml;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub agent_image: String,
    pub agent_image_pull_policy: String,
    pub system_default_registry: String,
    pub checkin_interval: Option<GoDuration>,
    pub garbage_collection_interval: Option<GoDuration>,
    pub bundle_deployment_workers: String,
    pub drift_workers: String,
    pub image_pull_secrets: Vec<String>,
    /// `manageAgent: false`.
    pub leave_bundles_alone: bool,
    pub api_server_url: String,
    /// PEM. Absent and empty mean the same, but Fleet hashes them differently.
    pub api_server_ca: Option<String>,
    pub agent_tls_mode: String,
    pub ignore_registration_labels: bool,
    pub allow_unlabeled_secret_namespaces: bool,
    pub allow_token_change: bool,
    pub bootstrap: Bootstrap,
    /// Keys whose value is not a duration. Fleet ignores them too.
    pub ignored_durations: Vec<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bootstrap {
    pub namespace: String,
    pub agent_namespace: String,
    pub repo: String,
    pub secret: String,
    pub paths: String,
    pub branch: String,
    pub cluster_labels: BTreeMap<String, String>,
    pub local_agent_disabled: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("key \"config\" is not YAML or JSON: {0}")]
    Syntax(#[from] yaml::SyntaxError),
    #[error("{0} must be {1}")]
    Type(String, &'static str),
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let document = yaml::parse(text)?;
        let root = Section::new(&document, "config".to_owned())?;
        let (workers, bootstrap) = (root.section("agentWorkers")?, root.section("bootstrap")?);
        let mut ignored_durations = Vec::new();
        let mut duration = |key: &'static str| {
            let value = Some(root.get(key)).filter(|value| !value.is_null() && *value != "")?;
            let parsed = value.as_str().and_then(|text| text.parse().ok());
            ignored_durations.extend(parsed.is_none().then_some(key));
            parsed
        };
        Ok(Self {
            agent_image: root.text("agentImage")?,
            agent_image_pull_policy: root.text("agentImagePullPolicy")?,
            system_default_registry: root.text("systemDefaultRegistry")?,
            checkin_interval: duration("agentCheckinInterval"),
            garbage_collection_interval: duration("garbageCollectionInterval"),
            bundle_deployment_workers: workers.text("bundledeployment")?,
            drift_workers: workers.text("drift")?,
            image_pull_secrets: root.names("imagePullSecrets")?,
            leave_bundles_alone: root.flag("manageAgent")? == Some(false),
            api_server_url: root.text("apiServerURL")?,
            api_server_ca: root.base64("apiServerCA")?,
            agent_tls_mode: root.text("agentTLSMode")?,
            ignore_registration_labels: root.is_on("ignoreClusterRegistrationLabels")?,
            allow_unlabeled_secret_namespaces: root.is_on("allowUnlabeledKubeConfigSecretNamespaces")?,
            allow_token_change: root.is_on("allowClusterRegistrationTokenChange")?,
            bootstrap: Bootstrap {
                namespace: bootstrap.text("namespace")?,
                agent_namespace: bootstrap.text("agentNamespace")?,
                repo: bootstrap.text("repo")?,
                secret: bootstrap.text("secret")?,
                paths: bootstrap.text("paths")?,
                branch: bootstrap.text("branch")?,
                cluster_labels: bootstrap.section("clusterLabels")?.entries()?,
                local_agent_disabled: bootstrap.is_on("localAgentDisabled")?,
            },
            ignored_durations,
        })
    }
}

impl Bootstrap {
    /// The workspace of the local Cluster, unless bootstrap is switched off.
    pub fn workspace(&self) -> Option<&str> {
        Some(self.namespace.as_str()).filter(|namespace| !matches!(*namespace, "" | "-"))
    }
}

/// An object in the config, whose keys match in any case.
struct Section<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Section<'a> {
    fn new(value: &'a Value, path: String) -> Result<Self, ConfigError> {
        match value {
            Value::Null | Value::Object(_) => Ok(Self { value, path }),
            _ => Err(ConfigError::Type(path, "an object")),
        }
    }

    fn get(&self, key: &str) -> &'a Value {
        let mut entries = self.value.as_object().into_iter().flatten();
        let in_any_case = || entries.rfind(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value);
        self.value.get(key).or_else(in_any_case).unwrap_or(&Value::Null)
    }

    fn mismatch(&self, key: &str, expected: &'static str) -> ConfigError {
        ConfigError::Type(format!("{}.{key}", self.path), expected)
    }

    fn section(&self, key: &str) -> Result<Self, ConfigError> {
        Self::new(self.get(key), format!("{}.{key}", self.path))
    }

    fn text(&self, key: &str) -> Result<String, ConfigError> {
        match self.get(key) {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.clone()),
            scalar @ (Value::Bool(_) | Value::Number(_)) => Ok(scalar.to_string()),
            _ => Err(self.mismatch(key, "a string")),
        }
    }

    /// A bool in any of YAML 1.1's spellings.
    fn flag(&self, key: &str) -> Result<Option<bool>, ConfigError> {
        match self.text(key).map(|text| text.to_ascii_lowercase()).as_deref() {
            Ok("") => Ok(None),
            Ok("true" | "yes" | "y" | "on") => Ok(Some(true)),
            Ok("false" | "no" | "n" | "off") => Ok(Some(false)),
            _ => Err(self.mismatch(key, "true or false")),
        }
    }

    fn is_on(&self, key: &str) -> Result<bool, ConfigError> {
        Ok(self.flag(key)? == Some(true))
    }

    fn base64(&self, key: &str) -> Result<Option<String>, ConfigError> {
        if self.get(key).is_null() {
            return Ok(None);
        }
        let encoded: String = self.text(key)?.split_ascii_whitespace().collect();
        let decoded = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        decoded.map(Some).ok_or_else(|| self.mismatch(key, "PEM encoded as base64"))
    }

    fn names(&self, key: &str) -> Result<Vec<String>, ConfigError> {
        match self.get(key) {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => {
                items.iter().map(|item| Self::new(item, format!("{}.{key}[]", self.path))?.text("name")).collect()
            }
            _ => Err(self.mismatch(key, "a list of objects with a name")),
        }
    }

    fn entries(&self) -> Result<BTreeMap<String, String>, ConfigError> {
        let keys = self.value.as_object().into_iter().flat_map(|entries| entries.keys());
        keys.map(|key| Ok((key.clone(), self.text(key)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_and_untidy_yaml_read_alike() {
        let json = "{\n\t\"agentImage\": \"a:v1\", \"agentWorkers\": {\"drift\": \"50\"}, \"manageAgent\": false,\
                    \"apiServerCA\": \"cGVt\", \"agentCheckinInterval\": \"15m\"}";
        let yaml = "\u{feff}# by hand\r\nAGENTIMAGE: old\r\nAGENTIMAGE: a:v1 # pinned\r\nagentworkers:\r\n  Drift: 50\r\n\
                    manageAgent: no\r\nwebhookReceiverURL: [1]\r\napiServerCA: |\r\n  cG\r\n  Vt\r\n\
                    agentCheckinInterval: 900s\r\nbootstrap:\r\n";
        let config = Config::parse(json).unwrap();
        assert_eq!(config, Config::parse(yaml).unwrap());
        assert_eq!((config.drift_workers.as_str(), config.api_server_ca.as_deref()), ("50", Some("pem")));
        assert!(config.leave_bundles_alone);
    }

    #[test]
    fn an_empty_config_gives_the_defaults() {
        assert_eq!(Config::parse(" \n").unwrap(), Config::default());
    }

    #[test]
    fn a_bad_duration_is_ignored_and_remembered() {
        let config = Config::parse("agentCheckinInterval: 1d\ngarbageCollectionInterval: ''").unwrap();
        assert_eq!((config.checkin_interval, config.ignored_durations), (None, vec!["agentCheckinInterval"]));
    }

    #[test]
    fn a_wrong_type_is_named_by_its_path() {
        for (text, message) in [
            ("just words", "config must be an object"),
            ("agentWorkers: {drift: [1]}", "config.agentWorkers.drift must be a string"),
            ("apiServerCA: '-----BEGIN'", "config.apiServerCA must be PEM encoded as base64"),
            ("imagePullSecrets: [pull]", "config.imagePullSecrets[] must be an object"),
        ] {
            assert_eq!(Config::parse(text).unwrap_err().to_string(), message);
        }
    }
}
