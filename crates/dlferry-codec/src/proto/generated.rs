// Generated from proto/onnx.proto by `cargo xtask codegen`.

use crate::wire::{Bytes, Framing, Packed, Text, message};

message! {
    /// The contents of an `.onnx` file.
    ModelProto {
        /// Field 1.
        1 ir_version: Option<i64>;
        /// Field 2.
        2 producer_name: Option<Text>;
        /// Field 3.
        3 producer_version: Option<Text>;
        /// Field 4.
        4 domain: Option<Text>;
        /// Field 5.
        5 model_version: Option<i64>;
        /// Field 6.
        6 doc_string: Option<Text>;
        /// Field 7.
        7 graph: Option<Box<GraphProto>>;
        /// Field 8.
        8 opset_import: Vec<OperatorSetIdProto>;
        /// Field 14.
        14 metadata_props: Vec<StringStringEntryProto>;
        /// Field 20.
        20 training_info: Vec<TrainingInfoProto>;
        /// Field 25.
        25 functions: Vec<FunctionProto>;
        /// Field 26.
        26 configuration: Vec<DeviceConfigurationProto>;
    }
}
impl Framing for ModelProto {}

message! {
    /// The version of a domain's operator set.
    OperatorSetIdProto {
        /// Empty, or `ai.onnx`, for the standard operators.
        1 domain: Option<Text>;
        /// Field 2.
        2 version: Option<i64>;
    }
}
impl Framing for OperatorSetIdProto {}

message! {
    /// A key and its value.
    StringStringEntryProto {
        /// Field 1.
        1 key: Option<Text>;
        /// Field 2.
        2 value: Option<Text>;
    }
}
impl Framing for StringStringEntryProto {}

message! {
    /// Topologically sorted nodes, with their initializers, inputs and outputs.
    GraphProto {
        /// Field 1.
        1 node: Vec<NodeProto>;
        /// Field 2.
        2 name: Option<Text>;
        /// From IR version 4 on, an initializer that is also an input is that input's default value.
        5 initializer: Vec<TensorProto>;
        /// Field 10.
        10 doc_string: Option<Text>;
        /// Field 11.
        11 input: Vec<ValueInfoProto>;
        /// Field 12.
        12 output: Vec<ValueInfoProto>;
        /// The declared types of intermediate values. They are not validated.
        13 value_info: Vec<ValueInfoProto>;
        /// Field 14.
        14 quantization_annotation: Vec<TensorAnnotation>;
        /// Field 15.
        15 sparse_initializer: Vec<SparseTensorProto>;
        /// Field 16.
        16 metadata_props: Vec<StringStringEntryProto>;
    }
}
impl Framing for GraphProto {}

message! {
    /// One call of an operator or a function.
    NodeProto {
        /// An empty name denotes an omitted optional input.
        1 input: Vec<Text>;
        /// Field 2.
        2 output: Vec<Text>;
        /// Field 3.
        3 name: Option<Text>;
        /// Field 4.
        4 op_type: Option<Text>;
        /// Field 5.
        5 attribute: Vec<AttributeProto>;
        /// Field 6.
        6 doc_string: Option<Text>;
        /// Field 7.
        7 domain: Option<Text>;
        /// Field 8.
        8 overload: Option<Text>;
        /// Field 9.
        9 metadata_props: Vec<StringStringEntryProto>;
        /// Field 10.
        10 device_configurations: Vec<NodeDeviceConfigurationProto>;
    }
}
impl Framing for NodeProto {}

message! {
    /// A constant argument of a node.
    AttributeProto {
        /// Field 1.
        1 name: Option<Text>;
        /// Field 2.
        2 f: Option<f32>;
        /// Field 3.
        3 i: Option<i64>;
        /// Field 4.
        4 s: Option<Bytes>;
        /// Field 5.
        5 t: Option<Box<TensorProto>>;
        /// Field 6.
        6 g: Option<Box<GraphProto>>;
        /// Field 7.
        7 floats: Vec<f32>;
        /// Field 8.
        8 ints: Vec<i64>;
        /// Field 9.
        9 strings: Vec<Bytes>;
        /// Field 10.
        10 tensors: Vec<TensorProto>;
        /// Field 11.
        11 graphs: Vec<GraphProto>;
        /// Field 13.
        13 doc_string: Option<Text>;
        /// Field 14.
        14 tp: Option<Box<TypeProto>>;
        /// Field 15.
        15 type_protos: Vec<TypeProto>;
        /// An [`attribute_type`], which selects the field that contains the value.
        20 r#type: Option<i32>;
        /// Inside a function, the name of the caller's attribute that supplies the value.
        21 ref_attr_name: Option<Text>;
        /// Field 22.
        22 sparse_tensor: Option<Box<SparseTensorProto>>;
        /// Field 23.
        23 sparse_tensors: Vec<SparseTensorProto>;
    }
}
impl Framing for AttributeProto {}

message! {
    /// An operator that the model defines by a list of nodes.
    FunctionProto {
        /// Field 1.
        1 name: Option<Text>;
        /// Field 4.
        4 input: Vec<Text>;
        /// Field 5.
        5 output: Vec<Text>;
        /// The attributes without a default.
        6 attribute: Vec<Text>;
        /// Field 7.
        7 node: Vec<NodeProto>;
        /// Field 8.
        8 doc_string: Option<Text>;
        /// Field 9.
        9 opset_import: Vec<OperatorSetIdProto>;
        /// Field 10.
        10 domain: Option<Text>;
        /// The attributes with a default.
        11 attribute_proto: Vec<AttributeProto>;
        /// Field 12.
        12 value_info: Vec<ValueInfoProto>;
        /// Field 13.
        13 overload: Option<Text>;
        /// Field 14.
        14 metadata_props: Vec<StringStringEntryProto>;
    }
}
impl Framing for FunctionProto {}

message! {
    /// A tensor. Its values are in `raw_data`, in one typed field, or in another file.
    TensorProto {
        /// Field 1.
        1 dims: Vec<i64>;
        /// A [`data_type`]. `DType::from_onnx` converts the numeric types.
        2 data_type: Option<i32>;
        /// Field 3.
        3 segment: Option<Box<TensorProtoSegment>>;
        /// float32, and complex64 as pairs.
        4 float_data: Packed<f32>;
        /// Integers up to int32, bool, and the bits of narrower floats. An entry contains a whole packed
        /// byte of a 4-bit or 2-bit type, but one element of a 6-bit type.
        5 int32_data: Packed<i32>;
        /// Field 6.
        6 string_data: Vec<Bytes>;
        /// Field 7.
        7 int64_data: Packed<i64>;
        /// Field 8.
        8 name: Option<Text>;
        /// Row-major and little-endian. Sub-byte elements form a bit stream, lowest bit first.
        9 raw_data: Option<Bytes>;
        /// float64, and complex128 as pairs.
        10 double_data: Packed<f64>;
        /// uint32 and uint64.
        11 uint64_data: Packed<u64>;
        /// Field 12.
        12 doc_string: Option<Text>;
        /// The keys are `location`, and optionally `offset`, `length` and `checksum`.
        13 external_data: Vec<StringStringEntryProto>;
        /// A [`data_location`]. `external_data` is ignored unless the value is `EXTERNAL`.
        14 data_location: Option<i32>;
        /// Field 16.
        16 metadata_props: Vec<StringStringEntryProto>;
    }
}

message! {
    /// The element range of a tensor that is stored in segments, which dlferry does not decode.
    TensorProtoSegment {
        /// Field 1.
        1 begin: Option<i64>;
        /// Field 2.
        2 end: Option<i64>;
    }
}
impl Framing for TensorProtoSegment {}

message! {
    /// A tensor that stores only its nonzero elements.
    SparseTensorProto {
        /// A tensor of rank 1, whose name is the name of the sparse tensor.
        1 values: Option<Box<TensorProto>>;
        /// A row-major index for each value, or a row of coordinates for each.
        2 indices: Option<Box<TensorProto>>;
        /// Field 3.
        3 dims: Vec<i64>;
    }
}
impl Framing for SparseTensorProto {}

message! {
    /// A value's name and declared type.
    ValueInfoProto {
        /// Field 1.
        1 name: Option<Text>;
        /// Field 2.
        2 r#type: Option<Box<TypeProto>>;
        /// Field 3.
        3 doc_string: Option<Text>;
        /// Field 4.
        4 metadata_props: Vec<StringStringEntryProto>;
    }
}
impl Framing for ValueInfoProto {}

message! {
    /// A declared type.
    TypeProto {
        /// Field 1.
        1 tensor_type: Option<Box<TypeProtoTensor>>, clears sequence_type map_type opaque_type sparse_tensor_type optional_type;
        /// Field 4.
        4 sequence_type: Option<Box<TypeProtoSequence>>, clears tensor_type map_type opaque_type sparse_tensor_type optional_type;
        /// Field 5.
        5 map_type: Option<Box<TypeProtoMap>>, clears tensor_type sequence_type opaque_type sparse_tensor_type optional_type;
        /// Field 6.
        6 denotation: Option<Text>;
        /// Field 7.
        7 opaque_type: Option<Box<TypeProtoOpaque>>, clears tensor_type sequence_type map_type sparse_tensor_type optional_type;
        /// Field 8.
        8 sparse_tensor_type: Option<Box<TypeProtoSparseTensor>>, clears tensor_type sequence_type map_type opaque_type optional_type;
        /// Field 9.
        9 optional_type: Option<Box<TypeProtoOptional>>, clears tensor_type sequence_type map_type opaque_type sparse_tensor_type;
    }
}
impl Framing for TypeProto {}

message! {
    /// A dense tensor. The rank is unknown if `shape` is absent.
    TypeProtoTensor {
        /// Field 1.
        1 elem_type: Option<i32>;
        /// Field 2.
        2 shape: Option<Box<TensorShapeProto>>;
    }
}
impl Framing for TypeProtoTensor {}

message! {
    /// A list of values of one type.
    TypeProtoSequence {
        /// Field 1.
        1 elem_type: Option<Box<TypeProto>>;
    }
}
impl Framing for TypeProtoSequence {}

message! {
    /// Integer or string keys, with values of one type.
    TypeProtoMap {
        /// Field 1.
        1 key_type: Option<i32>;
        /// Field 2.
        2 value_type: Option<Box<TypeProto>>;
    }
}
impl Framing for TypeProtoMap {}

message! {
    /// A value that may be absent.
    TypeProtoOptional {
        /// Field 1.
        1 elem_type: Option<Box<TypeProto>>;
    }
}
impl Framing for TypeProtoOptional {}

message! {
    /// A sparse tensor.
    TypeProtoSparseTensor {
        /// Field 1.
        1 elem_type: Option<i32>;
        /// Field 2.
        2 shape: Option<Box<TensorShapeProto>>;
    }
}
impl Framing for TypeProtoSparseTensor {}

message! {
    /// A type that is identified only by its domain and name.
    TypeProtoOpaque {
        /// Field 1.
        1 domain: Option<Text>;
        /// Field 2.
        2 name: Option<Text>;
    }
}
impl Framing for TypeProtoOpaque {}

message! {
    /// A declared shape.
    TensorShapeProto {
        /// Field 1.
        1 dim: Vec<TensorShapeProtoDimension>;
    }
}
impl Framing for TensorShapeProto {}

message! {
    /// A fixed, symbolic or unknown dimension.
    TensorShapeProtoDimension {
        /// Field 1.
        1 dim_value: Option<i64>, clears dim_param;
        /// Field 2.
        2 dim_param: Option<Text>, clears dim_value;
        /// Field 3.
        3 denotation: Option<Text>;
    }
}
impl Framing for TensorShapeProtoDimension {}

message! {
    /// Associates a value with the initializers that contain its quantization parameters.
    TensorAnnotation {
        /// Field 1.
        1 tensor_name: Option<Text>;
        /// Field 2.
        2 quant_parameter_tensor_names: Vec<StringStringEntryProto>;
    }
}
impl Framing for TensorAnnotation {}

message! {
    /// The graphs that train a model, and the initializers that they overwrite.
    TrainingInfoProto {
        /// Field 1.
        1 initialization: Option<Box<GraphProto>>;
        /// Field 2.
        2 algorithm: Option<Box<GraphProto>>;
        /// Field 3.
        3 initialization_binding: Vec<StringStringEntryProto>;
        /// Field 4.
        4 update_binding: Vec<StringStringEntryProto>;
    }
}
impl Framing for TrainingInfoProto {}

message! {
    /// A named set of devices over which a model is distributed.
    DeviceConfigurationProto {
        /// Field 1.
        1 name: Option<Text>;
        /// Field 2.
        2 num_devices: Option<i32>;
        /// Field 3.
        3 device: Vec<Text>;
    }
}
impl Framing for DeviceConfigurationProto {}

message! {
    /// A node's sharding and pipeline stage in one device configuration.
    NodeDeviceConfigurationProto {
        /// Field 1.
        1 configuration_id: Option<Text>;
        /// Field 2.
        2 sharding_spec: Vec<ShardingSpecProto>;
        /// Field 3.
        3 pipeline_stage: Option<i32>;
    }
}
impl Framing for NodeDeviceConfigurationProto {}

message! {
    /// The sharding of a node's input or output over devices.
    ShardingSpecProto {
        /// Field 1.
        1 tensor_name: Option<Text>;
        /// Field 2.
        2 device: Vec<i64>;
        /// Field 3.
        3 index_to_device_group_map: Vec<IntIntListEntryProto>;
        /// Field 4.
        4 sharded_dim: Vec<ShardedDimProto>;
    }
}
impl Framing for ShardingSpecProto {}

message! {
    /// A key and its list of values.
    IntIntListEntryProto {
        /// Field 1.
        1 key: Option<i64>;
        /// Field 2.
        2 value: Vec<i64>;
    }
}
impl Framing for IntIntListEntryProto {}

message! {
    /// The sharding of one axis.
    ShardedDimProto {
        /// Field 1.
        1 axis: Option<i64>;
        /// Field 2.
        2 simple_sharding: Vec<SimpleShardedDimProto>;
    }
}
impl Framing for ShardedDimProto {}

message! {
    /// A dimension and its shard count.
    SimpleShardedDimProto {
        /// Field 1.
        1 dim_value: Option<i64>, clears dim_param;
        /// Field 2.
        2 dim_param: Option<Text>, clears dim_value;
        /// Field 3.
        3 num_shards: Option<i64>;
    }
}
impl Framing for SimpleShardedDimProto {}

message! {
    /// A stored sequence, as in ONNX's test data.
    SequenceProto {
        /// Field 1.
        1 name: Option<Text>;
        /// A [`sequence_data_type`], which selects the list that contains the values.
        2 elem_type: Option<i32>;
        /// Field 3.
        3 tensor_values: Vec<TensorProto>;
        /// Field 4.
        4 sparse_tensor_values: Vec<SparseTensorProto>;
        /// Field 5.
        5 sequence_values: Vec<SequenceProto>;
        /// Field 6.
        6 map_values: Vec<MapProto>;
        /// Field 7.
        7 optional_values: Vec<OptionalProto>;
    }
}
impl Framing for SequenceProto {}

message! {
    /// A stored map: its keys, and a sequence of as many values.
    MapProto {
        /// Field 1.
        1 name: Option<Text>;
        /// Field 2.
        2 key_type: Option<i32>;
        /// Field 3.
        3 keys: Vec<i64>;
        /// Field 4.
        4 string_keys: Vec<Bytes>;
        /// Field 5.
        5 values: Option<Box<SequenceProto>>;
    }
}
impl Framing for MapProto {}

message! {
    /// A stored optional. It is absent if no value is set.
    OptionalProto {
        /// Field 1.
        1 name: Option<Text>;
        /// A [`sequence_data_type`], which selects the field that contains the value.
        2 elem_type: Option<i32>;
        /// Field 3.
        3 tensor_value: Option<Box<TensorProto>>;
        /// Field 4.
        4 sparse_tensor_value: Option<Box<SparseTensorProto>>;
        /// Field 5.
        5 sequence_value: Option<Box<SequenceProto>>;
        /// Field 6.
        6 map_value: Option<Box<MapProto>>;
        /// Field 7.
        7 optional_value: Option<Box<OptionalProto>>;
    }
}
impl Framing for OptionalProto {}

/// The values of `AttributeProto.type`.
pub mod attribute_type {
    /// Value 0.
    pub const UNDEFINED: i32 = 0;
    /// Value 1.
    pub const FLOAT: i32 = 1;
    /// Value 2.
    pub const INT: i32 = 2;
    /// Value 3.
    pub const STRING: i32 = 3;
    /// Value 4.
    pub const TENSOR: i32 = 4;
    /// Value 5.
    pub const GRAPH: i32 = 5;
    /// Value 6.
    pub const FLOATS: i32 = 6;
    /// Value 7.
    pub const INTS: i32 = 7;
    /// Value 8.
    pub const STRINGS: i32 = 8;
    /// Value 9.
    pub const TENSORS: i32 = 9;
    /// Value 10.
    pub const GRAPHS: i32 = 10;
    /// Value 11.
    pub const SPARSE_TENSOR: i32 = 11;
    /// Value 12.
    pub const SPARSE_TENSORS: i32 = 12;
    /// Value 13.
    pub const TYPE_PROTO: i32 = 13;
    /// Value 14.
    pub const TYPE_PROTOS: i32 = 14;
}

/// The values of `TensorProto.data_type`, and of the element type of a declared tensor.
pub mod data_type {
    /// Value 0.
    pub const UNDEFINED: i32 = 0;
    /// Value 1.
    pub const FLOAT: i32 = 1;
    /// Value 2.
    pub const UINT8: i32 = 2;
    /// Value 3.
    pub const INT8: i32 = 3;
    /// Value 4.
    pub const UINT16: i32 = 4;
    /// Value 5.
    pub const INT16: i32 = 5;
    /// Value 6.
    pub const INT32: i32 = 6;
    /// Value 7.
    pub const INT64: i32 = 7;
    /// Value 8.
    pub const STRING: i32 = 8;
    /// Value 9.
    pub const BOOL: i32 = 9;
    /// Value 10.
    pub const FLOAT16: i32 = 10;
    /// Value 11.
    pub const DOUBLE: i32 = 11;
    /// Value 12.
    pub const UINT32: i32 = 12;
    /// Value 13.
    pub const UINT64: i32 = 13;
    /// Value 14.
    pub const COMPLEX64: i32 = 14;
    /// Value 15.
    pub const COMPLEX128: i32 = 15;
    /// Value 16.
    pub const BFLOAT16: i32 = 16;
    /// Value 17.
    pub const FLOAT8E4M3FN: i32 = 17;
    /// Value 18.
    pub const FLOAT8E4M3FNUZ: i32 = 18;
    /// Value 19.
    pub const FLOAT8E5M2: i32 = 19;
    /// Value 20.
    pub const FLOAT8E5M2FNUZ: i32 = 20;
    /// Value 21.
    pub const UINT4: i32 = 21;
    /// Value 22.
    pub const INT4: i32 = 22;
    /// Value 23.
    pub const FLOAT4E2M1: i32 = 23;
    /// Value 24.
    pub const FLOAT8E8M0: i32 = 24;
    /// Value 25.
    pub const UINT2: i32 = 25;
    /// Value 26.
    pub const INT2: i32 = 26;
    /// Value 27.
    pub const FLOAT6E2M3: i32 = 27;
    /// Value 28.
    pub const FLOAT6E3M2: i32 = 28;
}

/// The values of `TensorProto.data_location`.
pub mod data_location {
    /// Value 0.
    pub const DEFAULT: i32 = 0;
    /// Value 1.
    pub const EXTERNAL: i32 = 1;
}

/// The values of `elem_type` in `SequenceProto` and `OptionalProto`.
pub mod sequence_data_type {
    /// Value 0.
    pub const UNDEFINED: i32 = 0;
    /// Value 1.
    pub const TENSOR: i32 = 1;
    /// Value 2.
    pub const SPARSE_TENSOR: i32 = 2;
    /// Value 3.
    pub const SEQUENCE: i32 = 3;
    /// Value 4.
    pub const MAP: i32 = 4;
    /// Value 5.
    pub const OPTIONAL: i32 = 5;
}
