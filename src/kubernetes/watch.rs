//! kube's `watcher`, begun anew with a list after any failure.
//!
//! Left to itself it would resume a failing watch for ever, and its back-off starts over with each attempt at a list.

use std::time::{Duration, Instant};

use futures::{Stream, StreamExt as _, stream};
use kube::{
    api::ListParams,
    runtime::watcher::{self, Event},
};

use super::{
    client::{Client, Readable, Selector},
    error::{Answer, Fault, RequestError},
    layers::WATCH_SECONDS,
    lean::Lean,
};
use crate::{api::Kind, time};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(20);

pub fn watch<K: Readable>(
    client: &Client,
    selector: Selector,
) -> impl Stream<Item = Result<Event<Lean<K>>, RequestError>> + use<K> {
    let ListParams { label_selector, field_selector, limit: page_size, .. } = selector.params();
    let config = watcher::Config {
        label_selector,
        field_selector,
        page_size,
        timeout: Some(WATCH_SECONDS),
        ..Default::default()
    };
    let api = client.for_watch::<K>(selector.namespace);
    let start = move || watcher::watcher(api.clone(), config.clone()).boxed();
    let (mut events, mut failures, mut listed) = (start(), 0_u32, None);
    stream::poll_fn(move |task| {
        let event = std::task::ready!(events.poll_next_unpin(task));
        match &event {
            Some(Ok(Event::InitDone)) => listed = Some(Instant::now()),
            Some(Err(_)) => {
                // Only a whole list and a watch that lasts show that the trouble was over.
                if listed.take().is_some_and(|listed| listed.elapsed() > LAST_RETRY) {
                    failures = 0;
                }
                let (pause, next) = (time::jittered(time::backoff(FIRST_RETRY, failures, LAST_RETRY)), start());
                events = stream::once(tokio::time::sleep(pause)).filter_map(|()| async { None }).chain(next).boxed();
                failures = failures.saturating_add(1);
            }
            _ => {}
        }
        let request = || format!("watch {}", Kind::of::<K>().plural());
        event.map(|event| event.map_err(|error| RequestError { request: request(), fault: fault(error) })).into()
    })
}

fn fault(error: watcher::Error) -> Fault {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
    match error {
        WatchError(status) | WatchFailed(kube::Error::Api(status)) => {
            Answer { code: status.code, words: status.message, is_from_kubernetes: true, ..Answer::default() }.into()
        }
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        NoResourceVersion => Fault::unexpected(),
    }
}
