//! Waiting for conditions.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

/// Generous, because it only matters when a test fails.
const PATIENCE: Duration = Duration::from_secs(90);

/// What a condition may return: `true` or `Some` ends the wait.
pub trait Outcome {
    type Value;
    fn value(self) -> Option<Self::Value>;
}

impl Outcome for bool {
    type Value = ();
    fn value(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;
    fn value(self) -> Self {
        self
    }
}

fn poll<O: Outcome>(limit: Duration, mut condition: impl FnMut() -> O) -> Option<O::Value> {
    let started = Instant::now();
    loop {
        let value = condition().value();
        if value.is_some() || started.elapsed() > limit {
            return value;
        }
        std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(15), Duration::from_millis(500)));
    }
}

#[track_caller]
pub fn within<O: Outcome>(limit: Duration, what: &str, condition: impl FnMut() -> O) -> O::Value {
    match poll(limit, condition) {
        Some(value) => value,
        None => panic!("waited {limit:?} in vain until {what}"),
    }
}

#[track_caller]
pub fn until<O: Outcome>(what: &str, condition: impl FnMut() -> O) -> O::Value {
    within(PATIENCE, what, condition)
}

#[track_caller]
pub fn until_equal<T: PartialEq<U> + Debug, U: Debug>(expected: U, mut actual: impl FnMut() -> T) {
    if poll(PATIENCE, || actual() == expected).is_none() {
        panic!("waited in vain for {expected:?}, and still see {:?}", actual());
    }
}
