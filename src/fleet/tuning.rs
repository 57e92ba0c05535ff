//! Settings that Fleet takes from its container's arguments and environment, not its ConfigMap.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Container, Toleration},
};

use super::{duration::GoDuration, image, version::Version};

pub const GVK_MAPPING_VARIABLE: &str = "CATTLE_WRANGLER_CHECK_GVK_ERROR_MAPPING";
pub const COPY_RESOURCES_VARIABLE: &str = "EXPERIMENTAL_COPY_RESOURCES_DOWNSTREAM";

/// What one process was told. `None` leaves the choice to the next source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    pub replicas: Option<i32>,
    pub lease_duration: Option<GoDuration>,
    pub retry_period: Option<GoDuration>,
    pub renew_deadline: Option<GoDuration>,
    /// The debug level, if debugging is on.
    pub debug: Option<i32>,
    pub propagate_debug: Option<bool>,
    pub disable_security_context: Option<bool>,
    pub gvk_mapping: Option<String>,
    pub copy_resources: Option<bool>,
    pub token_ttl_required: Option<bool>,
    pub disable_bootstrap: bool,
}

impl Tuning {
    /// Reads Fleet's variables. The second value names those that do not parse, which count as unset.
    pub fn from_environment(lookup: impl Fn(&str) -> Option<String>) -> (Self, Vec<&'static str>) {
        let text = |name: &str| lookup(name).filter(|text| !text.is_empty());
        let flag = |name: &str| text(name).map(|text| is_true(&text));
        let mut invalid = Vec::new();
        let mut duration = |name: &'static str| {
            let parsed = text(name)?.parse().ok().filter(|duration| *duration > GoDuration::ZERO);
            invalid.extend(parsed.is_none().then_some(name));
            parsed
        };
        let tuning = Self {
            replicas: text("FLEET_AGENT_REPLICA_COUNT").and_then(|text| text.parse().ok()),
            lease_duration: duration("FLEET_AGENT_ELECTION_LEASE_DURATION"),
            retry_period: duration("FLEET_AGENT_ELECTION_RETRY_PERIOD"),
            renew_deadline: duration("FLEET_AGENT_ELECTION_RENEW_DEADLINE"),
            propagate_debug: flag("FLEET_PROPAGATE_DEBUG_SETTINGS_TO_AGENTS"),
            disable_security_context: flag("FLEET_DEBUG_DISABLE_SECURITY_CONTEXT"),
            gvk_mapping: text(GVK_MAPPING_VARIABLE),
            copy_resources: flag(COPY_RESOURCES_VARIABLE),
            token_ttl_required: flag("FLEET_REGISTRATION_TOKEN_TTL_REQUIRED"),
            ..Self::default()
        };
        (tuning, invalid)
    }

    fn from_container(container: &Container) -> Self {
        let (mut tuning, _) = Self::from_environment(|name| {
            container.env.iter().flatten().rfind(|variable| variable.name == name)?.value.clone()
        });
        let words: Vec<&str> = container.command.iter().chain(&container.args).flatten().map(String::as_str).collect();
        let inline = |flag: &str| words.iter().find_map(|word| word.strip_prefix(flag)?.strip_prefix('='));
        let switch = |flag: &str| words.contains(&flag) || inline(flag).is_some_and(is_true);
        let level = words.windows(2).find(|pair| pair[0] == "--debug-level").map(|pair| pair[1]);
        let level = level.or(inline("--debug-level")).and_then(|level| level.parse().ok());
        tuning.debug = switch("--debug").then(|| level.unwrap_or(0));
        tuning.disable_bootstrap = switch("--disable-bootstrap");
        tuning
    }
}

/// The operator's own settings, which its leader puts on its Lease so that commands predict what it does.
#[derive(Clone, Debug, serde::Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Announcement {
    pub variables: std::collections::BTreeMap<String, String>,
    pub debug: Option<i32>,
    pub fleet_version: String,
    /// The repair interval, the hold deadline and the move deadline.
    pub seconds: [u64; 3],
}

impl Default for Announcement {
    fn default() -> Self {
        Self { variables: Default::default(), debug: None, fleet_version: String::new(), seconds: [600, 900, 300] }
    }
}

impl Announcement {
    pub const ANNOTATION: &str = "fleet-agent-operator.io/settings";

    pub fn tuning(&self) -> Tuning {
        Tuning { debug: self.debug, ..Tuning::from_environment(|name| self.variables.get(name).cloned()).0 }
    }
}

fn is_true(text: &str) -> bool {
    matches!(text, "1" | "t" | "T" | "true" | "TRUE" | "True")
}

/// What we inherit from the `fleet-controller` Deployment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FleetController {
    pub image: String,
    pub tuning: Tuning,
    pub tolerations: Vec<Toleration>,
}

impl FleetController {
    pub fn from_deployment(deployment: Deployment) -> Self {
        let pod = deployment.spec.and_then(|spec| spec.template.spec).unwrap_or_default();
        let ours = pod.containers.iter().find(|container| container.name == "fleet-agentmanagement");
        Self {
            image: ours.or(pod.containers.first()).and_then(|container| container.image.clone()).unwrap_or_default(),
            tuning: ours.map(Tuning::from_container).unwrap_or_default(),
            tolerations: pod.tolerations.unwrap_or_default(),
        }
    }

    pub fn version(&self) -> Option<Version> {
        Version::of_image(&self.image)
    }

    /// The agent image that this version of Fleet falls back to.
    pub fn agent_image(&self) -> Option<String> {
        image::tag(&self.image).map(|tag| format!("rancher/fleet-agent:{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_agent_management_container_is_inherited_from() {
        let spec = json!({"template": {"spec": {"containers": [
            {"name": "fleet-controller", "image": "a:v0.1.0", "env": [{"name": "FLEET_AGENT_REPLICA_COUNT", "value": "9"}]},
            {
                "name": "fleet-agentmanagement",
                "image": "rancher/fleet:v0.16.1",
                "args": ["agentmanagement", "--disable-bootstrap", "--debug", "--debug-level", "3"],
                "env": [{"name": "FLEET_AGENT_ELECTION_RETRY_PERIOD", "value": "7s"}],
            },
        ]}}});
        let controller = FleetController::from_deployment(serde_json::from_value(json!({"spec": spec})).unwrap());
        let expected = Tuning {
            debug: Some(3),
            disable_bootstrap: true,
            retry_period: Some(GoDuration::seconds(7)),
            ..Tuning::default()
        };
        assert_eq!(controller.tuning, expected);
        assert_eq!(controller.agent_image().unwrap(), "rancher/fleet-agent:v0.16.1");
    }

    #[test]
    fn a_bad_election_timing_is_named() {
        let (_, invalid) = Tuning::from_environment(|name| name.ends_with("RENEW_DEADLINE").then(|| "1d".into()));
        assert_eq!(invalid, ["FLEET_AGENT_ELECTION_RENEW_DEADLINE"]);
    }
}
