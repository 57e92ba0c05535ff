//! What the commands that read a management cluster share: their flags, and the controller's view of it.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::{join_all, try_join_all};
use serde_json::Value;

use super::{Error, connection, output::Format, run::AgentArguments};
use crate::{
    api::{Key, Kind, OPERATOR, RawObject},
    controllers::{Context, Options, caches::Caches},
    fleet::{names, tuning::Announcement},
    runtime::client::{Client, Selector, WriteGate},
};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    connection: connection::Arguments,
    /// The workspace of the Clusters [default: all]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// All workspaces, whatever -n says
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Fleet's system namespace
    #[arg(long, default_value = names::DEFAULT_SYSTEM_NAMESPACE, value_name = "NAMESPACE")]
    pub system_namespace: String,
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

impl Arguments {
    pub async fn client(&self) -> Result<Client, Error> {
        // A gate that never opens: these commands cannot write.
        Ok(self.connection.connect().await?.client.gated(WriteGate::default()))
    }

    /// Empty for all.
    pub fn workspace(&self) -> &str {
        self.namespace.as_deref().filter(|_| !self.all_namespaces).unwrap_or_default()
    }

    /// An empty context with the settings of the running operator, if there is one.
    pub async fn context(&self, client: &Client, agents: &AgentArguments) -> Result<Arc<Context>, Error> {
        let lease = client.get(&Kind::Lease.named(&self.system_namespace, OPERATOR)).await?;
        let announced = lease.as_ref().map(Announcement::on_lease).unwrap_or_default();
        let [repair_interval, hold_deadline, move_deadline] = announced.seconds.map(std::time::Duration::from_secs);
        let options = Options {
            repair_interval,
            hold_deadline,
            move_deadline,
            system_namespace: self.system_namespace.clone(),
            tuning: announced.tuning(),
            forced_version: agents.fleet_version.or(announced.fleet_version.parse().ok()),
            // Never inherited: it would run commands on the user's own machine.
            allowed_commands: agents.allow_exec.clone(),
            is_observing: true,
            ..Options::default()
        };
        Ok(Context::new(options, client.clone(), WriteGate::default(), Arc::default()))
    }
}

/// Every page of a list. One of our own kinds that is not installed has no objects.
pub async fn list_all(client: &Client, kind: Kind, selector: Selector<'_>) -> Result<Vec<Value>, Error> {
    match client.list_all(kind, selector, Some).await {
        Err(error) if error.code() == Some(404) && kind.is_ours() => Ok(Vec::new()),
        Err(error) if error.code() == Some(404) => {
            Err(format!("this cluster has no {} of Fleet. Check --context.", kind.plural()).into())
        }
        result => Ok(result?),
    }
}

/// Fills the caches once. They then stand still.
pub async fn load(context: &Context) -> Result<(), Error> {
    let watch = join_all(context.caches.all().map(|cache| cache.run(&context.client)));
    tokio::select! {
        loaded = try_join_all(context.caches.all().map(Caches::first_attempt)) => Ok(loaded.map(drop)?),
        _ = watch => Ok(()),
    }
}

/// Puts an object into the view, in place of the stored one.
pub fn assume(context: &Context, object: &Value) -> Result<(), Error> {
    let id = crate::api::ObjectId::of(object);
    if id.kind == Kind::Secret {
        context.proposed_secrets.lock().insert(id.key, object.clone());
    }
    let raw = RawObject::from_value(object)?;
    context.caches.of(id.kind).inspect(|cache| cache.assume(&raw));
    Ok(())
}

/// The Clusters with these names, or all that match the selector.
pub async fn select(client: &Client, workspace: &str, names: &[String], labels: &str) -> Result<Vec<Value>, Error> {
    if names.is_empty() {
        return list_all(client, Kind::Cluster, Selector { namespace: workspace, labels, fields: "" }).await;
    }
    let mut clusters = Vec::new();
    for given in names.iter().collect::<BTreeSet<_>>() {
        let (namespace, name) = given.split_once('/').unwrap_or((workspace, given));
        let fields = format!("metadata.name={name}");
        let found = list_all(client, Kind::Cluster, Selector { namespace, labels, fields: &fields }).await?;
        match &found[..] {
            [] => return Err(format!("there is no Cluster {given}. `status` lists them.").into()),
            [_] => clusters.extend(found),
            several => {
                let keys: Vec<String> = several.iter().map(|cluster| Key::of(cluster).to_string()).collect();
                return Err(format!("{given} could be {}. Choose with -n.", keys.join(" or ")).into());
            }
        }
    }
    Ok(clusters)
}
