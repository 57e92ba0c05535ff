//! Fleet's agent management and the operator, given the same inputs, must leave the same objects.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
    time::Duration,
};

use bed::*;
use serde_json::{Value, json};

use crate::*;

/// The deliberate differences, each with its reason in docs/compatibility.md: an object and a field.
const DELIBERATE: [(&str, &str); 12] = [
    ("", "/annotations/objectset.rio.cattle.io/applied"),
    ("", "/annotations/fleet-agent-operator.io/"),
    ("management clusters", "/annotations/fleet.cattle.io/registered-token"),
    ("configmaps plain/", "/data/config/labels"),
    ("request-of-plain", "/spec/clusterLabels"),
    ("namespaces cattle-fleet-system ", "objectset.rio.cattle.io/"),
    ("clusters fleet-local/local", "/status/agent/namespace"),
    // The main controller's fields, which Fleet's agent management writes as zeroes.
    ("management clusters", "/status/display"),
    ("management clusters", "/status/summary/"),
    ("management clusters", "/status/resourceCounts/"),
    ("management clusters", "eadyGitRepos"),
    ("management clusters", "eadyHelmOps"),
];

struct Scenario {
    config: Value,
    arguments: &'static [&'static str],
    env: &'static [(&'static str, &'static str)],
}

fn scenarios() -> Vec<Scenario> {
    let plain = |config| Scenario { config, arguments: &[], env: &[] };
    let bootstrap = json!({
        "namespace": "fleet-local", "agentNamespace": "local-agent", "clusterLabels": {"tier": "hub"},
        "repo": "https://127.0.0.1/repo", "secret": "git", "paths": "a, b", "branch": "main",
    });
    vec![
        plain(json!({})),
        plain(json!({
            "agentImage": "default.example/rancher/fleet-agent:v0.16.1", "systemDefaultRegistry": "default.example",
            "agentImagePullPolicy": "Always", "agentCheckinInterval": "900s", "garbageCollectionInterval": "90m",
            "agentWorkers": {"bundledeployment": "7", "drift": 9}, "agentTLSMode": "system-store",
            "gitClientTimeout": "1m", "labels": {"a": "b"}, "clientID": "unused", "ignoreClusterRegistrationLabels": true,
        })),
        plain(
            json!({"agentImage": null, "imagePullSecrets": [{"name": "pull"}], "agentCheckinInterval": "1d", "manageAgent": true}),
        ),
        Scenario {
            config: json!({"bootstrap": bootstrap}),
            arguments: &["--debug", "--debug-level", "2"],
            env: &[
                ("FLEET_AGENT_REPLICA_COUNT", "2"),
                ("FLEET_AGENT_ELECTION_LEASE_DURATION", "90s"),
                ("CATTLE_WRANGLER_CHECK_GVK_ERROR_MAPPING", "true"),
            ],
        },
        Scenario {
            config: json!({"bootstrap": {"namespace": "fleet-local", "localAgentDisabled": true}}),
            arguments: &[],
            env: &[("FLEET_DEBUG_DISABLE_SECURITY_CONTEXT", "true"), ("FLEET_REGISTRATION_TOKEN_TTL_REQUIRED", "true")],
        },
    ]
}

fn clusters() -> Vec<(String, Value)> {
    let term = json!({"labelSelector": {"matchLabels": {"b": "2", "a": "1"}}, "topologyKey": "zone"});
    let requirement = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b", "a"]}]});
    let env = json!([
        {"name": "TEXT", "value": "<a> & \"b\" \u{2028} é: a long line that goes on well past the column at which YAML folds it"},
        {"name": "EMPTY"}, {"name": "NUMBER", "value": "010"}, {"name": "BOOL", "value": "yes"}, {"name": "LINES", "value": "a\nb\n"},
        {"name": "CPU", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k", "optional": false}}},
    ]);
    [
        ("plain", json!({"agentNamespace": null, "clientID": null})),
        ("env", json!({"agentEnvVars": env})),
        ("tolerations", json!({"agentTolerations": [
            {"key": "a", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}, {"key": "b", "value": "1"},
        ]})),
        ("affinity", json!({"agentAffinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [requirement]}},
            "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 5, "podAffinityTerm": term}]},
        }})),
        ("resources", json!({"agentResources": {"limits": {"cpu": 1, "memory": "1.5Gi"}, "requests": {"cpu": "0.25"}}, "agentAffinity": {}})),
        ("host", json!({"hostNetwork": true, "privateRepoURL": "private.example/mirror/", "redeployAgentGeneration": 4})),
        ("budget", json!({"agentSchedulingCustomization": {"podDisruptionBudget": {"maxUnavailable": "50%"}}, "agentPullSecrets": []})),
        ("pull", json!({"agentPullSecrets": [{"name": "own"}], "paused": true, "kubeConfigSecretNamespace": WORKSPACE})),
        ("a-name-so-long-that-every-name-made-from-it-must-be-shortened", json!({})),
        ("overridden", json!({})),
    ]
    .map(|(name, changes)| {
        let mut spec = json!({"clientID": format!("id-{name}")});
        merge(&mut spec, changes);
        (name.to_owned(), spec)
    })
    .into()
}

/// Fleet's first try fails for a Cluster with a disruption budget, and each try can wait a minute for its Bundle.
fn wait_for_import(bed: &Bed, name: &str) {
    within(Duration::from_secs(300), &format!("{name} is imported"), || {
        let cluster = bed.cluster(name);
        let is_deployed = cluster.at("/status/agentDeployedGeneration").is_number()
            && cluster.at("/status/agentConfigChanged") != true;
        is_deployed
            && cluster.condition("Imported")["status"] == "True"
            && cluster.at("/status/agent/lastSeen").is_string()
    });
}

fn run(bed: &Bed, fleet: &Fleet, scenario: &Scenario, is_fleet: bool) -> BTreeMap<String, Value> {
    bed.reset();
    fleet.install(bed);
    bed.fleet_deployment(NEWEST, json!({}), json!([{"key": "control-plane", "operator": "Exists"}]));
    bed.configure(scenario.config.clone());
    bed.management.add("Secret", "cattle-fleet-system/pull", json!({"stringData": {"key": "value"}}));
    bed.management.add("ServiceAccount", "cattle-fleet-system/fleet-controller-bootstrap", json!({}));
    bed.management.add(
        "ClusterRoleBinding",
        "bootstrap",
        json!({
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "namespace": SYSTEM, "name": "fleet-controller-bootstrap"}],
        }),
    );
    let prepared = |mut command: Command| {
        command.args(scenario.arguments).envs(scenario.env.iter().copied());
        command
    };
    let add = |name: &str, spec: &Value| {
        let own = json!({"apiServerURL": bed.other_url(), "apiServerCA": bed.management.ca.repeat(2)});
        bed.kubeconfig_secret(name, if name == "overridden" { own } else { json!({}) });
        let mut cluster = json!({"kubeConfigSecret": format!("{name}-kubeconfig"), "agentNamespace": name});
        merge(&mut cluster, spec.clone());

        let labels = (name != "plain").then(|| json!({"tier": "edge", "provider.cattle.io/x": "y"}));
        bed.management.add(
            "Cluster",
            &format!("{WORKSPACE}/{name}"),
            json!({"metadata": {"labels": labels}, "spec": cluster}),
        );
    };
    clusters().iter().for_each(|(name, spec)| add(name, spec));
    let _fleet = is_fleet.then(|| Process::start("fleet", &mut prepared(fleet.agent_management_command(bed))));
    let _ours = (!is_fleet).then(|| bed.operator_from(prepared(bed.run_command(&[]))));
    wait_until_deployed(bed, &clusters().iter().map(|(name, _)| name.to_owned()).collect::<Vec<_>>());
    let [agents, _local] =
        [&bed.downstream, &bed.management].map(|plane| Kubelet::checking_in_every(plane, Duration::from_secs(10)));
    clusters().iter().for_each(|(name, _)| wait_for_import(bed, name));
    wait_until_fleet_rests(bed);

    // The PriorityClass has one name per cluster, and Fleet deletes it with each import. So it comes last.
    agents.freeze("priority", true);
    add(
        "priority",
        &json!({"clientID": "id-priority", "agentSchedulingCustomization": {
            "priorityClass": {"value": 7, "preemptionPolicy": "Never"}, "podDisruptionBudget": {"minAvailable": "1"},
        }}),
    );
    wait_until_deployed(bed, &["priority"]);
    agents.freeze("priority", false);
    wait_for_import(bed, "priority");
    let labels = json!({"tier": "own", "management.cattle.io/x": "y"});
    let credential = Enrolment::request(&bed.token("join"), "self-registered", &labels).unwrap().wait();
    until("it checks in", || credential.check_in(SYSTEM));
    until("every Cluster has its Bundle", || {
        bed.management.list("bundles", WORKSPACE).len() == bed.management.list("clusters", WORKSPACE).len()
    });
    // Fleet sometimes imports a Cluster twice, and can be quiet for a minute in between.
    within(Duration::from_secs(300), "no import is under way", || {
        wait_until_fleet_rests(bed);
        let is_flagged = |cluster: &Value| cluster.at("/status/agentConfigChanged") == true;
        let bootstrap = "?fieldSelector=metadata.name%3Dfleet-agent-bootstrap";
        !bed.management.list("clusters", "").iter().any(is_flagged)
            && bed.downstream.list("secrets", bootstrap).is_empty()
    });
    let mut fields = snapshot(bed);
    let self_registered = fields.iter_mut().filter(|(field, _)| field.contains("/fleet-agent-cluster-"));
    self_registered.for_each(|(_, value)| *value = without_min_ready(value));
    fields
}

#[test]
fn fleet_and_the_operator_leave_the_same_objects() {
    let fleet = Fleet::version(NEWEST);
    let bed = fleet.bed(BINARY);
    let (mut unexplained, mut explained, mut compared) = (Vec::new(), BTreeSet::new(), [0, 0]);
    for (number, scenario) in scenarios().iter().enumerate() {
        let [theirs, ours] = [true, false].map(|is_fleet| run(&bed, &fleet, scenario, is_fleet));
        compared[0] += theirs.len();
        compared[1] += theirs
            .keys()
            .filter(|field| field.starts_with("management clusters ") && field.ends_with(" /metadata/name"))
            .count();
        for field in theirs.keys().chain(ours.keys()).collect::<BTreeSet<_>>() {
            // Fleet now and then imports a Cluster twice, and leaves the first request's objects behind.
            let count = |state: &BTreeMap<String, Value>| state.get(field).and_then(Value::as_u64);
            if theirs.get(field) == ours.get(field) || (field.starts_with("number of") && count(&theirs) > count(&ours))
            {
                continue;
            }
            match DELIBERATE.iter().find(|(object, part)| field.contains(object) && field.contains(part)) {
                Some(difference) => drop(explained.insert(difference)),
                None => unexplained.push(format!(
                    "scenario {number}: {field}: Fleet {}, ours {}",
                    json!(theirs.get(field)),
                    json!(ours.get(field))
                )),
            }
        }
    }
    println!("compared {} fields, with {} Clusters", compared[0], compared[1]);
    assert!(unexplained.is_empty(), "{}", unexplained.join("\n"));
    assert_eq!(explained.len(), DELIBERATE.len(), "only these differences are left: {explained:?}");
}
