//! The inputs and output options of one run.
//!
//! A request is validated against the model only when it is run.

use std::{borrow::Cow, time::Duration};

use dlferry_bridge::{CopyPolicy, Device, StringTensor, Tensor, TensorView, TensorViewMut, Value};
use smallvec::SmallVec;

use crate::CancelToken;

/// An input of a run: a [`Tensor`], [`StringTensor`] or [`Value`], owned or borrowed, or a
/// [`TensorView`]. [`inputs!`](crate::inputs) builds a list of mixed types.
#[derive(Clone, Debug)]
pub struct Input<'a>(pub(crate) Source<'a>);

#[derive(Clone, Debug)]
pub(crate) enum Source<'a> {
    Tensor(&'a Tensor),
    // A view is boxed because it is several times larger than the other variants, and each run
    // moves its inputs.
    View(Box<TensorView<'a>>),
    Value(Cow<'a, Value>),
}

macro_rules! impl_input_from {
    ($($kind:ty => $source:expr),* $(,)?) => {$(
        impl<'a> From<$kind> for Input<'a> {
            #[inline]
            fn from(input: $kind) -> Self {
                Self($source(input))
            }
        }
    )*};
}

fn to_owned_source<'a>(value: impl Into<Value>) -> Source<'a> {
    Source::Value(Cow::Owned(value.into()))
}

impl_input_from! {
    &'a Tensor => Source::Tensor,
    TensorView<'a> => |view| Source::View(Box::new(view)),
    &TensorView<'a> => |view: &TensorView<'a>| Source::View(Box::new(view.clone())),
    &Input<'a> => |input: &Input<'a>| input.0.clone(),
    &'a Value => |value| Source::Value(Cow::Borrowed(value)),
    &'a StringTensor => |strings: &StringTensor| to_owned_source(strings.clone()),
    Tensor => to_owned_source,
    StringTensor => to_owned_source,
    Value => to_owned_source,
}

/// Builds an array of named inputs of mixed types, for [`Session::run`](crate::Session::run) and
/// [`Request::inputs`].
///
/// ```
/// use dlferry::{Tensor, TensorView};
///
/// let tokens = Tensor::from_vec(vec![101i64, 2023, 102], &[1, 3])?;
/// let mask = [1i64; 3];
/// let inputs = dlferry::inputs! {
///     "input_ids" => &tokens,
///     "attention_mask" => TensorView::from_slice(&mask, &[1, 3])?,
/// };
/// let request = dlferry::Request::new().inputs(inputs);
/// # drop(request);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[macro_export]
macro_rules! inputs {
    ($($name:expr => $input:expr),+ $(,)?) => {
        [$((::core::convert::identity::<&str>($name), $crate::Input::from($input))),+]
    };
}

/// The inputs and options of one run, for [`Session::run_with`](crate::Session::run_with).
///
/// ```
/// use dlferry::{CopyPolicy, Request, Session, SessionOptions, TensorView, TensorViewMut};
///
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
/// let session = Session::open(model, &SessionOptions::new())?;
/// let (x, mut y) = ([1.0f32, 2.0, 3.0], [0.0f32; 2]);
/// session.run_with(
///     Request::new()
///         .input("x", TensorView::from_slice(&x, &[1, 3])?)
///         .output_into("y", TensorViewMut::from_slice(&mut y, &[1, 2])?)
///         .copy(CopyPolicy::Never),
/// )?;
/// assert_eq!(y, [14.5, 0.0]);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Request<'a> {
    pub(crate) inputs: SmallVec<[(&'a str, Input<'a>); 2]>,
    pub(crate) outputs: Option<SmallVec<[&'a str; 2]>>,
    pub(crate) buffers: Vec<OutputBuffer<'a>>,
    /// Whether the session's stream already waits for the pending work on `buffers`.
    pub(crate) are_buffers_ordered: bool,
    /// Whether an output with a buffer is listed among the results, as a [`Value::None`].
    pub(crate) includes_buffered_outputs: bool,
    /// Whether the output of a replaced ZipMap node is returned as its tensor of scores.
    pub(crate) returns_zip_map_scores: bool,
    pub(crate) device: Option<Device>,
    pub(crate) copy: CopyPolicy,
    pub(crate) timeout: Option<Duration>,
    pub(crate) tokens: Vec<CancelToken>,
    pub(crate) config: Vec<(String, String)>,
}

/// A caller-provided buffer for an output.
#[derive(Debug)]
pub(crate) struct OutputBuffer<'a> {
    pub output: &'a str,
    /// The input that the buffer also feeds, if it is updated in place.
    pub input: Option<&'a str>,
    pub view: TensorViewMut<'a>,
}

impl<'a> Request<'a> {
    /// Creates a request with no inputs, which returns every output.
    pub fn new() -> Self {
        Self::default()
    }

    /// Feeds `input` to the graph input `name`. An optional input may be omitted, or be
    /// [`Value::None`].
    pub fn input(self, name: &'a str, input: impl Into<Input<'a>>) -> Self {
        self.inputs([(name, input)])
    }

    /// Feeds several inputs.
    pub fn inputs<I: Into<Input<'a>>>(
        mut self,
        inputs: impl IntoIterator<Item = (&'a str, I)>,
    ) -> Self {
        self.inputs.extend(inputs.into_iter().map(|(name, input)| (name, input.into())));
        self
    }

    /// Feeds the entries of a borrowed map, such as a `&HashMap<String, Tensor>`.
    pub fn input_map<N: AsRef<str> + ?Sized + 'a, I: Into<Input<'a>>>(
        self,
        inputs: impl IntoIterator<Item = (&'a N, I)>,
    ) -> Self {
        self.inputs(inputs.into_iter().map(|(name, input)| (name.as_ref(), input)))
    }

    /// Selects the outputs to return, and their order. By default every output without a
    /// [buffer](Self::output_into) is returned, in the graph's order.
    pub fn outputs(self, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self { outputs: Some(names.into_iter().collect()), ..self }
    }

    /// Writes the output `name` into `buffer` instead of returning it. `buffer` must have the
    /// output's dtype and exact shape.
    pub fn output_into(mut self, name: &'a str, buffer: TensorViewMut<'a>) -> Self {
        self.buffers.push(OutputBuffer { output: name, input: None, view: buffer });
        self
    }

    /// Feeds `cache` to `input`, and writes `output` into `cache` instead of returning it. A run
    /// that fails or is cancelled may have updated only some caches.
    ///
    /// Nothing is copied if TensorScatter or an attention kernel such as GroupQueryAttention
    /// computes `output` from `input`, and no other node reads the elements of `input`. A kernel's
    /// key and value caches must both be updated in place. Otherwise `output` is computed in
    /// separate memory and then copied, which [`CopyPolicy::Never`] rejects.
    pub fn in_place(mut self, input: &'a str, output: &'a str, cache: TensorViewMut<'a>) -> Self {
        self.buffers.push(OutputBuffer { output, input: Some(input), view: cache });
        self
    }

    /// Returns the output tensors on `device`, where they can feed the next run. The default is the
    /// CPU. Strings, sequences, maps and optionals are always returned on the CPU.
    pub fn output_device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Sets whether tensors may be copied. A strided or padded input requires a copy, and so do
    /// bool bytes other than 0 and 1.
    ///
    /// An output that aliases an input is also copied, so that reusing the input does not change
    /// it. Under [`CopyPolicy::Never`] the output shares that input, or is an error if the input is
    /// a view.
    pub fn copy(self, copy: CopyPolicy) -> Self {
        Self { copy, ..self }
    }

    /// Cancels the run after `timeout`, with an error of kind `TimedOut`. ONNX Runtime checks for
    /// cancellation between nodes, so the current node finishes first.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets a run configuration key of ONNX Runtime, such as `gpu_graph_id`.
    ///
    /// `memory.enable_memory_arena_shrinkage` also applies to dlferry's memory pool. A run waits
    /// for its outputs even with `disable_synchronize_execution_providers`.
    pub fn config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.config.push((key.into(), value.into()));
        self
    }

    /// Cancels the run when `token` is cancelled, with an error of kind `Cancelled`. A request may
    /// have several tokens.
    pub fn cancel(mut self, token: &CancelToken) -> Self {
        self.tokens.push(token.clone());
        self
    }
}

/// Makes the run return one value for each requested output, or for each graph output by default.
/// An output that is written to a buffer is [`Value::None`].
#[inline]
pub fn include_buffered_outputs(mut request: Request<'_>) -> Request<'_> {
    request.includes_buffered_outputs = true;
    request
}

/// Makes the run return the scores of each output that has a `ZipMap`, instead of its maps.
#[inline]
pub fn return_zip_map_scores(mut request: Request<'_>) -> Request<'_> {
    request.returns_zip_map_scores = true;
    request
}

/// Declares that the session's stream already waits for the pending work on the buffers of
/// `request`, so that the run does not wait for the default stream.
#[inline]
pub fn mark_buffers_as_ordered(mut request: Request<'_>) -> Request<'_> {
    request.are_buffers_ordered = true;
    request
}
