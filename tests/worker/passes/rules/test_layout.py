from worker.passes.harness import INDEX_CONSTANTS, MATRIX_GRAPH, apply_rules, make_int64s


def test_merge_reshapes_resolves_zero_in_target_against_inner_output():
    graph = "g (float[2,3,8] x) => (float[6,4,2] y) { a = Reshape(x, p) y = Reshape(a, q) }"
    assert apply_rules(graph, p=make_int64s(6, 8), q=make_int64s(0, 4, -1)).has_op_types("Reshape")


def test_merge_reshapes_cancels_inverse_pair():
    body = "{ a = Unsqueeze(x, i1) b = Flatten(a) y = Relu(b) }"
    assert apply_rules(MATRIX_GRAPH + body, **INDEX_CONSTANTS).has_op_types("Relu")


def test_merge_transposes_composes_in_order_with_equal_dimensions():
    graph = """g (float[3,3,3] x) => (float[3,3,3] y) {
        a = Transpose<perm=[1,2,0]>(x) b = Transpose<perm=[0,2,1]>(a) y = Transpose(b) }"""
    assert apply_rules(graph).get_attribute("Transpose", "perm") == [2, 0, 1]


def test_merge_transposes_cancels_across_unsqueeze():
    graph = """g (float[N,T,8] x) => (float[N,T,1,8] y) {
        a = Transpose<perm=[0,2,1]>(x) b = Unsqueeze(a, i2) y = Transpose<perm=[0,3,2,1]>(b) }"""
    assert apply_rules(graph, **INDEX_CONSTANTS).has_op_types("Unsqueeze")


def test_merge_transposes_keeps_pair_around_opset_11_softmax():
    graph = """g (float[2,3,4] x) => (float[2,3,4] y) {
        a = Transpose<perm=[0,2,1]>(x) b = Softmax<axis=1>(a) y = Transpose<perm=[0,2,1]>(b) }"""
    assert apply_rules(graph, opset=11).has_op_types("Transpose Softmax Transpose")


def test_transpose_in_place_removes_reshapes_of_leading_axes():
    graph = """g (float[2,3,5,4] x) => (float[2,3,4,5] y) {
        a = Reshape(x, p) b = Transpose<perm=[0,2,1]>(a) y = Reshape(b, q) }"""
    result = apply_rules(graph, p=make_int64s(6, 5, 4), q=make_int64s(2, 3, 4, 5))
    assert result.has_op_types("Transpose")
