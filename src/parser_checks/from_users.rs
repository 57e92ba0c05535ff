//! The parsers of what users write.

use jiff::Timestamp;
use serde_json::json;

use crate::{
    agent::endpoint,
    api::{
        Cluster,
        agent_policy::{StoredPolicy, WindowSpec},
    },
    cli::files,
    fleet::{config::Config, duration::GoDuration, goyaml, image, names, quantity::Quantity, version::Version},
    kubernetes::{Transport, fuzzed::Proxy, kubeconfig::Kubeconfig},
    policy::{
        Policy,
        pod_template::PodTemplate,
        window::{Opening, Window},
    },
    yaml,
};

pub fn duration(text: &str) {
    if let Ok(duration) = text.parse::<GoDuration>() {
        assert_eq!(duration.to_string().parse(), Ok(duration));
    }
}

pub fn quantity(text: &str) {
    if let Ok(quantity) = text.parse::<Quantity>() {
        let respelt = quantity.canonical().parse::<Quantity>().expect("the canonical text is a quantity");
        assert_eq!(respelt.normalised(), quantity.normalised());
    }
}

/// Also that the text stays text when it is rendered into a Bundle or the agent's config.
pub fn config(text: &str) {
    if let (Ok(config), Ok(document)) = (Config::parse(text), yaml::parse(text)) {
        assert_eq!(Config::parse(&document.to_string()).ok(), Some(config));
    }
    let object = json!({"env": [{"value": text}], "next": "field"});
    let as_json = goyaml::flow(&object);
    assert_eq!(yaml::parse(&format!("---\n{as_json}")).ok().as_ref(), Some(&object));
    assert_eq!(yaml::parse_all(&goyaml::documents([&object, &object])).ok(), Some(vec![object.clone(), object]));
}

pub fn kubeconfig(text: &str) {
    if let Ok(kubeconfig) = Kubeconfig::parse(text.as_bytes(), &[]) {
        let (cluster, user) = (&kubeconfig.cluster, &kubeconfig.user);
        assert!(matches!(kubeconfig.url.scheme_str(), Some("http" | "https")));
        let files = [&cluster.certificate_authority, &user.client_certificate, &user.client_key, &user.token_file];
        assert!(files.iter().all(|path| path.is_empty()) && user.exec.is_none() && user.auth_provider.is_none());
        // Signing in sends nothing, and must not panic.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime starts");
        let _ = Transport::new(kubeconfig).map(|transport| runtime.block_on(transport.sign_in()));
    }
}

pub fn file(bytes: &[u8]) {
    let namespaces = files::Namespaces { system: "system", workspace: Some("workspace") };
    match files::parse("name", bytes, &namespaces) {
        Err(message) => assert!(message.starts_with("name")),
        Ok(objects) => {
            for (_, manifest) in objects.manifests {
                // A Cluster and a policy are decoded whatever their spec holds.
                assert_eq!(manifest.decode::<Cluster>().map(|cluster| cluster.key), Ok(manifest.id.key.clone()));
                assert_eq!(
                    manifest.decode::<StoredPolicy>().map(|policy| Policy::from(policy).key),
                    Ok(manifest.id.key)
                );
            }
        }
    }
}

/// The first line is an image or a version, and the second a registry.
pub fn image(text: &str) {
    let [reference, registry] = lines(text);
    for version in reference.parse::<Version>().into_iter().chain(Version::of_image(reference)) {
        assert_eq!(version.to_string().parse(), Ok(version));
    }
    assert_eq!(image::tag(&image::with_tag(reference, "new")), Some("new"));
    if image::is_reference(reference) && names::is_dns_subdomain(registry) {
        let moved = image::with_private_registry(reference, "", registry);
        assert_eq!(image::with_private_registry(&moved, "", registry), moved);
    }
}

/// The lines are a server, a proxy and `NO_PROXY`.
pub fn address(text: &str) {
    let [server, proxy, no_proxy] = lines(text);
    let with_login = endpoint::public_url(&format!("https://name:planted@{server}"));
    assert!(text.contains("planted") || !with_login.contains("planted"));
    let variable = |name: &str| Some(if name == "NO_PROXY" { no_proxy } else { proxy }.to_owned());
    let from_environment = server.parse().ok().and_then(|server| Proxy::from_environment(&server, variable).ok()?);
    for proxy in Proxy::from_kubeconfig(proxy).into_iter().chain(from_environment) {
        assert!(!proxy.address.to_string().contains('@'));
        assert_eq!(proxy.authorization().is_some(), proxy.login.is_some());
    }
}

/// The lines are a schedule, a duration, a time zone, and the time in seconds since 1970.
pub fn window(text: &str) {
    let [schedule, duration, zone, now] = lines(text).map(str::to_owned);
    let now = Timestamp::from_second(now.parse::<u32>().unwrap_or_default().into()).expect("a u32 is in range");
    if let Ok(window) = Window::parse(WindowSpec { schedule, duration, time_zone: Some(zone) }) {
        // Otherwise a reconcile would wake itself for ever.
        assert!(Opening::of(&[window], now).until() > Some(now));
    }
}

pub fn pod_template(text: &str) {
    if let Some(patch) = serde_json::from_str(text).ok().and_then(|patch| PodTemplate::parse(patch).ok()) {
        let pin = json!({names::OS_LABEL: "linux"});
        let patched = patch.apply(&json!({"spec": {"serviceAccountName": names::AGENT, "nodeSelector": pin}}));
        assert_eq!(patched["spec"]["nodeSelector"][names::OS_LABEL], "linux");
        assert_eq!(patched["spec"]["serviceAccountName"], names::AGENT);
    }
}

fn lines<const N: usize>(text: &str) -> [&str; N] {
    let mut lines = text.lines();
    [(); N].map(|()| lines.next().unwrap_or_default())
}
