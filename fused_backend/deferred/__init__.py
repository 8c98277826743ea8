"""Outputs of a compiled graph that are computed when they are first read, if they ever are.

A language model returns its logits beside its loss, and training does not read them. The graph
returns the head's operands in their place (`_deferring.py`), and `outputs.py` makes a tensor of
those after the call. AOTAutograd and Inductor never see that tensor.
"""
