//! One copy of each name that the caches hold. A Cluster's name alone would otherwise be kept a dozen times.

use std::{collections::HashSet, sync::LazyLock};

use arcstr::ArcStr;
use parking_lot::Mutex;

/// An unused text stays until the pool is full, so long ones are kept out.
const MAX_BYTES: usize = 4096;

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);

pub fn shared(text: &str) -> ArcStr {
    POOL.lock().shared(text)
}

#[derive(Default)]
struct Pool(HashSet<ArcStr>);

impl Pool {
    fn shared(&mut self, text: &str) -> ArcStr {
        if text.is_empty() || text.len() > MAX_BYTES {
            return text.into();
        }
        if let Some(known) = self.0.get(text) {
            return known.clone();
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|text| ArcStr::strong_count(text) > Some(1));
            // Without room to spare, the next few texts would each cost a sweep.
            self.0.reserve(self.0.len() / 8);
        }
        let new = ArcStr::from(text);
        self.0.insert(new.clone());
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_stays_shared_while_it_is_used_and_no_longer() {
        let mut pool = Pool::default();
        let kept = pool.shared("kept");
        (0..10_000).for_each(|number| drop(pool.shared(&number.to_string())));
        assert!(ArcStr::ptr_eq(&kept, &pool.shared("kept")));
        assert!(pool.0.len() < 10, "{}", pool.0.len());
    }
}
