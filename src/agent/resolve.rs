//! Chooses every setting of an agent. This is the only place where one source wins over another.

use serde_json::{Value, json};

use super::{
    endpoint::{self, Endpoint, TlsMode},
    rancher,
    render::OWN_SECRETS,
    settings::{Settings, Source, Sourced},
    unknown_version::{KnownImage, known_version},
};
use crate::{
    api::{Kind, ObjectId, agent_policy::Rules, cluster::Cluster},
    fleet::{
        config::Config,
        duration::GoDuration,
        image, names,
        tuning::{FleetController, Tuning},
        version::{Feature, Version},
    },
    json::{self, JsonExt},
    problem::{Cause, Problem},
};

/// What is the same for every Cluster.
#[derive(Clone, Copy)]
pub struct Installation<'a> {
    pub system_namespace: &'a str,
    pub config: &'a Config,
    pub process: &'a Tuning,
    pub controller: Option<&'a FleetController>,
    /// `--fleet-version`.
    pub forced_version: Option<Version>,
}

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub installation: Installation<'a>,
    pub cluster: &'a Cluster,
    /// The workspace's, then the system namespace's.
    pub policies: [Option<&'a Rules>; 2],
    /// The management URL and CA in the kubeconfig Secret.
    pub secret: Option<&'a Endpoint>,
    /// The ones that the agent has now, if we have looked.
    pub deployed: Option<&'a Endpoint>,
    /// The Secret is about to get its URL and CA, so the ConfigMap's do not apply.
    pub expects_secret: bool,
    /// For when we do not know the ConfigMap's Fleet.
    pub known_image: Option<&'a KnownImage>,
}

impl<'a> Inputs<'a> {
    /// With no Secret, and nothing known of the agent.
    pub fn new(installation: Installation<'a>, cluster: &'a Cluster, policies: [Option<&'a Rules>; 2]) -> Self {
        Self { installation, cluster, policies, secret: None, deployed: None, expects_secret: false, known_image: None }
    }
}

pub fn resolve(inputs: Inputs) -> Result<Settings, Problem> {
    let Inputs { installation, cluster, .. } = inputs;
    let config = installation.config;
    let spec = cluster.spec().map_err(|fault| invalid_cluster(cluster, fault))?;
    let own = |field: &str, built_in| Sourced::first([(Source::Cluster, given(spec.at(field)))], built_in);
    let policies = || [Source::WorkspacePolicy, Source::FleetPolicy].into_iter().zip(inputs.policies);
    let own_or_default = |field: &str, default: &str, built_in| {
        let defaults =
            policies().map(|(source, rules)| (source, rules.and_then(|rules| given(&rules.defaults[default]))));
        Sourced::first([(Source::Cluster, given(spec.at(field)))].into_iter().chain(defaults), built_in)
    };
    let is_hardened =
        Sourced::first(policies().map(|(source, rules)| (source, rules.and_then(|rules| rules.hardened))), false);
    let own_text = |field, built_in: &str| Sourced::first([(Source::Cluster, text(spec.text(field)))], built_in.into());
    let configured = |value: &str| Sourced::first([(Source::ConfigMap, text(value))], String::new());
    let interval = |value| Sourced::first([(Source::ConfigMap, value)], GoDuration::ZERO);

    let (url, ca) = management_endpoint(inputs)?;
    let (image, version) = image_and_version(inputs, spec.text("/privateRepoURL"))?;
    let debug = installation.debug();
    let mut settings = Settings {
        cluster: cluster.key.clone(),
        is_ranchers: rancher::is_ranchers(cluster),
        is_local: rancher::is_local(cluster, config),
        is_imported: cluster.kubeconfig_secret.is_some(),
        client_id: own_text("/clientID", ""),
        redeploy_generation: Sourced::first([(Source::Cluster, spec["redeployAgentGeneration"].as_i64())], 0),
        labels: cluster.labels.clone().into_iter().filter(|(key, _)| is_for_the_agent(key)).collect(),
        url,
        ca,
        tls_mode: installation.tls_mode()?,
        namespace: own_text("/agentNamespace", installation.system_namespace),
        image,
        pull_policy: configured(&config.agent_image_pull_policy),
        pull_secrets: pull_secrets(&spec, config, *version),
        checkin_interval: interval(config.checkin_interval),
        garbage_collection_interval: interval(config.garbage_collection_interval),
        bundle_deployment_workers: configured(&config.bundle_deployment_workers),
        drift_workers: configured(&config.drift_workers),
        replicas: installation.agent_tuning(*version, |tuning| tuning.replicas, 1),
        lease_duration: installation.agent_tuning(*version, |t| t.lease_duration, GoDuration::seconds(30)),
        retry_period: installation.agent_tuning(*version, |t| t.retry_period, GoDuration::seconds(10)),
        renew_deadline: installation.agent_tuning(*version, |t| t.renew_deadline, GoDuration::seconds(25)),
        security_context: if *is_hardened {
            Sourced::first([(is_hardened.source, Some(true))], true)
        } else {
            installation.security_context(*version, &debug)
        },
        is_hardened,
        debug,
        gvk_mapping: installation.tuned(|tuning| tuning.gvk_mapping.clone(), String::new()),
        copy_resources: installation.tuned(|tuning| tuning.copy_resources, false),
        tolerations: own_or_default("/agentTolerations", "tolerations", json!([])),
        affinity: own_or_default("/agentAffinity", "affinity", preference_for_agent_nodes()),
        resources: own_or_default("/agentResources", "resources", json!({})),
        env: own_or_default("/agentEnvVars", "env", json!([])),
        host_network: Sourced::first([(Source::Cluster, spec["hostNetwork"].as_bool())], false),
        priority_class: own("/agentSchedulingCustomization/priorityClass", Value::Null),
        disruption_budget: Sourced::first([(Source::Cluster, disruption_budget(cluster, &spec)?)], Value::Null),
        version,
        notes: Vec::new(),
        unknown_version: installation.unknown_version(),
    };
    validate(&settings, inputs)?;
    settings.notes = notes(&settings, config);
    Ok(settings)
}

fn text(value: &str) -> Option<String> {
    (!value.trim().is_empty()).then(|| value.to_owned())
}

fn given(value: &Value) -> Option<Value> {
    (!value.is_null()).then(|| value.clone())
}

fn is_for_the_agent(label: &str) -> bool {
    !label.contains("cattle.io/") && !label.starts_with("kubectl.kubernetes.io/")
}

fn preference_for_agent_nodes() -> Value {
    json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{
        "weight": 1,
        "preference": {"matchExpressions": [{"key": "fleet.cattle.io/agent", "operator": "In", "values": ["true"]}]},
    }]}})
}

/// Rancher blanks the URL during upgrades. That is "not known yet", so the deployed pair is held.
fn management_endpoint(inputs: Inputs) -> Result<(Sourced<String>, Sourced<String>), Problem> {
    let config = inputs.installation.config;
    let choose = |from_secret: Option<&str>, from_config: Option<&str>| {
        let from_config = from_config.filter(|_| !inputs.expects_secret);
        let candidates = [(Source::Secret, from_secret), (Source::ConfigMap, from_config)];
        Sourced::first(candidates.map(|(source, value)| (source, value.and_then(text))), String::new())
    };
    let url = choose(inputs.secret.map(|secret| secret.url.trim()), Some(config.api_server_url.trim()));
    let ca = choose(inputs.secret.map(|secret| secret.ca.as_str()), config.api_server_ca.as_deref());
    if let Some(deployed) = inputs.deployed.filter(|_| url.is_empty()) {
        let held = |value: &String| Sourced::first([(Source::Deployed, Some(value.clone()))], String::new());
        return Ok((held(&deployed.url), held(&deployed.ca)));
    }
    let invalid = |source, fault: &str| match inputs.cluster.kubeconfig_secret.as_ref() {
        Some(secret) if source == Source::Secret => {
            Err(Problem::new(Cause::InvalidKubeconfig, Kind::Secret.id(secret), fault, "Correct or remove that key."))
        }
        _ => Err(inputs.installation.invalid_config(fault)),
    };
    if inputs.cluster.kubeconfig_secret.is_some() {
        if !url.is_empty() && !url.parse::<http::Uri>().is_ok_and(|uri| uri.host().is_some()) {
            return invalid(url.source, "apiServerURL is not a URL");
        }
        // Fleet needs the URL as it is in the Cluster's status, where a secret must not stand.
        if url.contains(['@', '?']) {
            return invalid(url.source, "apiServerURL holds a user name, a password or a query");
        }
        if !ca.is_empty() && endpoint::certificates(&ca).is_empty() {
            return invalid(ca.source, "apiServerCA holds no PEM certificate");
        }
    }
    Ok((url, ca))
}

fn image_and_version(inputs: Inputs, registry: &str) -> Result<(Sourced<String>, Sourced<Version>), Problem> {
    let (installation, configured) = (inputs.installation, inputs.installation.image()?);
    let unknown = match installation.version() {
        Ok(version) => return Ok((in_private_registry(configured, installation.config, registry), version)),
        Err(unknown) => unknown,
    };
    let Some(known @ (KnownImage::Own(name) | KnownImage::Shared(name))) = inputs.known_image else {
        return Err(unknown);
    };
    let version = Sourced::first([(Source::Deployed, Some(known_version(name).ok_or(unknown)?))], Version::NEWEST);
    let candidates = [(Source::Deployed, Some(name.clone())), (configured.source, Some(configured.value))];
    let image = Sourced::first(candidates, String::new());
    match known {
        KnownImage::Own(_) => Ok((image, version)),
        KnownImage::Shared(_) => Ok((in_private_registry(image, installation.config, registry), version)),
    }
}

fn in_private_registry(image: Sourced<String>, config: &Config, registry: &str) -> Sourced<String> {
    let moved = image::with_private_registry(&image, &config.system_default_registry, registry);
    if moved == *image {
        return image;
    }
    Sourced::first([(Source::Cluster, Some(moved)), (image.source, Some(image.value))], String::new())
}

fn pull_secrets(spec: &Value, config: &Config, version: Version) -> Sourced<Vec<String>> {
    let own = spec["agentPullSecrets"].as_array();
    let candidates = [
        (Source::Cluster, own.map(|secrets| secrets.iter().map(|s| s.text("/name").to_owned()).collect())),
        (Source::ConfigMap, Some(config.image_pull_secrets.clone()).filter(|names| !names.is_empty())),
    ];
    Sourced::first(candidates.into_iter().filter(|_| version.has(Feature::PullSecrets)), Vec::new())
}

fn disruption_budget(cluster: &Cluster, spec: &Value) -> Result<Option<Value>, Problem> {
    let Some(budget) = given(spec.at("/agentSchedulingCustomization/podDisruptionBudget")) else {
        return Ok(None);
    };
    let invalid = |fault: &str| {
        Err(invalid_cluster(cluster, &format!("spec.agentSchedulingCustomization.podDisruptionBudget {fault}")))
    };
    let (field, amount) = match (budget.text("/minAvailable"), budget.text("/maxUnavailable")) {
        ("", "") => ("maxUnavailable", "0"),
        ("" | "0", max) if !max.is_empty() => ("maxUnavailable", max),
        (min, "" | "0") => ("minAvailable", min),
        _ => return invalid("sets both minAvailable and maxUnavailable, but only one is allowed"),
    };
    let is_percentage = amount.strip_suffix('%').and_then(|n| n.parse::<u8>().ok()).is_some_and(|n| n <= 100);
    match amount.parse::<u16>() {
        Ok(count) => Ok(Some(json!({field: count}))),
        Err(_) if is_percentage => Ok(Some(json!({field: amount}))),
        Err(_) => invalid(&format!("has a {field} that is neither a count nor a percentage")),
    }
}

/// Refuses what a dry run of the workload would not catch, before anything is touched.
fn validate(settings: &Settings, inputs: Inputs) -> Result<(), Problem> {
    let refuse = |fault: &str| Err(invalid_cluster(inputs.cluster, fault));
    if !names::is_dns_label(&settings.namespace) {
        return refuse("spec.agentNamespace is not a valid namespace name");
    }
    let priority = &settings.priority_class;
    if !(i64::from(i32::MIN)..=1_000_000_000).contains(&priority["value"].as_i64().unwrap_or_default()) {
        return refuse("spec.agentSchedulingCustomization.priorityClass.value must be at most 1000000000");
    }
    if !matches!(priority.text("/preemptionPolicy"), "" | "Never" | "PreemptLowerPriority") {
        return refuse(
            "spec.agentSchedulingCustomization.priorityClass.preemptionPolicy must be Never or PreemptLowerPriority",
        );
    }
    let is_unusable = |name: &&String| !names::is_dns_subdomain(name) || OWN_SECRETS.contains(&name.as_str());
    match settings.copied_pull_secrets().iter().find(is_unusable) {
        Some(name) => Err(inputs.installation.invalid_config(&format!("imagePullSecrets cannot name {name:?}"))),
        None => Ok(()),
    }
}

fn notes(settings: &Settings, config: &Config) -> Vec<String> {
    let mut notes: Vec<String> = (config.ignored_durations.iter())
        .map(|key| format!("{key} in the ConfigMap is not a duration such as 15m, so the default applies."))
        .collect();
    if settings.version.source == Source::BuiltIn {
        notes.push(format!(
            "The image tag names no Fleet version, so the agent has the manifest of {}. --fleet-version chooses another.",
            Version::NEWEST
        ));
    }
    let names_other_objects = !settings.priority_class.is_null() || !settings.pull_secrets.is_empty();
    if !settings.is_imported && (names_other_objects || !json::is_empty(&settings.disruption_budget)) {
        let note =
            "This cluster registered itself, so create its PriorityClass, budget and pull Secrets there by hand.";
        notes.push(note.to_owned());
    }
    notes
}

fn invalid_cluster(cluster: &Cluster, fault: &str) -> Problem {
    Problem::new(Cause::InvalidCluster, Kind::Cluster.id(&cluster.key), fault, "Correct that field.")
}

impl Installation<'_> {
    pub fn config_map(&self) -> ObjectId {
        Kind::ConfigMap.named(self.system_namespace, names::CONTROLLER)
    }

    fn invalid_config(&self, fault: &str) -> Problem {
        Problem::new(Cause::InvalidConfig, self.config_map(), fault, "Correct its key \"config\".")
    }

    pub fn image(&self) -> Result<Sourced<String>, Problem> {
        let candidates = [
            (Source::ConfigMap, text(&self.config.agent_image)),
            (Source::FleetController, self.controller.and_then(FleetController::agent_image)),
        ];
        Some(Sourced::first(candidates, String::new())).filter(|image| !image.is_empty()).ok_or_else(|| {
            let fault = "agentImage is not set, and no fleet-controller Deployment tells the version";
            Problem::new(Cause::InvalidConfig, self.config_map(), fault, "Set agentImage.")
        })
    }

    /// The Fleet version whose manifest agents get. One outside the table is not guessed at.
    pub fn version(&self) -> Result<Sourced<Version>, Problem> {
        let candidates =
            [(Source::Process, self.forced_version), (Source::ImageTag, Version::of_image(&self.image()?))];
        let version = Sourced::first(candidates, Version::NEWEST);
        if version.is_supported() {
            return Ok(version);
        }
        let (oldest, newest) = (Version::OLDEST.minor(), Version::NEWEST);
        let fault = format!("the agent image is Fleet {}, but this operator knows {oldest} to {newest}", *version);
        let remedy = "Upgrade the operator, or choose a manifest with --fleet-version.";
        Err(Problem::new(Cause::UnsupportedVersion, self.config_map(), fault, remedy))
    }

    /// Set if the ConfigMap is valid but for its version.
    pub fn unknown_version(&self) -> Option<Problem> {
        self.version().err().filter(|problem| problem.cause == Cause::UnsupportedVersion)
    }

    fn tls_mode(&self) -> Result<Sourced<TlsMode>, Problem> {
        let mode = text(&self.config.agent_tls_mode).map(|mode| mode.parse()).transpose().map_err(|_| {
            let mode = &self.config.agent_tls_mode;
            self.invalid_config(&format!("agentTLSMode is {mode:?}, but must be strict or system-store"))
        })?;
        Ok(Sourced::first([(Source::ConfigMap, mode)], TlsMode::SystemStore))
    }

    pub fn tuned<T>(&self, pick: impl Fn(&Tuning) -> Option<T>, built_in: T) -> Sourced<T> {
        let inherited = self.controller.and_then(|controller| pick(&controller.tuning));
        Sourced::first([(Source::Process, pick(self.process)), (Source::FleetController, inherited)], built_in)
    }

    fn agent_tuning<T>(&self, version: Version, pick: impl Fn(&Tuning) -> Option<T>, built_in: T) -> Sourced<T> {
        self.tuned(|tuning| pick(tuning).filter(|_| version.has(Feature::AgentTuning)), built_in)
    }

    fn propagates_debug(&self) -> bool {
        *self.tuned(|tuning| tuning.propagate_debug, true)
    }

    fn debug(&self) -> Sourced<Option<i32>> {
        self.tuned(|tuning| tuning.debug.filter(|_| self.propagates_debug()).map(Some), None)
    }

    fn security_context(&self, version: Version, debug: &Sourced<Option<i32>>) -> Sourced<bool> {
        if version.has(Feature::DebugDropsSecurityContext) {
            return Sourced::first([(debug.source, debug.map(|_| false))], true);
        }
        let pick = |tuning: &Tuning| tuning.disable_security_context.filter(|_| self.propagates_debug());
        self.tuned(|tuning| pick(tuning).map(|is_disabled| !is_disabled), true)
    }
}
