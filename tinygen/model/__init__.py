"""The decoder. It computes, and neither reads nor writes. Begin with `decoder.py`.

Shapes: B batch, T queries, S keys, C width, H heads, D head size, V vocabulary.
"""
