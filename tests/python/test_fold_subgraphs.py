"""Tests that a fold keeps the interface of a subgraph, and its validity for onnx's checker."""

import dlferry
import numpy as np
import onnx
import pytest
from fold_helpers import fold_and_verify, parse_graph


def list_interfaces(graph):
    """Lists the input and output names of each subgraph of `graph`, at any depth."""
    interfaces = []
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            names = [
                [info.name for info in infos] for infos in (attribute.g.input, attribute.g.output)
            ]
            interfaces += [names, *list_interfaces(attribute.g)]
    return interfaces


def make_loop(output, nodes, state="x", result="next"):
    return f"""{output} = Loop(count, "", x) <body = body (int64 i, bool c, float[2] {state})
        => (bool go, float[2] {result}) {{ go = Identity(c) {nodes} }}>"""


@pytest.mark.parametrize(
    "nodes",
    [
        make_loop("y", "next = Neg(x)"),
        "copy = Identity(x) " + make_loop("y", "next = Add(x, copy)"),
        "a = Abs(x) copy = Identity(a) " + make_loop("y", "next = Add(a, copy)", state="a"),
        make_loop("y", "negative = Neg(x) next = Identity(negative)"),
        make_loop("y", "y = Neg(x)", result="y"),
        make_loop("y", "next = Neg(w)"),
        make_loop("a", "next = Neg(x)") + make_loop("b", "next = Exp(x)") + "y = Add(a, b)",
        make_loop(
            "y",
            "copy = Identity(x) " + make_loop("next", "next = Add(x, copy)").replace("go", "again"),
        ),
    ],
    ids=[
        "shadowing_input",
        "shadowed_input_in_use",
        "shadowed_result_in_use",
        "replaced_output",
        "outer_output_name",
        "constant_output",
        "siblings",
        "nested",
    ],
)
def test_fold_keeps_names_of_subgraph_inputs_and_outputs(nodes):
    text = f"(float[2] x, int64 count) => (float[2] y) {{ {nodes} }}"
    model = parse_graph(text, w=np.float32([1, 2]))
    report = fold_and_verify(model, {"x": np.float32([-1, 3]), "count": np.array(3)})
    assert list_interfaces(report.model.graph) == list_interfaces(model.graph)


def test_fold_checks_greedy_search():
    text = """(int32[batch, length] input_ids, int32[1] max_length) => (int32[batch, ?] sequences) {
        sequences = com.microsoft.GreedySearch(input_ids, max_length)
        <eos_token_id = 7, pad_token_id = 0, decoder = decoder (int32[b, s] input_ids,
            int32[b, s] position_ids, int32[b, t] attention_mask, float[2, b, 1, p, 8] past_0)
            => (float[b, s, 8] logits, float[2, b, 1, t, 8] present_0) {
            table = Transpose(w) tokens = Gather(table, input_ids) logits = Identity(tokens)
            new = Unsqueeze(tokens, axes) pair = Concat<axis = 0>(new, new)
            all = Concat<axis = 3>(past_0, pair) present_0 = Identity(all) }> }"""
    model = parse_graph(text, w=np.eye(8, k=1, dtype=np.float32), axes=[0, 2])
    report = dlferry.fold(model, check=2)
    assert (report.nodes_after, report.checked) == (5, 2)
    assert list_interfaces(report.model.graph) == list_interfaces(model.graph)


RESIZING_BRANCH = """{name} () => (float[?, ?, ?, ?] {name}_y) {{
    starts = Constant<value = int64[1] {{0}}>() {ends} empty = Constant<value = float[0] {{}}>()
    target = Constant<value = int64[2] {{{size}, {size}}}>() shape = Shape(x)
    leading = Slice(shape, starts, ends) sizes = Concat<axis = 0>(leading, target)
    {name}_y = Resize(x, empty, empty, sizes) }}"""


@pytest.mark.parametrize("ir", [3, 7])
@pytest.mark.parametrize("outer_node", ["Slice(x, zero, two, zero)", "Neg(x)"])
def test_fold_keeps_shape_constants_in_subgraph(outer_node, ir):
    ends = "ends = Constant<value = int64[1] {2}>()"
    then, otherwise = (
        RESIZING_BRANCH.format(name=name, ends=ends, size=size)
        for name, size in [("t", 6), ("e", 4)]
    )
    text = f"""(float[n, c, h, w] x, bool flag) => (float[?, ?, ?, ?] y, float[?, c, h, w] z) {{
        zero = Constant<value = int64[1] {{0}}>() two = Constant<value = int64[1] {{2}}>()
        z = {outer_node} y = If(flag) <then_branch = {then}, else_branch = {otherwise}> }}"""
    model = parse_graph(text, opset=11, ir=ir)
    onnx.checker.check_model(model, full_check=True)
    x = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)
    fold_and_verify(model, *({"x": x, "flag": np.array(flag)} for flag in (True, False)))
