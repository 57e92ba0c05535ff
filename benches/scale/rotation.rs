//! Agents that have registered themselves, all rotated at once. Fleet cannot do this.
//!
//! There is no downstream cluster. A watch on the Bundles plays both Fleet's controller and each agent.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use bed::{Api, Credential, Enrolment, Json as _, SYSTEM, WORKSPACE, until, yaml};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    meter::Outcome,
    mirror::Mirror,
    stage::{Stage, in_parallel, names},
};

const KINDS: &str = "clusterregistrations clusterregistrationtokens bundles bundledeployments secrets serviceaccounts \
    roles rolebindings clusterrolebindings";

/// By Cluster: the credential that its site has stored.
type Stored = Arc<Mutex<HashMap<String, Credential>>>;

fn counts(management: &Api) -> BTreeMap<&'static str, usize> {
    KINDS.split_whitespace().map(|kind| (kind, management.list(kind, "?resourceVersion=0").len())).collect()
}

fn deliver(management: &Api, stored: &Stored, event: &Value) -> Option<()> {
    let (bundle, cluster) = (&event["object"], event.text("/object/spec/targets/0/clusterName"));
    let mut credential =
        stored.lock().get(cluster).cloned().filter(|_| bundle.name().starts_with("agent-credential-"))?;
    let key = format!("{}/{}", credential.cluster_namespace, bundle.name());
    if event["type"] == "DELETED" {
        return management.try_delete("bundledeployments", &key).ok().map(drop);
    }
    let values = yaml(&management.try_get("secrets", &bundle.key()).ok()?.secret("values.yaml"));
    credential.api = management.with_token(values.text("/credential/token"));
    stored.lock().insert(cluster.to_owned(), credential);
    management.add("BundleDeployment", &key, json!({"spec": {"deploymentID": "s-1:1"}}));
    management.set_status("bundledeployments", &key, json!({"appliedDeploymentID": "s-1:1", "ready": true}));
    Some(())
}

/// A site restarts its agent when its Bundle gets the mark, and checks in a while later.
fn play_sites(management: &Api, stored: &Stored, first_check_in: Duration) {
    let (events, management, stored) = (management.watch("bundles"), management.clone(), Arc::downgrade(stored));
    let play = move |event: Value| {
        let (management, stored) = (management.clone(), stored.upgrade()?);
        std::thread::spawn(move || {
            deliver(&management, &stored, &event);
            if event.text("/object/spec/resources/0/content").contains("fleet-agent-operator.io/swap") {
                let credential = stored.lock()[event.text("/object/spec/targets/0/clusterName")].clone();
                until("the new credential works", || credential.works());
                sleep(first_check_in);
                until("it checks in", || credential.check_in(SYSTEM));
            }
        });
        Some(())
    };
    std::thread::spawn(move || events.map_while(play).count());
}

pub fn rotate_all(stage: &mut Stage, count: usize) -> Outcome {
    let (bed, names, stored) = (stage.bed, names(count), Stored::default());
    let (management, key) = (&*bed.management, |name: &str| format!("{WORKSPACE}/{name}"));
    stage.launch();
    let values = bed.token("join");
    in_parallel(&names, |name| {
        management.add("Cluster", &key(name), json!({"spec": {"clientID": name}}));
        // A request that came before the operator had seen the Cluster would get one of its own.
        until("it has a namespace", || bed.cluster(name).at("/status/namespace").is_string());
        let mut credential = Enrolment::request(&values, name, &json!({})).unwrap().wait();
        credential.api = management.with_token(&credential.api.token);
        until("it checks in", || credential.check_in(SYSTEM));
        until("it is on record", || bed.credential_record(name).is_object());
        stored.lock().insert(name.clone(), credential);
    });
    stage.wait_for_rest();
    let (before, requests) = (counts(management), Mirror::start(management, "clusterregistrations", |_, _| ()));
    let old: HashMap<String, Value> = (management.list("clusterregistrations", "").into_iter())
        .map(|request| (request.text("/spec/clientID").to_owned(), request))
        .collect();
    until("the watch has them all", || old.values().all(|request| requests.holds(request)));
    // Check-ins have whole seconds, and the next must differ from the last.
    play_sites(management, &stored, stage.options.first_check_in.max(Duration::from_millis(1100)));

    let meter = stage.meter();
    in_parallel(&names, |name| {
        drop(management.patch("clusters", &key(name), json!({"spec": {"redeployAgentGeneration": 1}})))
    });
    let ended = stage
        .wait_for_all("old credentials revoked", &names, |_, name| (!requests.holds(&old[name])).then(Instant::now));
    let ended = ended.filter(|_| stage.wait_for_rest().is_some());
    // An agent that has registered by itself also leaves a copy of its credential for 40 minutes, so there are fewer now.
    let left = || {
        counts(management).iter().map(|(kind, count)| count.saturating_sub(before[kind])).sum::<usize>()
            + bed.swap_leftovers().len()
    };
    bed::within(Duration::from_secs(90 + count as u64), "no object is left", || left() == 0);
    let mut outcome = meter.finish("a rotation of all self-registered agents", stage.manager.as_ref(), ended);
    outcome.add("objects left", left() as f64);
    outcome
}
