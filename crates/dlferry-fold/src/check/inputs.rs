//! Generates random inputs for a check.
//!
//! A model does not declare which dimensions and integer values it accepts. The runner therefore
//! tries a list of [strategies](InputStrategy), from the most varied to the safest, and uses the
//! first on which the model runs. Each strategy's dimensions are adjusted to the
//! [requirements](InputRequirements) that inference finds, such as a mask that must be as long as a
//! cache and the new tokens together.

use std::{cell::RefCell, ops::Range};

use dlferry_bridge::{
    DType, DTypeKind, Dim, Result, Scalar, StringTensor, Tensor, Value, ValueInfo, ValueType, bail,
    internal::Size,
};
use dlferry_codec::{Model, proto::ValueInfoProto};
use dlferry_graph::{
    dim_expressions::name_unnamed_dims,
    facts::STRING_BYTES,
    fixed_dims::{fix_dims, list_fixed_named_dims},
    infer::{InputRequirements, is_mask_name},
    protos::{decode_text, is_placeholder_dim},
};
use fastrand::Rng;
use foldhash::HashMap;
use half::{bf16, f16};

use super::{rounding::select_least_precise, tables::Tables, values::from_le_bytes};

/// Maximum number of dimension names in an error message.
const MAX_HINTED_DIMS: usize = 6;

/// The check runs that the caller has requested.
#[derive(Clone, Default)]
pub struct CheckRuns {
    pub count: usize,
    /// The inputs that the caller supplies instead of random data.
    pub inputs: Vec<(String, Value)>,
    /// The values of named dimensions.
    pub dims: Vec<(String, i64)>,
}

impl CheckRuns {
    /// Returns the number of runs, which is at least 1 if an input or a dimension is supplied.
    pub fn get_run_count(&self) -> usize {
        if self.inputs.is_empty() && self.dims.is_empty() { self.count } else { self.count.max(1) }
    }
}

/// A strategy for choosing dynamic dimensions and integer elements.
pub struct InputStrategy {
    /// The dimension of axis 0, usually the batch, if it differs from the other dimensions.
    batch_dim: Option<i64>,
    /// The other dynamic dimensions in the first run.
    initial_dim: i64,
    /// The increment of those dimensions in each later run.
    dim_step: i64,
    /// The range of integer elements. It is small, since they are often indices, masks or lengths.
    integers: Range<u64>,
    /// If true, an input that indexes a table ranges over all of the table's rows instead.
    spans_tables: bool,
    /// The value of each boolean input of one element, or `None` if it alternates between runs.
    flag: Option<bool>,
}

/// Generates the random inputs of one run.
struct Generator<'a> {
    strategy: &'a InputStrategy,
    run: i64,
    named_dims: HashMap<String, i64>,
    rng: Rng,
    /// The number of rows that the current input's integers must span, if it indexes a table.
    row_count: Option<u64>,
    /// The value of each of the current input's elements, if it is a flag or a length.
    element: Option<i64>,
    /// The elements of the current input, if it is a mask.
    mask_pattern: Option<MaskPattern>,
    /// The remaining memory budget for the inputs.
    remaining_bytes: u64,
}

/// The arrangement of the zeros and ones in a generated mask.
#[derive(Clone, Copy)]
enum MaskPattern {
    /// All ones except the last token. Attention kernels require padding to be at the end.
    Padded,
    /// Alternates along rows and columns. It is unknown whether 1 selects or excludes an element,
    /// so each row has both values.
    Alternating { phase: usize },
}

impl MaskPattern {
    /// Returns the element at the flat `index` of a mask with `element_count` elements.
    fn get_element(self, index: usize, element_count: usize, column_count: usize) -> bool {
        match self {
            Self::Padded => index + 1 < element_count || column_count == 1,
            Self::Alternating { phase } => {
                (index / column_count + index % column_count + phase).is_multiple_of(2)
            }
        }
    }
}

impl InputStrategy {
    /// Returns whether the dimension of axis 0 is 1, unless the caller sets it.
    pub fn has_one_sample(&self) -> bool {
        self.batch_dim == Some(1)
    }

    /// Returns whether the generated integers are valid as nearly any index or length.
    pub fn has_safe_integers(&self) -> bool {
        !self.spans_tables && self.integers.end - self.integers.start == 1
    }
}

/// The input declarations of a check, with the named dimensions that are already determined.
pub struct Inputs<'a> {
    /// The model whose requirements the inputs must meet.
    model: &'a Model,
    /// The inputs of `model`, with a name for each dynamic dimension.
    named_inputs: Vec<ValueInfoProto>,
    /// The requirements of `model` for each combination of flags.
    requirements: RefCell<HashMap<Vec<bool>, InputRequirements>>,
    /// Called before each attempt to run the model. An error stops the attempts.
    pub on_attempt: Option<&'a dyn Fn() -> Result<()>>,
    declared_inputs: Vec<ValueInfo>,
    named_dims: HashMap<String, i64>,
    /// For each input that indexes a table, the number of rows.
    row_counts: HashMap<String, u64>,
    runs: &'a CheckRuns,
    memory_limit: u64,
}

impl<'a> Inputs<'a> {
    /// Merges the inputs of two models, either of which may fix dimensions that are dynamic in the
    /// other.
    pub fn new(
        first: &'a Model,
        second: &Model,
        runs: &'a CheckRuns,
        memory_limit: u64,
    ) -> Result<Self> {
        let [mut first_inputs, second_inputs]: [Vec<ValueInfoProto>; 2] = [first, second]
            .map(|model| model.proto().graph.iter().flat_map(|g| g.input.clone()).collect());
        let requested_names: Vec<&str> = runs.dims.iter().map(|(name, _)| &**name).collect();
        name_unnamed_dims(&mut first_inputs, &requested_names);
        let fixed_dims = list_fixed_named_dims(&first_inputs, &second_inputs)
            .into_iter()
            .chain(list_fixed_named_dims(&second_inputs, &first_inputs));
        let mut named_dims: HashMap<_, _> = fixed_dims.collect();
        let declared = [&first_inputs[..], &second_inputs].concat();
        // Fixing the dimensions in a copy rejects an unknown name or an invalid value.
        fix_dims(&mut declared.clone(), &runs.dims)
            .map_err(|e| e.context("dimensions of the generated inputs"))?;
        for (name, dim) in &runs.dims {
            if let Some(fixed) = named_dims.insert(name.clone(), *dim).filter(|fixed| fixed != dim)
            {
                bail!(
                    InvalidArgument,
                    "dimension {name:?} is fixed at {fixed}, so a generated input cannot have {dim}"
                );
            }
        }
        for (name, value) in &runs.inputs {
            let Some(input) = declared.iter().find(|input| decode_text(&input.name) == name) else {
                let names: Vec<_> = declared.iter().map(|input| decode_text(&input.name)).collect();
                bail!(
                    Name,
                    "the supplied input {name:?} is not an input of the model; expected one of {names:?}"
                );
            };
            let shape = value.as_tensor().map(Tensor::shape).unwrap_or_default();
            for (dim, &length) in input.value_type().shape().unwrap_or_default().iter().zip(shape) {
                if let Dim::Named(name) = dim
                    && !is_placeholder_dim(name)
                {
                    named_dims.insert(name.clone(), length);
                }
            }
        }
        let named_types: HashMap<&str, ValueType> =
            first_inputs.iter().map(|info| (decode_text(&info.name), info.value_type())).collect();
        let with_names = |input: ValueInfo| match named_types.get(input.name()) {
            Some(value_type) => ValueInfo::new(input.name(), value_type.clone()),
            None => input,
        };
        let declared_inputs = first.inputs().into_iter().map(with_names).collect();
        Ok(Self {
            declared_inputs: merge_inputs(declared_inputs, second.inputs(), &mut named_dims),
            model: first,
            named_inputs: first_inputs,
            requirements: RefCell::default(),
            on_attempt: None,
            named_dims,
            row_counts: [second, first]
                .into_iter()
                .flat_map(|model| Tables::from_model(model).row_counts)
                .collect(),
            runs,
            memory_limit,
        })
    }

    /// Returns the requested number of runs, or 2 if fewer would omit one value of a flag.
    pub fn get_run_count(&self) -> usize {
        self.runs.get_run_count().max(1 + usize::from(self.iter_random_inputs().any(is_flag)))
    }

    /// Returns the strategies to try, in order.
    pub fn list_strategies(&self) -> Vec<InputStrategy> {
        let dim_choices = [(None, 3, 2), (Some(1), 8, 8), (Some(1), 64, 32), (Some(1), 1, 0)];
        // Strategies that differ only in their integers are equivalent without an integer input.
        let is_float = |input: &ValueInfo| matches!(input.value_type(), ValueType::Tensor(d, _) if d.kind() == DTypeKind::Float);
        let range_count = if self.iter_random_inputs().all(is_float) { 1 } else { 4 };
        let mut strategies = Vec::new();
        let mut add_strategies = |spans_tables, ranges: &[Range<u64>], flag, dims| {
            let (batch_dim, initial_dim, dim_step) = dims;
            strategies.extend(ranges.iter().cloned().map(|integers| InputStrategy {
                batch_dim,
                initial_dim,
                dim_step,
                integers,
                spans_tables,
                flag,
            }));
        };
        let ranges = [0..10, 0..2, 1..2, 0..1];
        for dims in dim_choices {
            for spans_tables in [true, false].into_iter().skip(self.row_counts.is_empty().into()) {
                add_strategies(spans_tables, &ranges[4 - range_count..], None, dims);
            }
        }
        // A model may run with only one value of a flag.
        if self.iter_random_inputs().any(is_flag) {
            for flag in [false, true] {
                for dims in dim_choices {
                    add_strategies(false, &ranges[2..], Some(flag), dims);
                }
            }
        }
        strategies
    }

    /// Returns the start of the error message for `model_label`, which rejects all generated
    /// inputs. It suggests the relevant options.
    pub fn format_hint(&self, model_label: &str) -> String {
        let dims_hint = self.format_dims_hint("--check-dim (check_dims)");
        format!(
            "the check could not run {model_label} on generated inputs; {dims_hint}pass inputs \
             with --input (check_inputs)"
        )
    }

    /// Suggests setting the dynamic dimensions with `option`, if there are any.
    pub fn format_dims_hint(&self, option: &str) -> String {
        let mut names: Vec<&str> = Vec::new();
        for dim in self.iter_random_inputs().filter_map(|i| i.value_type().shape()).flatten() {
            if let Dim::Named(name) = dim
                && !self.named_dims.contains_key(name)
                && !names.contains(&&**name)
                && names.len() < MAX_HINTED_DIMS
            {
                names.push(name);
            }
        }
        match names.is_empty() {
            true => String::new(),
            false => format!("set dimensions such as {names:?} with {option}, or "),
        }
    }

    /// Iterates over the inputs that the caller does not supply.
    fn iter_random_inputs(&self) -> impl Iterator<Item = &ValueInfo> {
        let is_supplied = |name: &str| self.runs.inputs.iter().any(|(other, _)| other == name);
        self.declared_inputs.iter().filter(move |input| !is_supplied(input.name()))
    }

    /// Returns the value of each flag. The first two runs use true and false, so that both branches
    /// of a merged decoder run, and later runs combine the values differently.
    fn choose_flags(&self, strategy: &InputStrategy, run: usize) -> Vec<(&str, bool)> {
        let random = self.iter_random_inputs().filter(|input| is_flag(input)).enumerate();
        let random = random.map(|(index, input)| {
            let flip = if index == 0 { 0 } else { run >> (1 + (index - 1) % 8) };
            (input.name(), strategy.flag.unwrap_or((run ^ flip) & 1 == 0))
        });
        let supplied = self.runs.inputs.iter().filter_map(|(name, value)| {
            let tensor = value.as_tensor().ok().filter(|tensor| tensor.len() == 1)?;
            let Scalar::Bool(flag) = tensor.scalars().ok()?.next()? else { return None };
            Some((&**name, flag))
        });
        random.chain(supplied).collect()
    }

    /// Returns the caller's inputs, and random values for all others.
    pub fn make_feeds(&self, strategy: &InputStrategy, run: usize) -> Result<Vec<(String, Value)>> {
        let mut generator = Generator {
            strategy,
            run: run as i64 % 4,
            named_dims: self.named_dims.clone(),
            rng: Rng::with_seed(run as u64),
            row_count: None,
            element: None,
            mask_pattern: None,
            remaining_bytes: self.memory_limit,
        };
        let flags = self.choose_flags(strategy, run);
        let mut requirements = self.requirements.borrow_mut();
        let requirements = requirements.entry(flags.iter().map(|flag| flag.1).collect());
        // If the analysis fails, running the model reports the cause.
        let requirements = requirements.or_insert_with(|| {
            InputRequirements::new(self.model, &self.named_inputs, &flags).unwrap_or_default()
        });
        for dims in self.iter_random_inputs().filter_map(|input| input.value_type().shape()) {
            generator.choose_dims(dims);
        }
        requirements.solve_dims(&mut generator.named_dims, &self.named_dims);
        let mut feeds = self.runs.inputs.clone();
        let mut phase = run;
        for input in self.iter_random_inputs() {
            let flag = flags.iter().find(|flag| flag.0 == input.name()).map(|flag| flag.1.into());
            let length = || requirements.get_element(input.name(), &generator.named_dims);
            generator.element = flag.or_else(length);
            let is_mask = is_mask_name(input.name()) && !strategy.has_safe_integers();
            generator.mask_pattern = is_mask.then(|| {
                if is_attention_mask(input) {
                    return MaskPattern::Padded;
                }
                // Consecutive masks differ, so that exchanging them changes the outputs.
                phase += 1;
                MaskPattern::Alternating { phase }
            });
            generator.row_count =
                self.row_counts.get(input.name()).copied().filter(|_| strategy.spans_tables);
            let value = generator.generate_value(input.value_type());
            let value =
                value.map_err(|error| error.context(format_args!("input {:?}", input.name())))?;
            feeds.push((input.name().into(), value));
        }
        Ok(feeds)
    }
}

/// Returns whether `input` is a boolean tensor of one element.
fn is_flag(input: &ValueInfo) -> bool {
    let ValueType::Tensor(DType::BOOL, Some(dims)) = input.value_type() else { return false };
    dims.iter().all(|dim| *dim == Dim::Fixed(1))
}

/// Returns whether `input` is an integer `attention_mask`, in which 1 marks a token by convention.
fn is_attention_mask(input: &ValueInfo) -> bool {
    input.name().ends_with("attention_mask")
        && !matches!(input.value_type(), ValueType::Tensor(DType::BOOL, _))
}

/// Merges two lists of inputs. Each dimension is fixed if either list fixes it or `named_dims` has
/// its name. Of two float dtypes the less precise is used, so that both models get equal values.
fn merge_inputs(
    mut declared_inputs: Vec<ValueInfo>,
    other_inputs: Vec<ValueInfo>,
    named_dims: &mut HashMap<String, i64>,
) -> Vec<ValueInfo> {
    let indices: HashMap<String, usize> =
        declared_inputs.iter().map(|input| input.name().into()).zip(0..).collect();
    for other in other_inputs {
        let Some(&index) = indices.get(other.name()) else {
            declared_inputs.push(other);
            continue;
        };
        let mut value_type = declared_inputs[index].value_type().clone();
        if let (ValueType::Tensor(dtype, _), &ValueType::Tensor(other_dtype, _)) =
            (&mut value_type, other.value_type())
            && dtype.kind() == other_dtype.kind()
        {
            *dtype = select_least_precise(&[*dtype, other_dtype]).unwrap_or(*dtype);
        }
        if let ValueType::Tensor(_, dims) | ValueType::Strings(dims) = &mut value_type
            && let Some(other_dims) = other.value_type().shape()
        {
            let dims = dims.get_or_insert_with(|| other_dims.into());
            for (dim, other) in dims.iter_mut().zip(other_dims) {
                let fixed_length = match other {
                    Dim::Fixed(length) => Some(length),
                    Dim::Named(name) => named_dims.get(name),
                    Dim::Unknown => None,
                };
                if let Some(&length) = fixed_length
                    && !matches!(dim, Dim::Fixed(_))
                {
                    if let Dim::Named(name) = dim {
                        named_dims.entry(name.clone()).or_insert(length);
                    }
                    *dim = Dim::Fixed(length);
                }
            }
        }
        declared_inputs[index] = ValueInfo::new(other.name(), value_type);
    }
    declared_inputs
}

impl Generator<'_> {
    fn generate_value(&mut self, declared: &ValueType) -> Result<Value> {
        Ok(match declared {
            ValueType::Tensor(dtype, dims) => {
                let (shape, size) = self.choose_shape(dims.as_deref(), dtype.bits())?;
                self.generate_tensor(*dtype, &shape, size)?.into()
            }
            ValueType::Strings(dims) => {
                let (shape, size) =
                    self.choose_shape(dims.as_deref(), 8 * STRING_BYTES as usize)?;
                StringTensor::new((0..size.len).map(|_| self.rng.u8(..).to_string()), &shape)?
                    .into()
            }
            ValueType::Sequence(item) => {
                Value::Sequence(vec![self.generate_value(item)?, self.generate_value(item)?])
            }
            ValueType::Optional(inner) => self.generate_value(inner)?,
            other => bail!(
                Unsupported,
                "dlferry cannot generate a value of type {other}; pass a value for this input"
            ),
        })
    }

    fn choose_dims(&mut self, dims: &[Dim]) -> Vec<i64> {
        let InputStrategy { batch_dim, initial_dim, dim_step, .. } = *self.strategy;
        let choose_dim = |(axis, dim): (usize, &Dim)| {
            let dynamic_dim = match batch_dim {
                Some(length) if axis == 0 => length,
                _ => initial_dim + dim_step * self.run,
            };
            match dim {
                Dim::Fixed(length) => *length,
                Dim::Named(name) if is_placeholder_dim(name) => {
                    self.named_dims.get(name).copied().unwrap_or(dynamic_dim)
                }
                Dim::Named(name) => *self.named_dims.entry(name.clone()).or_insert(dynamic_dim),
                Dim::Unknown => dynamic_dim,
            }
        };
        dims.iter().enumerate().map(choose_dim).collect()
    }

    fn choose_shape(&mut self, dims: Option<&[Dim]>, bits: usize) -> Result<(Vec<i64>, Size)> {
        let shape = self.choose_dims(dims.unwrap_or(&[Dim::Unknown]));
        let size = Size::from_shape(&shape, bits)?;
        let Some(remaining_bytes) = self.remaining_bytes.checked_sub(size.nbytes as u64) else {
            bail!(
                Limit,
                "with the shape {shape:?}, the random inputs would exceed the memory limit: \
                 {} bytes are required, and {} remain",
                size.nbytes,
                self.remaining_bytes
            );
        };
        self.remaining_bytes = remaining_bytes;
        Ok((shape, size))
    }

    fn generate_tensor(&mut self, dtype: DType, shape: &[i64], size: Size) -> Result<Tensor> {
        let mut buffer = Tensor::zeros(DType::UINT8, &[size.nbytes as i64])?;
        // A float tensor with few elements probably contains scales or rates, which must not be
        // near zero.
        let (low, span) = if size.len <= 4 { (0.5, 1.0) } else { (-1.0, 2.0) };
        let width = dtype.bits().div_ceil(8).min(8);
        let value_bits = dtype.bits().min(64) - usize::from(dtype.kind() == DTypeKind::Int);
        let last_row = self.row_count.map(|count| (count - 1).min(u64::MAX >> (64 - value_bits)));
        let has_pattern = self.element.is_some() || self.mask_pattern.is_some();
        let column_count = shape.last().map_or(1, |&dim| dim as usize);
        for (index, element) in buffer.as_bytes_mut()?.chunks_mut(width).enumerate() {
            let number = low + span * self.rng.f64();
            let bits = match (dtype, dtype.kind()) {
                (DType::FLOAT16, _) => f16::from_f64(number).to_bits().into(),
                (DType::BFLOAT16, _) => bf16::from_f64(number).to_bits().into(),
                (DType::FLOAT32 | DType::COMPLEX64, _) => (number as f32).to_bits().into(),
                (DType::FLOAT64 | DType::COMPLEX128, _) => number.to_bits(),
                (_, DTypeKind::Bool | DTypeKind::Int | DTypeKind::UInt) if has_pattern => {
                    let is_set = self
                        .mask_pattern
                        .is_some_and(|pattern| pattern.get_element(index, size.len, column_count));
                    self.element.map_or(is_set.into(), |element| element as u64)
                }
                (_, DTypeKind::Bool) => self.rng.u64(..2),
                (_, DTypeKind::Int | DTypeKind::UInt) => match last_row {
                    // The first two indices select the last and the first row of the table.
                    Some(last_row) if index as i64 + self.run == 0 => last_row,
                    Some(_) if index as i64 + self.run == 1 => 0,
                    Some(last_row) => self.rng.u64(..=last_row),
                    None => self.rng.u64(self.strategy.integers.clone()),
                },
                // These bit patterns are finite in every narrow float format.
                _ => self.rng.u64(..0x40),
            };
            element.copy_from_slice(&u64::to_le_bytes(bits)[..width]);
        }
        let bytes =
            dlferry_graph::weights::encode_value(&buffer.into())?.raw_data.unwrap_or_default();
        from_le_bytes(bytes, dtype, shape)
    }
}
