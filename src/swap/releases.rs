//! Which workloads an agent would uninstall under another management cluster.
//!
//! An agent keeps a Helm release only while a BundleDeployment of the name that installed it asks for the same release
//! in the same namespace.

use std::{collections::BTreeMap, fmt, io::Read as _};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::core::{Selector, SelectorExt as _};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{Cluster, Key, ObjectExt, SecretExt, bundle::Errand},
    fleet::{keys, names},
    json::{self, JsonExt},
    limits,
    problem::printable,
};

/// Selects the Secrets in which Helm keeps the releases that an agent looks at.
pub const SELECTOR: &str = "owner=helm,status notin (superseded,uninstalled)";
const MAX_RELEASE_NAME_BYTES: usize = 53;
const MAX_NAMED: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    /// The name of its BundleDeployment.
    pub bundle: String,
    namespace: String,
    /// `None` if Fleet derives it from the Bundle's.
    name: Option<String>,
    is_kept: bool,
}

/// What we read of the JSON that Helm stores.
#[derive(Deserialize)]
struct Stored {
    name: String,
    chart: Chart,
}

#[derive(Deserialize)]
struct Chart {
    metadata: ChartMetadata,
}

#[derive(Deserialize)]
struct ChartMetadata {
    annotations: Option<BTreeMap<String, String>>,
}

impl Release {
    pub fn of_deployments(deployments: &[Value]) -> Vec<Self> {
        let staying = deployments.iter().filter(|it| it.at("/metadata/deletionTimestamp").is_null());
        staying.map(|it| Self::of_options(it.text("/metadata/name"), it.at("/spec/options"))).collect()
    }

    /// Those that a Bundle may come to ask of a Cluster. A target by group is taken to match.
    pub fn of_bundle(bundle: &Value, cluster: &Cluster) -> Vec<Self> {
        let may_match = |target: &&Value| {
            let selector = LabelSelector::deserialize(&target["clusterSelector"]).unwrap_or_default();
            let names = ["", cluster.name(), cluster.label(keys::DISPLAY_NAME).unwrap_or_default()];
            Selector::try_from(selector).is_ok_and(|it| it.matches(cluster.labels()))
                && names.contains(&target.text("/clusterName"))
        };
        let release = |target: &Value| {
            let mut options = bundle["spec"].clone();
            json::merge(&mut options, target);
            Self::of_options(bundle.text("/metadata/name"), &options)
        };
        let (targets, default) = (bundle.items("/spec/targets"), [json!({})]);
        if targets.is_empty() { &default } else { targets }.iter().filter(may_match).map(release).collect()
    }

    fn of_options(bundle: &str, options: &Value) -> Self {
        let option = |path: &str| Some(options.text(path)).filter(|text| !text.is_empty());
        Self {
            bundle: bundle.to_owned(),
            namespace: option("/namespace").or(option("/defaultNamespace")).unwrap_or("default").to_owned(),
            name: option("/helm/releaseName").filter(|name| *name != bundle).map(str::to_owned),
            is_kept: options["keepResources"] == true,
        }
    }

    /// `None` unless the agent in this namespace has installed it. That agent could not read a broken record either.
    pub fn of_secret(secret: &Secret, agent_namespace: &str) -> Result<Option<Self>, limits::Excess> {
        let (packed, limit) = (BASE64_STANDARD.decode(secret.entry("release")), limits::HELM_RELEASE_BYTES);
        let packed = packed.unwrap_or_default();
        let mut text = flate2::read::GzDecoder::new(&packed[..]).take(limit as u64);
        let Ok(Stored { name, chart }) = serde_json::from_reader(std::io::BufReader::new(&mut text)) else {
            return if text.limit() == 0 { Err(limits::Excess::Bytes(limit)) } else { Ok(None) };
        };
        let annotations = chart.metadata.annotations.unwrap_or_default();
        let annotation = |key: &str| annotations.get(&format!("fleet.cattle.io/{key}")).map_or("", String::as_str);
        let bundle = annotation("bundle-id");
        Ok((!bundle.is_empty() && annotation("agent-namespace") == agent_namespace).then(|| Self {
            bundle: bundle.to_owned(),
            namespace: secret.namespace().to_owned(),
            name: (!is_derived(&name, bundle)).then_some(name),
            is_kept: annotation("keep-resources") == "true",
        }))
    }

    /// An agent only forgets its own release, and one with `keepResources`.
    fn is_a_workload(&self) -> bool {
        !(self.is_kept || self.bundle.starts_with(names::AGENT) || Errand::of(&self.bundle).is_some())
    }
}

/// Fleet cuts a long name, or cleans one up, and appends a hash.
fn is_derived(release: &str, bundle: &str) -> bool {
    let is_usable = bundle.len() <= MAX_RELEASE_NAME_BYTES && names::is_dns_label(bundle) && !bundle.contains("--");
    let letters = |name: &str| name.replace(['-', '.'], "");
    let is_shortened = |(start, hash): (&str, &str)| {
        let (start, whole) = (letters(start), letters(bundle));
        (whole.starts_with(&start) || start.starts_with(&whole)) && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let is_cleaned_up = letters(release) == letters(bundle) || release.rsplit_once('-').is_some_and(is_shortened);
    release == bundle || (!is_usable && is_cleaned_up)
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.as_ref().map(|name| format!("release {name} ")).unwrap_or_default();
        f.write_str(&printable(&format!("{} ({name}in namespace {})", self.bundle, self.namespace), 200))
    }
}

/// Of each release, the Secret of its newest revision.
pub fn newest(secrets: &[impl ObjectExt]) -> Vec<Key> {
    let mut secrets: Vec<_> = secrets.iter().collect();
    secrets.sort_by_key(|secret| secret.label("version").and_then(|text| text.parse::<u64>().ok()));
    let by_release: BTreeMap<_, _> =
        secrets.into_iter().map(|it| ((it.namespace(), it.label("name")), it.key())).collect();
    by_release.into_values().collect()
}

/// The installed workloads that none of the offered BundleDeployments would keep.
pub fn lost<'a>(installed: &'a [Release], offered: &[Release]) -> Vec<&'a Release> {
    let place = |it: &Release| (it.bundle.clone(), it.namespace.clone(), it.name.clone());
    installed.iter().filter(|it| it.is_a_workload() && offered.iter().all(|other| place(other) != place(it))).collect()
}

/// The first few, for a message.
pub fn listed(releases: &[&Release]) -> String {
    let named: Vec<String> = releases.iter().take(MAX_NAMED).map(ToString::to_string).collect();
    let more = releases.len().checked_sub(MAX_NAMED).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
    named.join(", ") + &more.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::secret;

    fn offered(bundle: &str, options: Value) -> Release {
        Release::of_deployments(&[json!({"metadata": {"name": bundle}, "spec": {"options": options}})]).remove(0)
    }

    fn stored(text: &str) -> Secret {
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(text.as_bytes(), flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
        secret::new(&Key::new("shop", "record"), "helm.sh/release.v1", [("release", &*BASE64_STANDARD.encode(packed))])
    }

    fn installed(bundle: &str, name: &str, is_kept: bool) -> Release {
        let annotations = json!({
            "fleet.cattle.io/bundle-id": bundle,
            "fleet.cattle.io/agent-namespace": "agent",
            "fleet.cattle.io/keep-resources": is_kept.to_string(),
        });
        let secret = stored(&json!({"name": name, "chart": {"metadata": {"annotations": annotations}}}).to_string());
        assert_eq!(Release::of_secret(&secret, "another agent's"), Ok(None));
        Release::of_secret(&secret, "agent").unwrap().unwrap()
    }

    #[test]
    fn a_release_is_kept_only_by_its_own_bundle_with_its_own_name_and_namespace() {
        let (till, shop) = ([installed("till", "till", false)], json!({"defaultNamespace": "shop"}));
        assert!(lost(&till, &[offered("till", shop.clone())]).is_empty());
        for other in [
            offered("till", json!({})),
            offered("till", json!({"defaultNamespace": "shop", "namespace": "depot"})),
            offered("till", json!({"defaultNamespace": "shop", "helm": {"releaseName": "other"}})),
            offered("other", json!({"defaultNamespace": "shop", "helm": {"releaseName": "till"}})),
        ] {
            assert_eq!(listed(&lost(&till, &[other])), "till (in namespace shop)");
        }
        let long = "a".repeat(60);
        for (bundle, name) in [(&*long, &*format!("{}-1a2b3", &long[..47])), ("v1.2", "v1-2-0a1b2c3d"), ("a--b", "a-b")]
        {
            assert!(lost(&[installed(bundle, name, false)], &[offered(bundle, shop.clone())]).is_empty(), "{name}");
        }
    }

    #[test]
    fn what_an_agent_only_forgets_is_not_lost() {
        assert!(
            lost(&[installed("fleet-agent-a", "fleet-agent-a", false), installed("till", "till", true)], &[])
                .is_empty()
        );
    }

    #[test]
    fn a_record_that_unpacks_without_end_is_refused() {
        let endless = format!("{{\"manifest\": \"{}", " ".repeat(limits::HELM_RELEASE_BYTES));
        assert!(Release::of_secret(&stored(&endless), "agent").is_err());
        assert_eq!(Release::of_secret(&stored("{"), "agent"), Ok(None));
    }
}
