"""The fused LSTM and GRU cells."""

from tests.tensorflow_.cases import case, floats

NAMES = "x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"
XS, STATE = floats(4, 2, 3), floats(2, 5, low=-5, high=5)
REST = STATE, floats(2, 5), floats(8, 20) / 2, *floats(3, 5), floats(20)
OPTIONS = {"forget_bias": 0.3, "cell_clip": -1.0, "use_peephole": True}


def called(name, picked=slice(None), **others):
    return lambda tf, *inputs: getattr(tf.raw_ops, name)(
        **dict(zip(NAMES, inputs, strict=True)), **others
    )[picked]


STATES = slice(1, None, 5)  # cs and h
case("cell", called("LSTMBlockCell"), XS[0], *REST, gradients=False)
case("cell_with_options", called("LSTMBlockCell", **OPTIONS), XS[0], *REST, gradients=False)
case("sequence", called("BlockLSTM", seq_len_max=4), XS, *REST, gradients=False)
case("cut_short", called("BlockLSTM", STATES, seq_len_max=2), XS, *REST, gradients=False)
case("slopes", called("BlockLSTM", STATES, seq_len_max=4, **OPTIONS), XS, *REST)
# TensorFlow's gradient of this op disagrees with its own finite differences.
REORDERED = called("BlockLSTMV2", seq_len_max=4, use_peephole=True)
case("reordered", REORDERED, XS, *REST, gradients=False)
case(
    "gru",
    lambda tf, x, h, w, b: tf.raw_ops.GRUBlockCell(
        x=x, h_prev=h, w_ru=w[:, :10], w_c=w[:, 10:], b_ru=b[:10], b_c=b[10:]
    ),
    XS[0],
    STATE,
    floats(8, 15),
    floats(15),
    gradients=False,
)
