//! The custom operators of one session.
//!
//! ONNX Runtime retains only one version per operator name, regardless of the model's opset. The
//! registry therefore selects the operators by version, and registers only those.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, btree_map::Entry};

use dlferry_bridge::{Error, Result, bail};

use super::{CustomOp, Usage, callbacks::NativeOp};
use crate::{
    Runtime,
    api::{Owned, call, create, sys, to_c_string},
};

/// Owns the operator tables and domains that ONNX Runtime references during a session's lifetime.
#[derive(Default)]
pub(crate) struct Registry {
    domains: BTreeMap<String, Owned<sys::OrtCustomOpDomain>>,
    #[expect(clippy::vec_box, reason = "ONNX Runtime stores their addresses")]
    ops: Vec<Box<NativeOp>>,
}

impl Registry {
    /// Registers with `options` each operator of `ops` that supports the model's opset version.
    ///
    /// # Safety
    /// The registry must outlive every session that is created from `options`.
    pub unsafe fn new(
        ops: &[CustomOp],
        usages: &[Usage],
        options: &Owned<sys::OrtSessionOptions>,
        runtime: &Runtime,
    ) -> Result<Self> {
        let mut registry = Self::default();
        for (op, usage) in ops.iter().zip(usages) {
            registry
                .register_op(op, ops, usage, runtime)
                .map_err(|error| error.context(op.format_label()))?;
        }
        for domain in registry.domains.values() {
            // SAFETY: `options` and `domain` are valid.
            unsafe { call!(AddCustomOpDomain(options.ptr(), domain.ptr()))? };
        }
        Ok(registry)
    }

    fn register_op(
        &mut self,
        op: &CustomOp,
        all_ops: &[CustomOp],
        usage: &Usage,
        runtime: &Runtime,
    ) -> Result<()> {
        op.check_declaration()?;
        let mut overloads =
            all_ops.iter().filter(|other| (&other.domain, &other.name) == (&op.domain, &op.name));
        match usage.version {
            Some(version) if !op.versions.contains(&version) => {
                if usage.is_called && !overloads.any(|other| other.versions.contains(&version)) {
                    bail!(
                        Unsupported,
                        "the model imports version {version}, which is outside the \
                         supported range {:?}",
                        op.versions
                    );
                }
                return Ok(());
            }
            // A model that does not import the domain calls none of the overloads.
            None if overloads.any(|other| other.versions != op.versions) => return Ok(()),
            _ => {}
        }
        let provider =
            op.provider.as_deref().map(|name| runtime.resolve_provider_name(name)).transpose()?;
        let native = NativeOp::new(op, provider.as_deref(), usage)?;
        // SAFETY: ONNX Runtime copies the name, and the boxed table has a stable address.
        unsafe {
            let domain = match self.domains.entry(op.domain.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(create!(CreateCustomOpDomain(to_c_string(&op.domain)?.as_ptr()))?)
                }
            };
            self.ops.push(native);
            call!(CustomOpDomain_Add(domain.ptr(), self.ops[self.ops.len() - 1].table()))
        }
    }

    /// Returns `true` if a load failed only because another thread registered the same domain
    /// concurrently. ONNX Runtime checks and inserts without a lock, so a retry succeeds. Only the
    /// message identifies this error.
    pub fn is_registration_race(error: &Error) -> bool {
        error.to_string().contains("Trying to add a domain to DomainToVersion map")
    }

    /// Replaces `result` with a more specific error if there is one. An operator's own error takes
    /// precedence, even if ONNX Runtime ignored it.
    pub fn check_load_result<T>(&self, result: Result<T>) -> Result<T> {
        if let Some(error) = self.ops.iter().find_map(|op| op.take_load_error()) {
            return Err(error);
        }
        if let Err(error) = &result
            && error.to_string().contains("Domain already set")
        {
            bail!(
                Name,
                "an operator library cannot share a domain with other custom operators: {error}"
            );
        }
        result
    }
}
