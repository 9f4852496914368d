"""forerun reads the graph of an ONNX file and infers the shape of every tensor. It never loads the weights.

It reads opset 7 and later, and treats an opset that is newer than the installed `onnx` package as the newest
that it knows, with a warning. It also reads quantised models (QDQ, QOperator, dynamic, and packed weights
such as those of `MatMulNBits`), `ai.onnx.ml`, and ONNX Runtime's `com.microsoft` and blocked ops. An external
data file may be missing, since only small tensors such as shapes are read from it. An optional input is taken
as given. The members of an input sequence are unknown, and the work of a precompiled `EPContext` or `Snpe`
node is a guess.

Nodes keep their names. An unnamed node is called by its type and position, as in `Relu_3`, and a repeated
name gets `_2`. Local functions are inlined, so node `gemm` in the call `block1` becomes `block1/gemm`. A
node's layer is the module path that torch's exporters record, or else its name up to the last `/`.

### Sizes in ONNX

- `--dim seq=128` binds a named dimension. An unbound first dimension is 1, with a warning. Any other is an
  error that shows the flags to add.
- For an expression such as `past + 1`, give `--dim past=127` or `--dim 'past + 1=128'`.
- `--shape x=1,3,224,224` gives the whole shape of an input, and sets the named dimensions in it.
- After an op such as `NonZero` or `NonMaxSuppression`, sizes that depend on data count as 1, and the result
  is inaccurate. The warning names the tensors where that begins. Give them with `--shape`, or use
  `--learn-shapes`.
- Inputs that `--fetch` does not need, or that `--feed` cuts off, need no sizes.

Shapes come from one pass through the graph, which evaluates tensors of up to 1,024 elements. The shapes that
a file declares for inner tensors are often stale, so they are used only for ops without a shape rule.

`--dim batch=8` also changes a batch that all inputs fix. forerun rewrites the literal shapes of `Reshape`,
`Expand`, `Resize` and `ConstantOfShape` nodes, except inside functions and subgraphs, and measurements and
plans use the rewritten model. Every tensor must grow with the batch along one axis or not at all. Otherwise
the error names the node that fixes the batch.

### Branches and loops in ONNX

If constants and shapes decide an `If`, or the trips of a `Loop`, `Scan` or `SequenceMap`, forerun follows
them. Otherwise it assumes the branch with more FLOPs, and the loop's limit or else one trip, and marks the
result inaccurate. Decide for yourself with `--branch NODE=then`, `--branch NODE=else` or `--trips NODE=N`.
`NODE` is the full name, or an end or a scope of it that fits only one node.

A body appears in the graph once, and its nodes repeat. If its sizes change between trips, every trip costs as
much as the one nearest to the mean, with a warning. Loops are followed trip by trip for 40,000 nodes in all,
after which a counter's end is assumed and a growing size is unknown. The weights of `BeamSearch`,
`WhisperBeamSearch`, `GreedySearch` and `Sampling` count, but their work does not, so the result is
inaccurate.

### Parameters in ONNX

A stored tensor is classed by its use, whether it is an initializer or a `Constant` node.

- Real or quantised numbers in a product, convolution, normalisation, look-up or arithmetic are parameters. So
  are a `ConstantOfShape` that stands in for them, and real numbers in attributes, such as a tree's
  thresholds.
- Scales, zero points, attention masks, rotary tables, torch's `Constant` nodes and other tables in attributes
  take memory, but are not parameters.
- Scalars, shapes, axes, indices and class labels count as neither.

A shared tensor counts once, and a sparse one counts at its dense size. The count is that of the file, so it
can exceed the framework's: it includes batch-norm statistics, a float mask that was stored as an initializer,
and the transposed copy of a tied weight that the TorchScript exporter writes.

Memory holds all that ONNX Runtime keeps after loading, including the weights of untaken branches, loops
without trips and outputs that you do not fetch. A note gives their size. If you feed or fetch an inner
tensor, only that part of the model is loaded.

### Limits of ONNX models

A model may have 5,000,000 nodes, of which inlining may add 1,000,000. Subgraphs may nest 30 deep, and
function calls 100 deep. A function may not call itself or take a graph as an attribute. An external-data path
that is absolute, contains `..` or leaves the model's folder through a link is never opened. A model that is
itself a link, as in a download cache, may also keep its data in the folder that it leads to.
"""

from forerun.formats.onnx import shapes
from forerun.formats.onnx.model import OnnxModel, read

__all__ = ["OnnxModel", "read", "shapes"]
