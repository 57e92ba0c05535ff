//! Plays a history, keeps count of what each event entitles the operator to, and checks the promises.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering},
    time::Instant,
};

use super::rig::{Rig, Side, namespaces};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Env,
    Tolerations,
    HostNetwork,
    Namespace,
    Redeploy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    Image,
    Interval,
    Url,
    BlankUrl,
    Broken,
}

#[derive(Clone, Debug)]
pub enum Event {
    Edit(&'static str, Field),
    Configure(Setting),
    Respell(&'static str),
    ToggleInvalid(&'static str),
    ToggleSecret(&'static str),
    ToggleExistence(&'static str),
    Recreate(&'static str),
    Revoke(&'static str),
    Lose(&'static str, &'static str, &'static str),
    Faults {
        side: Side,
        fault: Fault,
        skip: u32,
        count: u32,
        only_writes: bool,
    },
    StallWatches(&'static str),
    CutWatches,
    Crash,
    /// Lets the operator get this far, or come to rest.
    AwaitWrites(usize),
    Check,
}

#[derive(Default)]
struct Cluster {
    spec: Value,
    is_deleted: bool,
    is_invalid: bool,
    has_no_secret: bool,
    /// As of the last check.
    starts: usize,
    overtaken: usize,
    token: String,
    /// Since then.
    allowed_restarts: usize,
    must_restart: bool,
    may_register: bool,
    must_register: bool,
    has_moved: bool,
    was_deleted: bool,
}

pub struct Model<'a> {
    rig: Rig<'a>,
    agents: Kubelet,
    clusters: BTreeMap<&'static str, Cluster>,
    image: String,
    url: String,
    is_url_blank: bool,
    is_config_broken: bool,
    /// Makes each edit a new value.
    serial: u32,
}

impl<'a> Model<'a> {
    pub fn new(bed: &'a Bed) -> Self {
        let cluster = |name| {
            let spec = json!({"agentNamespace": name, "agentResources": {"limits": {"memory": "1Gi"}}});
            (name, Cluster { spec, allowed_restarts: 1, may_register: true, ..Cluster::default() })
        };
        let mut model = Self {
            rig: Rig::new(bed, &["--repair-interval=1s", "--repair-rate=6000"]),
            agents: Kubelet::eager(&bed.downstream),
            clusters: ["one", "two"].map(cluster).into(),
            image: IMAGE.to_owned(),
            url: bed.management.server.clone(),
            is_url_blank: false,
            is_config_broken: false,
            serial: 0,
        };
        for (name, cluster) in &model.clusters {
            model.rig.write_kubeconfig(name);
            bed.add_cluster(name, cluster.spec.clone());
        }
        model.rig.restart();
        model.check();
        model
    }

    fn cluster(&mut self, name: &str) -> &mut Cluster {
        self.clusters.get_mut(name).unwrap()
    }

    fn patch(&mut self, name: &str, spec: Value) {
        merge(&mut self.cluster(name).spec, spec.clone());
        let _ = self.rig.bed.management.try_patch("clusters", &format!("{WORKSPACE}/{name}"), json!({"spec": spec}));
    }

    /// The history itself harms the agent, so the operator cannot be held to keeping it whole.
    fn harm(&mut self, name: &str, restarts: usize, may_register: bool) {
        self.rig.guard(name, false);
        self.cluster(name).allowed_restarts += restarts;
        self.cluster(name).may_register |= may_register;
    }

    pub fn play(&mut self, event: &Event) {
        let bed = self.rig.bed;
        self.serial += 1;
        match *event {
            Event::Edit(name, field) => self.edit(name, field),
            Event::Configure(setting) => self.configure(setting),
            Event::Respell(name) => {
                let memory = if self.serial.is_multiple_of(2) { "1024Mi" } else { "1073741824" };
                self.patch(name, json!({"agentResources": {"limits": {"memory": memory}}}));
            }
            Event::ToggleInvalid(name) => {
                self.cluster(name).is_invalid ^= true;
                let affinity = self.cluster(name).is_invalid.then_some("anywhere");
                self.patch(name, json!({"agentAffinity": affinity}));
            }
            Event::ToggleSecret(name) => {
                self.cluster(name).has_no_secret ^= true;
                match self.cluster(name).has_no_secret {
                    true => bed.management.delete("secrets", &format!("{WORKSPACE}/{name}-kubeconfig")),
                    false => self.rig.write_kubeconfig(name),
                }
            }
            Event::ToggleExistence(name) => self.toggle_existence(name),
            Event::Recreate(name) => (0..2).for_each(|_| self.toggle_existence(name)),
            Event::Revoke(name) => {
                self.harm(name, 1, true);
                let namespace = self.cluster(name).spec.text("/agentNamespace").to_owned();
                if let Ok(secret) = bed.downstream.try_get("secrets", &format!("{namespace}/fleet-agent")) {
                    let scope = secret.secret("deploymentNamespace") + "?labelSelector=fleet.cattle.io/managed";
                    for account in bed.management.list("serviceaccounts", &scope) {
                        let _ = bed.management.try_delete("serviceaccounts", &account.key());
                    }
                }
            }
            Event::Lose(name, resource, object) => {
                let may_restart = match resource {
                    // It holds the record of a restart that the status may not have yet.
                    "configmaps" => self.cluster(name).must_restart,
                    other => other != "networkpolicies",
                };
                self.harm(name, usize::from(may_restart), resource == "secrets");
                let namespace = self.cluster(name).spec.text("/agentNamespace");
                let _ = bed.downstream.try_delete(resource, &format!("{namespace}/{object}"));
            }
            Event::Faults { side, ref fault, skip, count, only_writes } => {
                let (fault, seen) = (fault.clone(), AtomicU32::new(0));
                self.rig.rule(move |at, call| {
                    let counts = at == side && !call.path.contains("/leases") && (call.is_write() || !only_writes);
                    let is_hit = counts && (skip..skip + count).contains(&seen.fetch_add(1, Ordering::Relaxed));
                    if is_hit { fault.clone() } else { Fault::None }
                });
            }
            Event::StallWatches(resource) => self.rig.management.stall_watches(Some(&format!("/{resource}"))),
            Event::CutWatches => self.rig.management.cut(),
            Event::Crash => self.rig.restart(),
            Event::AwaitWrites(count) => {
                let (audits, began) = ([bed.management.audit(), bed.downstream.audit()], Instant::now());
                // The time only varies the interleaving. Nothing depends on it.
                until("it gets on", || {
                    audits.iter().map(|audit| audit.writes().len()).sum::<usize>() >= count
                        || began.elapsed().as_millis() > 40 * count as u128
                });
            }
            Event::Check => self.check(),
        }
    }

    fn edit(&mut self, name: &'static str, field: Field) {
        let (serial, cluster) = (self.serial, self.cluster(name));
        let change = match field {
            Field::Env => json!({"agentEnvVars": [{"name": "SERIAL", "value": serial.to_string()}]}),
            Field::Tolerations => json!({"agentTolerations": [{"key": format!("k{serial}"), "operator": "Exists"}]}),
            Field::HostNetwork => json!({"hostNetwork": cluster.spec["hostNetwork"] != true}),
            // A deleted Cluster leaves its agent, and a successor that has not yet taken it over cannot know where.
            Field::Namespace if cluster.was_deleted => return,
            Field::Namespace => {
                json!({"agentNamespace": namespaces(name)[usize::from(cluster.spec["agentNamespace"] == name)]})
            }
            Field::Redeploy => json!({"redeployAgentGeneration": serial}),
        };
        cluster.allowed_restarts += 1;
        cluster.has_moved |= field == Field::Namespace;
        cluster.may_register |= matches!(field, Field::Namespace | Field::Redeploy);
        cluster.must_register |= field == Field::Redeploy;
        self.patch(name, change);
    }

    fn configure(&mut self, setting: Setting) {
        let bed = self.rig.bed;
        let mut changes = json!({});
        match setting {
            Setting::Image => self.image = format!("rancher/fleet-agent:v0.16.{}", self.serial + 1),
            Setting::Interval => changes["garbageCollectionInterval"] = format!("{}h", self.serial).into(),
            Setting::Url if self.url == bed.other_url() => self.url.clone_from(&bed.management.server),
            Setting::Url => self.url = bed.other_url(),
            Setting::BlankUrl => self.is_url_blank ^= true,
            Setting::Broken => self.is_config_broken ^= true,
        }
        for cluster in self.clusters.values_mut() {
            cluster.allowed_restarts += usize::from(!matches!(setting, Setting::BlankUrl | Setting::Broken));
            cluster.must_restart |= setting == Setting::Interval;
            cluster.may_register |= setting == Setting::Url;
        }
        changes["agentImage"] = self.image.as_str().into();
        changes["apiServerURL"] = if self.is_url_blank { "" } else { &self.url }.into();
        changes["agentTLSMode"] = if self.is_config_broken { "lax" } else { "strict" }.into();
        bed.configure(changes);
    }

    fn toggle_existence(&mut self, name: &'static str) {
        if self.cluster(name).has_moved {
            self.make_valid();
        }
        let bed = self.rig.bed;
        self.cluster(name).is_deleted ^= true;
        if self.cluster(name).is_deleted {
            self.harm(name, 1, true);
            self.cluster(name).was_deleted = true;
            bed.management.delete("clusters", &format!("{WORKSPACE}/{name}"));
        } else {
            bed.add_cluster(name, self.cluster(name).spec.clone());
        }
    }

    fn make_valid(&mut self) {
        let mut events = Vec::new();
        events.extend(self.is_url_blank.then_some(Event::Configure(Setting::BlankUrl)));
        events.extend(self.is_config_broken.then_some(Event::Configure(Setting::Broken)));
        for (name, cluster) in &self.clusters {
            events.extend(cluster.is_invalid.then_some(Event::ToggleInvalid(name)));
            events.extend(cluster.has_no_secret.then_some(Event::ToggleSecret(name)));
        }
        events.iter().for_each(|event| self.play(event));
        self.check();
    }

    /// How the agent differs from its inputs, if it does.
    fn mismatch(&self, name: &str) -> Option<String> {
        let (bed, spec) = (self.rig.bed, &self.clusters[name].spec);
        let namespace = spec.text("/agentNamespace");
        let pod = bed.pods(namespace).pop().unwrap_or_default();
        let has =
            |pod: &Value, list: &str, field: &str| spec.items(field).iter().all(|item| pod.items(list).contains(item));
        let is_right = |pod: &Value| {
            pod.text("/containers/0/image") == self.image
                && (pod["hostNetwork"] == true) == (spec["hostNetwork"] == true)
                && has(pod, "/containers/0/env", "/agentEnvVars")
                && has(pod, "/tolerations", "/agentTolerations")
        };
        let stored = bed.downstream.try_get("secrets", &format!("{namespace}/fleet-agent")).ok();
        let works = stored
            .map(|secret| Credential::from_secret(&secret))
            .is_some_and(|c| c.api.server == self.url && c.works());
        let status = &bed.cluster(name)["status"];
        let is_known_to_fleet = status["agentDeployedGeneration"]
            == spec["redeployAgentGeneration"].as_i64().unwrap_or(0)
            && status["agentConfigChanged"].is_null();
        let is_whole = [
            ("configmaps", "fleet-agent"),
            ("serviceaccounts", "fleet-agent"),
            ("networkpolicies", "default-allow-all"),
            ("deployments", "fleet-agent"),
        ]
        .iter()
        .all(|(resource, object)| bed.downstream.has(resource, &format!("{namespace}/{object}")));
        let cluster = &self.clusters[name];
        let checks = [
            ("pod", is_right(&pod["spec"])),
            ("Bundle", is_right(pod_spec(&bed.bundled_workload(name)))),
            ("credential", works),
            ("status", is_known_to_fleet),
            ("set of objects", is_whole),
            ("restart count", !cluster.must_restart || self.starts(name) > cluster.starts),
        ];
        checks.iter().find(|(_, holds)| !holds).map(|(what, _)| format!("the {what} of {name} is wrong"))
    }

    fn starts(&self, name: &str) -> usize {
        namespaces(name).iter().map(|namespace| self.agents.starts(namespace)).sum()
    }

    /// Ends the faults. Each Cluster must then converge or say why not, whatever the other does.
    fn check(&mut self) {
        let bed = self.rig.bed;
        self.rig.heal();
        for name in ["one", "two"] {
            let Cluster { is_deleted, is_invalid, has_no_secret, .. } = *self.cluster(name);
            let troubles = [
                (self.is_config_broken, "InvalidConfig"),
                (is_invalid, "InvalidCluster"),
                (has_no_secret, "SecretMissing"),
            ];
            let troubles: Vec<&str> = troubles.iter().filter(|(has, _)| *has).map(|(_, state)| *state).collect();
            if is_deleted || (self.is_url_blank && troubles.is_empty()) {
                continue;
            }
            if !troubles.is_empty() {
                until("the trouble is named", || {
                    troubles.contains(&bed.report(name).condition("Ready").text("/reason"))
                });
                continue;
            }
            let mut is_at_rest = false;
            until_equal(None, || {
                let fault = self.rig.unfinished(name).or_else(|| self.mismatch(name));
                // The API server accepts a revoked token for some seconds more.
                let fault = fault.or_else(|| self.is_revoked(name).then(|| "its account is gone".to_owned()));
                let was_at_rest = std::mem::replace(&mut is_at_rest, fault.is_none());
                fault.or((!was_at_rest).then(String::new))
            });
            self.settle_accounts(name);
        }
        self.rig.assert_no_violation();
    }

    fn is_revoked(&self, name: &str) -> bool {
        let scope =
            format!("{}?labelSelector=fleet.cattle.io/managed", self.rig.bed.cluster(name).text("/status/namespace"));
        self.rig.bed.management.list("serviceaccounts", &scope).len() != 1
    }

    fn settle_accounts(&mut self, name: &'static str) {
        let (bed, starts) = (self.rig.bed, self.starts(name));
        let old = std::mem::take(self.cluster(name));
        let token = credential(bed, old.spec.text("/agentNamespace")).api.token;
        let (restarts, history) = (starts - old.starts, bed.history(name));
        // Nobody can keep a pod that is being replaced from storing the credential that it has asked for.
        let overtaken = namespaces(name).iter().map(|namespace| self.agents.overtaken(namespace)).sum();
        let allowed = old.allowed_restarts + overtaken - old.overtaken;
        assert!(restarts <= allowed, "{name} restarted {restarts} times, not {allowed}: {history:?}");
        assert!(
            if token == old.token { !old.must_register } else { old.may_register },
            "{name}'s credential: {history:?}"
        );
        let report = bed.report(name);
        assert!(report.items("/status/settings").iter().all(|setting| !setting.text("/source").is_empty()));
        assert!(report.items("/status/changes").iter().all(|change| !change.items("/reasons").is_empty()));
        *self.cluster(name) = Cluster { spec: old.spec, starts, overtaken, token, ..Cluster::default() };
        self.rig.guard(name, true);
    }

    /// Once the inputs stop changing, the state converges, and then nothing more is written.
    pub fn finish(mut self) {
        let bed = self.rig.bed;
        self.make_valid();
        until_equal(NONE, || self.rig.orphans());
        self.rig.operator().settle();
        self.rig.restart();
        let audits = [bed.management.audit(), bed.downstream.audit()];
        for cluster in self.clusters.values().filter(|cluster| !cluster.is_deleted) {
            let namespace = cluster.spec.text("/agentNamespace");
            until("it is looked at", || {
                audits[1].all().iter().any(|read| read.resource == "pods" && read.namespace == namespace)
            });
        }
        succeeds(&mut bed.command(&["plan", "--hand-back"]));
        self.rig.operator().settle();
        audits.iter().for_each(assert_untouched);
    }
}
