//! Whether we can do Fleet's job. While we cannot, keeping it from Fleet would leave every agent unserved.

use std::{sync::Arc, time::Duration};

use super::{Context, known_image};
use crate::{
    agent::unknown_version::{Mode, reason_to_hand_back},
    api::{Kind, RawObject, cluster::set_finalizer},
    runtime::{
        cache::AnyCache,
        client::{Client, Selector},
        error::RequestError,
        leadership::{Service, Unfit},
    },
};

const SUPERVISION_PERIOD: Duration = Duration::from_secs(1);
/// Besides listing. They stand for the chart's rules without which no agent can be imported.
const ESSENTIAL_RIGHTS: [(&str, Kind); 4] =
    [("watch", Kind::Cluster), ("patch", Kind::Cluster), ("create", Kind::Secret), ("create", Kind::RoleBinding)];
const RESTORE_RBAC: &str = "Restore the operator's RBAC, as its chart has it with mode: takeover.";

/// Answers for controllers that have not started. Each check gets an empty context of its own.
pub struct Candidate<F>(pub F);

impl<F: Fn() -> Arc<Context>> Service for Candidate<F> {
    async fn check(&self, client: &Client, is_fleet_managing: bool) -> Result<Option<Unfit>, RequestError> {
        let context = self.0();
        // These two tell Fleet's version.
        for cache in [&context.caches.config as &dyn AnyCache, &context.caches.controller] {
            match context.client.list(cache.kind(), cache.selector()).await {
                Ok(found) => found.iter().flat_map(RawObject::from_value).for_each(|raw| cache.assume(&raw)),
                Err(error) => return lacking(cache.kind(), error),
            }
        }
        match check_version(&context, is_fleet_managing).await {
            Ok(None) => check_access(&context).await,
            Err(error) => lacking(Kind::FleetAgent, error),
            unfit if is_fleet_managing => known_image::supersede(&context, client).await.and(unfit),
            unfit => unfit,
        }
    }

    async fn retire(&self, client: &Client) -> Result<(), RequestError> {
        remove_finalizers(client).await
    }
}

/// Returns once the running controllers can no longer serve.
pub async fn supervise(context: &Context) {
    loop {
        tokio::time::sleep(SUPERVISION_PERIOD).await;
        let has_failed_watch = context.caches.all().filter(|cache| cache.take_failure()).count() > 0;
        let found = match check_version(context, false).await {
            Ok(None) if has_failed_watch => check_access(context).await,
            found => found,
        };
        if let Ok(Some(_)) = found {
            return;
        }
    }
}

async fn check_version(context: &Context, is_fleet_managing: bool) -> Result<Option<Unfit>, RequestError> {
    let fleet = match context.fleet() {
        Ok(fleet) => fleet,
        // The next Fleet may have changed the format.
        Err(problem) => {
            let version = context.caches.controller.get(&context.fleet_key()).and_then(|it| it.version());
            let unknown = version.filter(|version| !version.is_supported());
            return Ok(unknown.map(|it| Unfit::UnknownFleet(format!("Fleet {it} is not known. {problem}"))));
        }
    };
    let Some(unknown) = fleet.installation().unknown_version() else { return Ok(None) };
    let mode = context.options.on_unknown_version;
    let may_hold = mode == Mode::Hold && !is_fleet_managing;
    let has_known_image = may_hold && known_image::recall(context, &fleet).await?.is_some();
    let reason = reason_to_hand_back(mode, is_fleet_managing, has_known_image);
    Ok(reason.map(|reason| Unfit::UnknownFleet(format!("{reason}. {unknown}"))))
}

async fn check_access(context: &Context) -> Result<Option<Unfit>, RequestError> {
    for cache in context.caches.all() {
        if let Err(error) = context.client.check_access(cache.kind(), cache.selector()).await {
            return lacking(cache.kind(), error);
        }
    }
    for (verb, kind) in ESSENTIAL_RIGHTS {
        if !context.client.may(verb, kind).await? {
            return Ok(Some(Unfit::Lacking(format!("the operator may not {verb} {}. {RESTORE_RBAC}", kind.plural()))));
        }
    }
    Ok(None)
}

/// Tells what is missing from a failure that may pass.
fn lacking(kind: Kind, error: RequestError) -> Result<Option<Unfit>, RequestError> {
    let crd = format!("CRD {}.{} is not installed", kind.plural(), kind.group());
    let what = match error.code() {
        Some(404) if kind.is_ours() => format!("{crd}. Install the operator's chart again, or apply its crds folder."),
        Some(404) => format!("{crd}. Install Fleet."),
        Some(403) => format!("{error}. {RESTORE_RBAC}"),
        _ => return Err(error),
    };
    Ok(Some(Unfit::Lacking(what)))
}

/// With nobody to act on them, our finalizers would keep deleted Clusters for ever.
pub async fn remove_finalizers(client: &Client) -> Result<(), RequestError> {
    let with_ours = |cluster| set_finalizer(&cluster, false).map(|_| cluster);
    for mut cluster in client.list_all(Kind::Cluster, Selector::default(), with_ours).await? {
        while let Some(write) = set_finalizer(&cluster, false) {
            match client.send(&write).await {
                Err(error) if !error.is_stale_view() => return Err(error),
                _ => cluster = client.get(&write.id()).await?.unwrap_or_default(),
            }
        }
    }
    Ok(())
}
