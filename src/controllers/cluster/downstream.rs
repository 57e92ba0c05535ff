//! A connection to a downstream cluster, which turns a failed request into something that a user can act on.

use std::fmt::Display;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use serde::de::DeserializeOwned;

use crate::{
    agent::endpoint::{TlsMode, public_url},
    api::{Kind, ObjectExt, ObjectId},
    controllers::{context::Context, error::Failure, remedies},
    kubernetes::{Client, Refusal, RequestError, Transport, kubeconfig::Kubeconfig},
    problem::{Cause, Problem},
};

pub struct Downstream {
    pub client: Client,
    /// Whether it is the cluster that we run in. `None` if the two could not be compared.
    pub is_management: Option<bool>,
    pub server: String,
    /// Where the kubeconfig is, such as `Secret a/b`.
    source: String,
    /// A server's message may repeat what we sent it.
    secrets: Vec<String>,
}

/// Its UID identifies a cluster.
pub fn marker() -> ObjectId {
    Kind::Namespace.named("", "kube-system")
}

pub fn refused(source: impl Display, refusal: Refusal) -> Problem {
    Problem::new(Cause::InvalidKubeconfig, source, refusal.fault, refusal.remedy)
}

pub fn kubeconfig_text(secret: &Secret) -> &[u8] {
    secret.data.as_ref().and_then(|data| data.get("value")).map_or(&[], |value| &value.0)
}

pub fn kubeconfig_in(secret: &Secret, allowed_commands: &[String]) -> Result<Kubeconfig, Problem> {
    let parsed = match kubeconfig_text(secret) {
        bytes if bytes.trim_ascii().is_empty() => {
            Err(Refusal::new("key \"value\" is missing or empty", "Put the kubeconfig there."))
        }
        bytes => Kubeconfig::parse(bytes, allowed_commands),
    };
    parsed.map_err(|refusal| refused(secret.id(), refusal))
}

impl Downstream {
    pub async fn connect(
        context: &Context,
        source: String,
        kubeconfig: Kubeconfig,
        tls_mode: TlsMode,
        secrets: Vec<String>,
    ) -> Result<Self, Problem> {
        let (downstream, marker) = Self::open(context, source, kubeconfig, tls_mode, secrets, &marker()).await?;
        Ok(downstream.identified(context, marker))
    }

    /// Also returns the object that is read first.
    pub async fn open<T: DeserializeOwned>(
        context: &Context,
        source: String,
        mut kubeconfig: Kubeconfig,
        tls_mode: TlsMode,
        secrets: Vec<String>,
        first: &ObjectId,
    ) -> Result<(Self, Option<T>), Problem> {
        let client = |kubeconfig| Transport::multiplexed(kubeconfig).map(|it| context.downstream(it));
        let (own, server) = (client(kubeconfig.clone()), public_url(kubeconfig.server()));
        let own = own.map_err(|refusal| refused(&source, refusal))?;
        let mut downstream = Self { client: own, is_management: None, server, source, secrets: Vec::new() };
        downstream.hide(secrets);
        let mut reply = downstream.client.get_json(first).await;
        // Rancher puts its private CA in kubeconfigs even when a public one has signed its certificate.
        if reply.as_ref().is_err_and(RequestError::is_untrusted_certificate)
            && tls_mode == TlsMode::SystemStore
            && !std::mem::take(&mut kubeconfig.cluster.certificate_authority_data).is_empty()
            && let Ok(trusting_the_system) = client(kubeconfig)
            && let Ok(found) = trusting_the_system.get_json(first).await
        {
            (downstream.client, reply) = (trusting_the_system, Ok(found));
        }
        let found = reply.map_err(|error| downstream.explain(&error))?;
        Ok((downstream, found))
    }

    /// Compares the cluster's [`marker`] with the management cluster's.
    pub fn identified(self, context: &Context, theirs: Option<Namespace>) -> Self {
        let (theirs, ours) = (theirs.filter(|it| !it.uid().is_empty()), context.caches.namespaces.get(&marker().key));
        Self { is_management: theirs.zip(ours).map(|(theirs, ours)| *theirs.uid() == *ours.uid), ..self }
    }

    pub fn hide(&mut self, secrets: impl IntoIterator<Item = impl Into<String>>) {
        self.secrets
            .extend(secrets.into_iter().map(Into::into).flat_map(|secret| [BASE64_STANDARD.encode(&secret), secret]));
    }

    /// What the failure of a write means.
    pub fn failure(&self, mut error: RequestError) -> Failure {
        if error.is_stale_view() || error.is_not_leading() {
            // Someone else wrote first. The next check starts from what they left.
            error.fault.hide(&self.secrets);
            error.request = format!("{} on {}", error.request, self.server);
            return Failure::Transient(error);
        }
        self.explain(&error).into()
    }

    /// Whether [`Downstream::failure`] has made this error.
    pub fn has_given(&self, error: &RequestError) -> bool {
        error.request.ends_with(&self.server)
    }

    pub fn explain(&self, error: &RequestError) -> Problem {
        let mut error = error.clone();
        error.fault.hide(&self.secrets);
        remedies::of_downstream(&error, &self.server, &self.source)
    }
}
