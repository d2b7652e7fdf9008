"""Turns the repeated parts of a recording into machine code.

`building` starts the work, `runner` takes derivatives from the result, and `report` describes it.
The stages between them:

1. `segments/` cuts a replay into segments. Those of one structure share a *template*.
2. `algebra/` turns a template's operations into whole-array *terms*, and differentiates those.
3. `loops/` fuses terms into nests of loops. The *kernels* that compute one sweep of one template
   are a *routine*.
4. `native/` prints a kernel for Numba, keeps its machine code, and runs lists of calls.
5. `linking/` lays out each whole sweep as a *script* of calls on fixed addresses, with interpreted
   *stretches* between them. A *machine* holds the scripts of one functional.
"""
