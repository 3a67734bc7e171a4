//! The options of [`infer`](crate::infer()).

use std::{fmt, sync::Arc};

use dlferry_bridge::{Result, ValueType};
use dlferry_codec::proto::NodeProto;

use crate::fixed_dims::FixedDims;

pub(super) type Rule = dyn Fn(&NodeProto, &[ValueType]) -> Result<Vec<ValueType>> + Send + Sync;

/// Options for [`infer`](crate::infer()).
#[derive(Clone, Default)]
#[must_use]
pub struct InferOptions {
    pub(crate) fixed_dims: FixedDims,
    /// The custom rules, each with its operator's domain and name.
    pub(super) rules: Vec<(String, String, Arc<Rule>)>,
}

impl InferOptions {
    /// Creates options with no fixed dimensions and no custom rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fixes the shape of the input `name`. A dimension of -1 stays as the model declares it.
    pub fn input_shape(mut self, name: impl Into<String>, shape: &[i64]) -> Self {
        self.fixed_dims.input_shapes.push((name.into(), shape.to_vec()));
        self
    }

    /// Sets every input dimension called `name` to `size`.
    pub fn dim(mut self, name: impl Into<String>, size: i64) -> Self {
        self.fixed_dims.dims.push((name.into(), size));
        self
    }

    /// Registers the shape rule of an operator, replacing any built-in rule.
    ///
    /// `rule` receives the node, for its attributes, and the type of each input, which is `Unknown`
    /// for an omitted input. It returns the output types; surplus types are ignored. A named
    /// dimension may be an expression over the input dimension names, such as `2 * length + 1`. An
    /// error aborts the inference.
    pub fn rule(
        mut self,
        domain: impl Into<String>,
        op_type: impl Into<String>,
        rule: impl Fn(&NodeProto, &[ValueType]) -> Result<Vec<ValueType>> + Send + Sync + 'static,
    ) -> Self {
        self.rules.push((domain.into(), op_type.into(), Arc::new(rule)));
        self
    }
}

impl fmt::Debug for InferOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InferOptions")
            .field("input_shapes", &self.fixed_dims.input_shapes)
            .field("dims", &self.fixed_dims.dims)
            .finish_non_exhaustive()
    }
}
