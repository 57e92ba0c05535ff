//! Whatever write is refused for good, a working agent goes on working.

use crate::support::*;

/// The refusal is reported, and the agent has the pod and the credential that it had.
#[track_caller]
fn assert_refused(bed: &Bed, name: &str, state: &str, words: &str, edit: impl FnOnce()) {
    let (pods, credential, management) = (pod_uids(bed, name), credential(bed, name), bed.management.audit());
    let downstream = bed.downstream.audit();
    edit();
    until("the refusal is reported", || bed.wait_for(name, state).contains(words));
    assert_eq!((downstream.writes_to(name), management.writes_to("bundles")), (vec![], vec![]));
    assert!(pod_uids(bed, name) == pods && credential.works());
}

fn enforce(bed: &Bed, namespace: &str, level: &str) {
    let labels = json!({"pod-security.kubernetes.io/enforce": level});
    bed.downstream.apply(json!({"kind": "Namespace", "metadata": {"name": namespace, "labels": labels}}));
}

fn force(bed: &Bed, name: &str) {
    bed.edit(name, json!({"redeployAgentGeneration": 1}));
}

#[test]
fn a_pod_stays_if_pod_security_would_admit_no_successor() {
    let bed = bed();
    let (_operator, agents) = running(&bed, &["host", "forced", "moved"], &[]);
    enforce(&bed, "host", "baseline");
    enforce(&bed, "forced", "restricted");
    enforce(&bed, "elsewhere", "restricted");
    for (name, spec) in [("host", json!({"hostNetwork": true})), ("forced", json!({"redeployAgentGeneration": 1}))] {
        assert_refused(&bed, name, "Rejected", "violates PodSecurity", || bed.edit(name, spec));
        assert_contains(&outcome(&mut bed.command(&["plan", name])).1, &["violates PodSecurity"]);
    }
    let pods = pod_uids(&bed, "moved");
    bed.edit("moved", json!({"agentNamespace": "elsewhere"}));
    assert_contains(&bed.wait_for("moved", "Rejected"), &["violates PodSecurity"]);
    assert_eq!((pod_uids(&bed, "moved"), bed.deployment("moved")["spec"]["replicas"].clone()), (pods, json!(1)));

    bed.edit("host", json!({"hostNetwork": null}));
    bed.policy(WORKSPACE, json!({"hardened": true}));
    until_equal([2, 1], || [agents.starts("forced"), agents.starts("elsewhere")]);
    ["forced", "moved"].iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
}

#[test]
fn a_quota_stops_a_change_only_if_the_new_pod_would_not_fit_in_place_of_the_old() {
    let bed = bed();
    let _quotas = bed.downstream.start_quota_controller();
    let memory = |amount| json!({"agentResources": {"limits": {"memory": amount}}});
    bed.import("edge", memory("1Gi"));
    let (_operator, agents) = running(&bed, NONE, &[]);
    bed.wait_for("edge", "Ready");
    bed.downstream.add("ResourceQuota", "edge/tight", json!({"spec": {"hard": {"pods": "1", "limits.memory": "1Gi"}}}));
    until_equal("1", || bed.downstream.get("resourcequotas", "edge/tight").at("/status/used/pods").clone());

    // The first would need room for two pods. The second stops the old one first, and needs too much.
    for spec in [memory("512Mi"), json!({"hostNetwork": true, "agentResources": {"limits": {"memory": "2Gi"}}})] {
        assert_refused(&bed, "edge", "Rejected", "exceeded quota: tight", || bed.edit("edge", spec));
    }
    bed.edit("edge", json!({"hostNetwork": null, "agentResources": {"limits": {"memory": "1Gi"}}}));
    force(&bed, "edge");
    until_equal(2, || agents.starts("edge"));
    bed.wait_for_history("edge", &["Reregister redeployAgentGeneration"]);
}

#[test]
fn a_change_does_not_begin_if_any_later_write_downstream_would_be_refused() {
    let bed = bed();
    let class = |value| json!({"agentSchedulingCustomization": {"priorityClass": {"value": value}}});
    bed.import("class", class(1));
    let _running = running(&bed, &["pod", "secret"], &[]);
    bed.wait_for("class", "Ready");
    let sample = |kind: &str, namespace: &str, mut fields: Value| {
        merge(&mut fields, json!({"kind": kind, "metadata": {"namespace": namespace, "name": "sample"}}));
        fields
    };
    let pod = sample("Pod", "pod", json!({"spec": {"containers": [{"name": "a", "image": "a"}]}}));
    let _denial = deny(&bed.downstream, "request.namespace == 'pod' && request.operation == 'CREATE'", pod);
    assert_refused(&bed, "pod", "Rejected", DENIAL, || force(&bed, "pod"));

    let rule = "request.namespace == 'secret' && request.name in ['sample', 'fleet-agent-previous']";
    let _denial = deny(&bed.downstream, rule, sample("Secret", "secret", json!({})));
    assert_refused(&bed, "secret", "Rejected", DENIAL, || force(&bed, "secret"));

    let _denial =
        deny(&bed.downstream, "request.operation == 'CREATE'", sample("PriorityClass", "", json!({"value": 1})));
    assert_refused(&bed, "class", "Rejected", DENIAL, || bed.edit("class", class(2)));
    assert_eq!(bed.downstream.get("priorityclasses", "fleet-agent-priority-class")["value"], 1);
}

fn deny_bundles(bed: &Bed) -> Denial {
    deny(&bed.management, "true", json!({"kind": "Bundle", "metadata": {"namespace": WORKSPACE, "name": "sample"}}))
}

#[test]
fn an_agent_runs_throughout_while_the_management_cluster_refuses_its_bundle_or_its_next_credential() {
    let bed = bed();
    let (_operator, agents) = running(&bed, &["moved", "both", "forced"], &[OFTEN]);
    let denial = deny_bundles(&bed);
    let pods = pod_uids(&bed, "moved");
    bed.edit("moved", json!({"agentNamespace": "elsewhere"}));
    assert_contains(&bed.wait_for("moved", "ManagementError"), &[DENIAL]);
    assert_eq!((pod_uids(&bed, "moved"), bed.deployment("moved")["spec"]["replicas"].clone()), (pods, json!(1)));
    let spec = json!({"hostNetwork": true, "redeployAgentGeneration": 1});
    assert_refused(&bed, "both", "ManagementError", DENIAL, || bed.edit("both", spec));
    drop(denial);
    until_equal([1, 2], || [agents.starts("elsewhere"), agents.starts("both")]);
    ["moved", "both"].iter().for_each(|name| drop(bed.wait_for(name, "Ready")));

    let role = json!({"kind": "ClusterRole", "name": "view"});
    let _denial = deny(
        &bed.management,
        "request.operation == 'CREATE'",
        json!({"kind": "ClusterRoleBinding", "metadata": {"name": "sample"}, "roleRef": role}),
    );
    assert_refused(&bed, "forced", "ManagementError", DENIAL, || force(&bed, "forced"));
}

#[test]
fn an_agent_that_was_stopped_for_a_move_starts_again_if_the_bundle_is_refused_after_all() {
    let bed = bed();
    let (_operator, agents) = running(&bed, &["edge"], &[]);
    bed.downstream.stop_controllers();
    bed.downstream.add("Namespace", "elsewhere", json!({}));
    bed.edit("edge", json!({"agentNamespace": "elsewhere"}));
    until_equal(0, || bed.deployment("edge")["spec"]["replicas"].clone());
    let _denial = deny_bundles(&bed);
    bed.wait_for("edge", "ManagementError");
    bed.downstream.start_controllers();
    assert_eq!(bed.deployment("edge")["spec"]["replicas"], 1);
    assert!(
        bed.deployment("elsewhere").is_null() && credential(&bed, "edge").works() && agents.starts("elsewhere") == 0
    );
}

#[test]
fn what_a_webhook_has_stored_is_not_undone_while_it_is_down() {
    let bed = bed();
    let pod = "Object.spec.template.spec";
    let containers = format!("[{pod}.containers{{name: 'fleet-agent', image: 'mirror.example/{IMAGE}'}}]");
    let image_change =
        format!("Object.spec{{template: Object.spec.template{{spec: {pod}{{containers: {containers}}}}}}}");
    let selector_change = "[JSONPatch{op: 'add', path: '/spec/ingress/0/ports', value: [{'port': 443}]}]";
    let mutations = [
        (
            "deployments",
            json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": format!("Object{{spec: {image_change}}}")}}),
        ),
        ("networkpolicies", json!({"patchType": "JSONPatch", "jsonPatch": {"expression": selector_change}})),
    ];
    let (operator, agents) = running(&bed, &["sample"], &[]);
    for (resource, mutation) in mutations {
        let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource], "operations": ["CREATE", "UPDATE"]}]);
        let spec = json!({"matchConstraints": {"resourceRules": rules}, "reinvocationPolicy": "Never", "mutations": [mutation]});
        bed.downstream.add("MutatingAdmissionPolicy", resource, json!({"spec": spec}));
        bed.downstream.add("MutatingAdmissionPolicyBinding", resource, json!({"spec": {"policyName": resource}}));
    }
    let are_mutated = || {
        let stored = |resource, name| {
            bed.downstream.patch(
                resource,
                &format!("sample/{name}?dryRun=All"),
                json!({"metadata": {"labels": {"a": "b"}}}),
            )
        };
        [
            image(&stored("deployments", "fleet-agent")) != IMAGE,
            stored("networkpolicies", "default-allow-all").at("/spec/ingress/0/ports").is_array(),
        ]
    };
    until_equal([true; 2], are_mutated);
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Ready");
    drop(operator);
    ["deployments", "networkpolicies"]
        .iter()
        .for_each(|name| bed.downstream.delete("mutatingadmissionpolicybindings", name));
    until_equal([false; 2], are_mutated);

    let (downstream, _operator) = (bed.downstream.audit(), bed.operator(&[OFTEN]));
    wait_for_repair_rounds(&bed, "edge");
    assert_untouched(&downstream);
    // Nor does the repair of something else take the mirror away.
    bed.downstream.patch(
        "deployments",
        "edge/fleet-agent",
        json!({"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}}),
    );
    bed.wait_for_history("edge", &["Update strategy"]);
    assert_eq!((image(&bed.deployment("edge")), agents.starts("edge")), (format!("mirror.example/{IMAGE}"), 1));

    let mut containers = pod_spec(&bed.deployment("edge"))["containers"].clone();
    containers[0]["image"] = "by-hand".into();
    bed.downstream.patch(
        "deployments",
        "edge/fleet-agent",
        json!({"spec": {"template": {"spec": {"containers": containers}}}}),
    );
    bed.wait_for_history("edge", &["Update strategy", "Rollout image"]);
}
