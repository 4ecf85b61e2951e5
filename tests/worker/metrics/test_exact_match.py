def test_exact_match_reports_violation_when_integers_differ(compare_graphs):
    output = compare_graphs(
        "y = Cast<to=7>(x)",
        "z = Add(x, offset)  y = Cast<to=7>(z)",
        signature="g (float[N,32] x) => (int64[N,32] y)",
        offset=0.05,
    )
    assert 0.9 < output.equal_share < 1
    assert output.misses
