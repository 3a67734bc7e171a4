"""Tests `in_place` with attention kernels. Under `copy=False`, a run that would copy fails."""

import dlferry
import numpy as np
import onnx.parser
import onnxruntime
import pytest
from common import get_address

BOTH_CACHES = {"past_key": "present_key", "past_value": "present_value"}
CACHE_SHAPE = (1, 2, 16, 16)
PAST_LENGTH = 3
GROUP_QUERY = """com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
    query, key, value, past_key, past_value, past_length, total_length)"""
KERNELS = {
    "group_query": GROUP_QUERY,
    "sliding_window": GROUP_QUERY.replace("<", "<sliding_window_cache=1, local_window_size=2, "),
    "sparse": """com.microsoft.SparseAttention<num_heads=2, kv_num_heads=2, sparse_block_size=16>(
        query, key, value, past_key, past_value, rows, columns, total_length, total_length)""",
    "multi_head": """com.microsoft.MultiHeadAttention<num_heads = 2>(
        query, key, value, "", "", "", past_key, past_value, past_length, beams)""",
    "decoder_masked": """
        com.microsoft.DecoderMaskedMultiHeadAttention<num_heads=2, past_present_share_buffer=1>(
            query, key, value, "", "", past_key, past_value, past_length)""",
}
BRANCH_OUTPUTS = "(float[1, 1, 32] a, float[1, 2, ?, 16] b, float[1, 2, ?, 16] c)"
ATTENTION_BRANCH = (
    f"attend () => {BRANCH_OUTPUTS} {{ s = Shape(past_key) a, b, c = {GROUP_QUERY} }}"
)


def make_feed(dtype=np.float32):
    generator = np.random.default_rng(0)
    shapes = dict.fromkeys(["query", "key", "value"], (1, 1, 32))
    shapes |= dict.fromkeys(BOTH_CACHES, CACHE_SHAPE)
    feed = {name: generator.random(shape).astype(dtype) for name, shape in shapes.items()}
    integers = {
        "past_length": [PAST_LENGTH],
        "total_length": [PAST_LENGTH + 1],
        "rows": [[0, 1]],
        "columns": [[0]],
        "beams": np.zeros((1, 1, 16)),
    }
    feed |= {name: np.array(values, np.int32) for name, values in integers.items()}
    return feed | {"condition": np.array(True)}


def make_model(node, extra_nodes="", extra_outputs="", element_type="float"):
    text = f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        step (float[1, 1, 32] query, float[1, 1, 32] key, float[1, 1, 32] value,
              float[1, 2, n, 16] past_key, float[1, 2, n, 16] past_value,
              int32[1] past_length, int32[1] total_length, int32[1, 2] rows, int32[1, 1] columns,
              int32[1, 1, 16] beams, bool condition)
          => (float[1, 1, 32] output, float[1, 2, ?, 16] present_key,
              float[1, 2, ?, 16] present_value {extra_outputs}) {{
            {extra_nodes}
            output, present_key, present_value = {node}
        }}"""
    return onnx.parser.parse_model(text.replace("float", element_type)).SerializeToString()


def make_if_model(else_nodes, condition="condition"):
    node = f"""If({condition}) <then_branch = {ATTENTION_BRANCH},
        else_branch = other () => {BRANCH_OUTPUTS} {{ {else_nodes} }}>"""
    return make_model(node, "always = Constant<value = bool {1}>()")


def run_with_bound_caches(model, feed, in_place):
    """Returns onnxruntime's outputs, with one buffer for each pair of `in_place`."""
    session = onnxruntime.InferenceSession(model)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(feed[name].copy()) for name in feed}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output")
    for input_name, output_name in in_place.items():
        binding.bind_ortvalue_output(output_name, values[input_name])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def assert_shares_buffers(model, feed, in_place=BOTH_CACHES):
    expected = run_with_bound_caches(model, feed, in_place)
    actual = dlferry.Session(model).run(None, feed, in_place=in_place, copy=False)
    assert [cache.data_ptr for cache in actual[1:]] == [
        get_address(feed[name]) for name in in_place
    ]
    assert [output.numpy().tobytes() for output in actual] == [item.tobytes() for item in expected]
    return expected


def assert_copies_caches(model, feed, in_place, **options):
    expected = onnxruntime.InferenceSession(model).run(None, feed)
    session = dlferry.Session(model, arrays="numpy")
    with pytest.raises(dlferry.Error, match=r'"present_.*in place'):
        session.run(None, feed, in_place=in_place, copy=False, **options)
    actual = session.run(None, feed, in_place=in_place, **options)
    assert [output.tobytes() for output in actual] == [output.tobytes() for output in expected]


@pytest.mark.parametrize("kernel", KERNELS)
def test_in_place_shares_attention_caches(kernel):
    feed = make_feed()
    assert_shares_buffers(make_model(KERNELS[kernel]), feed)
    new_row = feed["past_value"][:, :, PAST_LENGTH]
    assert new_row.flatten().tolist() == feed["value"].flatten().tolist()


@pytest.mark.parametrize(("element_type", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_in_place_group_query_attention_matches_growing_cache(element_type, dtype):
    model, feed = make_model(GROUP_QUERY, element_type=element_type), make_feed(dtype)
    short_caches = {name: feed[name][:, :, :PAST_LENGTH].copy() for name in BOTH_CACHES}
    expected = onnxruntime.InferenceSession(model).run(None, feed | short_caches)
    for name in BOTH_CACHES:
        feed[name][:, :, PAST_LENGTH:] = np.nan
    output, *caches = assert_shares_buffers(model, feed)
    actual = [output, *(cache[:, :, : PAST_LENGTH + 1] for cache in caches)]
    assert [item.tolist() for item in actual] == [item.tolist() for item in expected]


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        (
            'GatedDeltaNet(x, x, x, "", gate, gate, state)',
            {"x": (3, 2, 16), "gate": (3, 2), "state": (1, 2, 16, 16)},
        ),
        (
            'VarlenCausalConvWithState(x, weight, offsets, "", state)',
            {"x": (2, 4), "weight": (4, 1, 4), "state": (1, 4, 3)},
        ),
    ],
)
def test_in_place_shares_recurrent_state(node, shapes):
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        step ({inputs}) => (float[] output, float[] next_state) <int32[2] offsets = {{0, 2}}> {{
            output, next_state = com.microsoft.{node}
        }}""").SerializeToString()
    generator = np.random.default_rng(0)
    feed = {name: generator.random(shape, np.float32) for name, shape in shapes.items()}
    expected = onnxruntime.InferenceSession(model).run(None, feed)
    actual = assert_shares_buffers(model, feed, {"state": "next_state"})
    assert [item.tolist() for item in actual] == [item.tolist() for item in expected]


@pytest.mark.parametrize("cache", BOTH_CACHES)
def test_in_place_copies_one_cache_of_a_pair(cache):
    model, in_place = make_model(GROUP_QUERY), {cache: BOTH_CACHES[cache]}
    assert_copies_caches(model, make_feed(), in_place)
    [other_output] = set(BOTH_CACHES.values()) - {BOTH_CACHES[cache]}
    out = {other_output: np.empty(CACHE_SHAPE, np.float32)}
    assert_copies_caches(model, make_feed(), in_place, out=out)


def test_in_place_copies_swapped_caches():
    in_place = {"past_key": "present_value", "past_value": "present_key"}
    assert_copies_caches(make_model(GROUP_QUERY), make_feed(), in_place)


@pytest.mark.parametrize("cache", BOTH_CACHES)
def test_in_place_copies_pair_if_one_cache_has_another_consumer(cache):
    model = make_model(GROUP_QUERY, f"negated = Neg({cache})", ", float[] negated")
    assert_copies_caches(model, make_feed(), BOTH_CACHES)


@pytest.mark.parametrize(
    "else_nodes",
    [
        "a = Neg(query) b = Identity(past_key) c = Identity(past_value)",
        "a = Neg(query) s = Shape(past_key) b = ConstantOfShape(s) c = Exp(b)",
    ],
)
@pytest.mark.parametrize(
    ("condition", "value"), [("condition", True), ("condition", False), ("always", True)]
)
def test_in_place_shares_caches_in_if_branch(else_nodes, condition, value):
    feed = make_feed() | {"condition": np.array(value)}
    model = make_if_model(else_nodes, condition)
    expected = onnxruntime.InferenceSession(model).run(None, feed)
    output, *caches = assert_shares_buffers(model, feed)
    assert output.tolist() == expected[0].tolist()
    for actual_cache, expected_cache in zip(caches, expected[1:], strict=True):
        rows = np.s_[:, :, : PAST_LENGTH + 1]
        assert actual_cache[rows].tolist() == expected_cache[rows].tolist()


@pytest.mark.parametrize(
    "else_nodes",
    [
        "a = Neg(query) b = Identity(past_value) c = Identity(past_key)",
        "a = Neg(query) b = Identity(past_key) c = Transpose<perm = [0, 1, 3, 2]>(past_value)",
    ],
)
@pytest.mark.parametrize("condition", [True, False])
def test_in_place_copies_if_another_branch_reads_cache(else_nodes, condition):
    feed = make_feed() | {"condition": np.array(condition)}
    assert_copies_caches(make_if_model(else_nodes), feed, BOTH_CACHES)
