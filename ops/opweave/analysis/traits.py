"""What a scheduler needs to know of a graph, as far as its nodes show it."""

import math
from dataclasses import dataclass, field

from opweave.analysis.effects import Effect, Facts, Use
from opweave.analysis.proof import Proof, prove
from opweave.analysis.shapes import extend, symbolic
from opweave.analysis.symbols import Sizes, count, quotient
from opweave.graph.ir import Graph, Node

# Ops that neither loop nor end the process, whatever the values in tensors of fixed shapes.
_HARMLESS = """
    Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Celu Clip Concat ConstantOfShape Conv
    DequantizeLinear Div Dropout Elu Equal Erf Exp Expand Flatten Floor Gather Gelu Gemm GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    MatMul Max MaxPool Mean Min Mish Mul Neg Not Or PRelu Pad Pow QuantizeLinear Reciprocal ReduceL1 ReduceL2 ReduceMax
    ReduceMean ReduceMin ReduceSum ReduceSumSquare Relu Reshape Round Selu Shape Sigmoid Sign Sin Slice Softmax Softplus
    Softsign Cos Split Sqrt Squeeze Sub Sum Tanh Transpose Unsqueeze Where Xor
    ai.onnx.ml.Binarizer ai.onnx.ml.LinearClassifier ai.onnx.ml.LinearRegressor ai.onnx.ml.Normalizer ai.onnx.ml.Scaler
""".split()  # noqa: SIM905

# What it costs to run a node at all, in multiply-adds.
_NODE_WORK = 1000


@dataclass(frozen=True)
class Traits:
    proof: Proof = field(default_factory=Proof)
    row_work: int | None = None
    """The multiply-adds and elements written for one row, if a run of at least one row is harmless.

    It is if all shapes are fixed but for the rows, the work grows no faster than the rows do, and every op is on a
    short list of those that cannot crash or loop, or is a kernel that states its work.
    """


def analyse(graph: Graph, opset: int) -> Traits:
    return Traits(prove(graph, opset), _row_work(graph, opset))


def _row_work(graph: Graph, opset: int) -> int | None:
    if graph.defaults or not all(map(_is_harmless, graph.nodes)):
        return None
    facts, rows = Facts(opset), count("rows", "rows")
    for value in graph.inputs:
        if value.dtype is None or value.dtype.kind == "O" or (shape := symbolic(value.shape)) is None:
            return None
        facts.shapes[value] = shape if not shape or isinstance(shape[0], int) else (rows, *shape[1:])
    extend(facts, graph)

    def elements(shape: Sizes | None) -> float:
        """For one row. Infinite unless that is a fixed number above 0."""
        per_row = [size if isinstance(size, int) else quotient(size, rows) for size in shape or ()]
        numbers = [size for size in per_row if isinstance(size, int) and size > 0]
        linear = sum(not isinstance(size, int) for size in shape or ()) <= 1
        return math.prod(numbers) if shape is not None and linear and len(numbers) == len(per_row) else math.inf

    work = sum(elements(facts.shape(value)) for value in graph.inputs)
    for node in graph.nodes:
        if not isinstance(effect := facts.effects[node], Effect):
            return None
        work += sum(elements(facts.shape(value)) for value in node.results) * (1 + _terms(node, effect, facts))
        work += (node.kernel and node.kernel.row_work) or 0
    work += _NODE_WORK * len(graph.nodes)
    return int(work) if math.isfinite(work) else None


def _is_harmless(node: Node) -> bool:
    if node.kernel:
        return node.kernel.row_work is not None
    of_floats = all(value.dtype is not None and value.dtype.kind == "f" for value in node.reads())
    is_text = any(value.dtype == object for value in node.results) and not node.domain
    return node.qualified_op in _HARMLESS and not is_text and (of_floats or node.op not in ("Div", "Pow"))


def _terms(node: Node, effect: Effect, facts: Facts) -> float:
    """How many terms make up each element of a result, where that is more than its inputs' sizes account for."""
    sizes: Sizes = ()
    if node.op in ("MatMul", "Gemm"):
        (x, links), *_ = effect.links
        sizes = (x and (facts.shape(x) or ())[links.index(Use.SUMMED) :][:1]) or ()
    elif node.op == "Conv":
        sizes = (facts.shape(node.reads()[1]) or ())[1:]
    elif node.op.startswith("Linear"):
        sizes = (len(node.attributes["coefficients"]),)
    else:
        sizes = tuple(map(int, node.attributes.get("kernel_shape", ())))
    return math.prod(size if isinstance(size, int) else math.inf for size in sizes) if sizes else 0
