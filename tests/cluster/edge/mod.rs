//! Agents that have registered themselves. Their stand-ins apply our Bundles with Helm itself.

mod departures;
mod kinds;
mod moves;
pub mod removal;
mod revocation;
mod rotation;

use crate::support::*;

/// Long enough for a test of a route that works.
const SHORT_DEADLINE: &str = "--move-deadline=12s";

/// Each site's Cluster, clientID and downstream namespace have its name.
pub struct Sites<'a> {
    bed: &'a Bed,
    pub agents: Kubelet,
    _delivery: Delivery,
    /// As they were first deployed.
    workloads: Vec<Value>,
}

impl<'a> Sites<'a> {
    /// An operator must be running.
    pub fn join(bed: &'a Bed, names: &[impl AsRef<str>]) -> Self {
        let (agents, delivery) = (Kubelet::deploying(&bed.downstream), Delivery::start(&bed.management));
        let (values, names) = (bed.token("join"), Vec::from_iter(names.iter().map(AsRef::as_ref)));
        for name in &names {
            let spec = json!({"clientID": name, "agentNamespace": name});
            bed.management.add("Cluster", &key(name), json!({"spec": spec}));
            until("the operator has seen it", || bed.cluster(name).at("/status/namespace").is_string());
            bed.install_by_hand(IMAGE, name, &values);
        }
        let arrived = |key: String| until("the workload arrives", || bed.downstream.try_get("configmaps", &key).ok());
        let workloads =
            Vec::from_iter(names.iter().map(|name| bed.add_workload(name))).into_iter().map(arrived).collect();
        for name in names {
            until("it is at rest", || bed.has_applied_its_bundle(name) && bed.credential_record(name).is_object());
            until_equal(2, || agents.starts(name));
            bed.assert_in_touch(name);
        }
        Self { bed, agents, _delivery: delivery, workloads }
    }

    #[track_caller]
    pub fn assert_workloads_kept(&self) {
        self.workloads
            .iter()
            .for_each(|it| assert_eq!(self.bed.downstream.get("configmaps", &it.key()).uid(), it.uid()));
    }

    /// Waits until the swap that `cause` begins or lets go on has ended in this state, with this many restarts.
    #[track_caller]
    fn swap(&self, name: &str, state: &str, restarts: usize, cause: impl FnOnce()) {
        let (bed, last, starts) =
            (self.bed, self.bed.credential_record(name)["ended"].clone(), self.agents.starts(name));
        cause();
        until("the swap ends", || bed.credential_record(name)["ended"] != last);
        until_equal(NONE, || bed.swap_leftovers());
        bed.wait_for(name, state);
        bed.assert_in_touch(name);
        assert!(credential(bed, name).works());
        assert_eq!(self.agents.starts(name) - starts, restarts);
        self.assert_workloads_kept();
    }
}

fn key(name: &str) -> String {
    format!("{WORKSPACE}/{name}")
}

fn step(bed: &Bed, name: &str) -> String {
    bed.report(name).text("/status/credential/swap/step").to_owned()
}

fn rotate(bed: &Bed, name: &str) {
    assert_contains(&succeeds(&mut bed.command(&["rotate", name])), &["rotation requested"]);
}

pub fn closed_port() -> String {
    format!("https://127.0.0.1:{}", free_port())
}

/// Takes a move as far as its restart, which is held. The new route, which is returned, still works.
pub fn move_up_to_the_restart(bed: &Bed, agents: &Kubelet, name: &str) -> Relay {
    let relay = Relay::start(&bed.management);
    agents.freeze(name, true);
    bed.policy(WORKSPACE, json!({"moveSelfRegistered": true}));
    bed.configure(json!({"apiServerURL": relay.api.server}));
    until_equal("TestingRoute", || step(bed, name));
    bed.annotate(name, "hold", json!("true"));
    agents.freeze(name, false);
    until_equal("Restarting", || step(bed, name));
    bed.wait_for(name, "Held");
    relay
}
