"""Repairs and hand edits for `Model.patch`."""
