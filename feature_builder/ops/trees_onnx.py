"""Walk all trees in one ONNX operator, which is several times as quick as any gathers.

That operator would compare a category with each of a set's in turn. So every categorical split
gets a column of its own, which says whether the row goes right. B rows, C columns, M nodes.
"""

import numpy as np
import tensorflow as tf
from onnx import numpy_helper

from feature_builder.forest import Trees
from feature_builder.ops.nodes import ML, Name, Nodes
from feature_builder.ops.tree_readings import Readings


def split_columns(trees: Trees, inputs: tf.Tensor) -> tuple[tf.Tensor, np.ndarray]:
    """Take inputs [B, C] to the columns on which all splits are numeric, and to each node's [M]."""
    readings = Readings(trees)
    values, column = readings.values(inputs), readings.of_node.copy()
    blocks, width = [tf.transpose(values)], len(readings.edges)
    for reading in np.unique(readings.of_node[trees.categorical]):
        splits = np.flatnonzero(trees.categorical & (readings.of_node == reading))
        node, code = trees.members[np.isin(trees.members[:, 0], splits)].T
        other = int(code.max()) + 1
        goes_right = np.ones((other + 1, len(splits)), np.uint8)
        goes_right[code, np.searchsorted(splits, node)] = 0
        x = tf.gather(values, int(reading))
        codes = tf.cast(tf.where((x > -1) & (x < other), x, np.float64(other)), tf.int32)
        blocks.append(tf.cast(tf.gather(goes_right, codes), tf.float64))
        column[splits] = width + np.arange(len(splits))
        width += len(splits)
    return tf.concat(blocks, axis=1), column


def walk(nodes: Nodes, columns: Name, trees: Trees, column: np.ndarray, with_leaves: int) -> Name:
    """Take `split_columns` to [B, 1 + `with_leaves`]: the margin, and the first trees' leaves."""
    order, owners = list[int](), list[int]()  # tree by tree, each from its root
    for tree, root in enumerate(trees.roots.tolist()):
        own = [root]
        for node in own:  # grows as children are found
            if (left := int(trees.left_child[node])) != node:
                own += [left, left + 1]
        order += own
        owners += [tree] * len(own)
    ids, tree_ids = np.array(order), np.array(owners)
    is_leaf = trees.left_child[ids] == ids
    is_shown = is_leaf & (tree_ids < with_leaves)
    thresholds = np.where(trees.categorical, 0.5, trees.threshold)
    weights = np.append(trees.value[ids[is_leaf]], trees.leaf[ids[is_shown]])
    return nodes.op(
        "TreeEnsembleRegressor",
        columns,
        domain=ML,
        n_targets=1 + with_leaves,
        nodes_treeids=owners,
        nodes_nodeids=order,
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=column[ids].tolist(),
        nodes_values_as_tensor=numpy_helper.from_array(thresholds[ids]),
        nodes_truenodeids=np.where(is_leaf, 0, trees.left_child[ids]).tolist(),
        nodes_falsenodeids=np.where(is_leaf, 0, trees.left_child[ids] + 1).tolist(),
        target_treeids=np.append(tree_ids[is_leaf], tree_ids[is_shown]).tolist(),
        target_nodeids=np.append(ids[is_leaf], ids[is_shown]).tolist(),
        target_ids=np.append(0 * tree_ids[is_leaf], 1 + tree_ids[is_shown]).tolist(),
        target_weights_as_tensor=numpy_helper.from_array(weights),
    )
