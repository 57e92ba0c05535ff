//! One copy of each name that the caches hold. A Cluster's name alone would otherwise be kept a dozen times.

use std::{collections::HashSet, sync::LazyLock};

use arcstr::ArcStr;
use parking_lot::Mutex;

/// Texts that nobody uses are dropped each time the pool has grown by this much, and by an eighth.
const SWEEP_BYTES: usize = 16 << 10;

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);

pub fn shared(text: &str) -> ArcStr {
    POOL.lock().shared(text)
}

#[derive(Default)]
struct Pool {
    texts: HashSet<ArcStr>,
    /// What the last sweep left.
    kept_bytes: usize,
    added_bytes: usize,
}

impl Pool {
    fn shared(&mut self, text: &str) -> ArcStr {
        if let Some(known) = self.texts.get(text) {
            return known.clone();
        }
        self.added_bytes += text.len();
        if self.added_bytes > SWEEP_BYTES.max(self.kept_bytes / 8) {
            self.texts.retain(|text| ArcStr::strong_count(text) > Some(1));
            (self.kept_bytes, self.added_bytes) = (self.texts.iter().map(|text| text.len()).sum(), 0);
        }
        let new = ArcStr::from(text);
        self.texts.insert(new.clone());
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
        (0..10_000).for_each(|number| drop(pool.shared(&format!("{number:1024}"))));
        assert!(ArcStr::ptr_eq(&kept, &pool.shared("kept")));
        assert!(pool.texts.len() <= SWEEP_BYTES / 1024 + 2, "{}", pool.texts.len());
    }
}
