//! Fleet's ClusterRegistrationToken.

use arcstr::ArcStr;
use jiff::Timestamp;

use super::{Key, Kind, RawObject, TROUBLE_ANNOTATION, pool};
use crate::{
    fleet::{duration::GoDuration, names, objectset::Owner},
    json::JsonExt,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    pub key: Key,
    pub uid: Box<str>,
    pub created: Timestamp,
    pub is_deleting: bool,
    pub lifetime: Lifetime,
    /// The Cluster whose import token this is.
    pub cluster: Option<Key>,
    pub status_secret: ArcStr,
    pub status_expires: Option<Timestamp>,
    pub trouble: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    Unset,
    Ttl(GoDuration),
    /// Older CRDs accept any text.
    Invalid,
}

impl Token {
    pub fn from_raw(raw: &RawObject) -> Self {
        let (key, status) = (raw.key(), RawObject::json(&raw.status));
        let spec = RawObject::json(&raw.spec);
        let lifetime = match &spec["ttl"] {
            serde_json::Value::Null => Lifetime::Unset,
            ttl => ttl.text("").parse().map_or(Lifetime::Invalid, Lifetime::Ttl),
        };
        Self {
            uid: raw.uid().into(),
            created: raw.created(),
            is_deleting: raw.is_deleting(),
            lifetime,
            cluster: raw.owner(Kind::Cluster).map(|owner| key.sibling(&owner.name).shared()),
            status_secret: pool::shared(status.text("/secretName")),
            status_expires: status.time("/expires"),
            trouble: raw.annotation(TROUBLE_ANNOTATION).map(Box::from),
            key,
        }
    }

    /// When the token ends. Without a positive TTL it never does.
    pub fn expiry(&self) -> Option<Timestamp> {
        let Lifetime::Ttl(ttl) = self.lifetime else { return None };
        self.created.checked_add(ttl.positive()?).ok()
    }

    /// What the status shows: Fleet also gives a time for a TTL of zero.
    pub fn stated_expiry(&self) -> Option<Timestamp> {
        let end = self.expiry().or(matches!(self.lifetime, Lifetime::Ttl(_)).then_some(self.created))?;
        Timestamp::from_second(end.as_second()).ok()
    }

    pub fn is_live(&self, now: Timestamp) -> bool {
        !self.is_deleting && self.lifetime != Lifetime::Invalid && self.expiry().is_none_or(|end| end > now)
    }

    pub fn account(&self) -> Key {
        self.key.sibling(&names::account(self.key.name(), &self.uid))
    }

    pub fn as_owner(&self) -> Owner<'_> {
        Owner { kind: Kind::ClusterRegistrationToken, key: &self.key, uid: &self.uid }
    }
}
