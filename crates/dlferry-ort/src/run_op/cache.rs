//! An LRU cache of the sessions of [`run_op`](super::run_op).
//!
//! Creating or dropping a session, or dropping a key, runs custom operator code, which may call
//! `run_op` again. These operations therefore run while the cache is unlocked. A fork waits for the
//! lock, so the lock is never held in a child process.

use std::num::NonZeroUsize;

use dlferry_bridge::internal::StaticLock;
use lru::LruCache;

use super::key::SessionKey;
use crate::Session;

const MAX_SESSIONS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// A larger model has large attributes, which a cached session would keep alive.
const MAX_MODEL_BYTES: usize = 256 << 10;

/// The cache is created by the first insertion, because `LruCache::new` is not `const`.
static SESSIONS: StaticLock<Option<LruCache<SessionKey, Session>>> = StaticLock::new(None);

/// Returns the session for `key`, and marks it as the most recently used.
pub(super) fn get_session(key: &SessionKey) -> Option<Session> {
    let mut sessions = SESSIONS.lock();
    sessions.as_mut()?.get(key).cloned()
}

/// Caches `session`, unless its model exceeds `MAX_MODEL_BYTES`.
pub(super) fn insert_session(key: SessionKey, session: &Session) {
    if key.model.len() > MAX_MODEL_BYTES {
        return;
    }
    let mut sessions = SESSIONS.lock();
    let cache = sessions.get_or_insert_with(|| LruCache::new(MAX_SESSIONS));
    // Unlike `put`, `push` returns the evicted entry instead of dropping it under the lock.
    let evicted = cache.push(key, session.clone());
    drop(sessions);
    drop(evicted);
}
