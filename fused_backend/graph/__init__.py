"""Reads the graph that Dynamo captured, reduces it to a canonical form, and edits it."""
