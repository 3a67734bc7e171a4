//! Test helpers that build a node from text and format the inferred facts.

use dlferry_bridge::{DType, Dim};
use dlferry_codec::proto::{AttributeProto, NodeProto};

use super::{Cost, Diagnosis, InferenceContext, Operator};
use crate::{
    facts::{Contents, Fact, data_type},
    symbols::{InferenceMode, Symbols},
};

/// A single-node test case. An input is a float tensor shape (`"n, 3"`), an integer list (`"= n,
/// -1"`), an integer scalar (`"== 2"`), or omitted (`"-"`).
pub struct TestCase {
    node: NodeProto,
    inputs: Vec<&'static str>,
    outputs: usize,
    opset: i64,
    mode: InferenceMode,
}

pub fn make_case<const N: usize>(op_type: &str, inputs: [&'static str; N]) -> TestCase {
    let node = NodeProto::new::<&str>(op_type, [], []);
    TestCase {
        node,
        inputs: inputs.into(),
        outputs: 1,
        opset: 21,
        mode: InferenceMode::AssumeValid,
    }
}

fn parse_fact(text: &str, symbols: &Symbols) -> Option<Fact> {
    if text == "-" {
        return None;
    }
    let name = |name: &str| {
        crate::dim_expressions::is_identifier(name).then(|| symbols.get_named_dim(name))
    };
    let entries = text.trim_start_matches('=').split(',').filter(|entry| !entry.trim().is_empty());
    let entries: Vec<_> = entries.map(|entry| symbols.parse(entry, &name).unwrap()).collect();
    let mut fact = if text.starts_with('=') {
        let len = [entries.len() as i64];
        let shape: &[i64] = if text.starts_with("==") { &[] } else { &len };
        Fact {
            contents: Contents::Integers(entries.into()),
            ..Fact::from_shape(data_type::INT64, shape)
        }
    } else {
        Fact::from_dims(data_type::FLOAT, &entries)
    };
    fact.normalize(symbols);
    Some(fact)
}

impl TestCase {
    pub fn int(self, name: &str, value: i64) -> Self {
        self.with(AttributeProto::int(name, value))
    }

    pub fn ints<const N: usize>(self, name: &str, values: [i64; N]) -> Self {
        self.with(AttributeProto::ints(name, values))
    }

    pub fn with(self, attribute: AttributeProto) -> Self {
        Self { node: self.node.with(attribute), ..self }
    }

    pub fn opset(self, opset: i64) -> Self {
        Self { opset, ..self }
    }

    pub fn outputs(self, outputs: usize) -> Self {
        Self { outputs, ..self }
    }

    /// Selects `InferenceMode::Conservative`, which the constant folder uses.
    pub fn conservative(self) -> Self {
        Self { mode: InferenceMode::Conservative, ..self }
    }

    fn run_inference<T>(&self, read: impl FnOnce(&Operator, &InferenceContext<'_>) -> T) -> T {
        let symbols = Symbols::new(self.mode);
        let facts: Vec<_> = self.inputs.iter().map(|text| parse_fact(text, &symbols)).collect();
        let inputs: Vec<_> = facts.iter().map(Option::as_ref).collect();
        let outputs = vec![Fact::default(); self.outputs];
        let mut context = InferenceContext::new(&self.node, self.opset, &inputs, outputs, &symbols);
        let operator = Operator::from_node(&self.node).unwrap();
        operator.infer(&mut context);
        read(&operator, &context)
    }

    /// Formats the output shapes, such as `[n, ?] [...]`.
    pub fn format_shapes(&self) -> String {
        self.run_inference(|_, context| {
            let to_dim =
                |symbol| context.symbols.format_expression(symbol).map_or(Dim::Unknown, Dim::Named);
            let to_float_type =
                |output: &Fact| Fact { dtype: data_type::FLOAT, ..output.clone() }.to_type(&to_dim);
            let shapes = context.outputs.iter().map(|output| to_float_type(output).to_string());
            shapes.collect::<Vec<_>>().join(" ").replace(&DType::FLOAT32.to_string(), "")
        })
    }

    /// Formats the elements of the first output, such as `n, ?`.
    pub fn format_elements(&self) -> Option<String> {
        self.run_inference(|_, context| {
            let format_element =
                |&element| context.symbols.format_expression(element).unwrap_or("?".into());
            Some(
                context.outputs[0]
                    .integers()?
                    .iter()
                    .map(format_element)
                    .collect::<Vec<_>>()
                    .join(", "),
            )
        })
    }

    pub fn infer_diagnosis(&self) -> Diagnosis {
        self.run_inference(|_, context| context.diagnosis())
    }

    pub fn find_no_op_input(&self) -> Option<usize> {
        self.run_inference(Operator::find_no_op_input)
    }

    pub fn estimate_cost(&self) -> Cost {
        self.run_inference(Operator::estimate_cost).unwrap()
    }
}
