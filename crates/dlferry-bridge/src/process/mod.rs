//! Process-wide state that stays valid in a forked child.

pub(crate) mod fork;
