//! [`Fact`]: the properties that a value has in every successful run of the model.

use std::rc::Rc;

use dlferry_bridge::{
    DType, MapKey, Scalar, Tensor, Value,
    internal::{MAX_RANK, Size},
};
use dlferry_codec::proto::data_type;

use crate::symbols::{Sym, Symbols};

/// The maximum element count of an integer tensor whose elements are tracked.
pub const MAX_ELEMENTS: usize = 64;
/// The maximum element count that is tracked for other dtypes. Such tensors affect shapes
/// only as scales and bounds.
const MAX_NON_INTEGER_ELEMENTS: usize = 8;
/// The maximum element count of an integer tensor whose unknown elements each get a symbol.
const MAX_UNKNOWN_ELEMENTS: usize = 8;
/// The memory overhead of one string, excluding its contents.
pub const STRING_BYTES: u64 = 48;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fact {
    /// The [`data_type`] code, which is `UNDEFINED` for a container.
    pub dtype: i32,
    /// The dimensions, or `None` if the rank is unknown.
    pub dims: Option<Rc<[Sym]>>,
    /// If the rank is unknown, a symbol that represents the whole shape, so that two shapes can
    /// still be proven equal.
    pub unranked: Option<Sym>,
    pub contents: Contents,
}

/// The known elements of a tensor, or the facts of a container's contents.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Contents {
    #[default]
    Unknown,
    /// The elements of an int64, int32 or bool tensor, in row-major order.
    Integers(Rc<[Sym]>),
    /// The constant elements of a tensor of any other dtype.
    Numbers(Rc<[f64]>),
    /// The elements of a float tensor, of which only some are known.
    PartialNumbers(Rc<[Option<f64>]>),
    /// The elements of a float tensor that is computed from dimensions, as numerators and a common
    /// denominator.
    Fractions(Rc<[Sym]>, i64),
    /// The output of a Shape node whose input has an unknown rank. Contains that input's
    /// [`Fact::unranked`].
    ShapeOf(Sym),
    Strings(StringBounds),
    Sequence(Rc<Sequence>),
    Optional(Rc<Optional>),
    /// The key dtype of a map, and the fact that is true of each of its values.
    Map(i32, Rc<Fact>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sequence {
    /// The fact that is true of every item. A dimension that differs between items is
    /// [`Sym::VARIES`].
    pub item: Fact,
    pub len: Sym,
    /// The fact of each item, if there are at most [`MAX_ELEMENTS`] items.
    pub items: Option<Vec<Fact>>,
    /// An upper bound on the memory usage of the whole sequence, in bytes.
    pub bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Optional {
    pub inner: Fact,
    pub is_present: Option<bool>,
}

/// Upper bounds on the byte lengths of a tensor's strings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StringBounds {
    pub longest: u64,
    pub total: u64,
}

impl Fact {
    pub fn from_shape(dtype: i32, shape: &[i64]) -> Self {
        Self { dtype, dims: Some(shape.iter().map(|&dim| dim.into()).collect()), ..Self::default() }
    }

    pub fn from_dims(dtype: i32, dims: &[Sym]) -> Self {
        Self { dtype, dims: Some(dims.into()), ..Self::default() }
    }

    pub fn from_value(value: &Value) -> Self {
        match value {
            Value::Tensor(tensor) => {
                let fact = Self::from_shape(
                    tensor.dtype().to_onnx().unwrap_or(data_type::UNDEFINED),
                    tensor.shape(),
                );
                Self { contents: fact.read_contents(tensor).unwrap_or_default(), ..fact }
            }
            Value::Strings(strings) => {
                let lengths = || strings.iter().map(|string| string.len() as u64);
                let bounds =
                    StringBounds { longest: lengths().max().unwrap_or(0), total: lengths().sum() };
                Self {
                    contents: Contents::Strings(bounds),
                    ..Self::from_shape(data_type::STRING, strings.shape())
                }
            }
            Value::Sequence(items) => {
                Sequence::from_items(items.iter().map(Self::from_value).collect()).into()
            }
            Value::Map(entries) => {
                let has_string_keys = matches!(entries.first(), Some((MapKey::String(_), _)));
                Self::new_map(
                    if has_string_keys { data_type::STRING } else { data_type::INT64 },
                    Self::default(),
                )
            }
            _ => Optional { inner: Self::default(), is_present: Some(false) }.into(),
        }
    }

    fn read_contents(&self, tensor: &Tensor) -> Option<Contents> {
        if !self.is_trackable() {
            return None;
        }
        let scalars = tensor.scalars().ok()?;
        if self.is_integer() {
            let to_integer = |scalar| match scalar {
                Scalar::Int(value) => Some(Sym::Known(value)),
                Scalar::Bool(value) => Some(Sym::Known(value.into())),
                _ => None,
            };
            return scalars.map(to_integer).collect::<Option<_>>().map(Contents::Integers);
        }
        let to_number = |scalar| match scalar {
            Scalar::Float(value) => Some(value),
            Scalar::Int(value) => Some(value as f64),
            Scalar::UInt(value) => u32::try_from(value).ok().map(f64::from),
            _ => None,
        };
        scalars.map(to_number).collect::<Option<_>>().map(Contents::Numbers)
    }

    /// Normalizes a fact that a shape rule has produced. Discards an invalid shape, and assigns
    /// symbols to an unknown rank and to the elements of a short integer tensor, so that later uses
    /// of the value compare equal.
    pub fn normalize(&mut self, symbols: &Symbols) {
        let is_negative = |dim: &Sym| dim.known().is_some_and(|value| value < 0);
        if self.sequence().is_some_and(|sequence| is_negative(&sequence.len)) {
            *self = self.to_type_only().with_fresh_dims(symbols);
        }
        if let Some(dims) = &self.dims
            && (dims.len() > MAX_RANK || dims.iter().any(is_negative))
        {
            *self = Self { dtype: self.dtype, ..Self::default() };
        }
        symbols.assume_shape(self.dims.as_deref().unwrap_or_default());
        if self.dims.is_none() && self.unranked.is_none() && !self.is_container() {
            self.unranked = Some(symbols.make_integer());
        }
        if matches!(self.dtype, data_type::INT64 | data_type::INT32)
            && matches!(self.contents, Contents::Unknown)
            && let Some(len) = self.get_element_count()
            && len <= MAX_UNKNOWN_ELEMENTS
        {
            self.contents = Contents::Integers((0..len).map(|_| symbols.make_integer()).collect());
        }
    }

    /// Returns whether the elements are tracked as [`Contents::Integers`].
    pub fn is_integer(&self) -> bool {
        matches!(self.dtype, data_type::INT64 | data_type::INT32 | data_type::BOOL)
    }

    pub fn is_float(&self) -> bool {
        matches!(
            self.dtype,
            data_type::FLOAT | data_type::DOUBLE | data_type::FLOAT16 | data_type::BFLOAT16
        )
    }

    /// Returns whether this is a tensor of a dtype that every opset and runtime supports.
    pub fn has_basic_dtype(&self) -> bool {
        (data_type::FLOAT..=data_type::UINT64).contains(&self.dtype)
    }

    /// Returns whether this is a tensor with few enough elements to track them.
    pub fn is_trackable(&self) -> bool {
        let max_elements = if self.is_integer() { MAX_ELEMENTS } else { MAX_NON_INTEGER_ELEMENTS };
        self.dtype != data_type::STRING
            && self.get_element_count().is_some_and(|len| len <= max_elements)
    }

    /// Returns the shape, if every dimension is constant.
    pub fn shape(&self) -> Option<Vec<i64>> {
        self.dims.as_ref()?.iter().map(|dim| dim.known()).collect()
    }

    /// Returns the element count, if every dimension is constant. Saturates at `usize::MAX`.
    pub fn get_element_count(&self) -> Option<usize> {
        let mut len = 1usize;
        for dim in self.dims.as_deref()? {
            len = len.saturating_mul(usize::try_from(dim.known()?).ok()?);
        }
        Some(len)
    }

    /// Returns an upper bound on the value's memory usage in bytes. Saturates at `u64::MAX`.
    pub fn nbytes(&self) -> Option<u64> {
        match &self.contents {
            Contents::Sequence(sequence) => sequence.bytes,
            Contents::Strings(bounds) => Some(
                (self.get_element_count()? as u64)
                    .saturating_mul(STRING_BYTES)
                    .saturating_add(bounds.total),
            ),
            _ if self.dtype == data_type::UNDEFINED || self.dtype == data_type::STRING => None,
            _ => {
                let size =
                    Size::from_shape(&self.shape()?, DType::from_onnx(self.dtype).ok()?.bits());
                Some(size.map_or(u64::MAX, |size| size.nbytes as u64))
            }
        }
    }

    pub fn string_bounds(&self) -> Option<StringBounds> {
        match self.contents {
            Contents::Strings(bounds) => Some(bounds),
            _ => None,
        }
    }

    /// Returns whether [`to_tensor`](Self::to_tensor) returns `Some`.
    pub fn is_fully_known(&self) -> bool {
        let is_known = |elements: &[Sym]| elements.iter().all(|element| element.known().is_some());
        self.integers().is_some_and(is_known) || self.make_empty_tensor().is_some()
    }

    /// Creates the tensor if it has no elements. Empty results are not left to the executor,
    /// because some kernels crash on them.
    fn make_empty_tensor(&self) -> Option<Tensor> {
        if !self.dims.as_ref()?.contains(&Sym::Known(0)) {
            return None;
        }
        Tensor::zeros(DType::from_onnx(self.dtype).ok()?, &self.shape()?).ok()
    }

    pub fn integers(&self) -> Option<&[Sym]> {
        match &self.contents {
            Contents::Integers(elements) => Some(elements),
            _ => None,
        }
    }

    pub fn to_known_integers(&self) -> Option<Vec<i64>> {
        self.integers()?.iter().map(|element| element.known()).collect()
    }

    /// Returns the dimension at `axis`, even if the rank is unknown.
    pub fn get_dim(&self, axis: usize, symbols: &Symbols) -> Option<Sym> {
        match &self.dims {
            Some(dims) => dims.get(axis).copied(),
            None => Some(Self::get_unranked_dim(self.unranked?, axis as i64, symbols)),
        }
    }

    /// Returns the dimension at `axis` of the shape that the symbol `unranked` represents.
    pub fn get_unranked_dim(unranked: Sym, axis: i64, symbols: &Symbols) -> Sym {
        symbols.make_opaque_dim("dim", &[unranked, axis.into()])
    }

    /// Creates the tensor if every element is known.
    pub fn to_tensor(&self) -> Option<Tensor> {
        let Some(elements) = self.to_known_integers() else { return self.make_empty_tensor() };
        let shape = self.shape()?;
        match self.dtype {
            data_type::INT64 => Tensor::from_vec(elements, &shape),
            data_type::INT32 => {
                Tensor::from_vec(elements.iter().map(|&e| e as i32).collect(), &shape)
            }
            _ => Tensor::from_vec(elements.iter().map(|&e| e != 0).collect(), &shape),
        }
        .ok()
    }

    /// Returns whether the dtype and shape of `actual` are consistent with this fact.
    pub fn is_compatible_with(&self, actual: &Value) -> bool {
        let (dtype, shape) = match actual {
            Value::Tensor(tensor) => {
                (tensor.dtype().to_onnx().unwrap_or(data_type::UNDEFINED), tensor.shape())
            }
            Value::Strings(strings) => (data_type::STRING, strings.shape()),
            _ => return self.dtype == data_type::UNDEFINED && self.dims.is_none(),
        };
        let matches_shape = |dims: &Rc<[Sym]>| {
            dims.len() == shape.len()
                && dims.iter().zip(shape).all(|(dim, &value)| !dim.differs_from(value.into()))
        };
        self.sequence().is_none()
            && (self.dtype == data_type::UNDEFINED || self.dtype == dtype)
            && self.dims.as_ref().is_none_or(matches_shape)
    }

    /// Returns the fact of a value that is either `self` or `other`.
    pub fn join(&self, other: &Self, symbols: &Symbols) -> Self {
        match self.integers() {
            Some(_) if self == other => self.clone(),
            _ => self.generalize(other, &|| symbols.make_dim()),
        }
    }

    /// Returns a copy with a new symbol for each [`Sym::VARIES`] dimension. The items of a sequence
    /// keep that placeholder, because they still differ from each other.
    pub fn with_fresh_dims(&self, symbols: &Symbols) -> Self {
        let refresh_dim = |dim: Sym| if dim == Sym::VARIES { symbols.make_dim() } else { dim };
        match &self.contents {
            Contents::Sequence(sequence) => {
                Sequence { len: refresh_dim(sequence.len), ..Sequence::clone(sequence) }.into()
            }
            Contents::Optional(optional) => {
                Optional { inner: optional.inner.with_fresh_dims(symbols), ..**optional }.into()
            }
            _ => {
                let dims =
                    self.dims.as_ref().map(|dims| dims.iter().copied().map(refresh_dim).collect());
                Self { dims, ..self.clone() }
            }
        }
    }

    /// Returns the type without any dimension.
    pub fn to_type_only(&self) -> Self {
        match &self.contents {
            Contents::Sequence(sequence) => {
                Sequence::new_uniform(&sequence.item.to_type_only(), Sym::VARIES).into()
            }
            Contents::Optional(optional) => {
                Optional { inner: optional.inner.to_type_only(), is_present: None }.into()
            }
            Contents::Map(key, value) => Self::new_map(*key, value.to_type_only()),
            _ => Self { dtype: self.dtype, ..Self::default() },
        }
    }

    /// Returns the dtype and shape, without tensor elements or per-item facts.
    pub fn without_elements(&self) -> Self {
        self.generalize(self, &|| Sym::VARIES)
    }

    /// Returns the fact that is true of both values. `make_unknown` supplies each dimension that
    /// differs.
    pub fn generalize(&self, other: &Self, make_unknown: &dyn Fn() -> Sym) -> Self {
        match (&self.contents, &other.contents) {
            (Contents::Sequence(a), Contents::Sequence(b)) => {
                return a.generalize(b, make_unknown).into();
            }
            (Contents::Optional(a), Contents::Optional(b)) => {
                let is_present = if a.is_present == b.is_present { a.is_present } else { None };
                return Optional { inner: a.inner.generalize(&b.inner, make_unknown), is_present }
                    .into();
            }
            (Contents::Map(key, a), Contents::Map(_, b)) => {
                return Self::new_map(*key, a.generalize(b, &|| Sym::VARIES));
            }
            _ => {}
        }
        let merge_dims = |(&a, &b): (&Sym, &Sym)| if a == b { a } else { make_unknown() };
        let dims = match (&self.dims, &other.dims) {
            (Some(a), Some(b)) if a.len() == b.len() => {
                Some(a.iter().zip(b.iter()).map(merge_dims).collect())
            }
            _ => None,
        };
        let dtype = if self.dtype == other.dtype { self.dtype } else { data_type::UNDEFINED };
        Self { dtype, dims, ..Self::default() }
    }
}
