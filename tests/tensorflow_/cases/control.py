"""Loops, branches and lists, in both of TensorFlow's forms."""

import numpy as np

from tests.tensorflow_.cases import case, floats

XS, W = floats(5, 3), floats(3, 3) / 2


def both(function, *inputs, **options):
    for version in (1, 2):
        case(f"{function.__name__}_{version}", function, *inputs, version_1=version == 1, **options)


def scanned(tf, xs, w):
    return tf.scan(lambda h, x: tf.tanh(tf.linalg.matvec(w, h) + x), xs, tf.zeros(3))


def backwards(tf, xs):
    return tf.scan(lambda h, x: h * x + 1, xs, reverse=True), tf.foldr(lambda h, x: h * x - x, xs)


def mapped(tf, xs):
    return tf.map_fn(lambda x: tf.cond(x[0] > 0, lambda: tf.sin(x), lambda: x * x), xs)


def nested(tf, xs):
    def outer(i, total):
        _, y = tf.while_loop(lambda j, _: j < 7, lambda j, y: (j + 3, y * 0.5 + xs[i]), (1, total))
        return i - 1, y

    return tf.while_loop(lambda i, _: i >= 0, outer, (tf.shape(xs)[0] - 1, xs[0]))


def early(tf, x):
    going = lambda y: tf.reduce_sum(y * y) < 500  # noqa: E731
    return tf.while_loop(going, lambda y: [y * 1.5], [x], maximum_iterations=20)


def broken_off(tf, xs):
    @tf.function
    def run(xs):
        y, k = xs[0], 0
        for i in tf.range(tf.shape(xs)[0]):
            if tf.reduce_sum(y * y) > 9:
                break
            y = y * 1.2 + xs[i]
        while tf.reduce_sum(y * y) < 500 and k < 8 and y[0] != 0:
            y, k = y * 1.5, k + 1
        return y

    return run(xs)


def endless(tf, x):
    return tf.while_loop(lambda y: tf.reduce_sum(y * y) < 500, lambda y: [y * 1.5], [x])


def fed_count(tf, x, n):
    return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.sin(y) + x), (0, x))


def reads_its_own_list(tf, x):
    items = tf.TensorArray(x.dtype, 6, clear_after_read=False).write(0, x).write(1, x * x)

    def step(i, items):
        return i + 1, items.write(i, items.read(i - 1) * 0.5 - items.read(i - 2))

    return tf.while_loop(lambda i, _: i < 6, step, (2, items))[1].stack()


def grows(tf, x):
    def step(i, y, items):
        return i + 1, y * 1.5, items.write(i, y)

    start = 0, x, tf.TensorArray(x.dtype, 0, dynamic_size=True)
    items = tf.while_loop(lambda i, y, _: tf.reduce_sum(y * y) < 200, step, start)[2]
    return items.stack(), items.size()


def grows_to_a_bound(tf, xs):
    start = 0, tf.TensorArray(xs.dtype, 0, dynamic_size=True)
    going = lambda i, _: (i < tf.shape(xs)[0]) & (xs[tf.minimum(i, 4), 0] != xs[3, 0])  # noqa: E731
    return tf.while_loop(going, lambda i, items: (i + 1, items.write(i, xs[i] * 2)), start)[
        1
    ].stack()


def window(tf, xs):
    def step(i, total):
        return i + 1, total + tf.reduce_prod(xs[i : i + 2], 0)

    return tf.while_loop(lambda i, _: i < 4, step, (0, xs[0]))[1]


def branches(tf, x, k):
    def inner():
        return tf.cond(k > 1, lambda: (x * 2, k), lambda: (tf.exp(x), k + 5))

    first = tf.cond(k > 0, inner, lambda: (x, 0))
    again = tf.cond(k > 0, lambda: first[0] * x, lambda: first[0])
    return first, again, tf.switch_case(k, [lambda: x, lambda: -x, lambda: x * x, lambda: x + 1])


def same_predicate_nested(tf, x):
    p = x[0] > 0
    return [
        tf.cond(q, lambda q=q: tf.cond(q, lambda: x * x, lambda: x + 9), lambda: -x)
        for q in (p, ~p)
    ]


def loop_in_a_branch(tf, xs, w):
    return tf.cond(xs[0, 0] < 9, lambda: scanned(tf, xs, w), lambda: xs)


def ragged_items(tf, xs):
    items = tf.TensorArray(xs.dtype, 2, infer_shape=False, clear_after_read=False).split(xs, [2, 3])
    return items.read(1), items.concat()


def scattered(tf, xs):
    items = tf.TensorArray(xs.dtype, 5).scatter([4, 2, 0, 1, 3], xs)
    return items.gather([1, 4])


def asserted(tf, x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 9.0)]):
        return tf.reshape(x, [-1]) * 2


both(scanned, XS, W)
both(backwards, XS, any_batch=True)
both(mapped, XS, any_batch=True)
both(nested, XS, any_batch=True)
both(early, XS)
case("broken_off", broken_off, XS, any_batch=True)
both(endless, XS, gradients=False)
both(fed_count, XS, np.int32(3))
both(reads_its_own_list, XS, any_batch=True)
both(grows, XS[0], gradients=False)
both(grows_to_a_bound, XS, any_batch=True)
both(window, XS, gradients=False)
for number in (0, 1, 2):
    for version in (1, 2):
        case(f"branches_{number}_{version}", branches, XS, np.int32(number), version_1=version == 1)
both(same_predicate_nested, XS[0])
both(loop_in_a_branch, XS, W)
both(ragged_items, XS, gradients=False)
both(scattered, XS)
both(asserted, XS, any_batch=True)
