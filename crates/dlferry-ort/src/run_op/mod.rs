//! Runs a single operator without a model file.
//!
//! [`run_op()`] wraps the operator in a one-node model, and runs that model. Loading takes far
//! longer than a small run, so the session is stored in a [`cache`].

mod cache;
mod key;

use std::collections::BTreeMap;

use dlferry_bridge::{CopyPolicy, DType, Error, MapKey, Result, Value, ValueType, bail};
use dlferry_codec::{Model, proto::*};
use key::SessionKey;

use crate::{
    Attribute, Input, OptimizationLevel, Outputs, Session, SessionOptions, run::request::Source,
};

const DEFAULT_OPSET: i64 = 25;
const MAX_OUTPUTS: usize = 1 << 16;

/// An input and its name in the model. As in ONNX, the name of an omitted input is empty.
type NamedInput<'a> = (String, Input<'a>);

/// An operator with its attributes, for [`run_op()`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Op {
    name: String,
    domain: String,
    opset: Option<i64>,
    outputs: Option<usize>,
    attributes: BTreeMap<String, Attribute>,
    options: SessionOptions,
}

impl Op {
    /// Selects the standard operator `name`, such as `Transpose`.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            domain: String::new(),
            opset: None,
            outputs: None,
            attributes: BTreeMap::new(),
            options: SessionOptions::new().threads(1).optimization(OptimizationLevel::None),
        }
    }

    /// Sets the domain, such as `com.microsoft` or the domain of a custom operator.
    pub fn domain(self, domain: &str) -> Self {
        Self {
            domain: if dlferry_codec::internal::is_default_domain(&Some(domain)) {
                String::new()
            } else {
                domain.into()
            },
            ..self
        }
    }

    /// Sets the opset version of the domain. The default is 25 for standard operators, and 1 for
    /// others.
    pub fn opset(self, version: i64) -> Self {
        Self { opset: Some(version), ..self }
    }

    /// Sets the attribute `name`. Integers are converted where a built-in operator expects floats.
    pub fn attribute(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        let mut value = value.into();
        // ONNX Runtime derives a Constant's dtype from the attribute's type, and ignores its name.
        if self.name == "Constant" && name.starts_with("value_float") {
            value = to_floats(&value).unwrap_or(value);
        }
        self.attributes.insert(name.into(), value);
        self
    }

    /// Sets the number of outputs to compute. The default is one, or the number that the operator
    /// requires.
    pub fn outputs(self, count: usize) -> Self {
        Self { outputs: Some(count), ..self }
    }

    /// Sets the session options, which include any custom operators. The default is one thread
    /// without optimization, since each cached session retains its threads.
    pub fn options(self, options: SessionOptions) -> Self {
        Self { options, ..self }
    }

    fn get_output_count(&self) -> Result<usize> {
        let required = match (&*self.domain, &*self.name, self.attributes.get("num_outputs")) {
            ("", "Split", Some(Attribute::Int(count))) => usize::try_from(*count).unwrap_or(0),
            ("", "TopK", _) => 2,
            ("", "DynamicQuantizeLinear", _) => 3,
            (domain, name, _) => {
                crate::custom_op::count_required_outputs(&self.options.ops, domain, name).max(1)
            }
        };
        match self.outputs.unwrap_or(required) {
            count @ 1..=MAX_OUTPUTS => Ok(count),
            count => {
                bail!(InvalidArgument, "the output count must be in 1..={MAX_OUTPUTS}, got {count}")
            }
        }
    }

    /// Serializes a one-node model without declared shapes, so one session supports all shapes.
    fn build_model(&self, inputs: &[NamedInput<'_>]) -> Result<Vec<u8>> {
        let outputs: Vec<_> =
            (0..self.get_output_count()?).map(|index| format!("output {index}")).collect();
        let names = inputs.iter().map(|(name, _)| name.as_str());
        let mut node = NodeProto::new(&*self.name, names, outputs.iter().map(String::as_str));
        node.domain = Some((&*self.domain).into());
        for (name, value) in &self.attributes {
            node.attribute.push(to_attribute_proto(name, value)?);
        }
        let mut graph = GraphProto::new("op", [node], [], []);
        for (name, input) in inputs.iter().filter(|(name, _)| !name.is_empty()) {
            let declared = get_input_type(input).map_err(|error| error.context(name))?;
            graph.input.push(ValueInfoProto::new(&**name, &declared)?);
        }
        for name in outputs {
            let mut output = ValueInfoProto::default();
            output.name = Some((&*name).into());
            graph.output.push(output);
        }
        if self.domain.is_empty() {
            let model = ModelProto::new(graph, self.opset.unwrap_or(DEFAULT_OPSET));
            return Model::new(model).to_bytes();
        }
        let mut model = ModelProto::new(graph, DEFAULT_OPSET);
        model.opset_import.push(OperatorSetIdProto::new(&*self.domain, self.opset.unwrap_or(1)));
        Model::new(model).to_bytes()
    }

    /// Loads `model`, which [`build_model`](Self::build_model) returned for `inputs`.
    ///
    /// Only ONNX Runtime knows which attributes are floats, and it rejects integers for them one at
    /// a time. Each such error therefore converts one attribute and retries.
    fn load_session(&self, model: &[u8], inputs: &[NamedInput<'_>]) -> Result<Session> {
        Session::from_bytes(model, &self.options).or_else(|error| {
            let Some(converted) = self.convert_mismatched_attribute(&error) else {
                return Err(error);
            };
            converted.load_session(&converted.build_model(inputs)?, inputs)
        })
    }

    /// Returns this operator with one integer attribute converted to floats, if `error` reports
    /// that type mismatch. Only the error's message names the attribute.
    fn convert_mismatched_attribute(&self, error: &Error) -> Option<Self> {
        let message = error.to_string();
        let (_, mismatch) = message.split_once("Mismatched attribute type in")?;
        if !mismatch.contains("'FLOAT") {
            return None;
        }
        let is_named = |name: &str| mismatch.contains(&format!(" : {name}'"));
        let (name, value) = self.attributes.iter().find(|(name, _)| is_named(name))?;
        let floats = to_floats(value)?;
        Some(self.clone().attribute(name, floats))
    }
}

/// Converts an integer or a list of integers to floats. Returns `None` for any other `value`.
fn to_floats(value: &Attribute) -> Option<Attribute> {
    match value {
        Attribute::Int(integer) => Some(Attribute::Float(*integer as f32)),
        Attribute::Ints(list) => {
            Some(Attribute::Floats(list.iter().map(|&integer| integer as f32).collect()))
        }
        _ => None,
    }
}

/// Runs `op` on the borrowed `inputs`, and returns its outputs. `Value::None` omits an optional
/// input.
///
/// The sessions of the last 128 combinations of operator, attributes and dtypes are cached.
///
/// ```
/// use dlferry::{Op, Tensor, run_op};
///
/// let x = Tensor::from_vec(vec![1i32, 2, 3, 4], &[2, 2])?;
/// let outputs = run_op(&Op::new("Transpose").attribute("perm", [1, 0]), [&x])?;
/// assert_eq!(outputs[0].as_tensor()?.as_slice::<i32>()?, [1, 3, 2, 4]);
/// # Ok::<(), dlferry::Error>(())
/// ```
///
/// # Errors
/// `InvalidArgument` for an invalid output count, `Unsupported` for an empty sequence or map, and
/// the errors of [`Session::from_bytes`] and [`Session::run`], such as `Runtime` for an unknown
/// operator.
pub fn run_op<'a>(op: &Op, inputs: impl IntoIterator<Item: Into<Input<'a>>>) -> Result<Vec<Value>> {
    let inputs = name_inputs(inputs);
    run_named_inputs(op, &inputs).map(Outputs::into_values).map_err(|error| error.context(&op.name))
}

/// Names each input by its index, and removes trailing omitted inputs.
fn name_inputs<'a>(inputs: impl IntoIterator<Item: Into<Input<'a>>>) -> Vec<NamedInput<'a>> {
    let name_input = |(index, input): (usize, Input<'a>)| match &input.0 {
        Source::Value(value) if matches!(**value, Value::None) => (String::new(), input),
        _ => (format!("input {index}"), input),
    };
    let mut inputs: Vec<_> =
        inputs.into_iter().map(Into::into).enumerate().map(name_input).collect();
    while inputs.last().is_some_and(|(name, _)| name.is_empty()) {
        inputs.pop();
    }
    inputs
}

fn run_named_inputs(op: &Op, inputs: &[NamedInput<'_>]) -> Result<Outputs> {
    let present = inputs.iter().filter(|(name, _)| !name.is_empty());
    get_or_load_session(op, inputs)?.run(present.map(|(name, input)| (&**name, input.clone())))
}

fn get_or_load_session(op: &Op, inputs: &[NamedInput<'_>]) -> Result<Session> {
    let key = SessionKey::new(op.build_model(inputs)?, &op.options);
    if let Some(session) = cache::get_session(&key) {
        return Ok(session);
    }
    // A cached session may live forever, so it must not retain memory between runs.
    let session = op.load_session(&key.model, inputs)?.without_memory_retention();
    cache::insert_session(key, &session);
    Ok(session)
}

/// Returns the type to declare for `input`, without a shape.
fn get_input_type(input: &Input<'_>) -> Result<ValueType> {
    match &input.0 {
        Source::Tensor(tensor) => Ok(ValueType::Tensor(tensor.dtype(), None)),
        Source::View(view) => Ok(ValueType::Tensor(view.dtype(), None)),
        Source::Value(value) => get_value_type(value),
    }
}

/// Returns the type of `value`. A sequence or map has the type of its first item.
fn get_value_type(value: &Value) -> Result<ValueType> {
    Ok(match value {
        Value::Tensor(tensor) => ValueType::Tensor(tensor.dtype(), None),
        Value::Strings(_) => ValueType::Strings(None),
        Value::Sequence(items) if !items.is_empty() => {
            ValueType::Sequence(get_value_type(&items[0])?.into())
        }
        Value::Map(entries) if !entries.is_empty() => {
            let (key, item) = &entries[0];
            let key_dtype = match key {
                MapKey::Int(_) => Some(DType::INT64),
                MapKey::String(_) => None,
            };
            ValueType::Map(key_dtype, get_value_type(item)?.into())
        }
        _ => bail!(Unsupported, "cannot infer the element type of {value}"),
    })
}

fn to_attribute_proto(name: &str, attribute: &Attribute) -> Result<AttributeProto> {
    let make_tensor_attribute = |value: Value| {
        let proto = TensorProto::from_value(name, &value, CopyPolicy::IfNeeded)?;
        Ok(AttributeProto::tensor(name, proto))
    };
    Ok(match attribute {
        Attribute::Float(value) => AttributeProto::float(name, *value),
        Attribute::Int(value) => AttributeProto::int(name, *value),
        Attribute::String(value) => AttributeProto::string(name, value),
        Attribute::Floats(values) => AttributeProto::floats(name, values.iter().copied()),
        Attribute::Ints(values) => AttributeProto::ints(name, values.iter().copied()),
        Attribute::Strings(values) => AttributeProto::strings(name, values),
        Attribute::Tensor(value) => return make_tensor_attribute(value.clone().into()),
        Attribute::StringTensor(value) => return make_tensor_attribute(value.clone().into()),
    })
}
