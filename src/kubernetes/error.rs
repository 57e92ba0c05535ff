//! Why a request failed, or a kubeconfig was refused.

use std::time::Duration;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// What is wrong with a kubeconfig. It never quotes a secret.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub fault: String,
    pub remedy: &'static str,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {request}: {fault}")]
pub struct RequestError {
    /// A verb and an object, such as `patch Deployment a/b`.
    pub request: String,
    pub fault: Fault,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// The API server said no.
    #[error("{message}")]
    Status { code: u16, message: String },
    /// Something answered, but not as Kubernetes does.
    #[error("the reply (HTTP {0}) is not from a Kubernetes API server")]
    Foreign(u16),
    #[error("the reply {0}")]
    TooLarge(#[from] crate::limits::Excess),
    #[error("no reply within {REQUEST_TIMEOUT:?}")]
    Timeout,
    #[error("{0}")]
    Transport(String),
    #[error("this replica does not hold the Leases")]
    NotLeading,
}

impl From<kube::Error> for Fault {
    fn from(error: kube::Error) -> Self {
        match &error {
            kube::Error::Service(cause) if cause.is::<tower::timeout::error::Elapsed>() => Self::Timeout,
            kube::Error::Service(cause) if let Some(fault) = cause.downcast_ref::<Self>() => fault.clone(),
            // serde's own message would quote the reply, which may be a Secret.
            kube::Error::SerdeError(_) | kube::Error::FromUtf8(_) => Self::Foreign(200),
            // Such as a name with a slash, which no object has.
            kube::Error::BuildRequest(cause) => Self::Status { code: 404, message: cause.to_string() },
            _ => Self::Transport(root_cause(&error)),
        }
    }
}

impl RequestError {
    pub fn undecodable(id: &crate::api::ObjectId) -> Self {
        Self { request: format!("read {id}"), fault: Fault::Foreign(200) }
    }

    pub fn code(&self) -> Option<u16> {
        match self.fault {
            Fault::Status { code, .. } | Fault::Foreign(code) => Some(code),
            _ => None,
        }
    }

    fn has_status(&self, expected: u16) -> bool {
        matches!(self.fault, Fault::Status { code, .. } if code == expected)
    }

    pub fn is_not_found(&self) -> bool {
        self.has_status(404)
    }

    /// The object exists already, or has changed since it was read.
    pub fn is_conflict(&self) -> bool {
        self.has_status(409)
    }

    /// Someone else has changed or deleted the object since we saw it.
    pub fn is_stale_view(&self) -> bool {
        self.is_conflict() || self.is_not_found()
    }

    pub fn is_not_leading(&self) -> bool {
        matches!(self.fault, Fault::NotLeading)
    }

    pub fn redact(&mut self, redact: impl Fn(&str) -> String) {
        if let Fault::Status { message, .. } = &mut self.fault {
            *message = crate::problem::printable(&redact(message), 1000);
        }
    }

    pub fn is_untrusted_certificate(&self) -> bool {
        matches!(&self.fault, Fault::Transport(message) if message.contains("invalid peer certificate"))
    }
}

/// The innermost cause, which is the one that says what happened.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
