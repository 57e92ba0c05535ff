//! `plan`: what the operator would write, to which agents and why. It writes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::IsTerminal as _,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use futures::StreamExt as _;
use serde_json::{Value, json};

use super::{
    Error, files, fleet_view,
    output::{self, Tone},
    run::AgentArguments,
};
use crate::{
    api::{Key, Kind, ObjectId},
    controllers::{
        Context,
        agent::forecast::{self, Forecast},
    },
    json::{self, JsonExt},
};

const CLUSTERS_AT_ONCE: usize = 32;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const THERE_ARE_CHANGES: u8 = 2;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 for no change, 2 for changes, 1 for an error.")]
pub struct Arguments {
    /// Only these Clusters
    #[arg(value_name = "CLUSTER")]
    clusters: Vec<String>,
    /// Only stored Clusters with these labels, such as env=prod
    #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
    selector: String,
    /// Assume that these objects were applied: a file, a folder, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Show instead what Fleet would restart or drop if it resumed now
    #[arg(long)]
    hand_back: bool,
    #[command(flatten)]
    view: fleet_view::Arguments,
    #[command(flatten)]
    agents: AgentArguments,
}

/// The object as it would be stored. An edited export replaces it. Any other file is applied as
/// kubectl applies it, so the fields of other writers stay.
fn as_applied(live: Option<Value>, proposed: &Value) -> Value {
    let content = |object: &Value| {
        let metadata =
            json!({"labels": object.at("/metadata/labels"), "annotations": object.at("/metadata/annotations")});
        json::without_nulls(
            json!({"metadata": json::without_nulls(metadata), "spec": object["spec"], "data": object["data"], "type": object["type"]}),
        )
    };
    let id = ObjectId::of(proposed);
    let mut stored = live.unwrap_or_else(|| {
        id.kind.object(&id.key, json!({"metadata": {"creationTimestamp": json::timestamp(jiff::Timestamp::now())}}))
    });
    let last_applied = || json::parse(stored.annotation(LAST_APPLIED));
    let before = content(&if proposed.uid().is_empty() { last_applied() } else { stored.clone() });
    json::merge(&mut stored, &json::merge_patch(&before, &content(proposed)).unwrap_or(json!({})));
    json::merge(&mut stored, &content(proposed));
    stored
}

async fn forecast_all(context: &Context, keys: &BTreeSet<Key>, hand_back: bool) -> Vec<Forecast> {
    let one = async |key| {
        if hand_back { forecast::hand_back(context, key).await } else { forecast::change(context, key).await }
    };
    let mut pending = futures::stream::iter(keys).map(one).buffer_unordered(CLUSTERS_AT_ONCE);
    let (mut forecasts, mut shown) = (Vec::new(), Instant::now());
    let is_terminal = std::io::stderr().is_terminal();
    let interval = if is_terminal { Duration::from_millis(200) } else { Duration::from_secs(5) };
    while let Some(forecast) = pending.next().await {
        forecasts.push(forecast);
        if shown.elapsed() > interval {
            eprint!(
                "Looked at {} of {} clusters{}",
                forecasts.len(),
                keys.len(),
                if is_terminal { '\r' } else { '\n' }
            );
            shown = Instant::now();
        }
    }
    eprint!("{}", if is_terminal { "\x1b[K" } else { "" });
    forecasts.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    forecasts
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let Arguments { view, clusters, selector, .. } = &arguments;
    let namespaces = files::Namespaces { system: &view.system_namespace, workspace: view.namespace.as_deref() };
    let proposals = files::read(&arguments.files, &namespaces)?;
    let client = view.client().await?;
    let context = view.context(&client, &arguments.agents).await?;
    let mut keys: BTreeSet<Key> =
        fleet_view::select(&client, view.workspace(), clusters, selector).await?.iter().map(Key::of).collect();
    fleet_view::load(&context).await?;
    for proposed in &proposals {
        let id = ObjectId::of(proposed);
        fleet_view::assume(&context, &as_applied(client.get(&id).await?, proposed))?;
        keys.extend((id.kind == Kind::Cluster).then_some(id.key));
    }

    let forecasts = forecast_all(&context, &keys, arguments.hand_back).await;
    let mut totals: BTreeMap<&str, usize> = BTreeMap::new();
    forecasts.iter().for_each(|forecast| *totals.entry(forecast.change).or_default() += 1);
    match view.output {
        Some(format) => output::structured(format, &json!({"totals": totals, "clusters": forecasts})),
        None => print(&forecasts, &totals),
    }
    Ok(match forecasts.iter().any(|forecast| forecast.error.is_some()) {
        true => ExitCode::FAILURE,
        false if forecasts.iter().all(Forecast::is_quiet) => ExitCode::SUCCESS,
        false => ExitCode::from(THERE_ARE_CHANGES),
    })
}

fn print(forecasts: &[Forecast], totals: &BTreeMap<&str, usize>) {
    for forecast in forecasts.iter().filter(|forecast| !forecast.is_quiet()) {
        let tone = if forecast.error.is_some() { Tone::Bad } else { Tone::Pending };
        output::line(tone, &format!("{}/{}: {}", forecast.namespace, forecast.name, forecast.change));
        let details = (forecast.error.iter().map(|error| ("error", error.clone())))
            .chain(forecast.reasons.iter().map(|reason| ("because", crate::agent::report::reason_summary(reason))))
            .chain(
                forecast
                    .writes
                    .iter()
                    .map(|write| (write.cluster, format!("{} {} {}", write.verb, write.kind, write.name))),
            )
            .chain(forecast.waits.iter().map(|wait| ("waits", wait.clone())));
        details.for_each(|(label, text)| output::line(Tone::Plain, &format!("  {label:10}  {text}")));
        output::print("\n");
    }
    let name = |change: &str| if change == "None" { "unchanged".to_owned() } else { change.to_owned() };
    let totals: Vec<String> = totals.iter().map(|(change, count)| format!("{count} {}", name(change))).collect();
    let summary = format!("{}: {}", output::count(forecasts.len(), "Cluster"), totals.join(", "));
    output::line(Tone::Plain, summary.trim_end_matches(": "));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_applied_and_an_export_replaces() {
        let cluster =
            |metadata, spec| Kind::Cluster.object(&Key::new("a", "b"), json!({"metadata": metadata, "spec": spec}));
        let last = json!({"spec": {"hostNetwork": true}}).to_string();
        let live = cluster(
            json!({"uid": "1", "annotations": {LAST_APPLIED: last}}),
            json!({"clientID": "id", "hostNetwork": true}),
        );
        let spec =
            |metadata| as_applied(Some(live.clone()), &cluster(metadata, json!({"paused": true})))["spec"].clone();
        assert_eq!(spec(json!({})), json!({"clientID": "id", "paused": true}));
        assert_eq!(spec(json!({"uid": "1"})), json!({"paused": true}));
    }
}
