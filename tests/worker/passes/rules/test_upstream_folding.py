from worker.passes.harness import IMAGE_GRAPH, apply_rules


def test_fold_affine_upstream_folds_attention_scale_into_query_weight():
    graph = """g (float[N,T,4] x) => (float[?,?,?] y) {
        q = MatMul(x, v) k = MatMul(x, w) t = Transpose<perm=[0,2,1]>(k)
        a = MatMul(q, t) b = Div(a, s) y = Softmax(b) }"""
    result = apply_rules(graph, v=(4, 4), w=(4, 4), s=8.0)
    assert result.has_op_types("MatMul MatMul Transpose MatMul Softmax")


def test_fold_affine_upstream_folds_bias_across_transpose():
    body = "{ a = Conv(x, w) b = Transpose<perm=[0,2,3,1]>(a) y = Add(b, c) }"
    assert apply_rules(IMAGE_GRAPH + body, w=(4, 4, 3, 3), c=(4,)).has_op_types("Conv Transpose")
