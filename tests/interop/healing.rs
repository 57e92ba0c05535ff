//! Four ways to lose the real agent. Each is tried under Fleet, for the record, and under the operator.

use std::time::{Duration, Instant};

use bed::*;
use serde_json::json;

use crate::*;

/// Many times what the operator needs. Fleet has no timer that a longer wait could reach.
const FLEETS_CHANCE: Duration = Duration::from_secs(45);
const ARGUMENTS: &[&str] = &["--repair-interval=5s", "--move-deadline=15s"];

/// Whether the agent runs, and checks in anew within the time given.
fn is_back_within(bed: &Bed, limit: Duration) -> bool {
    let (started, since) = (Instant::now(), jiff::Timestamp::now());
    let is_back = || {
        let seen = bed.cluster("real").text("/status/agent/lastSeen").parse::<jiff::Timestamp>();
        seen.is_ok_and(|seen| seen > since) && !bed.pods("real").is_empty()
    };
    within(limit * 2, "the time is up", || is_back() || started.elapsed() > limit);
    is_back()
}

/// `damage` is done while no manager runs if `is_offline`.
fn compare(case: &str, is_offline: bool, damage: impl Fn(&Bed)) {
    let fleet = Fleet::version(NEWEST);
    for is_fleet in [true, false] {
        let bed = fleet.bed(BINARY);
        bed.configure(json!({"agentCheckinInterval": "3s"}));
        let start = || {
            (
                fleet.controllers(&bed),
                is_fleet.then(|| fleet.agent_management(&bed)),
                (!is_fleet).then(|| bed.operator(ARGUMENTS)),
            )
        };
        let (mut managers, _agents) = (Some(start()), fleet.agents(&bed));
        bed.import("real", json!({}));
        wait_for_check_in(&bed, "real");
        until("it has applied its Bundle", || bed.cluster("real").condition("Ready")["status"] == "True");
        managers.take_if(|_| is_offline);
        damage(&bed);
        let _managers = managers.unwrap_or_else(start);
        if is_fleet {
            let outcome = if is_back_within(&bed, FLEETS_CHANCE) { "comes back" } else { "stays lost" };
            println!("{NEWEST}: {case}: under Fleet the agent {outcome}");
        } else {
            assert!(is_back_within(&bed, Duration::from_secs(180)), "{case}");
        }
    }
}

fn stored_credential(bed: &Bed) -> Credential {
    Credential::from_secret(&bed.downstream.get("secrets", "real/fleet-agent"))
}

#[test]
fn its_account_is_deleted() {
    compare("account deleted", false, |bed| {
        let credential = stored_credential(bed);
        for account in bed
            .management
            .list("serviceaccounts", &format!("{}?labelSelector=fleet.cattle.io/managed", credential.cluster_namespace))
        {
            bed.management.delete("serviceaccounts", &account.key());
        }
        until("the credential is refused", || !credential.works());
    });
}

#[test]
fn its_deployment_or_its_whole_namespace_is_deleted() {
    for (resource, key) in [("deployments", "real/fleet-agent"), ("namespaces", "real")] {
        compare(&format!("{resource} {key} deleted"), false, |bed| {
            let pod = bed.pods("real")[0].key();
            bed.downstream.delete(resource, key);
            until("its pod is gone", || !bed.downstream.has("pods", &pod));
        });
    }
}

#[test]
fn the_management_cluster_is_restored_from_a_backup() {
    compare("restored with status", true, |bed| {
        let backup = bed.lose_management(&["clusters", "secrets"]);
        Fleet::version(NEWEST).install(bed);
        for object in
            backup.iter().filter(|object| object["kind"] == "Cluster" || object.name().ends_with("-kubeconfig"))
        {
            bed.management.create(object.clone());
            if object["status"].is_object() {
                bed.management.set_status("clusters", &object.key(), object["status"].clone());
            }
        }
    });
}

#[test]
fn the_management_url_is_changed_to_a_wrong_one() {
    compare("wrong URL", false, |bed| {
        let pod = bed.pods("real")[0].key();
        bed.configure(json!({"apiServerURL": format!("https://127.0.0.1:{}", free_port())}));
        until("its pod is gone", || !bed.downstream.has("pods", &pod));
    });
}
