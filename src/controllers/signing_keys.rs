//! What token reviews have shown about the management cluster's service-account signing keys.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{api::Key, digest::Digest};

/// A key changes only with a restart of the API server, which takes longer. So in a burst of
/// imports one review vouches for many tokens.
const VOUCHES_FOR: Duration = Duration::from_secs(2);
/// If the controller manager still signs with the dead key, a new token is no better than the last.
const BETWEEN_REPLACEMENTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct SigningKeys {
    accepted: Mutex<HashMap<Digest, Instant>>,
    refused: Mutex<Option<Digest>>,
    /// When each account's token was last replaced.
    replaced: Mutex<HashMap<Key, Instant>>,
}

/// A token's header names the key that signed it.
fn key_of(token: &str) -> Digest {
    Digest::of(token.split('.').next().unwrap_or_default())
}

impl SigningKeys {
    pub fn vouches_for(&self, token: &str) -> bool {
        self.accepted.lock().get(&key_of(token)).is_some_and(|at| at.elapsed() < VOUCHES_FOR)
    }

    pub fn note_accepted(&self, token: &str) {
        self.accepted.lock().insert(key_of(token), Instant::now());
    }

    /// For a token from one of our own Secrets. Returns whether its key is news.
    pub fn note_refused(&self, token: &str) -> bool {
        self.refused.lock().replace(key_of(token)) != Some(key_of(token))
    }

    pub fn is_known_dead(&self, token: &str) -> bool {
        self.last_refused() == Some(key_of(token))
    }

    /// The key that was last found dead. Whatever was checked before it changed must be checked again.
    pub fn last_refused(&self) -> Option<Digest> {
        *self.refused.lock()
    }

    /// Returns whether the account's token may be replaced now, and if so counts that as done.
    pub fn book_replacement(&self, account: &Key) -> bool {
        let mut replaced = self.replaced.lock();
        replaced.retain(|_, at| at.elapsed() < BETWEEN_REPLACEMENTS);
        !replaced.contains_key(account) && replaced.insert(account.clone(), Instant::now()).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_review_speaks_for_the_tokens_of_its_key_alone() {
        let keys = SigningKeys::default();
        keys.note_accepted("new.one.signature");
        assert!(keys.vouches_for("new.two.signature") && !keys.vouches_for("old.one.signature"));
        assert!(keys.note_refused("old.one.signature") && !keys.note_refused("old.two.signature"));
    }

    #[test]
    fn a_token_is_not_replaced_twice_in_a_row() {
        let (keys, [one, two]) = (SigningKeys::default(), ["one", "two"].map(Key::global));
        assert!(keys.book_replacement(&one) && !keys.book_replacement(&one) && keys.book_replacement(&two));
    }
}
