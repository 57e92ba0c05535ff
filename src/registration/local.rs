//! The objects through which the management cluster manages itself.
//!
//! Others write to them too. So a field is removed only if the object's record shows that an agent
//! manager set it.

use std::io::Read as _;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine as _};
use k8s_openapi::api::core::v1::{Secret, Toleration};
use serde_json::{Value, json};

use crate::{
    agent::endpoint::Endpoint,
    api::{JsonObject, Key, Kind, Object, ObjectExt, SecretExt, Write, marks, secret},
    fleet::{config::Bootstrap, goyaml, keys, names, objectset},
    json::{self, or_null, without_nulls},
    yaml,
};

pub const KUBECONFIG_SECRET: &str = "local-cluster";
/// Records are small. This stops a hostile one from unpacking without end.
const MAX_RECORD_BYTES: u64 = 1 << 20;

pub fn objects(bootstrap: &Bootstrap, endpoint: &Endpoint, user: &Value, tolerations: &[Toleration]) -> Vec<Object> {
    let key = |name| Key::new(&bootstrap.namespace, name);
    let ca = or_null(BASE64_STANDARD.encode(&endpoint.ca));
    let kubeconfig = goyaml::document(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "default",
        "contexts": [{"name": "default", "context": {"cluster": "cluster", "user": "user"}}],
        "clusters": [{"name": "cluster", "cluster": without_nulls(json!({"server": endpoint.url, "certificate-authority-data": ca}))}],
        "users": [{"name": "user", "user": user}],
    }));
    let entries = [("value", &*kubeconfig), ("apiServerURL", &endpoint.url), ("apiServerCA", &endpoint.ca)];

    let cluster = without_nulls(json!({
        "kubeConfigSecret": KUBECONFIG_SECRET,
        "agentNamespace": or_null(bootstrap.agent_namespace.as_str()),
        "agentTolerations": or_null(json!(tolerations)),
    }));
    let group = json!({"selector": {"matchLabels": {"name": names::LOCAL_CLUSTER}}});
    let mut cluster =
        JsonObject::new(Kind::Cluster, &key(names::LOCAL_CLUSTER), cluster).with_label("name", names::LOCAL_CLUSTER);
    cluster.metadata.labels.get_or_insert_default().extend(bootstrap.cluster_labels.clone());
    let mut objects: Vec<Object> = vec![
        marks::managed(secret::new(&key(KUBECONFIG_SECRET), "Opaque", entries)).into(),
        cluster.into(),
        JsonObject::new(Kind::ClusterGroup, &key("default"), group).into(),
    ];
    if !bootstrap.repo.is_empty() {
        let paths: Vec<&str> = bootstrap.paths.split(',').map(str::trim).filter(|path| !path.is_empty()).collect();
        let spec = without_nulls(json!({
            "repo": bootstrap.repo,
            "branch": or_null(bootstrap.branch.as_str()),
            "clientSecretName": or_null(bootstrap.secret.as_str()),
            "paths": or_null(paths),
        }));
        objects.push(JsonObject::new(Kind::GitRepo, &key("bootstrap"), spec).into());
    }
    objects.into_iter().map(|object| marks::in_set(object, objectset::BOOTSTRAP_SET)).collect()
}

/// What an agent manager last applied: JSON, which Fleet gzips and encodes.
fn record(live: &Object) -> Value {
    let text = live.annotation(keys::SET_APPLIED).unwrap_or_default();
    let unpacked = || {
        let (packed, mut plain) = (BASE64_STANDARD_NO_PAD.decode(text).ok()?, Vec::new());
        flate2::read::GzDecoder::new(&packed[..]).take(MAX_RECORD_BYTES).read_to_end(&mut plain).ok()?;
        Some(plain)
    };
    serde_json::from_slice(unpacked().as_deref().unwrap_or(text.as_bytes())).unwrap_or_default()
}

fn with_record(object: Object, wanted: &Object) -> Object {
    let record =
        without_nulls(json!({"metadata": {"labels": wanted.metadata().labels}, "spec": json!(wanted)["spec"]}));
    object.with_annotation(keys::SET_APPLIED, &record.to_string())
}

/// The parts of the kubeconfig Secret that mean something.
fn meaning(secret: &Secret) -> Value {
    let kubeconfig = yaml::parse(&secret.entry("value")).unwrap_or_default();
    let [url, ca] = ["apiServerURL", "apiServerCA"].map(|key| secret.entry(key));
    json!([kubeconfig["clusters"][0]["cluster"], kubeconfig["users"][0]["user"], url, ca])
}

pub fn converge(wanted: &Object, live: Option<&Object>) -> Option<Write> {
    let Some(live) = live else { return Some(Write::create(&with_record(wanted.clone(), wanted))) };
    let (mut merged, record) = (json!(live), record(live));
    for section in [&["metadata", "labels"][..], &["spec"]] {
        let ours = section.iter().fold(&record, |value, key| &value[key]).as_object().into_iter().flatten();
        for (field, _) in ours.filter(|(_, value)| !json::is_empty(value)) {
            json::set(&mut merged, &[section, &[field.as_str()]].concat(), Value::Null);
        }
    }
    json::merge(&mut merged, &json!(wanted));
    let mut merged = Object::from_json(&merged)?;
    if let (Object::Secret(merged), Object::Secret(live)) = (&mut merged, live) {
        merged.type_.clone_from(&live.type_);
        merged.data = if meaning(live) == meaning(merged) { live.data.clone() } else { merged.data.take() };
    }
    (merged != *live).then(|| Write::change(live, &with_record(merged, wanted))).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Verb;

    fn cluster(labels: &[(&str, &str)], agent_namespace: &str) -> Object {
        let bootstrap = Bootstrap {
            namespace: "fleet-local".into(),
            agent_namespace: agent_namespace.into(),
            cluster_labels: labels.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
            ..Bootstrap::default()
        };
        objects(&bootstrap, &Endpoint::default(), &json!({}), &[]).remove(1)
    }

    #[test]
    fn only_fields_that_a_manager_set_are_removed() {
        let Verb::Create(mut live) = converge(&cluster(&[("tier", "a")], "own"), None).unwrap().verb else { panic!() };
        json::merge(&mut live, &json!({"metadata": {"labels": {"theirs": "x"}}, "spec": {"clientID": "id"}}));
        let live = Object::from_json(&live).unwrap();
        assert!(converge(&cluster(&[("tier", "a")], "own"), Some(&live)).is_none());

        let Verb::Patch(patch) = converge(&cluster(&[], ""), Some(&live)).unwrap().verb else { panic!() };
        assert_eq!(patch["spec"], json!({"agentNamespace": null}));
        assert_eq!(patch["metadata"]["labels"], json!({"tier": null}));
    }

    #[test]
    fn a_packed_record_is_read() {
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(&br#"{"spec":{"a":1}}"#[..], Default::default()).read_to_end(&mut packed).unwrap();
        let live = cluster(&[], "").with_annotation(keys::SET_APPLIED, &BASE64_STANDARD_NO_PAD.encode(packed));
        assert_eq!(record(&live), json!({"spec": {"a": 1}}));
    }
}
