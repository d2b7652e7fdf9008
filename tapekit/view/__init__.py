"""Pictures of a recording, its profile, and the check of its blocks.

Begin with `picture`, the model that every format draws.

- A `subject` is what to show. `building` makes it a picture, with its `places` as groups under the
  user's own `headings`, the `roles` of its blocks, their `insides`, and the `memory` that they
  keep.
- `folding` lays the iterations of loops over each other. `ranges` shortens long scopes, and an
  `outline` opens as many as fit on a page.
- `text`, `dot` and `graphdef` write one format each, in the same `words`. `export` chooses among
  them, `files` writes the result, and `logs` looks after TensorBoard.
- `values/` reads values and adjoints at the point, for the badges of a picture.
- `profile` times each block, and `checks/` tests it. Both take their random seeds from `spaces`.
"""
