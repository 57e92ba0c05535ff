//! Whether we can do Fleet's job. While we cannot, keeping it from Fleet would leave every agent unserved.

use std::time::Duration;

use super::{context::Context, known_image};
use crate::{
    agent::unknown_version::{Mode, reason_to_hand_back},
    api::Kind,
    kubernetes::{Client, RequestError, cache::AnyCache},
};

const SUPERVISION_PERIOD: Duration = Duration::from_secs(1);
/// Besides listing. They stand for the chart's rules without which no agent can be imported.
const ESSENTIAL_RIGHTS: [(&str, Kind); 4] =
    [("watch", Kind::Cluster), ("patch", Kind::Cluster), ("create", Kind::Secret), ("create", Kind::RoleBinding)];
const RESTORE_RBAC: &str = "Restore the operator's RBAC, as its chart has it with mode: takeover.";

/// Why we cannot do Fleet's job, in words for the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// A CRD or a right is missing.
    Lacking(String),
    UnknownFleet(String),
}

/// Answers for controllers that have not started, so `context` has empty caches. `client` has no fence.
pub async fn check(context: &Context, client: &Client, is_fleet_managing: bool) -> Result<Option<Unfit>, RequestError> {
    // These two tell Fleet's version.
    for cache in [&context.caches.config as &dyn AnyCache, &context.caches.controller] {
        match client.list_json(cache.kind(), cache.selector()).await {
            Ok(found) => found.iter().for_each(|object| cache.assume(object)),
            Err(error) => return lacking(cache.kind(), error),
        }
    }
    match check_version(context, is_fleet_managing).await {
        Ok(None) => check_access(context).await,
        Err(error) => lacking(Kind::FleetAgent, error),
        unfit if is_fleet_managing => known_image::supersede(context, client).await.and(unfit),
        unfit => unfit,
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
        _ if error.is_unknown_kind() && kind.is_ours() => {
            format!("{crd}. Install the operator's chart again, or apply its crds folder.")
        }
        _ if error.is_unknown_kind() => format!("{crd}. Install Fleet."),
        Some(403) => format!("{error}. {RESTORE_RBAC}"),
        _ => return Err(error),
    };
    Ok(Some(Unfit::Lacking(what)))
}
