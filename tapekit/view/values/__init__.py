"""Values and adjoints at the current point, for `values=True`.

Begin at `survey`. It takes `readings` from one replay and one gradient, finds the `states` of each
loop, and raises `alarms`. `badges` puts all that on a picture. `images` draws fields while the
sweeps pass them, `events` writes those and the norms for TensorBoard, and `sampling` thins its
graph.
"""
