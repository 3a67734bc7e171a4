//! Ownership of a tensor's memory, and write access to it.
//!
//! The *base* tensor is the one that was created from the memory, and it stores the memory's
//! [`Owner`]. A reshaped or sliced tensor stores an `Arc` of the base, so the memory is freed when
//! the last such tensor is dropped.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic},
};

use dlpark::AllocationDeleter;

use super::descriptor::Descriptor;
use crate::memory::allocation::Allocation;

/// The write permission of the memory that a tensor is created from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// The memory must not be written.
    ReadOnly,
    /// The memory must not be written, and a consumer known to ignore DLPack's read-only flag gets
    /// a copy. `ReadOnly` memory is shared with every consumer, since the caller requested sharing.
    #[doc(hidden)]
    Protected,
    /// Foreign code may write to the memory. Rust code gets `&mut` access only to a copy.
    Writable,
    /// Only the tensor may write to the memory, and only while it has no clone.
    Exclusive,
}

/// The fields of a tensor. They are behind one `Arc`, so cloning or moving a tensor copies one
/// word.
pub(crate) struct TensorInner {
    pub descriptor: Descriptor,
    pub access: Access,
    pub owner: Owner,
}

/// The object that keeps a tensor's memory alive.
#[expect(dead_code, reason = "some owners are stored only to be dropped")]
pub(crate) enum Owner {
    /// Memory that this crate allocated.
    Allocation(Allocation),
    /// The base tensor that this tensor is a view of. A base is never a view itself.
    Base(Arc<TensorInner>),
    /// A DLPack deleter, or a closure that drops a caller-supplied owner.
    Foreign(AllocationDeleter),
    /// An owner that is recovered by downcasting: a `Vec` or array for `into_vec` and
    /// `into_ndarray`, or a device tensor with its `DeviceOwner`.
    Boxed(Box<dyn Any + Send + Sync>),
}

impl TensorInner {
    /// Returns the base tensor if this tensor is a view, and otherwise `self`.
    pub fn get_base(self: &Arc<Self>) -> &Arc<Self> {
        if let Owner::Base(base) = &self.owner { base } else { self }
    }

    /// Returns `true` if no other tensor references the same memory.
    #[inline]
    pub fn is_unique(self: &Arc<Self>) -> bool {
        let is_unique = Arc::strong_count(self) == 1 && Arc::strong_count(self.get_base()) == 1;
        // The fence orders reads through dropped clones before later writes through this tensor.
        atomic::fence(atomic::Ordering::Acquire);
        is_unique
    }

    /// Returns the memory's owner if access is `Exclusive` and no other tensor references it.
    pub fn get_exclusive_owner(self: &mut Arc<Self>) -> Option<&mut Owner> {
        let shared = Arc::get_mut(self)?;
        if shared.access != Access::Exclusive {
            return None;
        }
        match &mut shared.owner {
            Owner::Base(base) => Some(&mut Arc::get_mut(base)?.owner),
            owner => Some(owner),
        }
    }
}

impl Owner {
    pub fn from_foreign(owner: impl Send + 'static) -> Self {
        // The owner may be dropped inside a DLPack deleter, and a panic must not unwind into C.
        Self::Foreign(AllocationDeleter::new(move || {
            let _ = catch_unwind(AssertUnwindSafe(move || drop(owner)));
        }))
    }
}
