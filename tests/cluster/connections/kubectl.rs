//! Gives the same kubeconfigs and variables to kubectl and to us, and compares who connects, by which way and as whom.

use std::process::Command;

use super::cases::{self, Case, Outcome};
use crate::support::*;

/// Each is given to a command as its own kubeconfig, and put into a Cluster's Secret.
fn compare(cases: impl FnOnce(&cases::Base) -> Vec<Case>, least: usize) {
    let (bed, witness, home) = (bed(), Witness::start(), scratch_dir("home"));
    let cases = cases(&cases::Base::new(&witness));
    assert!(cases.len() >= least, "{}", cases.len());
    let manual = std::fs::read_to_string(project_file("docs/connections.md")).unwrap();
    // Where kubectl goes when a kubeconfig names no server.
    let fallback = Proxy::start(&bed.downstream, "/unused");
    bed.add_cluster("edge", json!({}));
    let mut surprises = Vec::new();
    for case in cases {
        witness.present(&case.server_chain, &case.server_key, case.has_tls13);
        let (file, bytes) = (home.join("kubeconfig"), case.bytes());
        std::fs::write(&file, &bytes).unwrap();
        let metadata = json!({"namespace": WORKSPACE, "name": "edge-kubeconfig"});
        bed.management.apply(json!({"kind": "Secret", "metadata": metadata, "data": {"value": base64(bytes)}}));
        let trail = |command: &mut Command| {
            let (status, output) = outcome(command.env("HOME", &home).envs(case.variables.clone()));
            assert!(status != 101, "{}: {output}", case.name);
            (witness.take(), output)
        };
        let mut kubectl = tool("kubectl");
        kubectl.env_clear().env("KUBERNETES_MASTER", fallback.api().server).env("KUBECONFIG", &file);
        let (theirs, their_output) = trail(kubectl.arg("version"));
        let (own, own_output) = trail(bed.command(&["status"]).env("KUBECONFIG", &file));
        let (secret, secret_output) = trail(&mut bed.command(&["plan", "--allow-exec=/bin/sh"]));

        let is_expected = match case.outcome {
            Outcome::Connects(part) => {
                theirs.as_ref().is_some_and(|it| it.contains(part)) && own == theirs && secret == theirs
            }
            Outcome::Refused => [&theirs, &own, &secret] == [&None; 3],
            Outcome::NotInSecrets(name) => {
                theirs.is_some() && own == theirs && secret.is_none() && manual.contains(name)
            }
            Outcome::OnlyWe(name) => theirs.is_none() && own.is_some() && secret == own && manual.contains(name),
            Outcome::OnlyKubectl(name) => {
                theirs.is_some() && own.is_none() && secret.is_none() && manual.contains(name)
            }
            Outcome::OtherUser(name) => {
                theirs.is_some() && own.is_some() && own != theirs && secret == own && manual.contains(name)
            }
        };
        if !is_expected {
            let seen = [("kubectl", theirs, their_output), ("own", own, own_output), ("Secret", secret, secret_output)];
            let lines = seen.map(|(who, trail, output)| format!("  {who}: {}\n", trail.unwrap_or(output).trim()));
            surprises.push(format!("{}:\n{}", case.name, lines.concat()));
        }
    }
    assert!(surprises.is_empty(), "{} surprises:\n{}", surprises.len(), surprises.concat());
}

#[test]
fn files_and_servers_are_read_as_by_kubectl() {
    compare(cases::Base::files_and_servers, 30);
}

#[test]
fn users_sign_in_as_with_kubectl() {
    compare(cases::Base::users, 30);
}

#[test]
fn servers_are_trusted_as_by_kubectl() {
    compare(cases::Base::trust, 30);
}

#[test]
fn proxies_are_chosen_as_by_kubectl() {
    compare(cases::Base::proxies, 25);
}
