"""Types and blocks as users of pyadjoint write them, with the habits of the real clients."""

import numpy as np
import pyadjoint

import tapekit as tk


class Vector(pyadjoint.OverloadedType):
    """A mutable vector. Its derivatives are Vectors too, and `+=` writes into them."""

    def __init__(self, values):
        super().__init__()
        self.values = np.array(plain(values), float)

    def __iadd__(self, other):
        self.values += other.values
        return self

    def __imul__(self, factor):
        self.values *= factor
        return self

    def _ad_create_checkpoint(self):
        return Vector(self)

    def _ad_restore_at_checkpoint(self, checkpoint):
        return checkpoint

    def _ad_init_zero(self, dual=False):
        return Vector(0 * self.values)

    def _ad_convert_riesz(self, value, riesz_map=None):
        return Vector(value.values / (riesz_map or 1))

    def _ad_copy(self):
        return Vector(self)

    def _ad_mul(self, other):
        return Vector(self.values * other)

    def _ad_add(self, other):
        return Vector(self.values + other.values)

    def _ad_dot(self, other):
        return float(self.values @ other.values)

    def _ad_dim(self):
        return self.values.size

    @staticmethod
    def _ad_to_list(value):
        return value.values.tolist()

    @staticmethod
    def _ad_assign_numpy(dst, src, offset):
        dst.values[:] = src[offset : offset + dst.values.size]
        return dst, offset + dst.values.size


def plain(value):
    """An ndarray of what any value or derivative holds."""
    if isinstance(value, Vector):
        return value.values
    return value.value if isinstance(value, tk.Array) else np.asarray(value)


def make(kind, values):
    """A new value of the given kind, from a vector."""
    if kind in ("float", "scalar"):
        return (tk.AdjFloat if kind == "float" else tk.array)(float(np.ravel(values)[0]))
    return Vector(values) if kind == "vector" else tk.array(values)


def derivative_for(variable, values):
    if isinstance(variable.output, Vector):
        return Vector(values)
    return np.reshape(values, getattr(variable.output, "shape", ()))[()]


def add_to_tape(block, inputs, outputs):
    if pyadjoint.annotate_tape():
        for value in inputs:
            block.add_dependency(value)
        pyadjoint.get_working_tape().add_block(block)
        for value in outputs:
            block.add_output(value.create_block_variable())
    return outputs


def flat(values):
    return [None if value is None else np.ravel(plain(value)) for value in values]


class Layer(pyadjoint.Block):
    """Output k is sin(sum of weights[k][i] @ input i). It lists the sweeps that ran it."""

    def __init__(self, weights, kinds, **options):
        super().__init__(**options)
        self.weights, self.kinds, self.calls = weights, kinds, []

    def argument(self, k, vectors):
        return sum(w @ x for w, x in zip(self.weights[k], flat(vectors)) if x is not None)

    def prepare_recompute_component(self, inputs, relevant_outputs):
        self.calls.append("replay")

    def recompute_component(self, inputs, block_variable, idx, prepared):
        return make(self.kinds[idx], np.sin(self.argument(idx, inputs)))

    def prepare_evaluate_adj(self, inputs, adj_inputs, relevant_dependencies):
        self.calls.append("adjoint")

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        total = sum(
            (np.cos(self.argument(k, inputs)) * g) @ self.weights[k][idx]
            for k, g in enumerate(flat(adj_inputs))
            if g is not None
        )
        return derivative_for(block_variable, total)

    def prepare_evaluate_tlm(self, inputs, tlm_inputs, relevant_outputs):
        self.calls.append("tangent")

    def evaluate_tlm_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        tangent = np.cos(self.argument(idx, inputs)) * self.argument(idx, tlm_inputs)
        return derivative_for(block_variable, tangent)

    def prepare_evaluate_hessian(self, inputs, hessian_inputs, adj_inputs, relevant_dependencies):
        self.calls.append("hessian")

    def evaluate_hessian_component(
        self, inputs, hessian_inputs, adj_inputs, block_variable, idx, relevant, prepared=None
    ):
        tangents, total = [variable.tlm_value for variable in self.get_dependencies()], 0
        for k, (h, g) in enumerate(zip(flat(hessian_inputs), flat(adj_inputs))):
            z = self.argument(k, inputs)
            if h is not None:
                total = total + (np.cos(z) * h) @ self.weights[k][idx]
            if g is not None:
                total = total - (np.sin(z) * g * self.argument(k, tangents)) @ self.weights[k][idx]
        return derivative_for(block_variable, total)


class ThriftyLayer(Layer):
    """Replays into its old checkpoints, and hands out the same tangent buffer each time."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.buffers = {}

    def recompute_component(self, inputs, block_variable, idx, prepared):
        new = super().recompute_component(inputs, block_variable, idx, prepared)
        if isinstance(new, Vector) and (old := block_variable.checkpoint) is not None:
            old.values[:] = new.values
            return old
        return new

    def evaluate_tlm_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        new = super().evaluate_tlm_component(inputs, tlm_inputs, block_variable, idx)
        if not np.ndim(plain(new)):
            return new
        buffer = self.buffers.setdefault(idx, new)
        plain(buffer)[:] = plain(new)
        return buffer


class MatrixLayer(Layer, tk.Block):
    def prepare_evaluate_tlm_matrix(self, inputs, tlm_inputs, relevant_outputs):
        self.calls.append("matrix")
        return [np.cos(self.argument(k, inputs)) for k in range(len(self.kinds))]

    def evaluate_tlm_matrix_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        results = {}
        for value, weight, matrices in zip(inputs, self.weights[idx], tlm_inputs):
            local = prepared[idx][:, None] * weight
            local = local.reshape(np.shape(plain(block_variable.saved_output)) + plain(value).shape)
            for j, matrix in enumerate(matrices or ()):
                results[j] = results.get(j, 0) + np.tensordot(local, matrix, plain(value).ndim)
        return list(results.values())


def layer(block, *inputs):
    outputs = [make(kind, np.sin(block.argument(k, inputs))) for k, kind in enumerate(block.kinds)]
    return add_to_tape(block, inputs, outputs)


def sine(x, kind="float", block_type=Layer, **options):
    """sin(x) through a block of the user's own. Gives the result and the block."""
    block = block_type([[np.eye(plain(x).size)]], [kind], **options)
    return layer(block, x)[0], block


class Add(pyadjoint.Block):
    """Hands one and the same adjoint to both inputs."""

    def recompute_component(self, inputs, block_variable, idx, prepared):
        return inputs[0]._ad_add(inputs[1])

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        return adj_inputs[0]

    def evaluate_tlm_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        a, b = tlm_inputs
        if a is None or b is None:
            return b if a is None else a
        return derivative_for(block_variable, plain(a) + plain(b))

    def evaluate_hessian_component(self, inputs, hessian_inputs, *rest):
        return hessian_inputs[0]


def add(a, b):
    with pyadjoint.stop_annotating():
        result = a._ad_add(b)
    return add_to_tape(Add(), [a, b], [result])[0]
