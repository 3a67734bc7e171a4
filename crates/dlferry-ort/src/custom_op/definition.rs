//! The definition of a custom operator: its ports, its versions and its closures.

use std::{
    fmt,
    ops::{Bound, RangeBounds, RangeInclusive},
    sync::Arc,
};

use dlferry_bridge::{Result, ValueType, bail};

use super::{
    attributes::Attributes,
    context::{KernelContext, MemorySharing},
    port::Port,
};

pub(super) type Kernel = Box<dyn Fn(&mut KernelContext<'_>) -> Result<()> + Send + Sync>;
pub(super) type Build = dyn Fn(&Attributes<'_>) -> Result<Kernel> + Send + Sync;
pub(super) type Infer =
    dyn Fn(&[ValueType], &Attributes<'_>) -> Result<Vec<ValueType>> + Send + Sync;

/// An operator implemented in Rust, for [`SessionOptions::op`](crate::SessionOptions::op).
///
/// The kernel borrows its inputs and writes directly into ONNX Runtime's outputs. An error or a
/// panic in the kernel becomes the error of the run.
///
/// Choose a name that no built-in operator has in any domain. ONNX Runtime matches some operators
/// by name alone, so a model with such a conflict is loaded without optimization, or is rejected.
///
/// ```
/// use dlferry::{CustomOp, DType, SessionOptions};
///
/// let scale = CustomOp::with_state(
///     "demo",
///     "Scale",
///     |attributes| attributes.get_or("alpha", 1.0f32),
///     |alpha, context| {
///         let x = context.input(0)?;
///         let mut y = context.output(0, x.shape())?;
///         for (y, x) in y.as_mut_slice::<f32>()?.iter_mut().zip(x.as_slice::<f32>()?) {
///             *y = alpha * x;
///         }
///         Ok(())
///     },
/// );
/// let options = SessionOptions::new().op(scale.input(DType::FLOAT32).output(DType::FLOAT32));
/// ```
#[derive(Clone)]
#[must_use]
pub struct CustomOp {
    pub(super) domain: String,
    pub(super) name: String,
    pub(super) versions: RangeInclusive<i64>,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
    pub(super) provider: Option<String>,
    pub(super) pure: bool,
    pub(super) sharing: MemorySharing,
    pub(super) build: Arc<Build>,
    pub(super) infer: Option<Arc<Infer>>,
}

impl CustomOp {
    /// Creates an operator without attributes. Concurrent runs call `compute` concurrently.
    pub fn new(
        domain: &str,
        name: &str,
        compute: impl Fn(&mut KernelContext<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::with_state(domain, name, |_| Ok(()), move |(), context| compute(context))
    }

    /// Creates an operator with per-node state, which `build` derives from the node's attributes
    /// when the session is created. Concurrent runs share the state, so mutable state needs a
    /// `Mutex`.
    pub fn with_state<S: Send + Sync + 'static>(
        domain: &str,
        name: &str,
        build: impl Fn(&Attributes<'_>) -> Result<S> + Send + Sync + 'static,
        compute: impl Fn(&S, &mut KernelContext<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let compute = Arc::new(compute);
        Self {
            domain: domain.into(),
            name: name.into(),
            versions: 1..=i64::MAX,
            inputs: Vec::new(),
            outputs: Vec::new(),
            provider: None,
            pure: false,
            sharing: MemorySharing::default(),
            build: Arc::new(move |attributes| {
                let state = build(attributes)?;
                let compute = compute.clone();
                Ok(Box::new(move |context| compute(&state, context)))
            }),
            infer: None,
        }
    }

    /// Declares the next input.
    pub fn input(mut self, port: impl Into<Port>) -> Self {
        self.inputs.push(port.into());
        self
    }

    /// Declares the next output.
    pub fn output(mut self, port: impl Into<Port>) -> Self {
        self.outputs.push(port.into());
        self
    }

    /// Sets the supported versions of the domain, such as `2..=4`. The default is all versions.
    /// Among operators with one name, a model uses those that support the version that it imports.
    pub fn versions(self, versions: impl RangeBounds<i64>) -> Self {
        let first = match versions.start_bound() {
            Bound::Included(version) => *version,
            Bound::Excluded(version) => version.saturating_add(1),
            Bound::Unbounded => 1,
        };
        let last = match versions.end_bound() {
            Bound::Included(version) => *version,
            Bound::Excluded(version) => version.saturating_sub(1),
            Bound::Unbounded => i64::MAX,
        };
        Self { versions: first..=last, ..self }
    }

    /// Sets the execution provider, named as for
    /// [`SessionOptions::provider`](crate::SessionOptions::provider). The default is the CPU
    /// provider.
    pub fn provider(self, name: &str) -> Self {
        Self { provider: Some(name.into()), ..self }
    }

    /// Declares whether the outputs depend only on the inputs and attributes, which permits
    /// constant folding.
    pub fn pure(self, pure: bool) -> Self {
        Self { pure, ..self }
    }

    /// Allows ONNX Runtime to reuse the memory of `input` for `output` if `input` has no other
    /// consumer. The kernel accesses both through [`KernelContext::output_in_place`].
    pub fn in_place(mut self, input: usize, output: usize) -> Self {
        self.sharing.in_place.push((input, output));
        self
    }

    /// Declares that `output` has the unchanged elements of `input`. The kernel sets its shape with
    /// [`KernelContext::output_alias`].
    pub fn alias(mut self, input: usize, output: usize) -> Self {
        self.sharing.aliases.push((input, output));
        self
    }

    /// Sets the function that infers the output types from the input types at load time. An error
    /// from `infer` fails the load. An output whose type is missing or has no shape is inferred by
    /// ONNX Runtime.
    ///
    /// ONNX Runtime reports a scalar input and an input of unknown rank identically, so neither has
    /// a shape here. `infer` is not called in a model where a node omits an input before its last
    /// input.
    pub fn infer(
        self,
        infer: impl Fn(&[ValueType], &Attributes<'_>) -> Result<Vec<ValueType>> + Send + Sync + 'static,
    ) -> Self {
        Self { infer: Some(Arc::new(infer)), ..self }
    }

    /// Formats the fields that an optimized graph can depend on, for the cache key. Fails if the
    /// operator infers shapes, since ONNX Runtime stores the inferred shapes in the graph.
    pub(crate) fn format_declaration(&self) -> Result<String> {
        if self.infer.is_some() {
            bail!(
                Unsupported,
                "{} has a shape inference function, which the cache does not support",
                self.format_label()
            );
        }
        let Self { domain, name, versions, inputs, outputs, provider, .. } = self;
        Ok(format!("{:?}", (domain, name, versions, inputs, outputs, provider)))
    }

    /// Returns the kernel's address, and the other fields in a comparable form. Closures are
    /// compared by address, which cannot be reused while an operator owns them.
    pub(crate) fn get_identity(&self) -> (usize, impl PartialEq) {
        // The pattern is exhaustive, so a new field does not compile until it is compared.
        let Self { domain, name, versions, inputs, outputs, provider, pure, sharing, build, infer } =
            self;
        let infer_address = infer.as_ref().map(|infer| Arc::as_ptr(infer).addr());
        let declaration = (domain, name, versions, inputs, outputs, provider, pure, sharing);
        (Arc::as_ptr(build).addr(), (infer_address, declaration))
    }

    pub(super) fn format_label(&self) -> String {
        format!("operator {}.{}", self.domain, self.name)
    }

    pub(super) fn check_declaration(&self) -> Result<()> {
        if self.name.is_empty() || dlferry_codec::internal::is_default_domain(&Some(&self.domain)) {
            bail!(
                InvalidArgument,
                "`name` must not be empty, and `domain` must not be the default ONNX domain, \
                 got name {:?} and domain {:?}",
                self.name,
                self.domain
            );
        }
        if self.outputs.is_empty() {
            bail!(InvalidArgument, "at least one output must be declared, got 0 outputs");
        }
        if self.versions.is_empty() || *self.versions.start() < 1 {
            bail!(
                InvalidArgument,
                "`versions` must be a non-empty range that starts at 1 or above, got {:?}",
                self.versions
            );
        }
        for (role, ports) in [("input", &self.inputs), ("output", &self.outputs)] {
            let count = ports.len();
            if let Some(index) = ports.iter().position(|port| port.min_count().is_some())
                && index + 1 < count
            {
                bail!(
                    InvalidArgument,
                    "only the last {role} may be variadic, got a variadic {role} at index {index} of {count}"
                );
            }
        }
        let pairs = [&self.sharing.in_place[..], &self.sharing.aliases].concat();
        for (index, &(input, output)) in pairs.iter().enumerate() {
            let is_duplicate =
                pairs[..index].iter().any(|pair| pair.0 == input || pair.1 == output);
            if input >= self.inputs.len() || output >= self.outputs.len() || is_duplicate {
                bail!(
                    InvalidArgument,
                    "input {input} and output {output} cannot share memory: each must be \
                     declared, and must be in at most one pair; the operator declares {} inputs, {} \
                     outputs and the pairs {pairs:?}",
                    self.inputs.len(),
                    self.outputs.len()
                );
            }
        }
        Ok(())
    }
}

/// Returns `true` if `ops` has at least one operator with `domain` and `name`, and every such
/// operator is pure.
#[cfg(feature = "fold")]
pub(crate) fn is_pure(ops: &[CustomOp], domain: &str, name: &str) -> bool {
    let mut overloads = ops.iter().filter(|op| op.domain == domain && op.name == name).peekable();
    overloads.peek().is_some() && overloads.all(|op| op.pure)
}

/// Returns the number of outputs that a node must list for the operator `name` in `ops`, or 0 if
/// there is none.
pub(crate) fn count_required_outputs(ops: &[CustomOp], domain: &str, name: &str) -> usize {
    let get_required_count = |port: &Port| match port.min_count() {
        Some(count) => usize::from(count),
        None if port.is_optional() => 0,
        None => 1,
    };
    let definition = ops.iter().find(|op| op.domain == domain && op.name == name);
    definition.map_or(0, |op| op.outputs.iter().map(get_required_count).sum())
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomOp")
            .field("domain", &self.domain)
            .field("name", &self.name)
            .field("versions", &self.versions)
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .field("provider", &self.provider)
            .field("pure", &self.pure)
            .field("in_place", &self.sharing.in_place)
            .field("aliases", &self.sharing.aliases)
            .field("kernel", &Arc::as_ptr(&self.build).cast::<()>())
            .field("infer", &self.infer.as_ref().map(|infer| Arc::as_ptr(infer).cast::<()>()))
            .finish()
    }
}
