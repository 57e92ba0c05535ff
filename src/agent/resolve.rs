//! Chooses every setting of an agent. This is the only place where one source wins over another.

use k8s_openapi::{api::policy::v1::PodDisruptionBudgetSpec, apimachinery::pkg::util::intstr::IntOrString};
use serde_json::{Value, json};

use super::{
    endpoint::{self, Endpoint},
    field::Field,
    installation::Installation,
    rancher, render,
    settings::{Settings, Source, Sourced, text},
    unknown_version::{KnownImage, known_version},
};
use crate::{
    api::{
        Cluster, Key, Kind,
        bundle::UID_LABEL,
        cluster::{Budget, ClusterSpec},
    },
    fleet::{
        config::Config,
        duration::GoDuration,
        image, names,
        version::{Feature, Version},
    },
    policy::{Policy, PolicySet, Rules},
    problem::{Cause, Problem},
};

/// The objects that settings come from.
#[derive(Clone, Copy)]
pub struct Origins<'a> {
    pub installation: Installation<'a>,
    pub cluster: &'a Cluster,
    pub policies: &'a PolicySet,
    /// The management URL and CA in the kubeconfig Secret.
    pub secret: Option<&'a Endpoint>,
    /// The Secret is about to get its URL and CA, so the ConfigMap's do not apply.
    pub expects_secret: bool,
    /// For when we do not know the ConfigMap's Fleet.
    pub known_image: Option<&'a KnownImage>,
}

impl<'a> Origins<'a> {
    /// With no Secret, and nothing known of the agent.
    pub fn new(installation: Installation<'a>, cluster: &'a Cluster, policies: &'a PolicySet) -> Self {
        Self { installation, cluster, policies, secret: None, expects_secret: false, known_image: None }
    }

    /// What the policies say of one setting, as candidates for [`Sourced::first`].
    fn by_policy<T>(self, pick: fn(&Rules) -> Option<T>) -> impl Iterator<Item = (Source, Option<T>)> {
        self.policies.each(pick).map(move |(policy, value)| {
            match policy.key.namespace() == self.cluster.key.namespace() {
                true => (Source::WorkspacePolicy, Some(value)),
                false => (Source::FleetPolicy, Some(value)),
            }
        })
    }

    fn follows_endpoint(self) -> bool {
        !self.cluster.is_imported() && self.policies.rule(|rules| rules.moves_self_registered) == Some(true)
    }

    fn policy_names(self) -> Vec<(Field, Key)> {
        type Has = fn(&Rules) -> bool;
        let fields: [(&[Field], Has); 7] = [
            (&[Field::Tolerations], |it| it.tolerations.is_some()),
            (&[Field::Affinity], |it| it.affinity.is_some()),
            (&[Field::Resources], |it| it.resources.is_some()),
            (&[Field::Env], |it| it.env.is_some()),
            (&[Field::Hardened, Field::SecurityContext], |it| it.hardened.is_some()),
            (&[Field::Image, Field::FleetVersion], |it| it.image.is_some()),
            (&[Field::PodTemplate], |it| it.pod_template.is_some()),
        ];
        let policies = |has: Has| self.policies.each(move |rules| has(rules).then_some(())).map(|(it, ())| &it.key);
        let names = |(fields, has): (&'static [Field], Has)| {
            policies(has).flat_map(move |key| fields.iter().map(move |field| (*field, key.clone())))
        };
        fields.into_iter().flat_map(names).collect()
    }
}

pub fn resolve(origins: Origins) -> Result<Settings, Problem> {
    let Origins { installation, cluster, .. } = origins;
    let config = installation.config;
    let spec = cluster.spec().map_err(|fault| invalid_cluster(cluster, fault))?;
    let scheduling = spec.agent_scheduling_customization.clone().unwrap_or_default();
    let own_or_policy = |own: &Option<Value>, pick: fn(&Rules) -> Option<Value>, built_in| {
        Sourced::first([(Source::Cluster, own.clone())].into_iter().chain(origins.by_policy(pick)), built_in)
    };
    let is_hardened = Sourced::first(origins.by_policy(|it| it.hardened), false);
    let own_text = |own: &str, built_in: &str| Sourced::first([(Source::Cluster, text(own))], built_in.into());
    let configured = |value: &str| Sourced::first([(Source::ConfigMap, text(value))], String::new());
    let interval = |value| Sourced::first([(Source::ConfigMap, value)], GoDuration::ZERO);

    let (url, ca) = management_endpoint(origins)?;
    let (image, version) = image_and_version(origins, &spec.private_repo_url)?;
    let debug = installation.debug();
    let budget = scheduling.pod_disruption_budget.map(|budget| disruption_budget(cluster, &budget)).transpose()?;
    let mut settings = Settings {
        cluster: cluster.key.clone(),
        is_ranchers: rancher::is_ranchers(cluster),
        is_local: rancher::is_local(cluster, config),
        is_imported: cluster.is_imported(),
        follows_endpoint: origins.follows_endpoint(),
        client_id: own_text(&cluster.client_id, ""),
        redeploy_generation: Sourced::first([(Source::Cluster, spec.redeploy_agent_generation)], 0),
        labels: cluster.labels().clone().into_iter().filter(|(key, _)| is_for_the_agent(key)).collect(),
        url,
        ca,
        tls_mode: installation.tls_mode()?,
        namespace: own_text(&spec.agent_namespace, installation.system_namespace),
        image,
        default_registry: config.system_default_registry.clone(),
        pull_policy: configured(&config.agent_image_pull_policy),
        pull_secrets: pull_secrets(&spec, config, installation.version().map_or(*version, |fleets| *fleets)),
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
        tolerations: own_or_policy(&spec.agent_tolerations, |it| it.tolerations.clone(), json!([])),
        affinity: own_or_policy(&spec.agent_affinity, |it| it.affinity.clone(), preference_for_agent_nodes()),
        resources: own_or_policy(&spec.agent_resources, |it| it.resources.clone(), json!({})),
        env: own_or_policy(&spec.agent_env_vars, |it| it.env.clone(), json!([])),
        host_network: Sourced::first([(Source::Cluster, spec.host_network)], false),
        priority_class: Sourced::first([(Source::Cluster, scheduling.priority_class.map(Some))], None),
        disruption_budget: Sourced::first([(Source::Cluster, budget.map(Some))], None),
        pod_template: Sourced::first(origins.by_policy(|it| it.pod_template.clone().map(Some)), None),
        kept_workload: None,
        version,
        policies: origins.policy_names(),
        notes: Vec::new(),
        unknown_version: installation.unknown_version(),
    };
    validate(&settings, origins)?;
    settings.notes = notes(&settings, config);
    Ok(settings)
}

fn is_for_the_agent(label: &str) -> bool {
    !label.contains("cattle.io/") && !label.starts_with("kubectl.kubernetes.io/") && label != UID_LABEL
}

fn preference_for_agent_nodes() -> Value {
    json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{
        "weight": 1,
        "preference": {"matchExpressions": [{"key": "fleet.cattle.io/agent", "operator": "In", "values": ["true"]}]},
    }]}})
}

fn management_endpoint(origins: Origins) -> Result<(Sourced<String>, Sourced<String>), Problem> {
    let config = origins.installation.config;
    let choose = |from_secret: Option<&str>, from_config: Option<&str>| {
        let from_config = from_config.filter(|_| !origins.expects_secret);
        let candidates = [(Source::Secret, from_secret), (Source::ConfigMap, from_config)];
        Sourced::first(candidates.map(|(source, value)| (source, value.and_then(text))), String::new())
    };
    let url = choose(origins.secret.map(|secret| secret.url.trim()), Some(config.api_server_url.trim()));
    let ca = choose(origins.secret.map(|secret| secret.ca.as_str()), config.api_server_ca.as_deref());
    let invalid = |source, fault: &str| match origins.cluster.kubeconfig_secret.as_ref() {
        Some(secret) if source == Source::Secret => {
            Err(Problem::new(Cause::InvalidKubeconfig, Kind::Secret.id(secret), fault, "Correct or remove that key."))
        }
        _ => Err(origins.installation.invalid_config(fault)),
    };
    if origins.cluster.is_imported() || origins.follows_endpoint() {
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

fn image_and_version(origins: Origins, registry: &str) -> Result<(Sourced<String>, Sourced<Version>), Problem> {
    if let Some((policy, _)) = origins.policies.each(|rules| rules.image.as_ref()).next() {
        policy.check_pin(origins.installation.controller_version())?;
        return Ok(pinned(origins, registry));
    }
    let (installation, configured) = (origins.installation, origins.installation.image()?);
    let unknown = match installation.version() {
        Ok(version) => return Ok((in_private_registry(configured, installation.config, registry), version)),
        Err(unknown) => unknown,
    };
    let Some(known @ (KnownImage::Own(name) | KnownImage::Shared(name))) = origins.known_image else {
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

/// The version follows the pinned tag. One that names none is taken to be of Fleet's own version.
fn pinned(origins: Origins, registry: &str) -> (Sourced<String>, Sourced<Version>) {
    let installation = origins.installation;
    let configured = installation.image().ok().map(|image| (image.source, Some(image.value)));
    let image = Sourced::first(origins.by_policy(|it| it.image.clone()).chain(configured), String::new());
    let fleets = installation.version().ok().map(|version| (version.source, Some(version.value)));
    let version =
        Sourced::first([(image.source, Version::of_image(&image))].into_iter().chain(fleets), Version::NEWEST);
    (in_private_registry(image, installation.config, registry), version)
}

fn in_private_registry(image: Sourced<String>, config: &Config, registry: &str) -> Sourced<String> {
    let moved = image::with_private_registry(&image, &config.system_default_registry, registry);
    if moved == *image {
        return image;
    }
    let overridden = [(image.source, image.value)].into_iter().chain(image.overridden).collect();
    Sourced { value: moved, source: Source::Cluster, overridden }
}

/// `version` is Fleet's own, because a pinned agent needs the Secrets as much as any.
fn pull_secrets(spec: &ClusterSpec, config: &Config, version: Version) -> Sourced<Vec<String>> {
    let own = spec.agent_pull_secrets.as_ref();
    let candidates = [
        (Source::Cluster, own.map(|secrets| secrets.iter().map(|s| s.name.clone()).collect())),
        (Source::ConfigMap, Some(config.image_pull_secrets.clone()).filter(|names| !names.is_empty())),
    ];
    Sourced::first(candidates.into_iter().filter(|_| version.has(Feature::PullSecrets)), Vec::new())
}

fn disruption_budget(cluster: &Cluster, budget: &Budget) -> Result<PodDisruptionBudgetSpec, Problem> {
    let invalid = |fault: &str| {
        Err(invalid_cluster(cluster, &format!("spec.agentSchedulingCustomization.podDisruptionBudget {fault}")))
    };
    let (field, amount) = match (budget.min_available.as_str(), budget.max_unavailable.as_str()) {
        ("", "") => ("maxUnavailable", "0"),
        ("" | "0", max) if !max.is_empty() => ("maxUnavailable", max),
        (min, "" | "0") => ("minAvailable", min),
        _ => return invalid("sets both minAvailable and maxUnavailable, but only one is allowed"),
    };
    let is_percentage = amount.strip_suffix('%').and_then(|n| n.parse::<u8>().ok()).is_some_and(|n| n <= 100);
    let amount = Some(match amount.parse::<u16>() {
        Ok(count) => IntOrString::Int(count.into()),
        Err(_) if is_percentage => IntOrString::String(amount.to_owned()),
        Err(_) => return invalid(&format!("has a {field} that is neither a count nor a percentage")),
    });
    let (min_available, max_unavailable) = if field == "minAvailable" { (amount, None) } else { (None, amount) };
    Ok(PodDisruptionBudgetSpec { min_available, max_unavailable, ..Default::default() })
}

/// Refuses what a dry run of the workload would not catch, before anything is touched.
fn validate(settings: &Settings, origins: Origins) -> Result<(), Problem> {
    let refuse = |fault: &str| Err(invalid_cluster(origins.cluster, fault));
    if !names::is_dns_label(&settings.namespace) {
        return refuse("spec.agentNamespace is not a valid namespace name");
    }
    let priority = settings.priority_class.value.clone().unwrap_or_default();
    if !(i64::from(i32::MIN)..=1_000_000_000).contains(&priority.value) {
        return refuse("spec.agentSchedulingCustomization.priorityClass.value must be at most 1000000000");
    }
    if !matches!(&*priority.preemption_policy.unwrap_or_default(), "" | "Never" | "PreemptLowerPriority") {
        return refuse(
            "spec.agentSchedulingCustomization.priorityClass.preemptionPolicy must be Never or PreemptLowerPriority",
        );
    }
    if let Some((policy, patch)) = origins.policies.each(|rules| rules.pod_template.as_ref()).next() {
        patch.check(&render::workload::template(settings)).map_err(|fault| Policy::invalid(&policy.key, &fault))?;
    }
    let is_unusable = |name: &&String| !names::is_dns_subdomain(name) || names::AGENT_SECRETS.contains(&name.as_str());
    match settings.copied_pull_secrets().iter().find(is_unusable) {
        Some(name) => Err(origins.installation.invalid_config(&format!("imagePullSecrets cannot name {name:?}"))),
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
    let is_pinned = settings.policies.iter().any(|(field, _)| *field == Field::Image);
    if is_pinned && !settings.version.source.is_policy() {
        notes.push(format!("The pinned tag names no Fleet version, so it is taken to be {}.", *settings.version));
    }
    let names_other_objects = settings.priority_class.is_some() || !settings.pull_secrets.is_empty();
    if !settings.is_imported && (names_other_objects || settings.disruption_budget.is_some()) {
        let note =
            "This cluster registered itself, so create its PriorityClass, budget and pull Secrets there by hand.";
        notes.push(note.to_owned());
    }
    notes
}

fn invalid_cluster(cluster: &Cluster, fault: &str) -> Problem {
    Problem::new(Cause::InvalidCluster, Kind::Cluster.id(&cluster.key), fault, "Correct that field.")
}
