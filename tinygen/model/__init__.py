"""The decoder. It computes, and neither reads nor writes.

Read `masks`, `attention` and `decoder`, in that order. The other files are their parts.

Shapes: B batch, T queries, S keys, C width, H heads, D head size, V vocabulary.
"""
