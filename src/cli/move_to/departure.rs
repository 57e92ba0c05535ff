//! The move of a self-registered agent: a swap on the first management cluster, with a credential of the second.

use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::Journey;
use crate::{
    api::{
        JsonObject, Key, Kind, ObjectExt, SecretExt, Write, marks, rbac,
        secret::LAST_USED_LABEL,
        swap::{ARRIVED, Ending, MOVE_PROGRESS_ANNOTATION, MOVE_TO_ANNOTATION, ROUTE_WORKS, WOULD_UNINSTALL},
    },
    cli::{output::Error, status::state_of, targets},
    fleet::names,
    json::JsonExt,
    kubernetes::Client,
    registration::objects::account_secret,
    swap::objects::{self, Destination},
};

/// The name of an attempt's Secret is this and its id.
const PREFIX: &str = "move-";

async fn delete(client: &Client, kind: Kind, key: &Key) -> Result<(), Error> {
    if let Some(object) = client.get_json::<Value>(&kind.id(key)).await? {
        client.send(&Write::delete(kind.id(key).with_uid(object.text("/metadata/uid")))).await?;
    }
    Ok(())
}

impl Journey<'_> {
    fn attempt(&self) -> Option<String> {
        Some(self.cluster.annotation(MOVE_TO_ANNOTATION)?.strip_prefix(PREFIX)?.to_owned())
    }

    pub(super) fn is_underway(&self) -> bool {
        self.attempt().is_some() && self.failure().is_none() && !self.cluster.is_imported()
    }

    fn failure(&self) -> Option<Ending> {
        let failed = self.cluster.credential_record()?.failed_move?;
        (Some(&*failed.to) == self.cluster.annotation(MOVE_TO_ANNOTATION)).then_some(failed.ending)
    }

    pub(super) async fn depart(&mut self) -> Result<(), Error> {
        if self.failure().is_some() {
            self.tidy_up(true).await?;
        }
        let id = match self.attempt() {
            Some(id) => id,
            None => self.begin().await?,
        };
        let (key, target) = (self.cluster.key.clone(), self.target);
        let request = Kind::ClusterRegistration.id(&objects::request_key(&key, &id));
        let elsewhere = "a move to another management cluster is under way. Run the command for that one to finish it.";
        let issued_at = target.client.get_json::<JsonObject>(&request).await?.ok_or(elsewhere)?.created();
        let test_secret = token_secret(&objects::route_test_account(&target.namespace(&key).await?, &id));
        loop {
            self.cluster = targets::read(self.source, &key).await?;
            let in_use = targets::report(&target.client, &key).await?.credential.and_then(|it| it.issued_at);
            if in_use.is_some_and(|in_use| in_use.0 >= issued_at) {
                target.copy_opt_out(&self.cluster).await?;
                self.annotate(json!({MOVE_PROGRESS_ANNOTATION: ARRIVED})).await?;
                return self.tidy_up(false).await;
            }
            if let Some(ending) = self.failure() {
                self.tidy_up(true).await?;
                let what = if ending == Ending::RouteFailed { "a test from its site" } else { "its agent" };
                let url = &target.endpoint.url;
                return Err(format!("{what} did not get in at {url}, so it stays here. Check that URL, its CA, and the site's way to it.").into());
            }
            if self.attempt().as_ref() != Some(&id) {
                return Err("its move has been called off, or it has been revoked.".into());
            }
            let is_used = |secret: Secret| secret.label(LAST_USED_LABEL).is_some();
            let is_tested = self.cluster.annotation(MOVE_PROGRESS_ANNOTATION).is_some();
            if is_tested || target.client.get(&test_secret).await?.is_some_and(is_used) {
                self.let_it_go_on().await?;
            }
            let report = targets::report(self.source, &key).await?;
            self.pause(state_of(&report).1).await?;
        }
    }

    /// A hold, a window or an outage can keep a move waiting for long, so its workloads are checked all along.
    async fn let_it_go_on(&mut self) -> Result<(), Error> {
        let progress = self.cluster.annotation(MOVE_PROGRESS_ANNOTATION).map(str::to_owned);
        match (self.target.check(self.source, &self.cluster).await?, progress.as_deref()) {
            (Ok(()), Some(ROUTE_WORKS)) => Ok(()),
            (Ok(()), _) => self.annotate(json!({MOVE_PROGRESS_ANNOTATION: ROUTE_WORKS})).await,
            (Err(refusal), None) => self.tidy_up(true).await.and(Err(refusal)),
            // The site may have the credential by now, and could be stranded if that were deleted.
            (Err(refusal), Some(_)) => {
                self.annotate(json!({MOVE_PROGRESS_ANNOTATION: WOULD_UNINSTALL})).await?;
                let risk = "The operator no longer asks for its restart, but any restart takes it there.";
                Err(format!("{refusal} {risk} Then run the command again.").into())
            }
        }
    }

    /// Has the second cluster issue a credential, and asks the first to ship it. Returns the attempt's id.
    async fn begin(&mut self) -> Result<String, Error> {
        let (key, target) = (self.cluster.key.clone(), self.target);
        let twin = targets::read(&target.client, &key).await?;
        // The same after an interruption, and another after a failure.
        let ended = self.cluster.credential_record().and_then(|record| record.ended).unwrap_or_default();
        let id = objects::id(&[self.cluster.uid(), twin.uid(), &ended].concat());
        let cluster_namespace = target.namespace(&key).await?;

        let test_account = objects::route_test_account(&cluster_namespace, &id);
        let stored = target.client.send(&Write::upsert(&rbac::account(&test_account))).await?;
        target.client.send(&Write::upsert(&account_secret(&test_account, stored.text("/metadata/uid")))).await?;
        let request = target.create(&objects::request(&twin, &id, None)).await?;
        let account = Key::new(&cluster_namespace, &names::account(request.name(), request.uid()));
        let (token, route_test_token) = loop {
            let status =
                target.client.get_json::<JsonObject>(&request.id()).await?.map(|it| it.status).unwrap_or_default();
            let read = async |account| {
                Ok::<_, Error>(
                    target.client.get::<Secret>(&token_secret(account)).await?.unwrap_or_default().entry("token"),
                )
            };
            let (token, route_test_token) = (read(&account).await?, read(&test_account).await?);
            if !(token.is_empty() || route_test_token.is_empty() || status.text("/clusterName").is_empty()) {
                break (token, route_test_token);
            }
            self.pause("Waiting for the other management cluster to issue a credential.").await?;
        };
        let (url, ca) = (Some(target.endpoint.url.clone()), Some(target.endpoint.ca.clone()));
        let destination = Destination { url, ca, cluster: key.clone(), cluster_namespace, token, route_test_token };
        let secret = destination.to_secret(&key.sibling(&format!("{PREFIX}{id}")));
        let secret = marks::owned_by(secret, marks::owner_reference(&self.cluster.reference()));
        self.source.send(&Write::upsert(&secret)).await?;
        self.annotate(json!({MOVE_TO_ANNOTATION: secret.name(), MOVE_PROGRESS_ANNOTATION: null})).await?;
        Ok(id)
    }

    /// Deletes what an attempt has made. If it has failed, the credential goes too, and the Cluster's request last.
    pub(super) async fn tidy_up(&mut self, has_failed: bool) -> Result<(), Error> {
        let (Some(id), key, target) = (self.attempt(), self.cluster.key.clone(), self.target) else { return Ok(()) };
        let test_account = objects::route_test_account(&target.namespace(&key).await?, &id);
        delete(&target.client, Kind::ServiceAccount, &test_account).await?;
        delete(self.source, Kind::Secret, &key.sibling(&format!("{PREFIX}{id}"))).await?;
        if has_failed {
            delete(&target.client, Kind::ClusterRegistration, &objects::request_key(&key, &id)).await?;
            self.annotate(json!({MOVE_TO_ANNOTATION: null, MOVE_PROGRESS_ANNOTATION: null})).await?;
        }
        Ok(())
    }
}

fn token_secret(account: &Key) -> Key {
    account.sibling(&names::account_secret(account.name()))
}
