//! Past a limit comes a clear refusal, under a cap on memory, and other Clusters carry on.

use crate::support::*;

/// For the unoptimised binary, whose code alone takes a third of it.
const MEMORY_CAP_MIB: f64 = 160.0;

fn laughs() -> String {
    (1..20).fold("a0: &a0 x\n".to_owned(), |text, n| {
        text + &format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))
    })
}

#[test]
fn oversized_kubeconfigs_and_configs_are_refused() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let downstream = bed.downstream.audit();
    let copies = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(40_000));
    for (text, fault) in
        [(laughs(), "50000 values"), (copies, "larger than 2 MiB"), ("[".repeat(250_000), "100 levels")]
    {
        bed.kubeconfig_secret("edge", json!({"value": text}));
        until(fault, || bed.wait_for("edge", "InvalidKubeconfig").contains(fault));
        bed.write_config(&text);
        assert_contains(&bed.wait_for("edge", "InvalidConfig"), &[fault]);
        bed.configure(json!({}));
    }
    bed.kubeconfig_secret("edge", json!({"value": " ".repeat(300_000) + "a"}));
    until("its size is refused", || bed.wait_for("edge", "InvalidKubeconfig").contains("larger than 256 KiB"));
    assert_untouched(&downstream);
    assert!(operator.memory_mib("VmHWM") < MEMORY_CAP_MIB);
}

#[test]
fn oversized_files_are_refused() {
    let file = scratch_dir("files").join("large.yaml");
    for (text, fault) in
        [(laughs(), "values"), ("{a: ".repeat(1 << 20), "100 levels"), ("#".repeat(65 << 20), "64 MiB")]
    {
        std::fs::write(&file, text).unwrap();
        let (status, message) = outcome(std::process::Command::new(BINARY).args(["render", "-f"]).arg(&file));
        assert_eq!(status, 1);
        assert_contains(&message, &["large.yaml", fault]);
    }
}

#[test]
fn many_clusters_that_reply_without_end_cannot_fill_the_memory() {
    let bed = bed();
    let dense = |count| format!("[{}0]", "{\"a\":0},".repeat(count));
    let smuggled = json!({"$serde_json::private::RawValue": dense(700_000)}).to_string();
    let wordy = json!({"kind": "Status", "message": "x".repeat(1 << 20)}).to_string();
    let proxies =
        [Fault::Flood, Fault::Reply(200, dense(900_000)), Fault::Reply(200, smuggled), Fault::Reply(500, wordy)].map(
            |fault| {
                let proxy = Proxy::start(&bed.downstream.user("operator"), "");
                proxy.always(fault);
                proxy
            },
        );
    let floods = names("flood", 30);
    let others = ["dense", "smuggled", "wordy"].into_iter().zip(&proxies[1..]);
    for (name, proxy) in floods.iter().map(|name| (&**name, &proxies[0])).chain(others) {
        bed.kubeconfig_secret(name, json!({"value": proxy.kubeconfig()}));
        bed.add_cluster(name, json!({}));
    }
    let (operator, _agents) = (bed.operator(&[]), bed.agents());
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Ready");
    floods.iter().for_each(|name| drop(bed.wait_for(name, "Unreachable")));
    until("it is refused", || bed.wait_for("dense", "Unreachable").contains("more than 100000 values"));
    until("it is left out", || bed.wait_for("wordy", "Unreachable").contains("too long to show"));
    bed.wait_for("smuggled", "Unreachable");
    let peak = operator.memory_mib("VmHWM");
    assert!(peak < MEMORY_CAP_MIB, "{peak} MiB");
}

#[test]
fn a_token_registers_only_so_many_clusters_and_no_oversized_request() {
    let bed = bed();
    let _operator = bed.operator(&["--clusters-per-token=2"]);
    let values = bed.token("join");
    let request = |values, client_id, labels| Enrolment::request(values, client_id, &labels).unwrap();
    ["a", "b"].iter().for_each(|client_id| drop(request(&values, client_id, json!({})).wait()));
    request(&values, "c", json!({}));
    request(&values, "d", json!({"long": "x".repeat(40_000)}));
    for (reason, fault) in [("InvalidToken", "--clusters-per-token"), ("InvalidRegistration", "32 KiB")] {
        until(fault, || bed.events(reason).iter().any(|message| message.contains(fault)));
    }
    request(&values, "a", json!({})).wait();
    assert_eq!(bed.management.list("clusters", "").len(), 2);
    Enrolment::request(&bed.token("other"), "e", &json!({})).unwrap().wait();
}
