//! Each field goes from unset to a value, to another, to an invalid one, and back.

use crate::support::*;

/// A value, and text that must then appear in the agent's objects. Without text they must not change.
type Step = (Value, &'static str);
/// A field, two values, and an invalid one with the state that it must give.
type Row = (&'static str, Step, Step, Value, &'static str);

/// In place of text: the pod is replaced, and the objects end as they were.
const REDEPLOYS: &str = "redeploys";
/// The API server refuses it.
const REFUSED: &str = "Refused";
/// Fleet ignores it too, so the default applies, with a note.
const NOTED: &str = "Noted";

/// The agent's objects, wherever they are, and what bootstrap makes.
fn view(bed: &Bed) -> String {
    let downstream = |kind| {
        bed.downstream
            .list(kind, "")
            .into_iter()
            .filter(|o| !o.key().starts_with("kube-") && !o.name().starts_with("system-"))
    };
    let secret = |secret: Value| match secret.name() {
        "fleet-agent" => {
            let api = Credential::from_secret(&secret).api;
            json!([api.server, format!("{} certificates", api.ca.matches("BEGIN").count())])
        }
        name => json!(format!("Secret {name}")),
    };
    let specs = ["deployments", "poddisruptionbudgets"]
        .map(|kind| downstream(kind).map(|o| json!([o.key(), o["spec"]])).collect::<Value>());
    let local = bed.management.list("clusters", "").into_iter().filter(|cluster| cluster.name() == "local");
    json!([
        specs,
        downstream("configmaps").map(|map| yaml(map.text("/data/config"))).collect::<Value>(),
        downstream("priorityclasses").map(|class| class["value"].clone()).collect::<Value>(),
        downstream("secrets").map(secret).collect::<Value>(),
        bed.bundled_workload("edge"),
        local.map(|c| json!([c.key(), c.at("/spec/agentNamespace"), c.at("/metadata/labels")])).collect::<Value>(),
        bed.management.list("gitrepos", "").iter().map(|repo| repo["spec"].clone()).collect::<Value>(),
    ])
    .to_string()
    // It comes with the first change, and stays.
    .replace(r#""minReadySeconds":60,"#, "")
}

/// `set` gives a field a value, or its first one for `null`, and says whether that was accepted.
fn goes_through(bed: &Bed, rows: Vec<Row>, set: impl Fn(&str, Value) -> bool) {
    bed.import("edge", json!({"clientID": "first"}));
    let (operator, agents) = (bed.operator(&[]), Kubelet::eager(&bed.downstream));
    let converge = |expected: &dyn Fn(&str) -> bool, what: &str| {
        until(what, || {
            let is_done = expected(&view(bed)) && outcome(&mut bed.command(&["plan", "edge"])).0 == 0;
            operator.settle();
            let is_ready = is_done && bed.report("edge").condition("Ready")["reason"] == "Ready";
            is_ready.then(|| view(bed)).filter(|view| expected(view))
        })
    };
    let first = converge(&|_| true, "it is imported");
    for (field, one, other, invalid, state) in rows {
        let mut last = first.clone();
        for (value, text) in [one, other] {
            let (downstream, starts) = (bed.downstream.audit(), agents.starts("edge"));
            assert!(set(field, value.clone()));
            let is_expected = |view: &str| match text {
                "" => view == first,
                REDEPLOYS => view == first && agents.starts("edge") == starts + 1,
                _ => view.contains(text) && view != last,
            };
            let reached = converge(&is_expected, &format!("{field} is {value}"));
            assert!(reached != last || text == REDEPLOYS || downstream.writes().is_empty(), "{field} is {value}");
            last = reached;
        }
        let downstream = bed.downstream.audit();
        assert_eq!(set(field, invalid), state != REFUSED, "{field}");
        if state == NOTED {
            until(&format!("{field} is noted"), || bed.report("edge").at("/status/notes").to_string().contains(field));
        } else if state != REFUSED {
            bed.wait_for("edge", state);
            assert!(downstream.writes().is_empty() && view(bed) == last, "an invalid {field} changed the agent");
        }
        assert!(set(field, Value::Null));
        converge(&|view| view == first, &format!("{field} is back"));
    }
}

/// `a.b` as `{"a": {"b": value}}`.
fn nested(field: &str, value: Value) -> Value {
    field.rsplit('.').fold(value, |inner, name| json!({name: inner}))
}

fn or_first(field: &str, value: Value, first: &Value) -> Value {
    nested(field, if value.is_null() { first.at(&format!("/{}", field.replace('.', "/"))).clone() } else { value })
}

/// The four fields that Clusters and policies share.
fn pod_rows([env, tolerations, affinity, resources]: [&'static str; 4], invalid: &'static str) -> Vec<Row> {
    let variable = |value: &'static str| (json!([{"name": "A", "value": value}]), value);
    let toleration = |key: &'static str| (json!([{"key": key, "operator": "Exists"}]), key);
    let zone = |key: &'static str, operator: &str| {
        let terms = json!([{"matchExpressions": [{"key": key, "operator": operator}]}]);
        (nested("nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms", terms), key)
    };
    let memory = |amount: &'static str| (json!({"limits": {"memory": amount}}), amount);
    vec![
        (env, variable("value-a"), variable("value-b"), json!([{"name": "="}]), "Rejected"),
        (tolerations, toleration("taint-a"), toleration("taint-b"), json!([{"operator": "Maybe"}]), "Rejected"),
        (affinity, zone("zone-a", "Exists"), zone("zone-b", "Exists"), zone("zone", "Near").0, "Rejected"),
        (resources, memory("77Mi"), memory("88Mi"), memory("lots").0, invalid),
    ]
}

fn text(value: &'static str) -> Step {
    (value.into(), value)
}

fn silent(value: impl Into<Value>) -> Step {
    (value.into(), "")
}

#[test]
fn every_field_of_a_cluster() {
    let bed = bed();
    ["copy", "cattle-fleet-system/edge"].iter().for_each(|name| bed.kubeconfig_secret(name, json!({})));
    let labels = json!({"fleet.cattle.io/kubeconfig-referenceable-from": WORKSPACE});
    bed.management.patch("secrets", "cattle-fleet-system/edge-kubeconfig", json!({"metadata": {"labels": labels}}));
    let invalid = "InvalidCluster";
    let names = |name: &'static str| (json!([{"name": name}]), name);
    let priority = |value: &'static str| (json!({"value": value.parse::<i64>().unwrap()}), value);
    let budget = |amount: &'static str| (json!({"minAvailable": amount}), amount);
    let mut rows = pod_rows(["agentEnvVars", "agentTolerations", "agentAffinity", "agentResources"], invalid);
    rows.extend([
        ("clientID", text("id-a"), text("id-b"), json!(["id"]), invalid),
        ("kubeConfigSecret", silent("copy-kubeconfig"), silent("edge-kubeconfig"), json!("absent"), "SecretMissing"),
        ("kubeConfigSecretNamespace", silent(SYSTEM), silent(WORKSPACE), json!("absent"), "SecretNotAllowed"),
        ("agentNamespace", text("place-a"), text("place-b"), json!("No Place"), invalid),
        ("privateRepoURL", text("a.example"), text("b.example"), json!({}), invalid),
        ("redeployAgentGeneration", (json!(1), REDEPLOYS), (json!(2), REDEPLOYS), json!("three"), invalid),
        ("paused", silent(true), silent(false), json!("yes"), invalid),
        ("hostNetwork", (json!(true), "hostNetwork"), silent(false), json!("yes"), invalid),
        ("agentPullSecrets", names("pull-a"), names("pull-b"), json!("pull"), invalid),
        (
            "agentSchedulingCustomization.priorityClass",
            priority("7777"),
            priority("8888"),
            priority("2000000000").0,
            invalid,
        ),
        ("agentSchedulingCustomization.podDisruptionBudget", budget("17%"), budget("18%"), budget("most").0, invalid),
    ]);
    let first = json!({"clientID": "first", "kubeConfigSecret": "edge-kubeconfig", "agentNamespace": "edge"});
    goes_through(&bed, rows, |field, value| {
        bed.management
            .try_patch("clusters", "fleet-default/edge", json!({"spec": or_first(field, value, &first)}))
            .is_ok()
    });
}

#[test]
fn every_key_of_the_config() {
    let bed = bed();
    for name in ["pull-a", "pull-b", "git-a", "git-b"] {
        bed.management.add("Secret", &format!("{SYSTEM}/{name}"), json!({"stringData": {"key": name}}));
    }
    bed.management.add("ServiceAccount", "cattle-fleet-system/fleet-controller-bootstrap", json!({}));
    bed.fleet_deployment("v0.16.1", json!({}), Value::Null);
    let (invalid, list, ca) = ("InvalidConfig", || json!([1]), &bed.management.ca);
    let pull = |name: &'static str| (json!([{"name": name}]), name);
    let flag = |field| (field, silent(true), silent(false), json!("perhaps"), invalid);
    let rows = vec![
        (
            "agentImage",
            text("a.example/agent:v0.16.2"),
            text("b.example/agent:v0.16.3"),
            json!("agent:v0.9.0"),
            "UnsupportedVersion",
        ),
        ("agentImagePullPolicy", text("Always"), text("Never"), json!("Sometimes"), "Rejected"),
        ("systemDefaultRegistry", silent("a.example"), silent("b.example"), list(), invalid),
        ("agentCheckinInterval", text("7m7s"), text("8m8s"), json!("1d"), NOTED),
        ("garbageCollectionInterval", text("7m7s"), text("8m8s"), json!("1d"), NOTED),
        ("agentWorkers.bundledeployment", text("777"), text("888"), list(), invalid),
        ("agentWorkers.drift", text("777"), text("888"), list(), invalid),
        ("imagePullSecrets", pull("pull-a"), pull("pull-b"), pull("absent").0, "SecretMissing"),
        (
            "apiServerURL",
            (json!(bed.other_url()), "localhost"),
            silent(&*bed.management.server),
            json!("no url"),
            invalid,
        ),
        (
            "apiServerCA",
            (json!(base64(ca.clone() + &unrelated_ca())), "3 certificates"),
            silent(base64(ca)),
            json!("!"),
            invalid,
        ),
        ("agentTLSMode", text("system-store"), silent("strict"), json!("lax"), invalid),
        flag("manageAgent"),
        flag("ignoreClusterRegistrationLabels"),
        flag("allowUnlabeledKubeConfigSecretNamespaces"),
        flag("allowClusterRegistrationTokenChange"),
        flag("bootstrap.localAgentDisabled"),
        ("bootstrap.namespace", text("space-a"), text("space-b"), list(), invalid),
        ("bootstrap.agentNamespace", text("local-a"), text("local-b"), list(), invalid),
        (
            "bootstrap.clusterLabels",
            (json!({"tier": "hub-a"}), "hub-a"),
            (json!({"tier": "hub-b"}), "hub-b"),
            list(),
            invalid,
        ),
        ("bootstrap.repo", text("https://127.0.0.1/a"), text("https://127.0.0.1/b"), list(), invalid),
        ("bootstrap.branch", text("branch-a"), text("branch-b"), list(), invalid),
        ("bootstrap.paths", text("path-a"), text("path-b"), list(), invalid),
        ("bootstrap.secret", text("git-a"), text("git-b"), list(), invalid),
    ];
    let first = json!({
        "agentImage": IMAGE, "apiServerURL": bed.management.server, "apiServerCA": base64(ca), "agentTLSMode": "strict",
        "bootstrap": {"namespace": "fleet-local", "repo": "https://127.0.0.1/first"},
    });
    bed.configure(first.clone());
    goes_through(&bed, rows, |field, value| {
        bed.configure(or_first(field, value, &first));
        true
    });
}

#[test]
fn every_field_of_a_policy() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({}));
    let flag = |field| (field, silent(true), silent(false), json!("yes"), REFUSED);
    let duration = |field| (field, silent("1s"), silent("2s"), json!("1d"), REFUSED);
    let count = |field| (field, silent(1), silent(2), json!(-1), REFUSED);
    let selector = |operator| json!({"matchExpressions": [{"key": "ring", "operator": operator}]});
    let mut rows = pod_rows(["env", "tolerations", "affinity", "resources"], "InvalidPolicy");
    rows.extend([
        ("hardened", (json!(true), "RuntimeDefault"), silent(false), json!("yes"), REFUSED),
        flag("holdRestarts"),
        flag("removeAgentOnDelete"),
        duration("removalTimeout"),
        (
            "rollout.first",
            silent(selector("Exists")),
            silent(selector("DoesNotExist")),
            selector("Near"),
            "InvalidPolicy",
        ),
        count("rollout.maxConcurrent"),
        count("rollout.failureBudget"),
        duration("rollout.soak"),
        duration("rollout.timeout"),
        flag("rollout.paused"),
    ]);
    goes_through(&bed, rows, |field, value| {
        bed.management
            .try_patch("agentpolicies", "fleet-default/default", json!({"spec": nested(field, value)}))
            .is_ok()
    });
}
