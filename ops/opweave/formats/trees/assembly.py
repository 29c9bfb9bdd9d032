"""Checks trees, and lays them out in the tables of the forest kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opweave.errors import ModelError, UnknownTensorError, reading
from opweave.formats import Selection, SourceModel
from opweave.graph.ir import Graph, Kernel, Node, Value, node_label
from opweave.graph.limits import Claims
from opweave.graph.types import Array
from opweave.kernels.extension import HAS_C
from opweave.kernels.numeric.forest import HIGHEST_KEY, Forest, Reading, predict

INPUT, OUTPUT = "features", "prediction"
MOST_OUTPUTS = 1 << 20
LEAF = -1
# A step down a tree takes about as long as this many multiply-adds in a matrix product.
_STEP_WORK = 40


@dataclass(frozen=True)
class Tree:
    """One tree, whose root is node 0. Each array has an entry for each node, and some nodes may be unreachable."""

    left: Array
    """The child's index, or LEAF."""
    right: Array
    feature: Array
    reading: Array
    threshold: Array
    """The highest key that goes left."""
    sets: Mapping[int, Array]
    """For each split on categories, the keys that go right."""
    values: Array
    """[nodes, width]. Only those of leaves count."""
    output: int


def output_count(count: int) -> int:
    if not 1 <= count <= MOST_OUTPUTS:
        raise ModelError(f"it has {count} classes or targets, and must have between 1 and {MOST_OUTPUTS}")
    return count


def source_model(
    trees: Iterable[Callable[[], Tree]],
    features: int,
    names: Sequence[str],
    start: Array,
    link: str,
    selection: Selection,
) -> SourceModel:
    """Each of `trees` reads one tree, so that an error can name it. `start` and `link` are the kernel's."""
    if selection.signature is not None:
        raise ModelError(f"there is no signature '{selection.signature}'; a tree model has none")
    for name in selection.outputs or ():
        if name != OUTPUT:
            raise UnknownTensorError(name, f"; it has {OUTPUT}")
    if not 1 <= features < 2**31:
        raise ModelError(f"it claims to have {features} features")
    if names and not len(names) == len(set(names)) == features:
        raise ModelError(f"it has {features} features, and {len(set(names))} different names for them")
    tables = _Tables(features, len(start))
    for index, describe in enumerate(trees):
        with reading(f"tree {index}"):
            tables.add(describe())
    float32 = np.dtype(np.float32)
    x = Value(float32, ("rows", features), name=INPUT)
    y = Value(float32, ("rows", 1 if link == "argmax" else len(start)), name=OUTPUT)
    forest = tables.forest()
    work = _STEP_WORK * (tables.steps + len(forest.columns)) if HAS_C else None
    kernel = Kernel(predict, runs="c" if HAS_C else "numpy", rows="n -> n", row_work=work)
    attributes = {"forest": forest, "start": start, "link": link}
    node = Node("trees", "Forest", [x], [y], attributes, node_label("trees", "Forest", OUTPUT), kernel)
    return SourceModel(Graph([x], [y], [node]), labels={INPUT: tuple(names)})


def _breadth_first(tree: Tree) -> tuple[Array, int]:
    """The nodes that can be reached, level by level, so that siblings are neighbours; and the number of levels."""
    left, right = tree.left.tolist(), tree.right.tolist()
    order, depths = [0], {0: 1}
    for node in order:
        if left[node] == LEAF:
            continue
        for child in left[node], right[node]:
            if not 0 <= child < len(left):
                raise ValueError(f"node {node} points outside the tree, which has {len(left)} nodes")
            if child in depths:
                raise ValueError(f"node {node} points to node {child}, which is reached in another way too")
            depths[child] = depths[node] + 1
            order.append(child)
    return np.array(order), depths[order[-1]]


class _Tables:
    """A Forest that grows by a tree at a time."""

    def __init__(self, features: int, outputs: int) -> None:
        self._features, self._outputs, self._claims = features, outputs, Claims()
        self._nodes: list[Array] = [np.empty((0, 3), np.int32)]
        self._values: list[Array] = []
        self._sets: list[Array] = [np.empty(0, np.uint32)]
        self._trees: list[tuple[int, int]] = []
        # A leaf compares column 0 like any other node, so there always is one.
        self._columns = {(0, int(Reading.MISSING_LEFT)): 0}
        self._node_count = self._set_words = self.steps = 0

    def add(self, tree: Tree) -> None:
        lists = tree.left, tree.right, tree.feature, tree.reading, tree.threshold, tree.values
        if not len(tree.left) or len({len(each) for each in lists}) > 1:
            raise ValueError("its lists of nodes are empty, or differ in length")
        if not 0 <= tree.output <= self._outputs - tree.values.shape[1]:
            raise ValueError(f"it adds to output {tree.output}, and the model has {self._outputs}")
        order, depth = _breadth_first(tree)
        places = np.flatnonzero(tree.left[order] != LEAF)
        splits = order[places]
        nodes = np.tile(np.array([0, HIGHEST_KEY, 0], np.int32), (len(order), 1))
        nodes[places, 0] = list(map(self._column, tree.feature[splits].tolist(), tree.reading[splits].tolist()))
        nodes[places, 1] = tree.threshold[splits]
        nodes[places, 2] = 1 + 2 * np.arange(len(places)) - places
        for place in places[tree.reading[splits] >= Reading.CATEGORY]:
            nodes[place, :2] = ~nodes[place, 0], self._set(tree.sets[order[place]])
        self._trees.append((self._node_count, tree.output))
        self._nodes.append(nodes)
        self._values.append(tree.values[order])
        self._node_count += len(nodes)
        self.steps += depth + tree.values.shape[1]

    def _column(self, feature: int, reading: int) -> int:
        if not 0 <= feature < self._features:
            raise ValueError(f"it splits on feature {feature}, and the model has {self._features}")
        return self._columns.setdefault((feature, reading), len(self._columns))

    def _set(self, keys: Array) -> int:
        count = int(keys.max(initial=0)) // 32 + 1
        self._claims.unstored("categories", [4 * count])
        words = np.zeros(1 + count, np.uint32)
        words[0] = count
        np.bitwise_or.at(words, 1 + keys // 32, (1 << keys % 32).astype(np.uint32))
        self._sets.append(words)
        self._set_words += len(words)
        return self._set_words - len(words)

    def forest(self) -> Forest:
        return Forest(
            np.concatenate(self._nodes),
            np.array(self._trees, np.int32).reshape(-1, 2),
            np.array(list(self._columns), np.int32),
            np.concatenate(self._sets),
            np.concatenate(self._values or [np.empty((0, 1))], dtype=np.float64),
        )
