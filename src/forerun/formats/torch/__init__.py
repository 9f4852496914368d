"""forerun reads `.pt2` files, an `ExportedProgram`, and a module that comes with `example_inputs=`.

A `.pt2` file from `torch.export.save` is read as zip and JSON, so it needs no torch and is never unpickled.
Schemas 7 and 8 are read, and a minor version after 8.20 gives a warning. Layers are module paths. Without
`mode="train"`, only a module's forward pass is predicted.

### Sizes in PyTorch

A file does not keep the names that you gave to `Dim`. Instead, `x.1` is axis 1 of input `x`, `batch` is the
first open leading axis, and `seq` is the only other open dimension if that is an axis 1. The file's own
symbols, such as `s27` and `u0`, work too, and so does `--shape x=4,128,64`. A size outside the exported range
is refused.

If all inputs share a fixed first dimension, `--dim batch=N` predicts another batch without exporting again.
forerun follows the batch through each op, and refuses one that mixes or picks samples, such as a mean over
the batch or `x[0]`. Export such a program with a dynamic batch. An export at a batch of 1 leaves out any
`contiguous()` that one sample does not need, so 2 is the safer start. `measure` and `compare` run a program
only at its own batch, and a plan keeps the batch that it was made for.

### What PyTorch's ops cost

- `cond` runs the branch that sizes or `--branch` decide, or else the costlier one, with a warning.
  `while_loop` runs `--trips` times, or else once, with a warning. `scan` and `map` make a trip for each row.
- Slices, transposes and `expand` are free. `reshape`, `contiguous` and `to` copy only where strides or types
  force it. In-place ops take no new memory.
- Attention's backward pass counts twice the FLOPs of its forward pass. Scores that a kernel computes again
  are not counted.

### Weights in PyTorch

All parameters and buffers are in memory, including those that this run does not read. Tied weights count
once. Packed 4-bit or 8-bit weights count as the weights that the product sees, in their stored bytes. Pruned
or parametrized weights count as the stored tensors and the ops that rebuild them on each call. These cases
can mark the prediction inaccurate:

- A tensor subclass, as in torchao or 2:4 sparsity, takes the bytes of the tensors inside it. If the export
  hides its kernels, its ops count as dense ones.
- A quantised `torch.ao` module multiplies in int8, but the activations of static quantisation count as
  float32. A model from `convert_fx` is refused.
- A sparse product works on each entry, but at the rates of dense kernels. If the number of entries is not
  known, the tensor counts as dense unless you give `--dim NAME.entries=N`.
- A packed sequence counts at its padded length.

torch cannot save sparse weights, `torch.ao` modules or packed sequences as `.pt2`, so no plan can be written
for them.

### Training your own module

`forerun.load(module, example_inputs=..., mode="train")` traces the forward pass, a loss, the backward pass
and the optimizer's update. The loss is the output if that is a scalar or has a `loss`, and otherwise the mean
of the outputs. A tensor stays in memory while Python or autograd holds it, and frozen parameters get no
gradient and no optimizer state. With `optim="adamw"`, the default, the update keeps two moments in the type
of the weights and moves 7 times their bytes. With `optim="sgd"` it keeps one momentum and moves 8 times their
bytes, as torch's `foreach` code does. The options for fine-tuning, recomputation, data parallelism and
pipelines apply too.

The code runs on tensors without data, so a module on the `meta` device will do, and the limits of tracing
above apply. If the examples share their first dimension, that is `batch`, and one trace serves every batch
above 1. Recurrent layers are spelled out step by step, with a warning. Such a step cannot be measured or
saved in a plan. A model file holds no backward pass, so it is refused with `--mode train`.
"""
