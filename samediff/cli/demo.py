"""`samediff demo`: the whole way from a graph to a served model."""

import argparse

import jax
import numpy as np
import optax

from samediff.cli.bench import under_load
from samediff.cli.datasets import load_digits, load_idx
from samediff.errors import SameDiffError
from samediff.samediff import SameDiff
from samediff.training import ProgressBar, TrainingConfig

_SERVED_BATCH = 500
_LARGE_DATA_SET = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="DIR", help="a folder of MNIST-format files; by default, the UCI digits"
    )
    parser.add_argument(
        "--epochs", type=int, help="passes over the data; by default 20, or 4 for a large set"
    )


def conv_net(height: int, width: int, classes: int) -> SameDiff:
    """A small network from "x" and "y" to "logits" and its loss."""
    sd = SameDiff(seed=0)
    h = sd.placeholder("x", ("batch", 1, height, width))
    labels = sd.placeholder("y", ("batch",), dtype="int32")
    for maps in (16, 32):
        h = sd.layers.conv(h, maps, 3, padding_mode="same_upper", bias=False)
        h = sd.cnn.max_pool(sd.nn.relu(sd.layers.batch_norm(h)), 2, padding_mode="same_upper")
    h = sd.layers.dense(sd.array.flatten(h, 1), 128, activation="relu")
    logits = sd.layers.dense(sd.nn.dropout(h, 0.2), classes).rename("logits")
    sd.set_loss_variables(sd.loss.softmax_cross_entropy(logits, labels))
    return sd


def demo(options: argparse.Namespace) -> None:
    """Train a small conv net, and serve it from an engine."""
    data = load_digits() if options.data is None else load_idx(options.data)
    brightest = np.float32(max(data.train_images.max(), 1))
    train, test = (images[:, None] / brightest for images in (data.train_images, data.test_images))
    device = jax.local_devices()[0]
    print(f"Device: {device.device_kind} ({device.platform})")
    print(f"Data: {len(train):,} images to train on, {len(test):,} held out")

    sd = conv_net(train.shape[2], train.shape[3], int(data.train_labels.max()) + 1)
    batch_size, epochs = (128, 4) if len(train) > _LARGE_DATA_SET else (32, 20)
    epochs = epochs if options.epochs is None else options.epochs
    schedule = optax.cosine_decay_schedule(4e-3, max(1, epochs * -(-len(train) // batch_size)))
    sd.set_training_config(TrainingConfig(optimizer=optax.adamw(schedule)))
    feeds = {"x": train, "y": data.train_labels}
    sd.fit(feeds, epochs=epochs, batch_size=batch_size, listeners=[ProgressBar()])

    image = train.shape[1:]
    profile = {"x": ((1, *image), (1, *image), (_SERVED_BATCH, *image))}
    context = sd.build_engine(["logits"], profiles=[profile]).create_execution_context()
    batches = [{"x": test[i : i + _SERVED_BATCH]} for i in range(0, len(test), _SERVED_BATCH)]
    served = np.concatenate([context.execute(batch)["logits"] for batch in batches])
    evaluated = np.concatenate([sd["logits"].eval(batch) for batch in batches])
    error = np.abs(served - evaluated).max() / np.abs(evaluated).max()
    print(f"Held-out accuracy: {np.mean(served.argmax(1) == data.test_labels):.2%}")
    if not error < 1e-2:
        raise SameDiffError(
            f"The engine's logits differ from the graph's by {error:.1e} of the largest."
        )
    print(f"The engine agrees with the graph: logits differ by at most {error:.1e} of the largest")
    times, _ = under_load([context], {"x": test[:1]}, seconds=0.3)
    print(f"Latency for one image, NumPy in and out: {np.median(times):.3f} ms")
