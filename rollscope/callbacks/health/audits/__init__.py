"""Checks for bugs in a loop's structure. The device adds up sums, and the host tests identities on them.

A failed identity is no alarm, since users clip, scale and shape on purpose. An audit fails only when a wrong
hypothesis fits closely and the right one does not.
"""
