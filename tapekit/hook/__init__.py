"""The import hook, which differentiates packages that nobody edited.

`loading` finds their modules, `rewriting` redirects their imports and sends each call through
`calls`. That puts `scalars` in place of `float` and `math`, and `type_tests` in place of `type`.
"""

from tapekit.hook.loading import install_import_hook as install_import_hook
