"""Ops that do no arithmetic: views, copies, slices and look-ups."""

from forerun.formats.counting import bytes_touching, transposing
from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.rules.common import work
from forerun.graph.op import Op
from forerun.graph.work import Constant, Copy, Elementwise, Input, Transpose, Unknown, View, Work

DESCRIBING = ("Shape", "ShapeN", "Size", "Rank", "VariableShape")


@work("Placeholder PlaceholderV2")
def placeholder(op: Op) -> Work:
    return Input()


@work(" ".join(DESCRIBING))
@work("Const HostConst OptionalNone StatelessRandomGetAlg HashTableV2 MutableHashTableV2")
def describe(op: Op) -> Work:
    """No element is read."""
    return Constant()


@work(
    """Identity RefIdentity StopGradient PreventGradient GuaranteeConst EnsureShape PlaceholderWithDefault
    Reshape Squeeze ExpandDims Bitcast Switch RefSwitch Merge RefMerge Enter RefEnter Exit RefExit XlaSharding
    NextIteration RefNextIteration LoopCond ReadVariableOp OptionalFromValue OptionalGetValue"""
)
def view(op: Op) -> Work:
    """The same bytes under another description."""
    return View()


@work("IdentityN _ReadVariablesOp")
def views(op: Op) -> Work:
    return View(pairwise=True)


@work(
    """NoOp ControlTrigger Assert VarIsInitializedOp IsVariableInitialized OptionalHasValue TensorListReserve
    EmptyTensorList TensorListLength TensorListElementShape TensorListResize TensorArrayV3 TensorArraySizeV3
    DisableCopyOnRead"""
)
def bookkeeping(op: Op) -> Work:
    """It runs, in its place among the others, and moves nothing."""
    return Copy(moved_bytes=0)


@work(" ".join(kinds.CALLS | kinds.CONDITIONALS | kinds.CASES | kinds.LOOPS))
def with_a_body(op: Op) -> Work:
    """The work is the body's, which a reader inlines. Alone, such an op can only be guessed."""
    return Unknown()


@work("Cast _HostCast")
def cast(op: Op) -> Work:
    return View() if op.input(0).dtype == op.outputs[0].dtype != "unknown" else Copy()


@work(
    """Concat ConcatV2 ParallelConcat Pack Unpack Split SplitV Tile BroadcastTo Fill Empty OneHot Pad PadV2
    MirrorPad MirrorPadGrad Reverse ReverseV2 ReverseSequence Roll Snapshot DeepCopy StridedSliceGrad Diag
    MatrixDiag MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 MatrixBandPart
    DynamicStitch ParallelDynamicStitch DynamicPartition SparseToDense TensorScatterUpdate InplaceUpdate
    TensorStridedSliceUpdate DataFormatVecPermute ExtractImagePatches"""
)
def copy(op: Op) -> Work:
    """All inputs are read and all outputs written."""
    return Copy()


@work("ZerosLike OnesLike")
def fill(op: Op) -> Work:
    """The input gives a shape, and is not read."""
    return Copy(moved_bytes=op.outputs[0].bytes)


@work("Transpose ConjugateTranspose")
def transpose(op: Op) -> Work:
    return transposing(op.input(0), op.values[1].tolist()) if 1 in op.values else Transpose()


@work("DepthToSpace SpaceToDepth SpaceToBatchND BatchToSpaceND")
def reorder(op: Op) -> Work:
    """A transpose under another name."""
    return Transpose()


@work("Slice StridedSlice Gather GatherV2 GatherNd DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3")
def select(op: Op) -> Work:
    """Of the first input, no more is read than is written."""
    return Copy(moved_bytes=bytes_touching(op, {0: op.outputs[0].size}))


@work("ScatterNd TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax InplaceAdd")
def scatter(op: Op) -> Work:
    """The whole result is written, and each update is one operation."""
    return Elementwise(op.input(1 if op.type == "ScatterNd" else 2).size)


_ENTERING = {
    "TensorListFromTensor": 0, "TensorListScatter": 0, "TensorListScatterV2": 0, "TensorListPushBack": 1,
    "TensorListScatterIntoExistingList": 1, "TensorListSetItem": 2, "TensorArrayWriteV3": 2,
    "TensorArrayScatterV3": 2,
}  # fmt: skip


@work(" ".join(_ENTERING))
def into_a_list(op: Op) -> Work:
    """What enters is read and written once, and what is there already is left alone."""
    return Copy(moved_bytes=2 * op.input(_ENTERING[op.type]).bytes)


@work(
    """TensorListGetItem TensorListPopBack TensorListStack TensorListGather TensorArrayReadV3
    TensorArrayGatherV3 ResourceGather ResourceGatherNd"""
)
def out_of_a_handle(op: Op) -> Work:
    """What comes out is read and written once."""
    indices = op.input(1).bytes if "Gather" in op.type else 0
    return Copy(moved_bytes=2 * op.outputs[-1].bytes + indices)
