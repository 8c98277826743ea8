"""Outputs of a compiled graph that are computed when they are first read, if they ever are.

A language model returns its logits beside its loss, and training does not read them. The graph
instead returns the operands of the head, the linear layer that makes the logits (`_deferring.py`).
After the call, `outputs.py` builds a lazy tensor from those operands. AOTAutograd and Inductor
never see that tensor.
"""
