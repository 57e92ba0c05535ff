//! A policy's `podTemplate`, and what it must leave as it is.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Value, json};

use super::strategic_merge::{DIRECTIVE, merge_key, merged};
use crate::{
    fleet::names::{self, AGENT_CONTAINERS, CONTAINER_LISTS, OS_LABEL},
    json::{self, JsonExt},
    problem::printable,
};

/// The workload and its Bundle hold the patch up to four times, in annotations of at most 256 KiB.
const MAX_BYTES: usize = 32 << 10;
/// These tell an agent which objects are its own, and which cluster it is in.
const IDENTITY_VARIABLES: [&str; 3] = ["NAMESPACE", "AGENT_SCOPE", "KUBECONFIG"];
const TOKEN_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PIN: &str = "lift the pin to Linux";
const SELECTOR: &str = "change the labels that select the agent's pods";
const IDENTITY: &str = "change the agent's identity";

#[derive(Clone, Debug, PartialEq)]
pub struct PodTemplate(pub Value);

impl PodTemplate {
    /// Refuses what would be refused for an agent of any version.
    pub fn parse(patch: Value) -> Result<Self, String> {
        if patch.to_string().len() > MAX_BYTES {
            return Err(format!("spec.podTemplate is larger than {} KiB", MAX_BYTES >> 10));
        }
        check_directives(&patch, "spec.podTemplate")?;
        let env = json!([{"name": "NAMESPACE", "value": "-"}, {"name": "AGENT_SCOPE", "value": "-"}]);
        let [main, register, status] =
            AGENT_CONTAINERS.map(|name| json!({"name": name, "image": "-", "command": ["-"], "env": env}));
        let sample = json!({"metadata": {"labels": {"app": names::AGENT}}, "spec": {
            "serviceAccountName": names::AGENT,
            "nodeSelector": {OS_LABEL: "linux"},
            "initContainers": [register],
            "containers": [main, status],
        }});
        let patch = Self(patch);
        patch.check(&sample).and_then(|()| check_fields(&patch.apply(&json!({})))).map(|()| patch)
    }

    pub fn apply(&self, template: &Value) -> Value {
        merged(template, &self.0)
    }

    /// Fails if the patch would change what it must not, or would add a container by mistake.
    pub fn check(&self, template: &Value) -> Result<(), String> {
        let patched = self.apply(template);
        let after = protected(&patched);
        if let Some((place, harm, _)) = protected(template).into_iter().find(|before| !after.contains(before)) {
            return refuse(&place, &format!("would {harm}"));
        }
        for list in CONTAINER_LISTS {
            if let Some(bare) = patched["spec"][list].items("").iter().find(|it| it.text("/image").is_empty()) {
                let fault = format!("has no image. The agent's own container is named {}", names::AGENT);
                return refuse(&format!("spec.{list}[{}]", bare.text("/name")), &fault);
            }
        }
        Ok(())
    }

    /// The literal values of its variables, which may be secret.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let lists = self.0.get_mut("spec").and_then(Value::as_object_mut).into_iter().flat_map(|pod| pod.values_mut());
        let containers = lists.filter_map(Value::as_array_mut).flatten();
        containers.filter_map(|it| it.get_mut("env")?.as_array_mut()).flatten().filter_map(|it| it.get_mut("value"))
    }
}

/// It never quotes a value, which may be secret.
fn refuse(place: &str, fault: &str) -> Result<(), String> {
    Err(format!("spec.podTemplate: {} {fault}", printable(place, 200)))
}

/// An API server drops a field that it does not know, so a slip would go unnoticed.
fn check_fields(patched: &Value) -> Result<(), String> {
    let mut metadata = patched["metadata"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    if let Some((name, _)) = metadata.find(|(name, _)| !["labels", "annotations"].contains(&name.as_str())) {
        return refuse(&format!("metadata.{name}"), "cannot be set");
    }
    match serde_path_to_error::deserialize::<_, PodTemplateSpec>(patched) {
        Err(error) => refuse(&error.path().to_string(), &json::expectation(error.inner())),
        Ok(typed) => {
            json::dropped(patched, &json!(typed)).map_or(Ok(()), |it| refuse(&it[1..], "is no field of a pod template"))
        }
    }
}

/// Each place that a patch must not change, the harm that would do, and its value.
fn protected(template: &Value) -> Vec<(String, &'static str, Value)> {
    let (labels, pod) = (&template["metadata"]["labels"], &template["spec"]);
    let unless = |value: &Value, harmless: Value| if *value == harmless { Value::Null } else { value.clone() };
    let mut all = vec![
        (format!("spec.nodeSelector[{OS_LABEL}]"), PIN, pod["nodeSelector"][OS_LABEL].clone()),
        ("spec.os.name".into(), PIN, unless(&pod["os"]["name"], "linux".into())),
        ("spec.serviceAccountName".into(), IDENTITY, pod["serviceAccountName"].clone()),
        ("spec.serviceAccount".into(), IDENTITY, unless(&pod["serviceAccount"], names::AGENT.into())),
        (
            "spec.automountServiceAccountToken".into(),
            IDENTITY,
            unless(&pod["automountServiceAccountToken"], true.into()),
        ),
    ];
    for label in ["app", "pod-template-hash", "controller-revision-hash"] {
        all.push((format!("metadata.labels.{label}"), SELECTOR, labels[label].clone()));
    }
    for list in CONTAINER_LISTS {
        for container in pod[list].items("").iter().filter(|it| AGENT_CONTAINERS.contains(&it.text("/name"))) {
            let place = format!("spec.{list}[{}]", container.text("/name"));
            let only = |list: &str, keep: &dyn Fn(&Value) -> bool| -> Value {
                container[list].items("").iter().filter(|item| keep(item)).cloned().collect()
            };
            let covers_the_token = |mount: &Value| {
                let path = std::path::Path::new(mount.text("/mountPath"));
                path.starts_with(TOKEN_FOLDER) || path.starts_with(TOKEN_FOLDER.trim_start_matches("/var"))
            };
            all.push((place.clone(), "remove the agent", true.into()));
            all.push((format!("{place}.image"), "pass by the checks of spec.image", container["image"].clone()));
            all.extend(["command", "args"].map(|key| (format!("{place}.{key}"), IDENTITY, container[key].clone())));
            all.push((
                format!("{place}.volumeMounts[{TOKEN_FOLDER}]"),
                IDENTITY,
                only("volumeMounts", &covers_the_token),
            ));
            for name in IDENTITY_VARIABLES {
                all.push((format!("{place}.env[{name}]"), IDENTITY, only("env", &|it| it["name"] == name)));
            }
        }
    }
    all
}

fn check_directives(patch: &Value, place: &str) -> Result<(), String> {
    for (name, value) in patch.as_object().into_iter().flatten() {
        let place = format!("{place}.{}", printable(name, 100));
        if name.starts_with('$') && (name != DIRECTIVE || !matches!(value.as_str(), Some("delete" | "replace"))) {
            return Err(format!("{place} is not one of the directives \"$patch: delete\" and \"$patch: replace\""));
        }
        for (at, item) in value.items("").iter().enumerate() {
            let is_directive = item.as_object().is_some_and(|fields| fields.len() == 1) && item[DIRECTIVE] == "replace";
            if let Some(key) = merge_key(name).filter(|key| json::is_empty(&item[key]) && !is_directive) {
                return Err(format!("{place}[{at}] has no {key}"));
            }
            check_directives(item, &format!("{place}[{at}]"))?;
        }
        check_directives(value, &place)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_agent(mut fields: Value) -> Value {
        fields["name"] = "fleet-agent".into();
        json!({"spec": {"containers": [fields]}})
    }

    #[test]
    fn a_patch_that_would_harm_the_agent_or_has_a_slip_is_refused_by_name() {
        let pod = |spec: Value| json!({"spec": spec});
        for (patch, place) in [
            (pod(json!({"nodeSelector": {OS_LABEL: "windows"}})), "nodeSelector[kubernetes.io/os] would lift"),
            (pod(json!({"nodeSelector": {OS_LABEL: null}})), "nodeSelector[kubernetes.io/os]"),
            (pod(json!({"nodeSelector": null})), "nodeSelector[kubernetes.io/os]"),
            (pod(json!({"nodeSelector": {"$patch": "replace", "a": "b"}})), "nodeSelector[kubernetes.io/os]"),
            (json!({"$patch": "delete"}), "nodeSelector[kubernetes.io/os]"),
            (pod(json!({"os": {"name": "windows"}})), "spec.os.name"),
            (json!({"metadata": {"labels": {"app": "hunter2"}}}), "metadata.labels.app"),
            (json!({"metadata": {"labels": {"$patch": "delete"}}}), "metadata.labels.app"),
            (json!({"metadata": {"namespace": "hunter2"}}), "metadata.namespace cannot"),
            (pod(json!({"serviceAccountName": "hunter2"})), "serviceAccountName"),
            (pod(json!({"serviceAccount": "hunter2"})), "spec.serviceAccount would"),
            (pod(json!({"automountServiceAccountToken": false})), "automountServiceAccountToken"),
            (in_agent(json!({"$patch": "delete"})), "containers[fleet-agent] would remove"),
            (pod(json!({"containers": [{"$patch": "replace"}]})), "containers[fleet-agent] would remove"),
            (in_agent(json!({"image": "hunter2"})), "containers[fleet-agent].image"),
            (in_agent(json!({"args": ["--agent-scope=hunter2"]})), ".args"),
            (in_agent(json!({"env": [{"name": "AGENT_SCOPE", "value": "hunter2"}]})), "env[AGENT_SCOPE]"),
            (in_agent(json!({"env": [{"name": "KUBECONFIG", "value": "hunter2"}]})), "env[KUBECONFIG]"),
            (in_agent(json!({"env": null})), "env[NAMESPACE]"),
            (
                in_agent(json!({"volumeMounts": [{"name": "a", "mountPath": format!("{TOKEN_FOLDER}/")}]})),
                "volumeMounts",
            ),
            (pod(json!({"containers": [{"name": "agent", "env": []}]})), "containers[agent] has no image"),
            (pod(json!({"containers": [{"image": "hunter2"}]})), "containers[0] has no name"),
            (pod(json!({"nodeSelecter": {"a": "hunter2"}})), "spec.nodeSelecter is no field"),
            (json!({"nodeSelector": {"a": "hunter2"}}), ": nodeSelector is no field"),
            (in_agent(json!({"resources": {"limit": {}}})), "resources.limit is no field"),
            (pod(json!({"hostPID": "hunter2"})), "spec.hostPID must be a boolean"),
            (pod(json!({"$retainKeys": ["hunter2"]})), "$retainKeys is not one of"),
            (pod(json!({"hostname": "hunter2".repeat(5000)})), "larger than 32 KiB"),
        ] {
            let fault = PodTemplate::parse(patch.clone()).unwrap_err();
            assert!(fault.contains(place) && !fault.contains("hunter2"), "{patch}: {fault}");
        }
    }

    #[test]
    fn saying_again_what_is_protected_is_no_change() {
        let patch = json!({"metadata": {"labels": {"app": "fleet-agent"}}, "spec": {
            "nodeSelector": {OS_LABEL: "linux"}, "os": {"name": "linux"}, "serviceAccountName": "fleet-agent",
        }});
        assert!(PodTemplate::parse(patch).is_ok());
    }
}
