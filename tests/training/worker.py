"""Jobs that need a process of their own. Each prints its result as the last line, in JSON."""

import functools
import json
import sys
from pathlib import Path

import jax
from jaxlib import _jax

from samediff import SameDiff
from samediff.training import Accuracy, Checkpoints
from tests.targets import H100, compiling_for
from tests.training.models import OnStep, classifier_config, examples, stateful, with_averages

MOST_STEPS_BEFORE_A_KILL = 30


def adam_steps(folder):
    """Four steps in a row, with a save half way; or the last two, if that save is there."""
    path, batch = Path(folder, "half.samediff"), examples(8)
    sd = SameDiff.load(path) if path.exists() else stateful()
    sd.set_training_config(classifier_config(ema=0.9), resume=True)
    while sd.step_count < 4:
        sd.train_step(batch)
        if sd.step_count == 2:
            sd.save(path)
    return with_averages(sd)


def resumable(folder, epochs, fate):
    """A script that can be run again after a kill. A victim reports as it goes, and then waits."""
    checkpoints = Checkpoints(folder, every_steps=3, every_epochs=2, keep=2)
    sd = SameDiff.load(checkpoints.latest()) if checkpoints.latest() else stateful()
    sd.set_training_config(classifier_config(ema=0.9), resume=True)
    first = sd.step_count

    def report(progress):
        print(progress.step, flush=True)
        if progress.step - first >= MOST_STEPS_BEFORE_A_KILL:
            sys.stdin.read()

    listeners = {"victim": [OnStep(report, 3), checkpoints], "last": [checkpoints], "alone": []}
    sd.fit(examples(83), int(epochs) - sd.epoch_count, 8, listeners=listeners[fate])
    return {"first": first, "steps": sd.step_count, "weights": with_averages(sd)}


def devices(folder):
    """The same run on 1, 2 and 8 devices; then the last one's checkpoint goes on, on 2."""
    runs = {
        "1": _parallel_run(f"{folder}/1"),
        "2": _parallel_run(f"{folder}/2", data_parallel=2),
        "8": _parallel_run(f"{folder}/8", data_parallel=True),
        "8, sharded": _parallel_run(f"{folder}/sharded", shard_weights=True),
    }
    sd = SameDiff.load(f"{folder}/sharded/step-000000003.samediff")
    sd.set_training_config(classifier_config(ema=0.9, data_parallel=2, shard_weights=True))
    sd.fit(examples(37), 1, 16)
    return {"runs": runs, "moved": with_averages(sd)}


def sharded_kernels():
    from tests.compiler.test_kernels import train_attention

    with compiling_for(H100):
        return [train_attention(data_parallel=count) for count in (1, 2, 4)]


def sharded_loops():
    from tests.compiler.host_cuda import running_kernels
    from tests.compiler.test_loop_kernels import train_gru

    with running_kernels():
        return [train_gru(data_parallel=count) for count in (1, 2, 4)]


def sharded_blocks():
    from tests.compiler.host_cuda import running_kernels
    from tests.compiler.own_kernels import at_any_size
    from tests.compiler.test_depthwise_kernels import train_block

    with at_any_size():
        plain = train_block()
        with running_kernels(cores=1):
            return [plain, *(train_block(data_parallel=count) for count in (1, 2))]


def processes(folder, port, index):
    address = f"127.0.0.1:{port}"
    # JAX has no option for where collectives listen, and would use the machine's public address.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=int(index),
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    return {
        "whole": _parallel_run(f"{folder}/whole", data_parallel=True),
        "sharded": _parallel_run(f"{folder}/sharded", shard_weights=True),
    }


def _parallel_run(folder, **settings):
    sd, parts = stateful(**settings), {}

    def note_parts(progress):
        arrays = {
            slot.path: x
            for slot, x in sd._trainer.optimiser_state.entries().items()
            if x.shape == (4, 16)
        }
        (arrays["kernel"],) = sd._trainer.placement.read([sd["hidden/kernel"]])
        parts["shapes"] = [x.addressable_shards[0].data.shape for x in arrays.values()]
        parts["devices"] = len(arrays["kernel"].sharding.device_set)

    history = sd.fit(
        examples(37),  # the last batch has 5 rows
        2,
        16,
        validation=examples(9, seed=1),
        metrics=Accuracy("logits", "y"),
        listeners=[OnStep(note_parts, 2), Checkpoints(folder)],
    )
    return {
        "loss": history.loss + history.validation["loss"],
        "weights": with_averages(sd),
        **parts,
    }


def result_of(process):
    """What a started job gives."""
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
