"""The flat dataflow graph of a recording: nodes, the slots between them, and scopes."""
