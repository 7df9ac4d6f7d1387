"""What the Responses and Messages APIs share. Both send a conversation as typed blocks, and get one reply in blocks.

`transcript` gathers the blocks into chat messages, `request` makes the `tokenwire.v1` request, `writer` cuts its
reply into blocks, and `serving` runs it.
"""
