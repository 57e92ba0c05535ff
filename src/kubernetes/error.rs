//! Why a request failed, or a kubeconfig was refused.

use std::{error::Error, fmt, io, time::Duration};

use rustix::io::Errno;

use crate::{limits::Excess, problem::printable};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Shorter values, such as `true`, would blot out ordinary words.
const MIN_SECRET_BYTES: usize = 6;

/// What is wrong with a kubeconfig. It never quotes a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub fault: String,
    pub remedy: &'static str,
}

impl Refusal {
    pub fn new(fault: impl Into<String>, remedy: &'static str) -> Self {
        Self { fault: fault.into(), remedy }
    }

    pub fn malformed(fault: impl Into<String>) -> Self {
        Self::new(fault, "Store the output of `kubectl config view --minify --flatten` there.")
    }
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
    #[error("{0}")]
    Answered(Box<Answer>),
    #[error("the reply {0}")]
    TooLarge(#[from] Excess),
    #[error("no reply within {REQUEST_TIMEOUT:?}")]
    Timeout,
    #[error("{0}")]
    Transport(String),
    /// A connection that was open has ended.
    #[error("{0}")]
    Dropped(String),
    #[error("the server's certificate {0}")]
    Untrusted(String),
    #[error("proxy {0}")]
    Proxy(String),
    #[error("the operator has run out of file descriptors")]
    OutOfFiles,
    #[error("{0}")]
    InvalidName(String),
    #[error("{}", .0.fault)]
    Kubeconfig(Refusal),
    #[error("this replica does not hold the Leases")]
    NotLeading,
}

/// A reply that is not what we asked for.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub code: u16,
    pub words: String,
    /// A proxy, a balancer or a login page may answer in its place.
    pub is_from_kubernetes: bool,
    /// The name of the object that Kubernetes speaks of.
    pub object: Option<String>,
    pub retry_after: Option<Duration>,
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { code, words, .. } = self;
        match (self.is_from_kubernetes, words.is_empty()) {
            (true, true) => write!(f, "HTTP {code}"),
            (true, false) => f.write_str(&printable(words, 1000)),
            (false, true) => write!(f, "the reply (HTTP {code}) is not from a Kubernetes API server"),
            (false, false) => {
                write!(f, "the reply (HTTP {code}) is not from a Kubernetes API server: {}", printable(words, 300))
            }
        }
    }
}

impl From<Answer> for Fault {
    fn from(answer: Answer) -> Self {
        Self::Answered(Box::new(answer))
    }
}

impl From<kube::Error> for Fault {
    fn from(error: kube::Error) -> Self {
        match error {
            // serde's own message would quote the reply, which may be a Secret.
            kube::Error::SerdeError(_) | kube::Error::FromUtf8(_) => Self::unexpected(),
            // Such as a name with a slash, which no object has.
            kube::Error::BuildRequest(cause) => Self::InvalidName(cause.to_string()),
            other => Self::of_connection(&other, true),
        }
    }
}

/// The error and its causes. The `source` of an `io::Error` or a rustls error skips the one that it wraps.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match (error.downcast_ref::<io::Error>(), error.downcast_ref()) {
        (Some(error), _) => error.get_ref().map(|inner| inner as _),
        (_, Some(rustls::Error::Other(other))) => Some(&*other.0),
        _ => error.source(),
    })
}

impl Fault {
    /// A success whose body is not the object or the list.
    pub fn unexpected() -> Self {
        Answer { code: 200, ..Answer::default() }.into()
    }

    pub fn of_connection(error: &(dyn Error + 'static), was_open: bool) -> Self {
        let root = causes(error).last().unwrap_or(error);
        match (
            causes(error).find_map(|cause| cause.downcast_ref::<Self>()),
            root.downcast_ref().and_then(Errno::from_io_error),
        ) {
            (Some(fault), _) => fault.clone(),
            (_, Some(Errno::MFILE | Errno::NFILE)) => Self::OutOfFiles,
            _ if was_open => Self::Dropped(root.to_string()),
            _ => Self::Transport(root.to_string()),
        }
    }

    /// What goes wrong on the way to a proxy, or in it, says nothing about the server.
    pub fn of_proxy(address: &http::Uri, error: &(dyn Error + 'static)) -> Self {
        match Self::of_connection(error, false) {
            Self::OutOfFiles => Self::OutOfFiles,
            fault => Self::Proxy(format!("{}: {fault}", address.to_string().trim_end_matches('/'))),
        }
    }

    pub fn answer(&self) -> Option<&Answer> {
        if let Self::Answered(answer) = self { Some(answer) } else { None }
    }

    /// Whether Kubernetes itself gave this code, about some object. A webhook's denial can have any code.
    pub fn is_about_object(&self, code: u16) -> bool {
        self.answer().is_some_and(|it| it.code == code && it.is_from_kubernetes && it.object.is_some())
    }

    /// Whether it is certain that there is no object of this name.
    pub fn is_absent(&self, name: &str) -> bool {
        let is_named = self.answer().is_some_and(|answer| answer.object.as_deref() == Some(name));
        (is_named && self.is_about_object(404)) || matches!(self, Self::InvalidName(_))
    }

    /// A server's message may repeat what we sent it.
    pub fn hide(&mut self, secrets: &[String]) {
        let Self::Answered(answer) = self else { return };
        for secret in secrets.iter().filter(|secret| secret.len() >= MIN_SECRET_BYTES) {
            answer.words = answer.words.replace(secret, "[hidden]");
        }
    }
}

impl RequestError {
    pub fn undecodable(id: &crate::api::ObjectId) -> Self {
        Self { request: format!("read {id}"), fault: Fault::unexpected() }
    }

    /// The status code, if Kubernetes itself gave it.
    pub fn code(&self) -> Option<u16> {
        self.fault.answer().filter(|answer| answer.is_from_kubernetes).map(|answer| answer.code)
    }

    /// Whether Kubernetes itself says that it does not serve the kind.
    pub fn is_unknown_kind(&self) -> bool {
        self.code() == Some(404) && !self.is_not_found()
    }

    pub fn is_not_found(&self) -> bool {
        self.fault.is_about_object(404)
    }

    /// The object exists already, or has changed since it was read.
    pub fn is_conflict(&self) -> bool {
        self.fault.is_about_object(409)
    }

    /// Someone else has changed or deleted the object since we saw it.
    pub fn is_stale_view(&self) -> bool {
        self.is_conflict() || self.is_not_found()
    }

    pub fn is_not_leading(&self) -> bool {
        matches!(self.fault, Fault::NotLeading)
    }

    pub fn is_untrusted_certificate(&self) -> bool {
        matches!(self.fault, Fault::Untrusted(_))
    }
}
