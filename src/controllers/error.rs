//! How a reconcile ends.

use std::time::Duration;

use super::remedies;
use crate::{kubernetes::RequestError, problem::Problem};

/// When to try again after a problem whose end no watch will show.
pub const RETRY: Duration = Duration::from_secs(30);

/// When to reconcile again if nothing changes, if ever. An error is retried with a back-off.
pub type Requeue = Result<Option<Duration>, RequestError>;

/// Why a reconcile stopped.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It will not pass by itself, so the user must hear of it.
    #[error(transparent)]
    Problem(Problem),
    /// A request that is worth repeating. It is reported only if it keeps failing.
    #[error(transparent)]
    Transient(RequestError),
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        match error.code() {
            Some(400 | 403 | 413 | 422) => Self::Problem(remedies::of_management(&error)),
            _ => Self::Transient(error),
        }
    }
}

/// Sets a problem aside to be reported, and leaves a transient error to `?`.
pub fn set_aside<T>(result: Result<T, Failure>) -> Result<Result<T, Problem>, RequestError> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Failure::Problem(problem)) => Ok(Err(problem)),
        Err(Failure::Transient(error)) => Err(error),
    }
}
