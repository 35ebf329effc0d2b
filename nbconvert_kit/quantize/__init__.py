"""Chooses the precision of each layer, and the scales and integers that a target then writes."""
