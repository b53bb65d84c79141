"""What each of trtexec's flags is here. A name that ends in "=" takes a value."""

from collections.abc import Mapping
from typing import NamedTuple


class Ours(NamedTuple):
    """Our flag, which gets the value, for each command that has one. "" is what it does anyway."""

    flags: Mapping[str, str]


class NoEffect(NamedTuple):
    """It changes no result, so the command says so and goes on."""

    why: str


class Refused(NamedTuple):
    """To go on would give another result than was asked for, but for values that match `unless`."""

    why: str
    unless: str | None = None


def _building(flag: str) -> Ours:
    return Ours(dict.fromkeys(("build", "run", "bench", "inspect"), flag))


def _running(flag: str) -> Ours:
    return Ours({"run": flag, "bench": flag})


def _timing(flag: str) -> Ours:
    return Ours({"bench": flag})


_MEANINGS: dict[str, Ours | NoEffect | Refused] = {
    "onnx= loadEngine=": _building(""),
    "saveEngine=": Ours({"build": "--save", "run": "--save-engine", "bench": "--save-engine"}),
    "skipInference buildOnly": Ours({"build": "", "inspect": ""}),
    "fp16 best": _building("--precision=float16"),
    "bf16": _building("--precision=bfloat16"),
    "noTF32": _building("--no-tf32"),
    "int8": _building("--quantize=int8"),
    "fp8": _building("--quantize=float8"),
    "int4": _building("--quantize=int4_weights"),
    "calib=": _building("--calibration"),
    "layerPrecisions=": _building("--layer-precisions"),
    "minShapes=": _building("--min-shapes"),
    "optShapes=": _building("--opt-shapes"),
    "maxShapes=": _building("--max-shapes"),
    "refit": _building("--refittable"),
    "loadInputs=": _running("--input"),
    "useProfile=": _running("--profile"),
    "dumpOutput": _running("--print-outputs"),
    "exportOutput=": Ours({"run": "--save", "bench": "--save-outputs"}),
    "dumpLayerInfo": Ours({"inspect": ""} | dict.fromkeys(("build", "run", "bench"), "--inspect")),
    "iterations=": _timing("--iterations"),
    "duration=": _timing("--duration"),
    "warmUp=": _timing("--warm-up-ms"),
    "infStreams= streams=": _timing("--threads"),
    "noDataTransfers": _timing("--on-device"),
    "dumpProfile": _timing("--layers"),
    "threads": NoEffect("each of --infStreams has a thread anyway"),
    "useCudaGraph": NoEffect("on a GPU, engines use CUDA graphs anyway"),
    "separateProfileRun": NoEffect("layers are timed in separate runs anyway"),
    "explicitBatch": NoEffect("the batch is always a dim of the inputs"),
    "stronglyTyped": NoEffect("with no --precision, the model's types hold anyway"),
    "precisionConstraints= strictTypes": NoEffect("--layer-precisions is always obeyed"),
    "memPoolSize= workspace= allocationStrategy= useManagedMemory persistentCacheRatio=": NoEffect(
        "XLA owns the device's memory; `samediff inspect` shows how much an engine needs"
    ),
    "verbose profilingVerbosity= nvtxMode= dumpRefit dumpOptimizationProfile": NoEffect(
        "there is no log; `samediff inspect` shows the bindings, the fusions and the layers"
    ),
    "builderOptimizationLevel= tacticSources= maxTactics= minTiming= avgTiming= heuristic "
    "tilingOptimizationLevel= maxAuxStreams= preview= directIO": NoEffect(
        "XLA chooses the kernels"
    ),
    "timingCacheFile= noBuilderCache noCompilationCache errorOnTimingCacheMiss tempdir=": NoEffect(
        "compiled code has its own cache on each machine"
    ),
    "versionCompatible vc hardwareCompatibilityLevel= excludeLeanRuntime useRuntime=": NoEffect(
        "an engine file holds the graph, and runs anywhere"
    ),
    "useSpinWait exposeDMA sleepTime=": NoEffect(
        "each thread waits for its request, then sends on"
    ),
    "avgRuns= percentile=": NoEffect("the report has the mean, and percentiles 50, 90, 95 and 99"),
    "allowGPUFallback": NoEffect("there is no DLA"),
    "noCudaGraph": Refused("engines use CUDA graphs, unless CompilerOptions has tune_xla=False"),
    "idleTime=": Refused("requests are sent with no pause. Leave it out", "0"),
    "device=": Refused("the first device is used. Choose it with CUDA_VISIBLE_DEVICES", "0"),
    "sparsity=": Refused("weights are never pruned, and run dense. Leave it out", "(dis|en)able"),
    "inputIOFormats= outputIOFormats=": Refused(
        "inputs and outputs keep the model's dtypes, in row-major order. Leave it out",
        r"(fp32:chw,?)+",
    ),
    "layerOutputTypes=": Refused(
        "a layer's precision decides its output's. Use --layer-precisions"
    ),
    "useDLACore= layerDeviceTypes= buildDLAStandalone safe consistency restricted": Refused(
        "there is no DLA and no safety runtime. Leave it out"
    ),
    "plugins= staticPlugins= dynamicPlugins= setPluginsToSerialize=": Refused(
        "TensorRT's plugins cannot be loaded. Write the op in Python, and build the engine there"
    ),
    "batch= maxBatch=": Refused("the batch is a dim of the inputs. Use --shapes and --max-shapes"),
    "uff= uffInput= uffNHWC deploy= model=": Refused(
        "UFF and Caffe are not read. Give an ONNX model, a SavedModel or a frozen graph"
    ),
    "minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile=": Refused(
        "the arrays of --calibration have their own shapes. Leave it out"
    ),
    "stripWeights stripAllWeights weightless allowWeightStreaming weightStreamingBudget=": Refused(
        "an engine holds all its weights. --refittable lets Engine.refit swap them"
    ),
    "exportTimes= exportProfile= timeDeserialize timeRefit": Refused(
        "`samediff bench --json --layers` prints the times as JSON, in a form of its own"
    ),
    "exportLayerInfo=": Refused("`samediff inspect` prints the layers, as text"),
    "dumpRawBindingsToFile": Refused("`samediff run --save FILE.npz` writes the outputs"),
}

FLAGS = {
    f"--{name.rstrip('=')}": meaning
    for names, meaning in _MEANINGS.items()
    for name in names.split()
}
WITH_VALUES = {f"--{name[:-1]}" for names in _MEANINGS for name in names.split() if name[-1] == "="}
