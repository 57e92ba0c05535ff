//! Agents that Fleet installed, and Fleet's versions.

use crate::support::*;

const OLD_IMAGE: &str = "rancher/fleet-agent:v0.10.2";

fn hand_to_fleet(bed: &Bed, operator: Operator, clusters: &[&str]) {
    operator.settle();
    drop(operator);
    clusters.iter().for_each(|name| disown(bed, name));
}

/// Replaces the agent's Deployment with the StatefulSet of Fleet v0.10, with a first image of choice.
fn make_stateful(bed: &Bed, name: &str, image: &str) {
    let mut template = bed.deployment(name)["spec"]["template"].clone();
    template["spec"]["containers"][0]["image"] = image.into();
    bed.downstream.delete("deployments", &format!("{name}/fleet-agent"));
    bed.management.delete("bundles", &bed.bundle(name).key());
    until("its pod is gone", || bed.pods(name).is_empty());
    let (key, labels) = (format!("{name}/fleet-agent"), json!({"app": "fleet-agent"}));
    bed.downstream.add("Service", &key, json!({"spec": {"clusterIP": "None", "selector": labels}}));
    let spec = json!({"serviceName": "fleet-agent", "selector": {"matchLabels": labels}, "template": template});
    bed.downstream.add("StatefulSet", &key, json!({"spec": spec}));
    until("its pod has a status", || bed.pods(name).iter().any(|pod| !pod.condition("Ready").is_null()));
}

#[test]
fn an_agent_that_is_right_is_adopted_without_a_write() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    hand_to_fleet(&bed, operator, &["edge"]);
    let helm = json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": {"meta.helm.sh/release-name": "fleet-agent-edge"}});
    bed.downstream.patch("deployments", "edge/fleet-agent", json!({"metadata": helm}));
    let objects = documents(bed.bundle("edge").text("/spec/resources/0/content"));
    let respelt = objects.iter().map(Value::to_string).collect::<Vec<_>>().join("\n---\n");
    bed.management.patch(
        "bundles",
        "fleet-default/fleet-agent-edge",
        json!({"spec": {"resources": [{"name": "agent.yaml", "content": respelt}]}}),
    );

    let (downstream, management, operator) = (bed.downstream.audit(), bed.management.audit(), bed.operator(&[]));
    bed.wait_for("edge", "Ready");
    operator.settle();
    assert_untouched(&downstream);
    assert_eq!(management.changes(), ["create fleetagents edge", "patch fleetagents/status edge"]);
}

#[test]
fn agents_that_are_already_broken_each_get_the_missing_piece_and_one_new_pod() {
    let bed = bed();
    bed.configure(json!({"agentImage": OLD_IMAGE}));
    let names = ["crashing", "misplaced", "stuck"];
    let (operator, agents) = running(&bed, &names, &[]);
    operator.settle();
    drop(operator);
    make_stateful(&bed, "stuck", "broken");
    hand_to_fleet(&bed, bed.operator(&["--observe"]), &names);
    bed.downstream.delete("secrets", "crashing/fleet-agent");
    bed.downstream.patch(
        "deployments",
        "misplaced/fleet-agent",
        json!({"spec": {"template": {"spec": {"nodeSelector": null}}}}),
    );
    until_equal((2, 1), || (agents.starts("misplaced"), bed.pods("misplaced").len()));
    let on_windows = json!({"conditions": [{"type": "Ready", "status": "False"}]});
    bed.downstream.set_status("pods", &bed.pods("misplaced")[0].key(), on_windows);
    let before = names.map(|name| agents.starts(name));

    let operator = bed.operator(&[]);
    for (name, before) in names.iter().zip(before) {
        until_equal((before + 1, 1), || (agents.starts(name), bed.pods(name).len()));
        bed.wait_for(name, "Ready");
    }
    operator.settle();
    assert_eq!(names.map(|name| agents.starts(name)), before.map(|starts| starts + 1));
    assert!(credential(&bed, "crashing").works());
    assert_eq!(bed.pods("misplaced")[0]["spec"]["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    assert_eq!(bed.pods("stuck")[0].text("/spec/containers/0/image"), OLD_IMAGE);
}

#[test]
fn a_stale_status_from_fleets_main_controller_causes_no_redeploy() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let stale = bed.cluster("edge")["status"].clone();
    bed.edit("edge", json!({"redeployAgentGeneration": 1, "agentEnvVars": [{"name": "A"}]}));
    until("the change is over", || {
        bed.history("edge").len() == 2 && !bed.downstream.has("secrets", "edge/fleet-agent-previous")
    });
    bed.wait_for("edge", "Ready");
    operator.settle();

    let downstream = bed.downstream.audit();
    let mut operator = Some(operator);
    for status in [stale.clone(), json!({"agentConfigChanged": true}), stale] {
        let mut cluster = bed.cluster("edge");
        cluster["status"] = status;
        cluster["metadata"]["resourceVersion"] = Value::Null;
        let path = "/apis/fleet.cattle.io/v1alpha1/namespaces/fleet-default/clusters/edge/status";
        until("it is overwritten", || {
            cluster["metadata"]["resourceVersion"] = bed.cluster("edge")["metadata"]["resourceVersion"].clone();
            bed.management.request("PUT", path, Some(&cluster)).is_ok()
        });
        let running = operator.take().unwrap_or_else(|| bed.operator(&[]));
        until_equal(json!([1, null]), || {
            let status = &bed.cluster("edge")["status"];
            json!([status["agentDeployedGeneration"], status["agentConfigChanged"]])
        });
        running.settle();
    }
    assert_untouched(&downstream);
}

#[test]
fn an_upgrade_of_fleet_restarts_each_agent_once_in_either_order() {
    for is_config_first in [true, false] {
        let bed = bed();
        bed.configure(json!({"agentImage": OLD_IMAGE}));
        bed.fleet_deployment("v0.10.2", json!({}), Value::Null);
        let (operator, agents) = running(&bed, &["edge"], &[]);
        drop(operator);
        make_stateful(&bed, "edge", OLD_IMAGE);
        let (downstream, operator) = (bed.downstream.audit(), bed.operator(&[]));
        until_equal("StatefulSet", || bed.bundled_workload("edge")["kind"].clone());
        operator.settle();

        let upgrade_config = || bed.configure(json!({"agentImage": IMAGE, "agentWorkers": {"drift": "50"}}));
        let env = json!({"env": [{"name": "FLEET_AGENT_ELECTION_RETRY_PERIOD", "value": "7s"}]});
        let upgrade_deployment = || bed.fleet_deployment("v0.16.1", env.clone(), Value::Null);
        if is_config_first {
            upgrade_config();
            assert_contains(&bed.wait_for("edge", "Held"), &["the same version"]);
        } else {
            upgrade_deployment();
            operator.settle();
        }
        assert_untouched(&downstream);
        upgrade_config();
        upgrade_deployment();
        until("the StatefulSet has given way", || {
            !bed.downstream.has("services", "edge/fleet-agent")
                && !bed.downstream.has("statefulsets", "edge/fleet-agent")
        });
        until_equal((3, 1), || (agents.starts("edge"), bed.pods("edge").len()));
        bed.wait_for("edge", "Ready");
        assert_eq!((image(&bed.deployment("edge")), downstream.writes_to("deployments").len()), (IMAGE.to_owned(), 1));
        assert_eq!(bed.setting("edge", "retryPeriod"), ("7s".to_owned(), "FleetController".to_owned()));
    }
}

#[test]
fn a_version_outside_the_table_holds_agents_until_the_flag_names_a_shape() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let downstream = bed.downstream.audit();
    bed.configure(json!({"agentImage": "rancher/fleet-agent:v0.17.0"}));
    assert_contains(&bed.wait_for("edge", "UnsupportedVersion"), &["v0.17.0", "--fleet-version"]);
    assert_untouched(&downstream);
    assert_eq!(image(&bed.bundled_workload("edge")), IMAGE);
    drop(operator);
    let _operator = bed.operator(&["--fleet-version=v0.16"]);
    bed.wait_for_history("edge", &["Rollout image"]);
}
