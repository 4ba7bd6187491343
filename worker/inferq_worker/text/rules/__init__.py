"""Writes the grammar of an answer in the format of its model, in the Lark syntax of llguidance."""
