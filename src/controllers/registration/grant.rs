//! One admitted request: its account and RBAC first, its readable credential last, and its retirement.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::{
    api::{
        Cluster, Key, Kind, ObjectExt, Registration, Write, marks, registration::SEQUENCE_ANNOTATION,
        secret::LAST_USED_LABEL,
    },
    controllers::{
        context::Context,
        error::{Failure, RETRY, Requeue, set_aside},
        members,
    },
    kubernetes::RequestError,
    problem::{Cause, Problem},
    registration::{objects, retirement::Fate},
    telemetry::metrics::Registered,
};

/// An agent polls for its credential for 30 minutes. After that the copy is only a risk.
const CREDENTIAL_LIFETIME: Duration = Duration::from_secs(40 * 60);

pub struct Grant<'a> {
    pub context: &'a Context,
    pub request: &'a Registration,
    pub cluster: &'a Cluster,
    /// The Cluster's namespace.
    pub namespace: &'a str,
    /// The accounts that may collect the credential. Empty once their tokens have ended.
    pub readers: &'a [Key],
}

impl Grant<'_> {
    pub async fn carry_out(&self, fate: Fate, refusal: &mut Option<Problem>) -> Requeue {
        let Self { context, request, .. } = *self;
        if fate == Fate::Retire {
            return self.retire().await.map(|()| None);
        }
        // The Cluster controller makes the namespace, and that wakes us.
        if context.caches.namespaces.get(&Key::global(self.namespace)).is_none_or(|namespace| namespace.is_deleting) {
            return Ok(None);
        }
        let (problem, wake_up) = match set_aside(self.provide(fate).await)? {
            Ok(true) => (None, members::remaining(request.created, CREDENTIAL_LIFETIME)),
            Ok(false) => members::missing_token(context, &request.account(self.namespace), request.created),
            Err(problem) => (Some(problem), Some(RETRY)),
        };
        members::show_trouble(context, request.reference(), request.trouble.as_deref(), problem.as_ref()).await?;
        *refusal = problem.filter(|problem| problem.cause == Cause::ManagementError).or(refusal.take());
        Ok(wake_up)
    }

    /// Returns `false` while Kubernetes has not filled in the account's token.
    async fn provide(&self, fate: Fate) -> Result<bool, Failure> {
        let Self { context, request, cluster, .. } = *self;
        if request.owner_uid.as_deref() != Some(cluster.uid()) {
            let metadata = json!({
                "ownerReferences": [marks::owner_reference(&cluster.reference())],
                "annotations": {SEQUENCE_ANNOTATION: request.sequence.to_string()},
            });
            context.send(&Write::patch(request.reference(), json!({"metadata": metadata}))).await?;
        }
        let [account, permissions @ ..] = &objects::agent_access(request, &cluster.key, self.namespace);
        members::ensure(context, account).await?;
        let is_filled = members::request_member_token(context, &request.account(self.namespace)).await?;
        for permission in permissions {
            members::ensure(context, permission).await?;
        }
        let is_ready = is_filled && self.hand_over().await?;

        let is_granted = request.is_granted || (is_ready && fate == Fate::Current);
        let is_due = is_ready || members::remaining(request.created, members::PATIENCE).is_none();
        if (is_granted != request.is_granted || (request.cluster.is_none() && is_due))
            && let Some(revision) = context.caches.registrations.revision_if(&request.key, |it| it.uid == request.uid)
        {
            let status = json!({"clusterName": cluster.key.name(), "granted": is_granted.then_some(true)});
            context.send(&Write::patch_status(request.reference().id, status).at(revision)).await?;
        }
        Ok(is_ready)
    }

    /// The agent tries its credential once, at the moment it can read it. So this comes last.
    async fn hand_over(&self) -> Result<bool, Failure> {
        let Self { context, request, .. } = *self;
        let system_namespace = &context.options.system_namespace;
        let id = Kind::Secret.id(&objects::credential_key(request, system_namespace));
        let existing = context.caches.member(&id).filter(|member| member.owner.key == request.key);
        if members::remaining(request.created, CREDENTIAL_LIFETIME).is_none() {
            if let Some(expired) = existing {
                context.send(&Write::delete(id.with_uid(expired.uid))).await?;
            }
            return Ok(true);
        }
        if self.readers.is_empty() || context.caches.used_since(request, self.namespace).is_some() {
            return Ok(true);
        }
        // The requester chooses the name, so the Secret must prove to be ours before anyone may read it.
        if existing.is_none() {
            let Some(secret) = members::read_token(context, &request.account(self.namespace)).await? else {
                return Ok(false);
            };
            members::ensure(context, &objects::credential(request, system_namespace, &self.cluster.key, &secret))
                .await?;
            context.telemetry.metrics.count_registration(Registered::Granted);
            tracing::info!(cluster = %self.cluster.key, request = request.key.name(), "issued a credential");
        }
        for permission in objects::collection_access(request, system_namespace, self.readers) {
            members::ensure(context, &permission).await?;
        }
        Ok(true)
    }

    async fn retire(&self) -> Result<(), RequestError> {
        let Self { context, request, .. } = *self;
        let key = request.account_secret(self.namespace);
        let seems_unused =
            context.caches.secrets.get(&key).is_some() && context.caches.used_since(request, self.namespace).is_none();
        // An agent may be taking it up this very moment. First use changes the Secret, so the
        // precondition lets only one of us win.
        if seems_unused && let Some(secret) = context.get::<Secret>(&key).await? {
            if secret.label(LAST_USED_LABEL).is_some() {
                return Ok(());
            }
            context.send(&Write::delete(secret.reference()).at(secret.revision())).await?;
        }
        context.send(&Write::delete(request.reference())).await?;
        context.telemetry.metrics.count_registration(Registered::Retired);
        Ok(())
    }
}
