//! A connection to a downstream cluster, which turns a failed request into something that a user can act on.

use k8s_openapi::api::core::v1::Namespace;

use crate::{
    agent::{
        endpoint::{TlsMode, public_url},
        settings::Settings,
        workload,
    },
    api::{Key, Kind, ObjectExt},
    controllers::{context::Context, error::Failure},
    kubernetes::{Client, Refusal, RequestError, kubeconfig::Kubeconfig},
    problem::{Cause, Problem},
};

/// Shorter values, such as `true`, would blot out ordinary words.
const MIN_SECRET_BYTES: usize = 6;

pub struct Downstream {
    pub client: Client,
    /// Whether it is the cluster that we run in. `None` if the two could not be compared.
    pub is_management: Option<bool>,
    server: String,
    kubeconfig_secret: Key,
    /// A server's message may repeat what we sent it.
    secrets: Vec<String>,
}

pub fn refused(secret: &Key, refusal: Refusal) -> Problem {
    Problem::new(Cause::InvalidKubeconfig, Kind::Secret.id(secret), refusal.fault, refusal.remedy)
}

impl Downstream {
    pub async fn connect(
        context: &Context,
        secret: &Key,
        mut kubeconfig: Kubeconfig,
        settings: &Settings,
    ) -> Result<Self, Problem> {
        let client = context.downstream(kubeconfig.client().await.map_err(|refusal| refused(secret, refusal))?);
        let (server, kubeconfig_secret) = (public_url(kubeconfig.server()), secret.clone());
        let mut downstream = Self { client, is_management: None, server, kubeconfig_secret, secrets: Vec::new() };
        downstream.hide(kubeconfig.secrets().chain(workload::variables(&settings.env).map(|(_, value)| value)));
        // Its UID identifies a cluster.
        let marker = Key::global("kube-system");
        let mut reply = downstream.client.get::<Namespace>(&marker).await;
        // Rancher puts its private CA in kubeconfigs even when a public one has signed its certificate.
        if reply.as_ref().is_err_and(RequestError::is_untrusted_certificate)
            && *settings.tls_mode == TlsMode::SystemStore
            && kubeconfig.cluster.certificate_authority_data.take().is_some()
            && let Ok(trusting_the_system) = kubeconfig.client().await.map(|client| context.downstream(client))
            && let Ok(found) = trusting_the_system.get(&marker).await
        {
            (downstream.client, reply) = (trusting_the_system, Ok(found));
        }
        let theirs = reply.map_err(|error| downstream.explain(&error))?.filter(|theirs| !theirs.uid().is_empty());
        downstream.is_management =
            theirs.zip(context.caches.namespaces.get(&marker)).map(|(theirs, ours)| *theirs.uid() == *ours.uid);
        Ok(downstream)
    }

    pub fn hide(&mut self, secrets: impl IntoIterator<Item = impl Into<String>>) {
        self.secrets.extend(secrets.into_iter().map(Into::into).filter(|secret| secret.len() >= MIN_SECRET_BYTES));
    }

    /// What the failure of a write means.
    pub fn failure(&self, mut error: RequestError) -> Failure {
        if error.is_stale_view() || error.is_not_leading() {
            // Someone else wrote first. The next check starts from what they left.
            error.redact(|text| self.redact(text));
            return Failure::Transient(error);
        }
        self.explain(&error).into()
    }

    fn redact(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }

    pub fn explain(&self, error: &RequestError) -> Problem {
        let secret = Kind::Secret.id(&self.kubeconfig_secret);
        let fault = self.redact(&error.to_string());
        let (cause, remedy) = match error.code() {
            Some(401) => (Cause::Unauthorized, format!("Renew the credentials in {secret}.")),
            Some(403) if fault.contains(" cannot ") || fault.contains("attempting to grant") => {
                (Cause::Unauthorized, format!("The user in {secret} needs cluster-admin."))
            }
            Some(400 | 403 | 409 | 413 | 415 | 422) => {
                (Cause::Rejected, "Change the agent's settings, or the cluster's admission policy.".to_owned())
            }
            _ => (Cause::Unreachable, format!("Check that the cluster is up, and the server and CA in {secret}.")),
        };
        Problem::new(cause, format_args!("Cluster API {}", self.server), fault, &remedy)
    }
}
