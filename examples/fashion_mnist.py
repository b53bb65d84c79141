"""Trains a small convolutional network on Fashion-MNIST, and prints its test accuracy.

python examples/fashion_mnist.py --data DIR [--precision bfloat16]

DIR holds the data set's four IDX files.
"""

import argparse
import math
import time

import jax
import optax

from samediff import SameDiff, TrainingConfig
from samediff.cli.datasets import load_idx
from samediff.training import Accuracy, ProgressBar

BATCH_SIZE = 250  # divides both sets, so there is no short batch to compile for


def build_network(width: int, seed: int) -> SameDiff:
    """Two blocks of two convolutions, then two dense layers."""
    sd = SameDiff(seed)
    images = sd.placeholder("images", ("batch", 28, 28), dtype="uint8")
    labels = sd.placeholder("labels", ("batch",), dtype="int32")

    h = images.astype("float32").reshape(-1, 1, 28, 28) / 127.5 - 1
    for maps in (width, 2 * width):
        for _ in range(2):
            h = sd.layers.conv(h, maps, 3, padding=1, bias=False)
            h = sd.nn.relu(sd.layers.batch_norm(h))
        h = sd.nn.dropout(sd.cnn.max_pool(h, 2), 0.2)
    h = sd.layers.dense(h.reshape(-1, 2 * width * 7 * 7), 256, bias=False)
    h = sd.nn.dropout(sd.nn.relu(sd.layers.batch_norm(h)), 0.4)
    logits = sd.layers.dense(h, 10).rename("logits")
    sd.set_loss_variables(sd.loss.softmax_cross_entropy(logits, labels, label_smoothing=0.1))
    return sd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="the folder with the IDX files")
    parser.add_argument("--precision", default="float32", help="or bfloat16, or float16")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--width", type=int, default=64, help="maps in the first block")
    parser.add_argument("--limit", type=int, help="use only this many examples of each set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a file for the trained graph")
    options = parser.parse_args()

    arrays = [array[: options.limit] for array in load_idx(options.data)]
    train = {"images": arrays[0], "labels": arrays[1]}
    test = {"images": arrays[2], "labels": arrays[3]}
    device = jax.devices()[0].device_kind

    start = time.perf_counter()
    sd = build_network(options.width, options.seed)
    steps = options.epochs * math.ceil(len(train["labels"]) / BATCH_SIZE)
    rate = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 10, steps)
    optimizer = optax.adamw(rate, weight_decay=0.05)
    sd.set_training_config(TrainingConfig(optimizer, precision=options.precision))
    sd.fit(train, options.epochs, BATCH_SIZE, listeners=[ProgressBar()])
    trained = time.perf_counter()
    accuracy = sd.evaluate(test, Accuracy("logits", "labels"), BATCH_SIZE)["accuracy"]
    print(
        f"Test accuracy {accuracy:.2%} in {options.precision} on {device}: "
        f"{trained - start:.1f} s to train and {time.perf_counter() - trained:.1f} s to test, "
        "compiling included."
    )
    if options.save:
        sd.save(options.save)


if __name__ == "__main__":
    main()
