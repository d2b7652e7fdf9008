"""A tape in bounded memory. `ad.checkpointing` has the transform, and this is what the tape adds.

`checkpointing` is the way in: it drops values while recording, and chooses a schedule for a
`budget`. `lifetimes` cuts the graph into time steps, and `point` has the derivatives.
"""
