//! Turns a failed downstream request into something that a user can act on.

use super::kubeconfig::Kubeconfig;
use crate::{
    agent::endpoint::public_url,
    api::{Key, Kind},
    problem::{Cause, Problem},
    runtime::error::RequestError,
};

/// Shorter values, such as `true`, would blot out ordinary words.
const MIN_SECRET_BYTES: usize = 6;

pub struct Explainer {
    server: String,
    kubeconfig_secret: Key,
    /// A server's message may repeat what we sent it.
    secrets: Vec<String>,
}

impl Explainer {
    pub fn new(kubeconfig: &Kubeconfig, kubeconfig_secret: &Key) -> Self {
        let mut explainer = Self {
            server: public_url(kubeconfig.server()),
            kubeconfig_secret: kubeconfig_secret.clone(),
            secrets: Vec::new(),
        };
        explainer.hide(kubeconfig.secrets());
        explainer
    }

    pub fn hide(&mut self, secrets: impl IntoIterator<Item = impl Into<String>>) {
        self.secrets.extend(secrets.into_iter().map(Into::into).filter(|secret| secret.len() >= MIN_SECRET_BYTES));
    }

    pub fn redact(&self, text: &str) -> String {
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
