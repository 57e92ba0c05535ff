//! Stands in for Fleet's main controller: it makes a BundleDeployment for each Bundle and Cluster that it targets.
//!
//! There is no Content. The Secret beside a BundleDeployment holds the files as well as the values.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use crate::{Api, Json, Refusal};

/// Stops when dropped.
pub struct Delivery(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Delivery {
    pub fn start(management: &Api) -> Self {
        let (api, is_stopping) = (management.clone(), Arc::new(AtomicBool::default()));
        let for_thread = is_stopping.clone();
        let thread = std::thread::spawn(move || {
            while !for_thread.load(Relaxed) {
                let _ = round(&api);
                std::thread::sleep(Duration::from_millis(150));
            }
        });
        Self(is_stopping, Some(thread))
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        let _ = self.1.take().map(JoinHandle::join);
    }
}

fn sha256(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// The first half is a hash of the files, in Go's JSON.
pub fn deployment_id(bundle: &Value) -> String {
    let file = |it: &Value| format!(r#"{{"name":{},"content":{}}}"#, it["name"], it["content"]);
    let files = bundle.items("/spec/resources").iter().map(file).collect::<Vec<_>>().join(",");
    let text = format!("{{\"resources\":[{files}]}}\n")
        .replace('<', "\\u003c")
        .replace('>', "\\u003e")
        .replace('&', "\\u0026");
    format!("s-{}:{}", &sha256(&text)[..61], sha256(&bundle["spec"].to_string()))
}

fn is_targeted(bundle: &Value, cluster: &Value) -> bool {
    let labels = cluster.at("/metadata/labels");
    let names = ["", cluster.name(), labels["management.cattle.io/cluster-display-name"].text("")];
    let matches = |target: &Value| {
        let mut wanted = target.at("/clusterSelector/matchLabels").as_object().into_iter().flatten();
        let absent = target.items("/clusterSelector/matchExpressions");
        names.contains(&target.text("/clusterName"))
            && wanted.all(|(key, value)| labels[key] == *value)
            && absent.iter().all(|it| labels[it.text("/key")].is_null())
    };
    bundle.namespace() == cluster.namespace() && bundle.items("/spec/targets").iter().any(matches)
}

fn round(api: &Api) -> Result<(), Refusal> {
    let (clusters, bundles) = (api.try_list("clusters", "")?, api.try_list("bundles", "")?);
    let mut left: BTreeMap<_, _> =
        api.try_list("bundledeployments", "")?.into_iter().map(|it| (it.key(), it)).collect();
    for cluster in clusters.iter().filter(|cluster| !cluster.text("/status/namespace").is_empty()) {
        let namespace = cluster.text("/status/namespace");
        // As Fleet v0.16 does, whatever finalizers the Cluster has.
        if cluster.at("/metadata/deletionTimestamp").is_string() {
            let _ = api.try_delete("namespaces", namespace);
        }
        for bundle in bundles.iter().filter(|bundle| is_targeted(bundle, cluster)) {
            let live = left.remove(&format!("{namespace}/{}", bundle.name())).unwrap_or_default();
            if live.text("/spec/deploymentID") != deployment_id(bundle) {
                let _ = deliver(api, bundle, namespace);
            }
        }
    }
    for (key, _) in left.iter().filter(|(_, it)| it.at("/metadata/deletionTimestamp").is_null()) {
        let _ = ["bundledeployments", "secrets"].map(|resource| api.try_delete(resource, key));
    }
    Ok(())
}

fn deliver(api: &Api, bundle: &Value, namespace: &str) -> Result<(), Refusal> {
    let (spec, mut values) = (&bundle["spec"], "{}".to_owned());
    if let Some(hash) = spec["valuesHash"].as_str() {
        let secret = api.try_get("secrets", &bundle.key())?;
        assert_eq!(sha256(&secret["data"].to_string()), hash);
        values = secret.secret("values.yaml");
    }
    let metadata = json!({"namespace": namespace, "name": bundle.name()});
    let options = json!({"defaultNamespace": spec["defaultNamespace"], "helm": spec["helm"], "keepResources": spec["keepResources"]});
    let (data, id) = (json!({"values": values, "files": spec["resources"].to_string()}), deployment_id(bundle));
    api.try_apply(json!({"kind": "Secret", "metadata": metadata, "stringData": data}))?;
    api.try_apply(
        json!({"kind": "BundleDeployment", "metadata": metadata, "spec": {"deploymentID": id, "options": options}}),
    )
    .map(drop)
}
