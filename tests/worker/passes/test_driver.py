import numpy as np

from worker.passes.harness import apply_rules


def test_driver_rewrites_if_branches_and_keeps_captured_values():
    graph = """g (float[N,4] x, bool flag) => (float[N,4] y) {
        a = MatMul(x, w) b = Mul(a, two) c = Identity(b)
        y = If(flag) <then_branch = t () => (float[N,4] p) { m = MatMul(c, v) p = Mul(m, two) },
                      else_branch = e () => (float[N,4] q) { q = Tanh(a) }> }"""
    assert apply_rules(graph, w=(4, 4), v=(4, 4), two=2.0).has_op_types("MatMul If MatMul Tanh")


def test_driver_does_not_treat_loop_state_as_its_constant_initial_value():
    graph = """g (float[2,4] x, int64 trip_count) => (float[2,4] y) {
        y = Loop(trip_count, always, zeros) <body = b (int64 i, bool cond_in, float[2,4] s)
            => (bool cond_out, float[2,4] next) {
            cond_out = Identity(cond_in)
            a = MatMul(s, w) b = Mul(a, two) c = Add(b, x) next = Tanh(c) }> }"""
    zeros = np.zeros((2, 4), np.float32)
    result = apply_rules(graph, always=np.array(True), zeros=zeros, w=(4, 4), two=2.0)
    assert result.has_op_types("Loop Identity MatMul Add Tanh")


def test_driver_rewrites_scan_body():
    graph = """g (float[4] first, float[T,4] x) => (float[4] last, float[T,4] y) {
        last, y = Scan(first, x) <num_scan_inputs = 1, body = b (float[4] s, float[4] row)
            => (float[4] next, float[4] out) {
            a = Add(s, row) next = Identity(a) b = Relu(a) out = Min(b, six) }> }"""
    assert apply_rules(graph, six=6.0).has_op_types("Scan Add Clip")
