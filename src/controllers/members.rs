//! Keeps the objects of a token or a registration.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::{context::Context, error::Failure};
use crate::{
    agent::compare,
    api::{Key, Kind, Object, ObjectExt, Reference, SecretExt, Write, marks::TROUBLE_ANNOTATION, member::Member},
    fleet::{keys, names},
    kubernetes::RequestError,
    problem::{Cause, Problem},
    registration::objects,
    telemetry::events::Severity,
    time,
};

/// Kubernetes fills in a token in well under a second. Only a longer wait is worth a word.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// The time left until `span` after `start`, if any.
pub fn remaining(start: Timestamp, span: Duration) -> Option<Duration> {
    time::until(time::after(start, span), Timestamp::now())
}

/// Creates or repairs an account, role or binding. One that is right costs no request.
pub async fn ensure(context: &Context, wanted: &Object) -> Result<(), Failure> {
    let id = wanted.id();
    match context.caches.member(&id) {
        Some(known) if Member::of(wanted).is_some_and(|it| (it.grants, &it.owner) == (known.grants, &known.owner)) => {
            return Ok(());
        }
        Some(_) => {}
        None => match context.send(&Write::create(wanted)).await {
            Err(error) if error.is_conflict() => {}
            result => return Ok(result.map(drop)?),
        },
    }
    converge(context, wanted, context.object(&id).await?.as_ref()).await
}

/// Requesters choose these names, so an object of any other set is never overwritten.
pub async fn converge(context: &Context, wanted: &Object, live: Option<&Object>) -> Result<(), Failure> {
    if live.is_some_and(|live| live.label(keys::SET_HASH) != wanted.label(keys::SET_HASH)) {
        let remedy = "Delete that object, or use another name.";
        return Err(Problem::new(Cause::Conflict, wanted.id(), "it exists, and is not ours", remedy).into());
    }
    for write in compare::converge(wanted, live) {
        context.send(&write).await?;
    }
    Ok(())
}

pub fn token_secret(account: &Key) -> Key {
    account.sibling(&names::account_secret(account.name()))
}

/// Asks Kubernetes for a token for the account. Returns whether it has been filled in.
pub async fn request_token(context: &Context, account: &Key, account_uid: &str) -> Result<bool, RequestError> {
    let Some(secret) = context.caches.secrets.get(&token_secret(account)) else {
        return match context.send(&Write::create(&objects::account_secret(account, account_uid))).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(false),
        };
    };
    Ok(secret.account_token.as_ref().is_some_and(|token| &*token.account_uid == account_uid))
}

/// Like [`request_token`], for an account that [`ensure`] has made.
pub async fn request_member_token(context: &Context, account: &Key) -> Result<bool, RequestError> {
    match context.caches.member(&Kind::ServiceAccount.id(account)) {
        Some(member) => request_token(context, account, &member.uid.to_string()).await,
        None => Ok(false),
    }
}

/// The account's Secret, but never one whose token is empty.
pub async fn read_token(context: &Context, account: &Key) -> Result<Option<Secret>, RequestError> {
    let secret = context.get::<Secret>(&token_secret(account)).await?;
    Ok(secret.filter(|secret| !secret.entry("token").is_empty()))
}

/// For an account that has no token yet: the problem to report, or how much longer to wait quietly.
/// The wait counts from when we asked, because the owner may have waited for us.
pub fn missing_token(
    context: &Context,
    account: &Key,
    owner_created: Timestamp,
) -> (Option<Problem>, Option<Duration>) {
    let secret = context.caches.secrets.get(&token_secret(account));
    let asked = secret.and_then(|secret| Some(secret.account_token.as_ref()?.created));
    if let Some(left) = remaining(asked.unwrap_or(owner_created), PATIENCE) {
        // No watch shows when the API server begins to accept a token that is filled in.
        return (None, Some(left.min(PATIENCE / 10)));
    }
    let (secret, fault) = (Kind::Secret.id(&token_secret(account)), "Kubernetes has not filled in the token");
    (Some(Problem::new(Cause::WaitingForToken, secret, fault, "Check that kube-controller-manager is running.")), None)
}

/// Puts the problem on the object, or takes it off. Returns whether it is a new one.
pub async fn show_trouble(
    context: &Context,
    object: Reference,
    shown: Option<&str>,
    problem: Option<&Problem>,
) -> Result<bool, RequestError> {
    let problem = problem.map(|problem| context.failures.steady(&object.id, problem.clone()));
    let problem = problem.as_ref();
    let message = problem.map(|problem| problem.message.as_str());
    if message == shown {
        return Ok(false);
    }
    let patch = json!({"metadata": {"annotations": {TROUBLE_ANNOTATION: message}}});
    context.send(&Write::patch(object.clone(), patch)).await?;
    if let Some(problem) = problem {
        context.telemetry.metrics.count_error(problem.cause.name());
        context.announce(object, Severity::Warning, problem.cause.name(), &problem.message).await;
    }
    Ok(problem.is_some())
}
