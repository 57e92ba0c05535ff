//! Moves to another management cluster.

use super::*;

fn move_it(first: &Bed, second: &Bed, arguments: &[&str]) -> (i32, String) {
    outcome(
        &mut first
            .command_with_context(second, &[&["move", "--to-context=second", "--timeout=3m"], arguments].concat()),
    )
}

#[test]
fn a_move_is_refused_while_a_workload_would_be_lost_survives_a_dead_route_and_can_be_reversed() {
    let first = bed();
    let second = first.with_other_management(None);
    let (_operator, _delivery) = (first.operator(&[SHORT_DEADLINE]), Delivery::start(&second.management));
    let sites = Sites::join(&first, &["shop"]);
    let refusal = |arguments: &[&str], parts: &[&str]| {
        let (status, text) = move_it(&first, &second, arguments);
        assert_eq!(status, 1, "{text}");
        assert_contains(&text, parts);
    };
    refusal(&["shop"], &["does not manage the agents in context second"]);
    let _second_operator = second.operator(&[]);
    assert_contains(
        &outcome(&mut first.command(&["move", "shop", "--to-context=default"])).1,
        &["the same management cluster"],
    );
    refusal(&["shop"], &["would uninstall till-shop (in namespace app-shop)"]);
    second.add_workload("shop");
    second.management.patch("bundles", &key("till-shop"), json!({"spec": {"defaultNamespace": "elsewhere"}}));
    refusal(&["shop", "--dry-run"], &["would uninstall till-shop"]);
    second.management.patch("bundles", &key("till-shop"), json!({"spec": {"defaultNamespace": "app-shop"}}));
    assert_contains(&move_it(&first, &second, &["--all", "--dry-run"]).1, &["shop: would be moved"]);
    assert!(second.cluster("shop").is_null());

    second.configure(json!({"apiServerURL": closed_port()}));
    sites.swap("shop", "Ready", 0, || refusal(&["shop"], &["a test from its site did not get in"]));
    until_equal(NONE, || second.swap_leftovers());
    assert_eq!(second.management.list("clusterregistrations", ""), [Value::Null; 0]);

    second.configure(json!({"apiServerURL": second.management.server}));
    for (from, to) in [(&first, &second), (&second, &first)] {
        let old = credential(&first, "shop");
        for _ in 0..2 {
            let (status, text) = move_it(from, to, &["shop"]);
            assert!(status == 0 && text.contains("shop: moved."), "{text}");
        }
        from.wait_for("shop", "Moved");
        until("it has settled", || {
            !old.works() && to.has_applied_its_bundle("shop") && to.credential_record("shop").is_object()
        });
        until_equal(NONE, || [first.swap_leftovers(), second.swap_leftovers()].concat());
        to.wait_for("shop", "Ready");
        assert_eq!(credential(&first, "shop").api.server, to.management.server);
        sites.assert_workloads_kept();
    }
}

#[test]
fn an_imported_agent_is_taken_only_with_its_workloads_or_with_leave_to_uninstall_them() {
    let first = bed();
    let second = first.with_other_management(None);
    let _operators = [&first, &second].map(|bed| (bed.operator(&[]), Delivery::start(&bed.management)));
    let _agents = Kubelet::deploying(&first.downstream);
    let workloads = ["kept", "lost", "moved"].map(|name| {
        first.import(name, json!({}));
        first.wait_for(name, "Ready");
        let key = first.add_workload(name);
        until("the workload arrives", || first.downstream.try_get("configmaps", &key).ok())
    });
    let is_there = || workloads.each_ref().map(|it| first.downstream.get("configmaps", &it.key()).uid() == it.uid());

    let downstream = first.downstream.audit();
    for name in ["kept", "lost"] {
        second.import(name, json!({}));
        assert_contains(&second.wait_for(name, "WouldUninstall"), &[&format!("till-{name}"), "allow-uninstall=true"]);
    }
    assert_untouched(&downstream);
    second.add_workload("kept");
    second.annotate("lost", "allow-uninstall", json!("true"));
    assert_eq!(move_it(&first, &second, &["moved"]).0, 1);
    second.add_workload("moved");
    first.annotate("moved", "hold", json!("true"));
    assert_contains(&move_it(&first, &second, &["moved"]).1, &["its restarts are held"]);
    first.annotate("moved", "hold", Value::Null);
    first.annotate("moved", "repair", json!("false"));
    assert_contains(&move_it(&first, &second, &["moved"]).1, &["moved: moved."]);
    first.wait_for("moved", "Moved");
    assert_eq!(second.cluster("moved").at("/metadata/annotations")["fleet-agent-operator.io/repair"], "false");
    until("all have settled", || ["kept", "lost", "moved"].iter().all(|name| second.has_applied_its_bundle(name)));
    until_equal([true, false, true], is_there);
}

#[test]
fn a_waiting_move_stops_when_a_workload_goes_missing_and_a_revocation_calls_one_off() {
    let first = bed();
    let second = first.with_other_management(None);
    let (operators, _delivery) = ([&first, &second].map(|bed| bed.operator(&[])), Delivery::start(&second.management));
    let sites = Sites::join(&first, &["shop", "stolen"]);
    let move_up_to_the_restart = |name: &str| {
        second.add_workload(name);
        sites.agents.freeze(name, true);
        let command =
            Process::start("move", &mut first.command_with_context(&second, &["move", name, "--to-context=second"]));
        until_equal("TestingRoute", || step(&first, name));
        first.annotate(name, "hold", json!("true"));
        sites.agents.freeze(name, false);
        until_equal("Restarting", || step(&first, name));
        command
    };
    let failure = |mut command: Process| {
        assert_eq!(until("it ends", || command.exit_status()).code(), Some(1));
        command.log()
    };

    let command = move_up_to_the_restart("shop");
    second.management.delete("bundles", &key("till-shop"));
    assert_contains(&failure(command), &["would uninstall till-shop", "any restart takes it there"]);
    let bundled = first.bundled_workload("shop");
    first.annotate("shop", "hold", Value::Null);
    first.wait_for("shop", "Moving");
    operators[0].settle();
    assert_eq!(first.bundled_workload("shop"), bundled);
    second.add_workload("shop");
    until("it is deployed", || {
        second.management.list("bundledeployments", "").iter().any(|it| it.name() == "till-shop")
    });
    assert_contains(&move_it(&first, &second, &["shop"]).1, &["shop: moved."]);

    let command = move_up_to_the_restart("stolen");
    let (status, text) = outcome(&mut first.command(&["revoke", "stolen"]));
    assert!(status == 1 && text.contains("Revoke it there too"), "{text}");
    assert_contains(&failure(command), &["called off"]);
    until_equal(NONE, || Vec::from_iter(first.swap_leftovers().into_iter().filter(|key| !key.starts_with("stolen/"))));
    succeeds(&mut second.command(&["revoke", "stolen"]));
    until("its other credential is dead", || !credential(&first, "stolen").works());
    sites.assert_workloads_kept();
}
