"""Generates random single nodes for any operator, opset and attribute. Dimensions may be 0.

A generator returns values under the names in the operator's schema. The schema of the sampled opset
determines whether each name is an attribute, an input or unused.
"""

from dataclasses import dataclass

import numpy as np

INT64_MAX = 2**63 - 1
GENERATORS = {}


@dataclass
class InputSpec:
    """Describes an input by its shape and dtype. Integer elements are less than `high`."""

    shape: list
    dtype: type = np.float32
    high: int = 2


class Sampler:
    def __init__(self, rng):
        self.rng, self.choice, self.randint = rng, rng.choice, rng.randint
        self.has_zeros = rng.random() < 0.2
        # False if ONNX does not define the result, even though ONNX Runtime may accept the node.
        self.is_defined = True

    def sample_dim(self, maximum=5):
        return 0 if self.has_zeros and self.rng.random() < 0.3 else self.randint(1, maximum)

    def sample_shape(self, minimum=1, maximum=4):
        return [self.sample_dim() for _ in range(self.randint(minimum, maximum))]

    def sample_ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def sample_axis(self, rank):
        return self.randint(-rank, rank - 1)

    def sample_axes(self, rank):
        chosen = self.rng.sample(range(rank), self.randint(0, rank))
        return [axis - rank * (self.rng.random() < 0.3) for axis in chosen]

    def sample_optional(self, value):
        return value if self.rng.random() < 0.6 else None

    def sample_broadcastable_shape(self, shape):
        """Returns a random shape that broadcasts to `shape`."""
        return [self.choice([size, size, 1]) for size in shape][self.randint(0, len(shape)) :]

    def sample_window(self, batch_and_channels):
        count = self.randint(1, 3)
        kernel, dilations = (
            self.sample_ints(count, 1, 3),
            self.sample_optional(self.sample_ints(count, 1, 2)),
        )
        # ONNX Runtime may crash if a spatial dimension is 0.
        spatial = self.sample_ints(count, 1, 9)
        extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * count, strict=True)]
        self.is_defined = all(size >= extent for size, extent in zip(spatial, extents, strict=True))
        padding = self.choice(
            [{}, {"pads": self.sample_ints(2 * count, 0, 2)}]
            + [{"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
        )
        strides = self.sample_optional(self.sample_ints(count, 1, 3))
        values = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
        return batch_and_channels + spatial, values | padding


def register_generator(names):
    """Returns a decorator that registers a generator for the space-separated operators in `names`.

    A generator returns a list of the leading inputs and a dict of the other values by name.
    """

    def register_function(function):
        GENERATORS.update(dict.fromkeys(names.split(), function))

    return register_function


@register_generator("AveragePool LpPool MaxPool")
def _(sampler):
    shape, window = sampler.sample_window([sampler.sample_dim(2), sampler.sample_dim(2)])
    return [InputSpec(shape)], window


@register_generator("Conv ConvInteger")
def _(sampler):
    groups = sampler.randint(1, 2)
    shape, window = sampler.sample_window([sampler.sample_dim(2), 2 * groups])
    dtype = sampler.choice([np.float32, np.uint8])
    weight = InputSpec([3 * groups, 2, *window["kernel_shape"]], dtype)
    return [InputSpec(shape, dtype), weight], window | {"group": groups}


@register_generator("ConvTranspose")
def _(sampler):
    shape, window = sampler.sample_window([sampler.sample_dim(2), 2])
    count = len(shape) - 2
    window["output_padding"] = sampler.sample_optional(sampler.sample_ints(count, 0, 1))
    window["output_shape"] = sampler.choice([None, None, sampler.sample_ints(count, 1, 12)])
    return [InputSpec(shape), InputSpec([2, 3, *window["kernel_shape"]])], window


@register_generator("MaxUnpool")
def _(sampler):
    shape, window = sampler.sample_window([1, 2])
    return [InputSpec(shape), InputSpec(shape, np.int64, 1)], window


@register_generator("Resize Upsample")
def _(sampler):
    shape = [1, 2, sampler.sample_dim(9), sampler.sample_dim(9)]
    axes = sampler.choice([None, None, None, sampler.sample_axes(4)])
    count = len(axes or shape)
    values = {"axes": axes, "roi": np.float32([]), "mode": sampler.choice(["nearest", "linear"])}
    if sampler.rng.random() < 0.5:
        scales = [1.0, 1.0] + [sampler.choice([1.0, 2.0, 1.5, 0.5, 0.7, 1 / 3]) for _ in "hw"]
        return [InputSpec(shape)], values | {"scales": np.float32(scales[-count:])}
    sizes = [1, 2, sampler.sample_dim(9), sampler.sample_dim(9)][-count:]
    policy = sampler.sample_optional(sampler.choice(["not_larger", "not_smaller"]))
    values |= {"scales": np.float32([]), "sizes": sizes, "keep_aspect_ratio_policy": policy}
    return [InputSpec(shape)], values


@register_generator("Slice")
def _(sampler):
    shape = sampler.sample_shape()
    axes = sampler.sample_axes(len(shape))
    extreme_bounds = [INT64_MAX, -INT64_MAX, -INT64_MAX - 1, 2**31 - 1, -(2**31)]
    starts, ends = ([sampler.choice([*range(-6, 7), *extreme_bounds]) for _ in axes] for _ in "se")
    steps = sampler.sample_optional([sampler.choice([1, 1, 2, -1, -2, INT64_MAX]) for _ in axes])
    return [InputSpec(shape)], {"starts": starts, "ends": ends, "axes": axes, "steps": steps}


@register_generator("Pad")
def _(sampler):
    shape = sampler.sample_shape()
    axes = sampler.choice([None, sampler.sample_axes(len(shape))])
    pads = [
        sampler.choice([0, 0, -1, 1, 3]) for _ in range(2 * len(shape if axes is None else axes))
    ]
    mode = sampler.choice(["constant", "constant", "edge"])
    return [InputSpec(shape)], {"pads": pads, "axes": axes, "mode": mode}


@register_generator("CenterCropPad")
def _(sampler):
    shape = sampler.sample_shape()
    axes = sampler.sample_optional(sampler.sample_axes(len(shape)))
    return [InputSpec(shape)], {
        "shape": [sampler.sample_dim() for _ in axes or shape],
        "axes": axes,
    }


@register_generator("Split")
def _(sampler):
    shape, parts = sampler.sample_shape(), sampler.sample_shape(1, 3)
    axis = sampler.sample_axis(len(shape))
    shape[axis] = sum(parts)
    split_arguments = sampler.choice([{"split": parts}, {"num_outputs": len(parts)}])
    return [InputSpec(shape, sampler.choice([np.float32, np.int64]))], split_arguments | {
        "axis": axis,
        "#": len(parts),
    }


@register_generator(
    "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin "
    "ReduceProd ReduceSum ReduceSumSquare"
)
def _(sampler):
    shape = sampler.sample_shape()
    values = {
        "axes": sampler.sample_optional(sampler.sample_axes(len(shape))),
        "axis": sampler.sample_axis(len(shape)),
    }
    return [InputSpec(shape, sampler.choice([np.float32, np.int64]), 4)], values


@register_generator("Squeeze")
def _(sampler):
    shape = sampler.sample_shape()
    axes = sampler.sample_axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    return [InputSpec(shape)], {"axes": sampler.sample_optional(axes)}


@register_generator("Unsqueeze")
def _(sampler):
    rank = sampler.randint(1, 4)
    axes = sampler.sample_axes(rank)
    return [InputSpec(sampler.sample_shape(rank - len(axes), rank - len(axes)))], {"axes": axes}


@register_generator("Reshape")
def _(sampler):
    shape = sampler.sample_shape()
    target = sampler.choice(
        [[sampler.choice([size, 0]) for size in shape], shape[::-1], [*shape, 1]]
    )
    if sampler.rng.random() < 0.6:
        target[sampler.sample_axis(len(target))] = -1
    return [InputSpec(shape)], {"shape": target}


@register_generator("Unique")
def _(sampler):
    # ONNX Runtime aborts the process on an empty input.
    shape = sampler.sample_ints(sampler.randint(1, 3), 1, 4)
    return [InputSpec(shape)], {"axis": sampler.sample_optional(sampler.sample_axis(len(shape)))}


@register_generator("Flatten Hardmax LogSoftmax LpNormalization Softmax")
def _(sampler):
    shape = sampler.sample_shape()
    return [InputSpec(shape)], {"axis": sampler.sample_optional(sampler.sample_axis(len(shape)))}


@register_generator("CumSum CumProd")
def _(sampler):
    shape = sampler.sample_shape()
    return [InputSpec(shape)], {"axis": sampler.sample_axis(len(shape))}


@register_generator("Shape Size NonZero")
def _(sampler):
    start, end = (sampler.sample_optional(sampler.randint(-5, 5)) for _ in "se")
    return [InputSpec(sampler.sample_shape(0))], {"start": start, "end": end}


@register_generator("Transpose")
def _(sampler):
    shape = sampler.sample_shape(0)
    perm = sampler.choice([None, [], sampler.rng.sample(range(len(shape)), len(shape))])
    return [InputSpec(shape, sampler.choice([np.float32, np.int64]), 9)], {"perm": perm}


@register_generator("Expand")
def _(sampler):
    shape = sampler.sample_shape()
    return [InputSpec(sampler.sample_broadcastable_shape(shape))], {
        "shape": sampler.sample_broadcastable_shape(shape)
    }


@register_generator("Tile")
def _(sampler):
    shape = sampler.sample_shape()
    return [InputSpec(shape)], {"repeats": [sampler.sample_dim(2) for _ in shape]}


@register_generator("ConstantOfShape")
def _(sampler):
    value = np.array([3], sampler.choice([np.int32, np.int64, np.bool_, np.float16]))
    return [], {"input": sampler.sample_shape(0), "value": sampler.sample_optional(value)}


@register_generator("Range")
def _(sampler):
    dtype = sampler.choice([np.float32, np.float64, np.int32, np.int64])
    unit = sampler.choice([1, 0.1, 1 / 3] if np.dtype(dtype).kind == "f" else [1, 2**20])
    bounds = [*sampler.sample_ints(2, -9, 9), sampler.choice([1, 2, 3, -1, -2])]
    return [np.array(bound * unit, dtype) for bound in bounds], {}


@register_generator("OneHot")
def _(sampler):
    shape = sampler.sample_shape(0)
    depth = sampler.choice([np.array(3), np.array([2]), np.array(2.7, np.float32)])
    return [InputSpec(shape, np.int64), depth, np.float32([0, 1])], {
        "axis": sampler.sample_axis(len(shape) + 1)
    }


@register_generator("Concat")
def _(sampler):
    shape = sampler.sample_shape()
    axis = sampler.sample_axis(len(shape))
    parts = [InputSpec(list(shape)) for _ in range(sampler.randint(1, 3))]
    for part in parts:
        part.shape[axis] = sampler.sample_dim()
    return parts, {"axis": axis}


@register_generator("Gather")
def _(sampler):
    shape = sampler.sample_shape()
    return [InputSpec(shape), InputSpec(sampler.sample_shape(0, 2), np.int64, 1)], {
        "axis": sampler.sample_axis(len(shape))
    }


@register_generator("GatherElements Scatter ScatterElements")
def _(sampler):
    shape = sampler.sample_shape()
    index_shape = [sampler.randint(0, size) for size in shape]
    values = {"updates": InputSpec(index_shape), "axis": sampler.sample_axis(len(shape))}
    return [InputSpec(shape), InputSpec(index_shape, np.int64, 1)], values


@register_generator("GatherND")
def _(sampler):
    shape = sampler.sample_shape()
    batch = sampler.randint(0, len(shape) - 1)
    indices = shape[:batch] + sampler.sample_shape(0, 2) + [sampler.randint(1, len(shape) - batch)]
    return [InputSpec(shape), InputSpec(indices, np.int64, 1)], {"batch_dims": batch or None}


@register_generator("TopK")
def _(sampler):
    shape, k = sampler.sample_shape(), sampler.sample_dim(2)
    return [InputSpec(shape)], {"k": k, "K": [k], "axis": sampler.sample_axis(len(shape))}


@register_generator("Compress")
def _(sampler):
    shape = sampler.sample_shape()
    return [InputSpec(shape), InputSpec([sampler.sample_dim()], np.bool_)], {
        "axis": sampler.sample_optional(sampler.sample_axis(len(shape)))
    }


@register_generator("MatMul MatMulInteger")
def _(sampler):
    batch, depth, dtype = (
        sampler.sample_shape(0, 2),
        sampler.sample_dim(),
        sampler.choice([np.float32, np.uint8]),
    )
    left = sampler.choice(
        [[depth], [*sampler.sample_broadcastable_shape(batch), sampler.sample_dim(), depth]]
    )
    right = sampler.choice(
        [[depth], [*sampler.sample_broadcastable_shape(batch), depth, sampler.sample_dim()]]
    )
    return [InputSpec(left, dtype), InputSpec(right, dtype)], {}


@register_generator("Gemm")
def _(sampler):
    rows, depth, columns = sampler.sample_shape(3, 3)
    flags = {"transA": sampler.randint(0, 1), "transB": sampler.randint(0, 1)}
    left = [depth, rows] if flags["transA"] else [rows, depth]
    right = [columns, depth] if flags["transB"] else [depth, columns]
    return [
        InputSpec(left),
        InputSpec(right),
        InputSpec(sampler.sample_broadcastable_shape([rows, columns])),
    ], flags


@register_generator("Einsum")
def _(sampler):
    # ONNX Runtime aborts the process on an empty input.
    sampler.has_zeros = False
    sizes = {letter: [sampler.sample_dim()] for letter in "abC"} | {
        "...": sampler.sample_shape(0, 2)
    }
    terms = [
        sampler.rng.sample(list(sizes), sampler.randint(1, 3)) for _ in range(sampler.randint(1, 3))
    ]
    used_labels = sorted({letter for term in terms for letter in term})
    result = sampler.sample_optional(
        "->" + "".join(sampler.rng.sample(used_labels, sampler.randint(0, len(used_labels))))
    )
    inputs = [InputSpec([size for letter in term for size in sizes[letter]]) for term in terms]
    return inputs, {"equation": ",".join(map("".join, terms)) + (result or "")}


@register_generator("Det EyeLike Trilu")
def _(sampler):
    return [InputSpec(sampler.sample_shape(0, 1) + [sampler.randint(1, 3)] * 2)], {}


@register_generator("DepthToSpace SpaceToDepth")
def _(sampler):
    block = sampler.randint(1, 2)
    return [InputSpec([block * block * size for size in sampler.sample_shape(4, 4)])], {
        "blocksize": block
    }


@register_generator("DFT")
def _(sampler):
    shape = [*sampler.sample_ints(sampler.randint(2, 3), 1, 6), sampler.randint(1, 2)]
    axis = sampler.sample_optional(sampler.randint(-len(shape), len(shape) - 2))
    return [InputSpec(shape)], {
        "dft_length": sampler.sample_optional(sampler.randint(1, 9)),
        "axis": axis,
    }


@register_generator("STFT")
def _(sampler):
    frame = sampler.randint(1, 6)
    signal = InputSpec([sampler.randint(1, 2), sampler.randint(6, 20), *sampler.choice([[1], []])])
    values = {
        "window": sampler.sample_optional(InputSpec([frame])),
        "frame_length": sampler.sample_optional(frame),
    }
    return [signal], values | {"frame_step": sampler.randint(1, 4)}


@register_generator("BlackmanWindow HammingWindow HannWindow")
def _(sampler):
    return [], {
        "size": sampler.sample_dim(),
        "output_datatype": sampler.sample_optional(sampler.choice([1, 11])),
    }


for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():

    @register_generator(name)
    def _(sampler, gates=gates):
        direction = sampler.choice(["forward", "reverse", "bidirectional"])
        weights = [InputSpec([1 + (direction == "bidirectional"), 3 * gates, n]) for n in (2, 3)]
        values = {"direction": direction, "hidden_size": 3, "layout": None}
        return [InputSpec([*sampler.sample_ints(2, 1, 3), 2]), *weights], values


@register_generator("BatchNormalization InstanceNormalization")
def _(sampler):
    shape = sampler.sample_shape(3)
    names = ["scale", "B", "mean", "var", "input_mean", "input_var"]
    values = dict.fromkeys(names, InputSpec(shape[1:2])) | {"training_mode": None, "spatial": None}
    return [InputSpec(shape)], values | {"#": 1}


@register_generator("LayerNormalization RMSNormalization")
def _(sampler):
    shape = sampler.sample_shape()
    axis = sampler.sample_axis(len(shape))
    return [InputSpec(shape), InputSpec(shape[axis:])], {"axis": axis, "stash_type": None}


@register_generator("GlobalAveragePool GlobalLpPool GlobalMaxPool LRN MeanVarianceNormalization")
def _(sampler):
    return [InputSpec(sampler.sample_shape(4, 4))], {"size": 3}


@register_generator("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _(sampler):
    shape = sampler.sample_shape(2)
    reduction = sampler.choice(["none", "sum", "mean"])
    return [InputSpec(shape), InputSpec(shape[:1] + shape[2:], np.int64, 1)], {
        "reduction": reduction
    }


@register_generator("GridSample")
def _(sampler):
    image = sampler.sample_ints(4, 1, 4)
    return [InputSpec(image), InputSpec([image[0], *sampler.sample_shape(2, 2), 2])], {}


@register_generator("RoiAlign")
def _(sampler):
    regions = sampler.sample_dim()
    values = {"output_height": 2, "output_width": 3, "sampling_ratio": sampler.randint(0, 2)}
    return [
        InputSpec([1, 2, 5, 5]),
        InputSpec([regions, 4]),
        InputSpec([regions], np.int64, 1),
    ], values


@register_generator("Attention")
def _(sampler):
    batch, shared, queries, keys, size = sampler.sample_ints(5, 1, 3)
    heads = shared * sampler.randint(1, 2)
    shapes = [[batch, heads, queries, size], *[[batch, shared, keys, size]] * 2]
    past = sampler.sample_optional(InputSpec([batch, shared, sampler.sample_dim(), size]))
    values = {"past_key": past, "past_value": past, "q_num_heads": None, "kv_num_heads": None}
    if sampler.rng.random() < 0.5:
        shapes = [[batch, length, count * size] for _, count, length, _ in shapes]
        values |= {"q_num_heads": heads, "kv_num_heads": shared}
    return [InputSpec(shape) for shape in shapes], values | {"softmax_precision": None}


@register_generator("Cast")
def _(sampler):
    dtypes = [np.float32, np.int64, np.int32, np.bool_]
    return [InputSpec(sampler.sample_shape(0), sampler.choice(dtypes), 9)], {
        "to": sampler.choice([1, 6, 7, 9, 11])
    }


@register_generator("Where")
def _(sampler):
    shape, dtype = sampler.sample_shape(0), sampler.choice([np.float32, np.int64])
    return [
        InputSpec(sampler.sample_broadcastable_shape(shape), input_dtype)
        for input_dtype in (np.bool_, dtype, dtype)
    ], {}


@register_generator(
    "Add And BitwiseAnd BitwiseOr BitwiseXor CastLike Div Equal Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Xor"
)
def _(sampler):
    shape, dtype = (
        sampler.sample_shape(0),
        sampler.choice([np.float32, np.int64, np.int32, np.bool_]),
    )
    # The second operand is nonzero, so that Div and Mod are defined.
    second = np.full(sampler.sample_broadcastable_shape(shape), sampler.choice([1, 2, -3])).astype(
        dtype
    )
    return [InputSpec(sampler.sample_broadcastable_shape(shape), dtype, 9), second], {}


@register_generator(
    "Abs Ceil Celu Clip Dropout DynamicQuantizeLinear Elu Erf Floor Gelu HardSwish Identity IsInf "
    "IsNaN Mish Neg Not Relu Round Shrink Sign Sqrt Swish"
)
def _(sampler):
    return [
        InputSpec(
            sampler.sample_shape(0), sampler.choice([np.float32, np.float32, np.int64, np.bool_])
        )
    ], {}
