//! The only rules by which a request is sent again. All other failures go back to the reconcile, which starts anew.
//!
//! kube's `RetryPolicy` waits for minutes, repeats writes that may have been carried out, and forgets a `Retry-After`
//! when it gives up.

use std::{
    collections::HashMap,
    sync::LazyLock,
    time::{Duration, Instant},
};

use http::{Method, Request, Response};
use hyper::body::Bytes;
use parking_lot::Mutex;
use tokio::time::sleep_until;
use tower::ServiceExt as _;

use super::call::Next;
use crate::{
    digest::Digest,
    kubernetes::{error::Fault, slots, transport::Body},
    time,
};

/// A request that is put off for longer fails, so that users hear of it within a minute.
const PATIENCE: Duration = Duration::from_secs(20);
/// For a 429 that names no time.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_mins(10);

/// Pod admission learns of a new PriorityClass a moment after it is created.
const UNKNOWN_CLASS: &str = "no PriorityClass with name";
const CLASS_RETRIES: u32 = 10;
const CLASS_RETRY: Duration = Duration::from_millis(100);

/// Until when each client and path must wait, and who said so. It outlasts the client, which is made for one check.
static WAITS: LazyLock<Mutex<Waits>> = LazyLock::new(Mutex::default);
type Waits = HashMap<(Digest, String), (Instant, Fault)>;

/// The server has not carried out a request that it puts off, so a write can be repeated too.
fn wait_asked_for(fault: &Fault, attempts: u32) -> Option<Duration> {
    let answer = fault.answer()?;
    let own = time::backoff(FIRST_WAIT, attempts, PATIENCE);
    let wait = match (answer.code, answer.retry_after) {
        (429 | 500.., Some(asked)) => asked.clamp(FIRST_WAIT, LONGEST_WAIT),
        (429, None) => own,
        _ => return None,
    };
    // Never sooner than asked, and not all at once.
    Some(wait + FIRST_WAIT.mul_f64(rand::random()))
}

/// Only a wait for a downstream cluster lends its slot. Other reconciles would need the management cluster too.
pub async fn patiently(
    request: Request<Bytes>,
    next: Next,
    client: Digest,
    is_downstream: bool,
) -> Result<Response<Body>, Fault> {
    let (key, deadline) = ((client, request.uri().path().to_owned()), Instant::now() + PATIENCE);
    let (mut attempts, mut may_reconnect) = (0, request.method() == Method::GET);
    loop {
        let wait = WAITS.lock().get(&key).cloned();
        match wait {
            Some((until, fault)) if until > deadline => return Err(fault),
            Some((until, _)) if is_downstream => slots::lend(slots::BRIEF, sleep_until(until.into())).await,
            Some((until, _)) => sleep_until(until.into()).await,
            None => {}
        }
        match next.clone().oneshot(request.clone()).await {
            // The server may close an idle connection just as we use it.
            Err(Fault::Dropped(_)) if std::mem::take(&mut may_reconnect) => {}
            Err(fault) if let Some(wait) = wait_asked_for(&fault, attempts) => {
                let (mut waits, now) = (WAITS.lock(), Instant::now());
                waits.retain(|_, (until, _)| *until > now);
                waits.insert(key.clone(), (now + wait, fault));
                attempts += 1;
            }
            Err(Fault::Answered(answer)) if answer.words.contains(UNKNOWN_CLASS) && attempts < CLASS_RETRIES => {
                tokio::time::sleep(CLASS_RETRY).await;
                attempts += 1;
            }
            reply => return reply,
        }
    }
}
