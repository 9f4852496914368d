"""forerun reads a GraphDef, a MetaGraphDef (`.pb`, `.pbtxt`, `.meta`) or a SavedModel without TensorFlow.

A `.keras` file, a Keras model, a `tf.function` or a concrete function needs `forerun[tensorflow]`. Weights
are neither read nor allocated. A `.keras` file is rebuilt in Keras's safe mode, so one with a `Lambda` or a
custom layer is refused: export it with `model.export(FOLDER)` and give the folder. A Keras model is traced
for inference, without its optimizer. For a training step, pass the `tf.function` that takes it.

Nodes keep their names, devices, control inputs and colocation groups. An unknown op is a marked guess, and
has any shapes that the file records for it.

### Signatures and sizes in TensorFlow

forerun runs the signature `serving_default`, or the one that `--signature` names. A graph without signatures
runs every node that nothing reads, including savers and initialisers, so leave those out with `--fetch`.
`--shape`, `--feed` and `--fetch` take a tensor's name or its name in the signature. If a SavedModel holds
several graphs, `--tags serve,gpu` takes the one with exactly those tags. The default is the graph tagged
`serve` alone, or else another, with a warning.

`--dim batch=N` sets the first dimension of every input that leaves it open. Other open dimensions need
`--shape`, and so does a tensor whose size depends on data, such as the result of `Where`. `--dim batch=N`
also changes a batch that all inputs fix, unless the graph mixes, picks or loops over samples. TensorFlow
itself runs only the file's batch, so another cannot be measured or written as a plan, and calibrated costs
price its graph as written, with a warning.

### Calls, conditionals and loops in TensorFlow

A call is inlined as `call/NODE`. An `If`, a `Case` or a `Switch` with its `Merge` runs the branch that
constants choose, or else the costlier one. A `While`, or the nodes from `Enter` to `Exit`, runs as many trips
as its counters give, or else its `maximum_iterations`, or else one. Each assumption makes the prediction
inaccurate, and its warning shows the `--branch` or `--trips` flag that settles it. `--branch` does not apply
to `Case`. The attributes `_execution_count` and `_output_slot_vector` are honoured.

With `--costs grappler`, a call, `If` or `While` is one op without a rule, as it is in Grappler, unless a flag
names it or something inside it.

### Parameters and memory in TensorFlow

`parameters` counts variables of real numbers, including optimizer slots, and the literal weights of a frozen
graph. A packed weight counts the values that the graph unpacks, and a sparse one counts its stored values.
Scales, zero points, indices and an RNN's zero start states take memory, but are not parameters. A sparse
product counts two FLOPs for each stored value and column.

Memory includes what loading brings in and this run does not read, such as the variables of other signatures.
A lookup table takes the bytes of its keys and values, without the spare room of its hash map. Its size comes
from the tensors that fill it, its file in `assets/`, the checkpoint or the live table, and if none of them
tells, the prediction is inaccurate. A string takes 24 bytes, plus its text if strings are longer than that on
average.

### Limits of TensorFlow models

- The contents of a tensor list are not counted as memory, so the peak of an RNN in training is too low.
- The ops between splitting a text and padding it count one word, with a warning.
- A loop whose tensors grow is costed as its first trip, with a warning.
- forerun refuses recursive functions, calls nested more than 64 deep, more than 5,000,000 nodes after
  inlining, and a `.pbtxt` over 256 MiB.
"""

from forerun.formats.tensorflow.model import TensorFlowModel
from forerun.formats.tensorflow.sources import read

__all__ = ["TensorFlowModel", "read"]
