"""Generated stubs of the Open Inference Protocol, for the frontend only.

`tritonclient` and `kserve` define the same protobuf symbols, so a client must never import this package.
"""
