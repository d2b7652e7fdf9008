"""The import hook, which differentiates packages that nobody edited.

`loading` finds their modules. `rewriting` redirects their imports to tapekit's mirrors, and wraps
their calls and assignments in the functions that `runtime` lists. `calls` chooses what is really
called: `scalars` has the versions of `float` and `math`, and `type_tests` those of `type` and
`hasattr`.
"""

from tapekit.hook.loading import install_import_hook as install_import_hook
