from tests.engine.costs.calls import cost, t

# Two bidirectional LSTM layers of 8 on inputs of 6: each direction has 4·8·(6 + 8) and 4·8·(16 + 8) weights.
X, WEIGHTS = t(5, 3, 6), 2 * (448 + 768)


def test_every_weight_multiplies_every_token_and_no_roofline_is_claimed():
    cudnn = cost("aten::_cudnn_rnn", X, None, 4, None, None, None, 2, 8, 0, 2, False, 0.0, True, True)
    miopen = cost("aten::miopen_rnn", X, None, 4, None, None, 2, 8, 2, False, 0.0, True, True)
    assert cudnn == miopen
    assert (cudnn.flops, cudnn.bytes) == (2 * 15 * WEIGHTS, 2 * (90 + WEIGHTS + 15 * 16))
    assert "time step" in cudnn.unrated


def test_backward_does_twice_the_work():
    found = cost("aten::_cudnn_rnn_backward", X, *[None] * 9, 2, 8, 0, 2, False, 0.0, True, True)
    assert found.flops == 4 * 15 * WEIGHTS
