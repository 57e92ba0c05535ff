//! ClusterRegistrationTokens: an account that may ask to register, its values Secret, and its expiry.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;

use super::{
    Context,
    context::{Failure, settle},
    credentials, members,
};
use crate::{
    api::{
        Key, Kind, ObjectId, Write,
        token::{Lifetime, Token},
    },
    digest::Digest,
    enrolment::objects,
    json::{self, JsonExt},
    problem::{Cause, Problem},
    runtime::{error::RequestError, queue::Reconciled},
};

/// How soon a new signing key is noticed, unless the repair interval is shorter.
const KEY_CHECK_PERIOD: Duration = Duration::from_secs(30);

/// No watch shows that a signing key has died. The oldest token is the first to die with one, so it
/// is checked again and again, for ever. Its refusal has all others checked.
pub async fn check_oldest(context: &Context) {
    let caches = &context.caches;
    let issued = |key: &Key| {
        let token = caches.tokens.get(key).filter(|token| !token.status_secret.is_empty())?;
        Some(caches.secrets.get(&members::token_secret(&token.account()))?.account_token.as_ref()?.created)
    };
    loop {
        tokio::time::sleep(KEY_CHECK_PERIOD.min(context.options.repair_interval)).await;
        if let Some((_, key)) = caches.tokens.keys().into_iter().filter_map(|key| Some((issued(&key)?, key))).min() {
            context.checked_values.lock().remove(&key);
            context.queues.tokens.add(&key);
        }
    }
}

pub async fn reconcile(context: Arc<Context>, key: Key) -> Reconciled {
    let id = Kind::ClusterRegistrationToken.id(&key);
    let Some(token) = context.caches.tokens.get(&key) else {
        context.checked_values.lock().remove(&key);
        return members::sweep(&context, &id).await.map(|()| None);
    };
    let now = Timestamp::now();
    let fleet = context.last_good_fleet_or_defaults();
    let needs_ttl = *fleet.installation().tuned(|tuning| tuning.token_ttl_required, false);
    if token.is_deleting {
        return Ok(None);
    }
    if token.expiry().map_or(needs_ttl && token.lifetime != Lifetime::Invalid, |end| end <= now) {
        tracing::info!(
            "the token has {}",
            if token.expiry().is_some() { "expired" } else { "no TTL, which is required" }
        );
        return context.send(&Write::delete_by_uid(id, &token.uid)).await.map(|_| None);
    }

    let (problem, retry) = match settle(provide(&context, &token).await)? {
        Ok(true) => (None, None),
        Ok(false) => members::missing_token(&context, &token.account(), token.created),
        Err(problem) => (Some(problem), Some(members::RETRY)),
    };
    if problem.as_ref().is_some_and(|problem| problem.cause == Cause::WaitingForToken) {
        withdraw_values(&context, &token).await?;
    }
    members::show_trouble(&context, &token.as_owner(), token.trouble.as_deref(), problem.as_ref()).await?;
    let until_expiry = token.expiry().map(|end| end.duration_since(Timestamp::now()).try_into().unwrap_or_default());
    Ok(retry.into_iter().chain(until_expiry).min())
}

/// Returns `false` while Kubernetes has not filled in the account's token.
async fn provide(context: &Context, token: &Token) -> Result<bool, Failure> {
    let id = Kind::ClusterRegistrationToken.id(&token.key);
    if token.lifetime == Lifetime::Invalid {
        let fault = "spec.ttl is not a duration";
        return Err(Problem::new(Cause::InvalidToken, id, fault, "Write it like 240h or 90m.").into());
    }
    let access = objects::token_access(token);
    let [account, permissions @ ..] = &access;
    members::ensure(context, account).await?;
    let is_filled = members::request_member_token(context, &token.account()).await?;
    for permission in permissions {
        members::ensure(context, permission).await?;
    }
    // This also removes the Role with which older Fleets let a token read every agent's credential.
    let is_wanted = |member: &ObjectId| {
        *member == Kind::Secret.id(&token.key) || access.iter().any(|wanted| ObjectId::of(wanted) == *member)
    };
    members::prune(context, &id, is_wanted).await?;
    if !is_filled {
        // A new Secret for the same account may hold another token.
        context.checked_values.lock().remove(&token.key);
    }
    if !is_filled || !write_values(context, token).await? {
        return Ok(false);
    }
    if &*token.status_secret != token.key.name() || token.status_expires != token.stated_expiry() {
        let status = json!({"secretName": token.key.name(), "expires": token.stated_expiry().map(json::timestamp)});
        context.send(&Write::PatchStatus(id, json!({"metadata": {"uid": token.uid}, "status": status}))).await?;
    }
    Ok(true)
}

/// Values whose token is dead would install an agent that can never register.
async fn withdraw_values(context: &Context, token: &Token) -> Result<(), RequestError> {
    if !token.status_secret.is_empty() {
        let patch = json!({"metadata": {"uid": token.uid}, "status": {"secretName": null}});
        context.send(&Write::PatchStatus(Kind::ClusterRegistrationToken.id(&token.key), patch)).await?;
    }
    let id = Kind::Secret.id(&token.key);
    if let Some(values) = context.caches.member(&id).filter(|values| values.owner.key == token.key) {
        context.send(&Write::delete_by_uid(id, &values.uid.to_string())).await?;
    }
    Ok(())
}

async fn write_values(context: &Context, token: &Token) -> Result<bool, Failure> {
    let fleet = context.last_good_fleet_or_defaults();
    let mut values =
        objects::token_values(token, &context.options.system_namespace, &fleet.config, fleet.version_or_newest());
    let revision = |key: &Key| context.caches.secrets.get(key).map(|secret| secret.revision);
    // The account's UID stands for its token: the Secret's revision also moves with each day of use.
    let account_uid =
        context.caches.member(&Kind::ServiceAccount.id(&token.account())).map(|account| account.uid.to_string());
    let inputs = json!([values, account_uid, context.signing_keys.last_refused().map(|key| key.to_string())]);
    let checked = |revision: Option<u64>| Digest::of_json(&json!([inputs, revision]));
    if context.checked_values.lock().get(&token.key) == Some(&checked(revision(&token.key))) {
        return Ok(true);
    }

    let Some(bearer) = credentials::live_token(context, &token.account()).await? else { return Ok(false) };
    values["token"] = bearer.into();
    let live = match revision(&token.key) {
        Some(_) => context.read(&Kind::Secret.id(&token.key)).await?,
        None => None,
    };
    let stored = objects::stored_values(live.as_ref());
    // A blank URL is not known yet, so the last one is held.
    if values.text("/apiServerURL").is_empty() && !stored.text("/apiServerURL").is_empty() {
        for key in ["apiServerURL", "apiServerCA"] {
            values[key] = stored[key].clone();
        }
    }
    if stored != values {
        members::converge(context, &objects::values_secret(token, &values), live.as_ref()).await?;
    }
    context.checked_values.lock().insert(token.key.clone(), checked(revision(&token.key)));
    context.new_values.offer(&token.uid, values);
    Ok(true)
}
