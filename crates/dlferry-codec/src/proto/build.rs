//! Constructors for the messages of a graph.

use bytes::Bytes;

use super::*;

/// Each IR version after 7, with the first standard opset that was released with it.
const FIRST_OPSET_OF_IR: [(i64, i64); 7] =
    [(8, 15), (9, 19), (10, 21), (11, 23), (12, 24), (13, 25), (14, 28)];

impl ModelProto {
    /// Creates a model of `graph` that imports the standard operators at `opset`. The IR version is
    /// the one that was released with that opset, and at least 7.
    pub fn new(graph: GraphProto, opset: i64) -> Self {
        let ir_version =
            FIRST_OPSET_OF_IR.iter().rfind(|(_, first)| opset >= *first).map_or(7, |(ir, _)| *ir);
        Self {
            ir_version: Some(ir_version),
            graph: Some(Box::new(graph)),
            opset_import: vec![OperatorSetIdProto::new("", opset)],
            ..Self::default()
        }
    }
}

impl OperatorSetIdProto {
    /// Creates an import of the operators of `domain` at `version`.
    pub fn new(domain: impl Into<Text>, version: i64) -> Self {
        Self { domain: Some(domain.into()), version: Some(version), ..Self::default() }
    }
}

impl StringStringEntryProto {
    /// Creates an entry of `key` and `value`.
    pub fn new(key: impl Into<Text>, value: impl Into<Text>) -> Self {
        Self { key: Some(key.into()), value: Some(value.into()), ..Self::default() }
    }
}

impl GraphProto {
    /// Creates a graph without initializers.
    pub fn new(
        name: impl Into<Text>,
        nodes: impl IntoIterator<Item = NodeProto>,
        inputs: impl IntoIterator<Item = ValueInfoProto>,
        outputs: impl IntoIterator<Item = ValueInfoProto>,
    ) -> Self {
        Self {
            name: Some(name.into()),
            node: nodes.into_iter().collect(),
            input: inputs.into_iter().collect(),
            output: outputs.into_iter().collect(),
            ..Self::default()
        }
    }
}

impl NodeProto {
    /// Creates a node of a standard operator. Set `domain` for any other operator.
    pub fn new<N: Into<Text>>(
        op_type: impl Into<Text>,
        inputs: impl IntoIterator<Item = N>,
        outputs: impl IntoIterator<Item = N>,
    ) -> Self {
        Self {
            op_type: Some(op_type.into()),
            input: inputs.into_iter().map(Into::into).collect(),
            output: outputs.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// Appends `attribute` to the node's attributes.
    #[must_use]
    pub fn with(mut self, attribute: AttributeProto) -> Self {
        self.attribute.push(attribute);
        self
    }
}

impl AttributeProto {
    /// Creates a float attribute.
    pub fn float(name: impl Into<Text>, value: f32) -> Self {
        Self { f: Some(value), ..Self::with_type(name, attribute_type::FLOAT) }
    }

    /// Creates an integer attribute.
    pub fn int(name: impl Into<Text>, value: i64) -> Self {
        Self { i: Some(value), ..Self::with_type(name, attribute_type::INT) }
    }

    /// Creates a string attribute.
    pub fn string(name: impl Into<Text>, value: impl AsRef<[u8]>) -> Self {
        Self {
            s: Some(Bytes::copy_from_slice(value.as_ref())),
            ..Self::with_type(name, attribute_type::STRING)
        }
    }

    /// Creates a tensor attribute.
    pub fn tensor(name: impl Into<Text>, value: TensorProto) -> Self {
        Self { t: Some(Box::new(value)), ..Self::with_type(name, attribute_type::TENSOR) }
    }

    /// Creates a subgraph attribute.
    pub fn graph(name: impl Into<Text>, value: GraphProto) -> Self {
        Self { g: Some(Box::new(value)), ..Self::with_type(name, attribute_type::GRAPH) }
    }

    /// Creates an attribute that is a list of floats.
    pub fn floats(name: impl Into<Text>, values: impl IntoIterator<Item = f32>) -> Self {
        Self {
            floats: values.into_iter().collect(),
            ..Self::with_type(name, attribute_type::FLOATS)
        }
    }

    /// Creates an attribute that is a list of integers.
    pub fn ints(name: impl Into<Text>, values: impl IntoIterator<Item = i64>) -> Self {
        Self { ints: values.into_iter().collect(), ..Self::with_type(name, attribute_type::INTS) }
    }

    /// Creates an attribute that is a list of strings.
    pub fn strings(name: impl Into<Text>, values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let strings =
            values.into_iter().map(|value| Bytes::copy_from_slice(value.as_ref())).collect();
        Self { strings, ..Self::with_type(name, attribute_type::STRINGS) }
    }

    fn with_type(name: impl Into<Text>, attribute_type: i32) -> Self {
        Self { name: Some(name.into()), r#type: Some(attribute_type), ..Self::default() }
    }
}
