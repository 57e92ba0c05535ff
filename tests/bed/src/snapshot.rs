//! Both clusters as a flat list of fields, with what is random masked, so that two runs can be compared.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Bed, Json, REGISTRATION, yaml};

const MANAGEMENT_KINDS: &str = "namespaces serviceaccounts secrets roles rolebindings clusterroles clusterrolebindings \
    clusters clustergroups gitrepos bundles clusterregistrations clusterregistrationtokens";
const DOWNSTREAM_KINDS: &str = "namespaces serviceaccounts secrets configmaps clusterroles clusterrolebindings deployments \
    networkpolicies poddisruptionbudgets priorityclasses";

pub fn snapshot(bed: &Bed) -> BTreeMap<String, Value> {
    let mut objects = Vec::new();
    for (place, plane, kinds) in
        [("management", &bed.management, MANAGEMENT_KINDS), ("downstream", &bed.downstream, DOWNSTREAM_KINDS)]
    {
        for kind in kinds.split_whitespace() {
            let is_builtin = |object: &Value| {
                let is_untouched_account = kind == "serviceaccounts"
                    && object.name() == "default"
                    && object["automountServiceAccountToken"].is_null();
                is_untouched_account || object.name().starts_with("system:") || object.key().starts_with("kube-")
            };
            objects.extend(
                plane
                    .list(kind, "")
                    .into_iter()
                    .filter(|o| !is_builtin(o))
                    .map(|object| (format!("{place} {kind}"), object)),
            );
        }
    }
    let mut fields = BTreeMap::new();
    // Two objects can get one alias, and that must not hide either.
    for (kind, _) in &objects {
        let count: &mut Value = fields.entry(format!("number of {kind}")).or_default();
        *count = (count.as_u64().unwrap_or_default() + 1).into();
    }
    // Random names and IDs give way to what they stand for, longest first.
    let mut aliases: Vec<(String, String)> = Vec::new();
    for (kind, object) in &objects {
        let annotations = object.at("/metadata/annotations");
        if kind.ends_with("clusterregistrations") {
            aliases.push((object.name().to_owned(), format!("request-of-{}", object.text("/status/clusterName"))));
        } else if kind.ends_with("clusters") && object.text("/spec/clientID").len() == 54 {
            aliases.push((object.text("/spec/clientID").to_owned(), "CLIENT-ID".to_owned()));
        } else if object["type"] == "fleet.cattle.io/agent-credential" {
            aliases.push((object.name().to_owned(), format!("credential-of-{}", object.secret("clusterName"))));
        } else if let Some(owner) = annotations["objectset.rio.cattle.io/owner-name"]
            .as_str()
            .filter(|_| object.name().len() > 40 && !kind.ends_with("bundles") && kind != "management secrets")
        {
            let part = if object.namespace() == REGISTRATION { "creds" } else { kind.rsplit(' ').next().unwrap() };
            aliases.push((object.name().to_owned(), format!("{owner}-{part}")));
        }
        if annotations["objectset.rio.cattle.io/id"] == "cluster-registration" {
            aliases.push((
                object.at("/metadata/labels")["objectset.rio.cattle.io/hash"].text("").to_owned(),
                "SET-HASH".to_owned(),
            ));
        }
    }
    aliases.sort_by_key(|(from, _)| std::cmp::Reverse(from.len()));
    for (kind, object) in objects {
        let text = json!([format!("{kind} {}", object.key()), readable(object)]).to_string();
        let text = aliases.iter().fold(text, |text, (from, to)| text.replace(from, to));
        let [key, object]: [Value; 2] = serde_json::from_str(&text).unwrap();
        flatten(format!("{} ", key.text("")), &object, &mut fields);
    }
    fields
}

/// Decodes Secrets and the agent's config, so that they are compared by meaning.
fn readable(mut object: Value) -> Value {
    let is_secret = object["type"].is_string();
    for (key, value) in object.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
        let text = if is_secret { value.decoded("") } else { value.text("").to_owned() };
        *value = if ["values", "value", "config", "kubeconfig"].contains(&&**key) { yaml(&text) } else { text.into() };
    }
    if let Some(conditions) = object.pointer_mut("/status/conditions") {
        *conditions = conditions.items("").iter().map(|c| (c.text("/type").to_owned(), c["status"].clone())).collect();
    }
    if object.at("/spec/template").is_object() || object.at("/spec/selector").is_object() {
        object["status"] = Value::Null;
    }
    object
}

fn flatten(path: String, value: &Value, fields: &mut BTreeMap<String, Value>) {
    let is_masked = ["uid", "service-account.uid", "token", "clientRandom", "creationTimestamp", "lastSeen", "expires"];
    let is_ignored = ["managedFields", "resourceVersion", "generation", "revision", "legacy-token-last-used"];
    let name = path.rsplit('/').next().unwrap_or_default();
    match value {
        _ if is_ignored.contains(&name) || value.is_null() => {}
        _ if is_masked.contains(&name) => drop(fields.insert(path, "MASKED".into())),
        Value::Object(entries) if !entries.is_empty() => {
            entries.iter().for_each(|(key, value)| flatten(format!("{path}/{key}"), value, fields))
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().enumerate().for_each(|(at, value)| flatten(format!("{path}/{at}"), value, fields))
        }
        _ => drop(fields.insert(path, value.clone())),
    }
}
