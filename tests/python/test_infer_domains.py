"""Tests the shape rules for `com.microsoft` and `ai.onnx.ml` against actual runs."""

# Long lines keep each node on one line.
# ruff: noqa: E501
import dlferry
import numpy as np
import pytest
from fold_helpers import make_random_array, parse_graph
from fold_verify import make_random_feeds
from shape_checks import assert_inference_matches_runs, has_complete_shape, list_node_outputs

INPUTS = """float[n, m, 32] x, float[n, m, 16] kv, float[n, m, 64] packed, float[n, 2, p, 16] past,
    float[n, 1, p, 16] shared, float[2, n, 2, p, 16] both, int32[n, m] ids, int64[n, m] positions,
    float[n, 3] rows, uint8[n, 4] bytes, uint8[n, m, 6, 3] image"""
WEIGHTS = {
    "qkv": make_random_array(32, 96), "qkv8": make_random_array(32, 96, dtype=np.uint8), "bias": make_random_array(96), "gamma": make_random_array(32),
    "table": make_random_array(64, 32), "cache": make_random_array(64, 8), "w8": make_random_array(4, 5, dtype=np.uint8),
    "blocks": make_random_array(5, 1, 16, dtype=np.uint8), "scales": make_random_array(5), "rows4": make_random_array(4, 16, dtype=np.uint8),
    "filters": make_random_array(2, 3, 1, 1, dtype=np.uint8), "row_scales": make_random_array(4, 1), "s": np.float32(0.5), "z": np.uint8(0), "one": 1, "two": 2, "columns": [0, 2],
}  # fmt: skip
TOTAL = """ms = Shape(x) ps = Shape(shared) a = Gather(ms, one) b = Gather(ps, two) c = Add(a, b)
    total = Cast<to = 6>(c) last = Sub(c, one) last32 = Cast<to = 6>(last) batch = Shape<end = 1>(x)
    lens = Expand(last32, batch)"""
TREE = """nodes_treeids = [0], nodes_nodeids = [0], nodes_featureids = [0], nodes_modes = ["LEAF"],
    nodes_values = [0.0], nodes_truenodeids = [0], nodes_falsenodeids = [0]"""
SVM = """classlabels_ints = [0, 1, 2, 3], vectors_per_class = [1, 1, 1, 1], rho = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
    support_vectors = TWELVE, coefficients = TWELVE, kernel_params = [1.0, 0.0, 1.0]""".replace("TWELVE", str([1.0] * 12))  # fmt: skip
MICROSOFT = [
    "y, present = MS.Attention<num_heads = 2, unidirectional = 1>(x, qkv, bias, '', both)",
    "y = MS.Attention<num_heads = 2, qkv_hidden_sizes = [24, 24, 48]>(x, qkv, bias)",
    "q = Cast<to = 2>(x) y, present = MS.QAttention<num_heads = 2>(q, qkv8, bias, s, s, '', z, z, both)",
    "y, k, v = MS.MultiHeadAttention<num_heads = 2>(x, x, x, '', '', '', past, past)",
    "y = MS.MultiHeadAttention<num_heads = 2>(x, x, packed)",
    "y = MS.MultiHeadAttention<num_heads = 2>(x, past, past)",
    TOTAL + " y, k, v = MS.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(x, kv, kv, shared, shared, lens, total)",
    TOTAL + " y, k, v = MS.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(packed, '', '', shared, shared, lens, total)",
    "y = MS.RotaryEmbedding(x, positions, cache, cache)",
    "y, '', '', sum = MS.SkipLayerNormalization(x, x, gamma)",
    "y, '', '', sum = MS.SkipSimplifiedLayerNormalization(x, x, gamma)",
    "y = SimplifiedLayerNormalization<axis = -1>(x, gamma)",
    "y, mask, sum = MS.EmbedLayerNormalization(ids, '', table, table, '', gamma, gamma)",
    "a = MS.BiasGelu(x, gamma) b = MS.FastGelu(a) y = MS.QuickGelu(b)",
    "y = MS.FusedMatMul<transA = 1>(x, kv)",
    "y = MS.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    "y = MS.MatMulNBits<K = 32, N = 5, bits = 4, block_size = 32>(x, blocks, scales)",
    "y = MS.GatherBlockQuantized<block_size = 32>(rows4, ids, row_scales)",
    "y = MS.DynamicQuantizeMatMul(x, qkv8, s)",
    "y = MS.MatMulIntegerToFloat(bytes, w8, s, s)",
    "y = MS.QGemm(bytes, s, z, w8, s, z) q = MS.QGemm(bytes, s, z, w8, s, z, '', s, z)",
    "a = MS.QLinearAdd(bytes, s, z, z, s, z, s, z) y = MS.QLinearSigmoid(a, s, z, s, z)",
    "y = MS.QLinearConcat<axis = 0>(s, z, bytes, s, z, bytes, s, z)",
    "y = MS.NhwcMaxPool<kernel_shape = [2, 2]>(image) c = MS.QLinearConv<channels_last = 1>(y, s, z, filters, s, z, s, z)",
    "y = MS.QLinearGlobalAveragePool<channels_last = 1>(image, s, z, s, z)",
    "y = MS.QLinearAveragePool<channels_last = 1, kernel_shape = [2, 2], strides = [2, 2]>(image, s, z, s, z)",
]  # fmt: skip
MACHINE_LEARNING = [
    "a = ML.Scaler<offset = [1.0], scale = [2.0]>(ids) b = ML.Binarizer(a) y = ML.Normalizer(b)",
    "y = ML.ArrayFeatureExtractor(rows, columns)",
    "y = ML.OneHotEncoder<cats_int64s = [0, 1, 2]>(positions)",
    "y = ML.LabelEncoder<keys_int64s = [0], values_strings = ['a']>(positions) back = ML.CategoryMapper<cats_int64s = [0], cats_strings = ['a']>(y)",
    "y = ML.LinearRegressor<targets = 2, coefficients = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0]>(rows)",
    "y, scores = ML.LinearClassifier<classlabels_strings = ['a', 'b'], coefficients = [1.0, 1.0, 1.0], intercepts = [0.0]>(rows)",
    f"y, scores = ML.SVMClassifier<{SVM}>(rows)",
    f"y = ML.TreeEnsembleRegressor<{TREE}, n_targets = 2, target_treeids = [0], target_nodeids = [0], target_ids = [0], target_weights = [1.0]>(rows)",
    f"y, scores = ML.TreeEnsembleClassifier<{TREE}, classlabels_int64s = [4, 5, 6], class_treeids = [0], class_nodeids = [0], class_ids = [0], class_weights = [1.0]>(rows)",
    "y = ML.FeatureVectorizer<inputdimensions = [3, 2]>(rows, rows)",
]  # fmt: skip


def make_model(nodes):
    nodes = nodes.replace("MS.", "com.microsoft.").replace("ML.", "ai.onnx.ml.").replace("'", '"')
    return parse_graph(f"({INPUTS}) => (y) {{ {nodes} }}", **WEIGHTS)


@pytest.mark.parametrize("nodes", MICROSOFT + MACHINE_LEARNING)
def test_infer_resolves_every_shape_of_extension_operator(nodes):
    model = make_model(nodes)
    inference = dlferry.infer(model)
    assert [
        name for name in list_node_outputs(model) if not has_complete_shape(inference[name])
    ] == []
    all_dims = {"n": 1, "m": 3, "p": 5}, {"n": 2, "m": 1 if "Group" in nodes else 7, "p": 4}
    assert_inference_matches_runs(
        inference, model, [make_random_feeds(model, dims) for dims in all_dims]
    )


def test_infer_types_zip_map_as_sequence_of_maps():
    inference = dlferry.infer(make_model("y = ML.ZipMap<classlabels_int64s = [1, 2, 3]>(rows)"))
    assert inference["y"].type == "sequence<map<int64, float32[]>>"
