//! Seeded sequences of edits, losses, faults and restarts. A failure prints its seed and a shortened history.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};

use super::{
    model::{Event, Field, Model, Setting},
    rig::Side,
    scale,
};
use crate::support::*;

fn event() -> impl Strategy<Value = Event> {
    let cluster = || select(&["one", "two"][..]);
    let fields = select(&[Field::Env, Field::Tolerations, Field::HostNetwork, Field::Namespace, Field::Redeploy][..]);
    let settings = select(&[Setting::Image, Setting::Interval, Setting::Url, Setting::BlankUrl, Setting::Broken][..]);
    let losses = select(vec![
        ("deployments", "fleet-agent"),
        ("configmaps", "fleet-agent"),
        ("secrets", "fleet-agent"),
        ("serviceaccounts", "fleet-agent"),
        ("networkpolicies", "default-allow-all"),
    ]);
    let faults = select(vec![
        Fault::DropRequest,
        Fault::DropReply,
        Fault::Delay(Duration::from_millis(300)),
        Fault::Refuse(409),
        Fault::Expired,
        Fault::Refuse(429),
        Fault::Throttle(1),
        Fault::Refuse(500),
        Fault::webhook_down(),
        // A connection that has gone silent.
        Fault::Hang,
        Fault::rancher_forbids(),
        Fault::Reply(404, "404 page not found".to_owned()),
        Fault::Reply(502, "<html>Bad Gateway</html>".to_owned()),
        Fault::Reply(200, "{}".to_owned()),
    ]);
    let sides = select(&[Side::Management, Side::Downstream][..]);
    let watches = select(
        &[
            "clusters",
            "secrets",
            "configmaps",
            "fleetagents",
            "bundles",
            "clusterregistration",
            "serviceaccounts",
            "namespaces",
        ][..],
    );
    prop_oneof![
        6 => (cluster(), fields).prop_map(|(cluster, field)| Event::Edit(cluster, field)),
        3 => settings.prop_map(Event::Configure),
        1 => cluster().prop_map(Event::Respell),
        1 => cluster().prop_map(Event::ToggleInvalid),
        1 => cluster().prop_map(Event::ToggleSecret),
        1 => cluster().prop_map(Event::ToggleExistence),
        1 => cluster().prop_map(Event::Recreate),
        1 => cluster().prop_map(Event::Revoke),
        2 => (cluster(), losses).prop_map(|(cluster, (resource, name))| Event::Lose(cluster, resource, name)),
        4 => (sides, faults, 0..6_u32, 1..4_u32, any::<bool>())
            .prop_map(|(side, fault, skip, count, only_writes)| Event::Faults { side, fault, skip, count, only_writes }),
        2 => watches.prop_map(Event::StallWatches),
        1 => Just(Event::CutWatches),
        3 => Just(Event::Crash),
        8 => (1..10_usize).prop_map(Event::AwaitWrites),
        1 => Just(Event::Check),
    ]
}

fn passes(seed: u64) -> Result<(), String> {
    let config = Config {
        cases: 1,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_time: scale("SHRINK_SECONDS", 120) as u32 * 1000,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&prop::collection::vec(event(), 8..24), |history| {
        let bed = bed();
        let mut model = Model::new(&bed);
        history.iter().for_each(|event| model.play(event));
        model.finish();
        Ok(())
    });
    outcome.map_err(|failure| format!("FIRST_SEED={seed} HISTORIES=1: {failure:?}"))
}

#[test]
fn random_histories_keep_the_promises() {
    let (first, count) = (scale("FIRST_SEED", 0), scale("HISTORIES", 3));
    let deadline = Instant::now() + Duration::from_secs(60 * scale("HISTORY_MINUTES", 120));
    let next = AtomicU64::new(first);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let seeds = seeds.take_while(|seed| *seed < first + count && Instant::now() < deadline);
        let show =
            |seed| passes(seed).inspect(|()| println!("history {seed} passed")).inspect_err(|why| println!("{why}"));
        seeds.map(show).collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..count.div_ceil(10).min(3)).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    let failures: Vec<&String> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    assert!(failures.is_empty(), "{failures:#?}");
    assert_eq!(outcomes.len() as u64, count, "the time ran out. Raise HISTORY_MINUTES.");
}
