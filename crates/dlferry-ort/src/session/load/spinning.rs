//! Limits how long the idle threads of a session spin.
//!
//! Each session has its own thread pool. By default, its threads spin for tens of milliseconds
//! after their last task, and take cores from the next session or from the caller. dlferry limits
//! the spin to 100 µs, which covers most gaps between the nodes of a run and between short runs.
//!
//! The alternatives measure slower. A global pool still spins during the caller's work, ignores
//! `threads`, has no threads in a forked child, and cannot be added to a program's own environment.
//! `session.force_spinning_stop` adds a wake-up to every run, and still spins after a load and
//! during a run's serial nodes, where it slows concurrent sessions.

use crate::SessionOptions;

const SPIN_DURATION_MICROSECONDS: &str = "100";
/// The first minor version of ONNX Runtime that reads the `spin_duration_us` keys.
const SPIN_DURATION_MIN_VERSION: u32 = 26;
const STOP_SPINNING_KEY: &str = "session.force_spinning_stop";
const POOL_KEY_PREFIXES: [&str; 2] = ["session.intra_op.", "session.inter_op."];

/// Adds the configuration keys that limit spinning, for each pool whose spinning `options` does not
/// configure. `minor_version` is ONNX Runtime's, if it is known.
pub(super) fn limit_spinning(options: &mut SessionOptions, minor_version: Option<u32>) {
    if options.config.contains_key(STOP_SPINNING_KEY) {
        return;
    }
    let [intra_op, inter_op] = POOL_KEY_PREFIXES.map(|prefix| {
        let is_spin_key = |key: &String| key.starts_with(prefix) && key.contains("spin");
        (!options.config.keys().any(is_spin_key)).then_some(prefix)
    });
    if minor_version.is_some_and(|minor| minor >= SPIN_DURATION_MIN_VERSION) {
        for prefix in intra_op.into_iter().chain(inter_op) {
            let key = format!("{prefix}spin_duration_us");
            options.config.insert(key, SPIN_DURATION_MICROSECONDS.into());
        }
    } else if intra_op.is_some() {
        options.config.insert(STOP_SPINNING_KEY.into(), "1".into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_added_keys(user_keys: &[&str], minor_version: Option<u32>) -> Vec<String> {
        let options = SessionOptions::new();
        let mut options = user_keys.iter().fold(options, |options, &key| options.config(key, "7"));
        limit_spinning(&mut options, minor_version);
        options.config.into_iter().filter(|(_, value)| value != "7").map(|(key, _)| key).collect()
    }

    #[test]
    fn limit_spinning_stops_spinning_on_old_or_unknown_version() {
        for minor_version in [Some(25), None] {
            assert_eq!(list_added_keys(&[], minor_version), [STOP_SPINNING_KEY]);
            assert!(
                list_added_keys(&["session.intra_op.allow_spinning"], minor_version).is_empty()
            );
        }
    }

    #[test]
    fn limit_spinning_skips_configured_pool() {
        let added_keys = list_added_keys(&["session.inter_op.allow_spinning"], Some(26));
        assert_eq!(added_keys, ["session.intra_op.spin_duration_us"]);
    }
}
