//! A real agent that has registered itself, with a real workload: rotated, moved, revoked and removed.

use std::{net::TcpListener, time::Duration};

use bed::*;
use serde_json::{Value, json};

use crate::*;

/// A swap takes a test of the route, a restart, and the 15 seconds until the agent's first check-in.
const PATIENCE: Duration = Duration::from_secs(240);
const FLAGS: [&str; 2] = ["--move-deadline=20s", "--revocation-wait=20s"];

struct Site {
    agents: Kubelet,
    _processes: ([Process; 2], Operator),
    bed: Bed,
    fleet: Fleet,
    name: String,
    /// As it was first deployed.
    workload: Value,
}

impl Site {
    fn join(version: &str) -> Self {
        let fleet = Fleet::version(version);
        let bed = fleet.bed(BINARY);
        bed.configure(json!({"agentCheckinInterval": "8s"}));
        bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
        let (processes, agents) = ((fleet.controllers(&bed), bed.operator(&FLAGS)), fleet.agents(&bed));
        bed.install_by_hand(&fleet.image(), SYSTEM, &bed.token("join"));
        let name = until("its Cluster appears", || bed.management.list("clusters", "").pop()).name().to_owned();
        let key = bed.add_workload(&name);
        let workload = until("the workload arrives", || bed.downstream.try_get("configmaps", &key).ok());
        until("it is at rest", || bed.has_applied_its_bundle(&name) && bed.credential_record(&name).is_object());
        bed.assert_in_touch(&name);
        Self { agents, _processes: processes, bed, fleet, name, workload }
    }

    fn credential(&self) -> Credential {
        Credential::from_secret(&self.bed.downstream.get("secrets", &format!("{SYSTEM}/fleet-agent")))
    }

    /// Waits until a swap that `begin` calls for has ended in this state, with this many restarts.
    #[track_caller]
    fn swap(&self, state: &str, restarts: usize, begin: impl FnOnce()) {
        let Self { bed, name, agents, .. } = self;
        let (last, starts) = (bed.credential_record(name)["ended"].clone(), agents.starts(SYSTEM));
        begin();
        within(PATIENCE, "the swap ends", || bed.credential_record(name)["ended"] != last);
        until_equal([""; 0], || bed.swap_leftovers());
        bed.wait_for(name, state);
        bed.assert_in_touch(name);
        assert!(self.credential().works());
        assert_eq!(agents.starts(SYSTEM) - starts, restarts);
        self.assert_workload_kept();
    }

    #[track_caller]
    fn assert_workload_kept(&self) {
        assert_eq!(self.bed.downstream.get("configmaps", &self.workload.key()).uid(), self.workload.uid());
    }

    #[track_caller]
    fn run(&self, command: &mut std::process::Command) -> String {
        let output = command.output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    /// Begins a move through a relay, and holds its restart until `sabotage` has run.
    fn move_and(&self, sabotage: impl FnOnce(&Relay)) {
        let Self { bed, name, .. } = self;
        let (relay, step) =
            (Relay::start(&bed.management), || bed.report(name).text("/status/credential/swap/step").to_owned());
        bed.configure(json!({"apiServerURL": relay.api.server}));
        until("the swap has begun", || !step().is_empty());
        bed.annotate(name, "hold", json!("true"));
        until_equal("Restarting", step);
        self.assert_no_credential_in_the_open();
        sabotage(&relay);
        bed.annotate(name, "hold", Value::Null);
    }

    fn assert_no_credential_in_the_open(&self) {
        let management = &self.bed.management;
        let kinds = ["bundles", "bundledeployments", "contents", "clusters", "fleetagents", "events"];
        let open = json!(kinds.map(|kind| management.list(kind, ""))).to_string() + &self._processes.1.log();
        let tokens = management.list("secrets", "?fieldSelector=type%3Dkubernetes.io/service-account-token");
        assert!(tokens.len() >= 4, "those of the join token, the way back and both credentials");
        for token in tokens.iter().map(|secret| secret.secret("token")) {
            assert!(!open.contains(&token) && !open.contains(&base64(&token)));
        }
    }
}

fn is_rotated_and_moved(version: &str) {
    let site = Site::join(version);
    let (Site { bed, name, .. }, first) = (&site, site.credential());
    site.swap("Ready", 1, || assert!(site.run(&mut bed.command(&["rotate", name])).contains("rotation requested")));
    until("the old credential is revoked", || !first.works());

    site.swap("Ready", 1, || bed.configure(json!({"apiServerURL": bed.other_url()})));
    assert_eq!(site.credential().api.server, bed.other_url());

    let (old, new) = (bed.management.first_ca(), bed.management.next_ca());
    site.swap("Ready", 1, || bed.configure(json!({"apiServerCA": base64(&old)})));
    site.swap("Ready", 1, || bed.configure(json!({"apiServerCA": base64(old + &new)})));
    bed.management.switch_ca();
    site.swap("Ready", 1, || bed.configure(json!({"apiServerCA": base64(&new)})));
    assert_eq!(site.credential().api.ca, new);
}

fn stays_in_touch(version: &str) {
    let site = Site::join(version);
    let Site { bed, name, .. } = &site;
    let (url, ca, closed) =
        (&bed.management.server, base64(&bed.management.ca), format!("https://127.0.0.1:{}", free_port()));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent_url = format!("https://{}", silent.local_addr().unwrap());
    let mute = Proxy::start(&bed.management, "");
    mute.always(Fault::Hang);
    for (url, ca) in [(&closed, &ca), (&silent_url, &ca), (&mute.api().server, &ca), (url, &base64(unrelated_ca()))] {
        site.swap("RouteFailed", 0, || bed.configure(json!({"apiServerURL": url, "apiServerCA": ca})));
    }
    bed.configure(json!({"apiServerCA": ca}));
    bed.wait_for(name, "Ready");

    // These two go wrong only after the test of the route, so the agent needs its way back.
    site.swap("RolledBack", 1, || site.move_and(|relay| relay.lead_to(&closed)));
    let spoil_the_token = |_: &Relay| {
        let issued =
            bed.management.list("clusterregistrations", "?labelSelector=fleet.cattle.io/cluster-management").remove(0);
        let shipped = site.credential();
        bed.management.delete("clusterregistrations", &issued.key());
        until("its account is gone", || {
            bed.management
                .list("serviceaccounts", &shipped.cluster_namespace)
                .iter()
                .all(|it| !it.name().starts_with(issued.name()))
        });
    };
    site.swap("RolledBack", 1, || site.move_and(spoil_the_token));
    assert_eq!(&site.credential().api.server, url);
}

fn is_moved_away_and_revoked(version: &str) {
    let site = Site::join(version);
    let Site { bed: first, fleet, name, .. } = &site;
    let second = first.with_other_management(Some(fleet.crds()));
    fleet.install(&second);
    second.configure(json!({"agentCheckinInterval": "8s"}));
    let _processes = (fleet.controllers(&second), second.operator(&["--revocation-wait=60s"]));
    let move_it =
        || site.run(&mut first.command_with_context(&second, &["move", name, "--to-context=second", "--timeout=4m"]));
    assert!(move_it().contains(&format!("would uninstall till-{name} (in namespace app-{name})")));
    second.add_workload(name);
    let said = move_it();
    assert!(said.contains("moved. Its Cluster"), "{said}");
    first.wait_for(name, "Moved");
    first.management.delete("clusters", &format!("{WORKSPACE}/{name}"));
    until("it has gone, and the agent has settled", || {
        first.cluster(name).is_null() && second.has_applied_its_bundle(name)
    });
    until_equal([""; 0], || {
        // The new Bundle may restart the agent in the middle of an uninstall, which Fleet then never takes up again.
        let cut_off = first.downstream.list("secrets", "?labelSelector=owner%3Dhelm,status%3Duninstalling");
        let mut leftovers = [first.swap_leftovers(), second.swap_leftovers()].concat();
        leftovers.retain(|key| !cut_off.iter().any(|record| key.contains(record.text("/metadata/labels/name"))));
        leftovers
    });
    second.assert_in_touch(name);
    site.assert_workload_kept();

    // The agent's watch is still open, and nothing that is deleted now must show in it.
    let (credential, key) = (site.credential(), format!("{WORKSPACE}/{name}"));
    assert!(site.run(&mut second.command(&["revoke", name])).contains("are kept until"));
    second.management.delete("bundles", &format!("{WORKSPACE}/till-{name}"));
    second.management.delete("clusters", &key);
    let deployment = format!("{}/till-{name}", credential.cluster_namespace);
    until("Fleet has deleted it", || {
        second.management.get("bundledeployments", &deployment).at("/metadata/deletionTimestamp").is_string()
    });
    until("the credential is dead", || !credential.works());
    site.assert_workload_kept();
    // This ends the watch, as the API server does within ten minutes.
    second.management.stop_server();
    second.management.start_server();
    within(PATIENCE, "all has gone", || {
        second.cluster(name).is_null() && !second.management.has("bundledeployments", &deployment)
    });
    site.assert_workload_kept();
}

fn is_removed(version: &str) {
    let site = Site::join(version);
    let Site { bed, name, .. } = &site;
    bed.install_admission_policy();
    bed.policy(WORKSPACE, json!({"removeSelfRegisteredOnDelete": true}));
    let namespace = bed.cluster(name).text("/status/namespace").to_owned();
    until("its namespace is kept", || bed.is_kept(&namespace));
    bed.management.delete("clusters", &format!("{WORKSPACE}/{name}"));
    until_equal([""; 0], || {
        let kinds =
            ["deployments", "pods", "secrets", "serviceaccounts", "configmaps", "clusterroles", "clusterrolebindings"];
        let names = kinds.iter().flat_map(|kind| bed.downstream.list(kind, "")).map(|it| it.key());
        names.filter(|key| key.contains("fleet-agent") && !key.contains("sh.helm")).collect::<Vec<_>>()
    });
    within(PATIENCE, "all has gone", || bed.cluster(name).is_null() && !bed.management.has("namespaces", &namespace));
    until_equal([format!("till-{name}")], || {
        Vec::from_iter(bed.management.list("bundles", "").iter().map(|it| it.name().to_owned()))
    });
    assert_eq!(bed.events("AgentRemoved").len(), 1);
    site.assert_workload_kept();
}

macro_rules! with_both_agents {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn newest() {
                super::$test(crate::NEWEST);
            }

            #[test]
            fn in_between() {
                super::$test(crate::BETWEEN);
            }
        }
    )*};
}

with_both_agents!(is_rotated_and_moved, stays_in_touch, is_moved_away_and_revoked, is_removed);
