"""Moves cached blocks off the device and back: to the block store, and between backends. Also tells routers of them."""
