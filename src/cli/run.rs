//! `run`: the operator. It takes every flag and variable of Fleet's `agentmanagement`.

use std::{cell::RefCell, collections::BTreeMap, net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use clap::builder::BoolishValueParser;
use tokio::{
    net::TcpListener,
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
};
use tracing::Level;

use super::{
    connection,
    flags::{AgentArguments, positive_duration},
    output::Error,
};
use crate::{
    agent::unknown_version,
    controllers::{
        self,
        context::{Context, Options},
        leadership::{Leadership, Timings},
    },
    fleet::{
        names,
        tuning::{Announcement, Tuning},
    },
    kubernetes::WriteFence,
    limits,
    telemetry::{Telemetry, logs, probes},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Fleet's system namespace, which holds the fleet-controller ConfigMap
    #[arg(long, env = "NAMESPACE")]
    namespace: String,
    #[command(flatten)]
    connection: connection::Arguments,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "OPERATOR_LISTEN", default_value = "127.0.0.1:8090", value_name = "ADDRESS")]
    listen: SocketAddr,
    /// How often to look at each imported agent when nothing suggests a change; every sixth look is a whole check
    #[arg(long, env = "OPERATOR_REPAIR_INTERVAL", default_value = "10m", value_parser = positive_duration, value_name = "DURATION")]
    repair_interval: Duration,
    /// The most agents that are repaired in a minute, and the most scheduled rotations
    #[arg(long, env = "OPERATOR_REPAIR_RATE", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    repair_rate: u32,
    /// How long BundleDeployments that are being applied can hold a restart
    #[arg(long, env = "OPERATOR_HOLD_DEADLINE", default_value = "15m", value_parser = positive_duration, value_name = "DURATION")]
    hold_deadline: Duration,
    /// How long an agent has to come back on a new management URL, CA or TLS mode
    #[arg(long, env = "OPERATOR_MOVE_DEADLINE", default_value = "5m", value_parser = positive_duration, value_name = "DURATION")]
    move_deadline: Duration,
    /// How long a revoked Cluster and its BundleDeployments are kept, since its agent's watch lasts up to 10 minutes
    #[arg(long, env = "OPERATOR_REVOCATION_WAIT", default_value = "11m", value_parser = positive_duration, value_name = "DURATION")]
    revocation_wait: Duration,
    /// The most Clusters that one token can register
    #[arg(long, env = "OPERATOR_CLUSTERS_PER_TOKEN", default_value_t = limits::DEFAULT_CLUSTERS_PER_TOKEN, value_name = "N")]
    clusters_per_token: usize,
    /// Seize Fleet's Lease, which puts its own agent management on standby
    #[arg(long, env = "OPERATOR_TAKEOVER", value_parser = BoolishValueParser::new())]
    takeover: bool,
    /// Take no Lease and write nothing; log and export what would change
    #[arg(long, env = "OPERATOR_OBSERVE", value_parser = BoolishValueParser::new())]
    observe: bool,
    /// How long Fleet stays on standby after the operator has stopped
    #[arg(long, env = "OPERATOR_FENCE_DURATION", default_value = "30m", value_parser = positive_duration, value_name = "DURATION")]
    fence_duration: Duration,
    #[command(flatten)]
    agents: AgentArguments,
    /// What to do when Fleet is upgraded to a version that the operator does not know
    #[arg(long, env = "OPERATOR_ON_UNKNOWN_VERSION", default_value = "hold", value_name = "MODE")]
    on_unknown_version: unknown_version::Mode,
    /// Export a series for every Cluster
    #[arg(long, env = "OPERATOR_CLUSTER_METRICS", value_parser = BoolishValueParser::new())]
    cluster_metrics: bool,
    /// error, warn, info or debug
    #[arg(long, env = "OPERATOR_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
    #[arg(long, env = "OPERATOR_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: logs::Format,
    /// Do not create the local Cluster
    #[arg(long)]
    disable_bootstrap: bool,
    /// Log at debug level. As under Fleet, agents then do too, which restarts them
    #[arg(long)]
    debug: bool,
    /// The agents' debug level, with --debug
    #[arg(long, default_value_t = 0, value_name = "N")]
    debug_level: i32,
    #[arg(long, hide = true)]
    disable_metrics: bool,
    #[arg(long, hide = true)]
    shard_id: Option<String>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.is_empty())
}

fn timings(fence: Duration) -> Result<Timings, Error> {
    let unit = if variable("CATTLE_DEV_MODE").is_some() { 3600 } else { 1 };
    let read = |name: &str, seconds: u64| match variable(name) {
        Some(text) => positive_duration(&text).map_err(|fault| format!("{name} is {fault}")),
        None => Ok(Duration::from_secs(seconds)),
    };
    let lease = read("CATTLE_ELECTION_LEASE_DURATION", 45 * unit)?;
    let renew_deadline = read("CATTLE_ELECTION_RENEW_DEADLINE", 30 * unit)?;
    let retry = read("CATTLE_ELECTION_RETRY_PERIOD", 2)?;
    if !(retry < renew_deadline && renew_deadline < lease) {
        return Err("CATTLE_ELECTION_RETRY_PERIOD must be less than CATTLE_ELECTION_RENEW_DEADLINE, and that less than CATTLE_ELECTION_LEASE_DURATION".into());
    }
    Ok(Timings { lease, renew_deadline, retry, fence: fence.max(lease) })
}

/// The controllers' own thread, so that no reconcile can hold up the Leases and the probes. The API
/// servers set the pace long before it is busy. More threads would each take a heap, and wake each other.
fn worker() -> std::io::Result<&'static Runtime> {
    // Deeply nested YAML needs more than the default stack in a debug build.
    let runtime = Builder::new_multi_thread().worker_threads(1).thread_stack_size(4 << 20).enable_all().build()?;
    // It lasts as long as the process: dropping it would wait for any name lookup that hangs.
    Ok(Box::leak(Box::new(runtime)))
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    logs::init(arguments.log_format, if arguments.debug { Level::DEBUG } else { arguments.log_level });
    if !names::is_dns_label(&arguments.namespace) {
        return Err("--namespace is not a namespace name. Fleet's is usually cattle-fleet-system.".into());
    }
    if arguments.observe && arguments.takeover {
        return Err("--observe writes nothing, so it cannot go with --takeover. Choose one.".into());
    }
    let timings = timings(arguments.fence_duration)?;
    let variables = RefCell::new(BTreeMap::new());
    let (mut tuning, invalid) = Tuning::from_environment(|name| {
        variable(name).inspect(|text| drop(variables.borrow_mut().insert(name.to_owned(), text.clone())))
    });
    invalid.iter().for_each(|name| tracing::warn!("{name} is not a positive duration, and is ignored"));
    tuning.debug = arguments.debug.then_some(arguments.debug_level);
    tuning.disable_bootstrap = arguments.disable_bootstrap;
    let fleet_version = arguments.agents.fleet_version.map(|version| version.to_string()).unwrap_or_default();
    let announcement = Announcement {
        variables: variables.into_inner(),
        debug: tuning.debug,
        fleet_version,
        seconds: [arguments.repair_interval, arguments.hold_deadline, arguments.move_deadline]
            .map(|span| span.as_secs()),
    };
    let connection = arguments.connection.connect().await?;
    let options = Options {
        system_namespace: arguments.namespace.clone(),
        tuning,
        forced_version: arguments.agents.fleet_version,
        on_unknown_version: arguments.on_unknown_version,
        repair_interval: arguments.repair_interval,
        repairs_per_minute: arguments.repair_rate,
        hold_deadline: arguments.hold_deadline,
        move_deadline: arguments.move_deadline,
        revocation_wait: arguments.revocation_wait,
        clusters_per_token: arguments.clusters_per_token,
        allowed_commands: arguments.agents.allow_exec,
        is_observing: arguments.observe,
        presence: Arc::default(),
        own_endpoint: connection.endpoint()?,
        own_kubeconfig: Some(Arc::new(connection.kubeconfig)),
    };

    let telemetry = Arc::new(Telemetry::default());
    telemetry.metrics.observing.set(arguments.observe.into());
    if arguments.cluster_metrics {
        telemetry.metrics.census.enable_cluster_series();
    }
    let listener = TcpListener::bind(arguments.listen).await;
    let listener =
        listener.map_err(|error| format!("cannot listen on {}: {error}. Change --listen.", arguments.listen))?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), address = %listener.local_addr()?, "listening");
    tokio::spawn(probes::serve(listener, telemetry.clone()));

    let mut leadership = Leadership::new(
        options.clone(),
        connection.transport.separate(),
        timings,
        arguments.takeover,
        telemetry.clone(),
    );
    leadership.own.annotations.insert(Announcement::ANNOTATION.to_owned(), serde_json::to_string(&announcement)?);
    let worker = worker()?;
    let controllers = |fence| {
        let (options, transport, telemetry) = (options.clone(), connection.transport.clone(), telemetry.clone());
        // A client's tasks and timers belong to the runtime on which it is made.
        worker.spawn(async { controllers::run(Context::new(options, transport, fence, telemetry)).await })
    };
    let operate = async {
        if arguments.observe {
            // The fence never opens.
            tokio::select! {
                _ = controllers(WriteFence::default()) => {}
                () = leadership.watch_fleet() => {}
            }
            return;
        }
        loop {
            leadership.acquire().await;
            let mut term = controllers(leadership.fence.clone());
            tokio::select! {
                () = leadership.keep() => {
                    term.abort();
                    let _ = term.await;
                }
                ending = &mut term => if ending.is_err() { return },
            }
            leadership.step_down();
            telemetry.metrics.census.clear();
        }
    };
    let outcome = tokio::select! {
        () = operate => Err("the controllers have stopped, which is a bug".into()),
        _ = terminate.recv() => Ok(ExitCode::SUCCESS),
        _ = interrupt.recv() => Ok(ExitCode::SUCCESS),
    };
    leadership.resign().await;
    tracing::info!("stopped");
    outcome
}
