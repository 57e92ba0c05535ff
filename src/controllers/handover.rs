//! Passes a new token's values to the reconcile that waits for them, which spares it a read.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;

/// By the token's UID. Values that nobody waits for are not kept.
#[derive(Default)]
pub struct Handover(Mutex<HashMap<String, oneshot::Sender<Value>>>);

impl Handover {
    pub fn expect(&self, token_uid: &str) -> oneshot::Receiver<Value> {
        let ((sender, receiver), mut waiting) = (oneshot::channel(), self.0.lock());
        waiting.retain(|_, sender| !sender.is_closed());
        waiting.insert(token_uid.to_owned(), sender);
        receiver
    }

    pub fn offer(&self, token_uid: &str, values: Value) {
        if let Some(sender) = self.0.lock().remove(token_uid) {
            let _ = sender.send(values);
        }
    }
}
