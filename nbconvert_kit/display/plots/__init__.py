"""Plots of results, in matplotlib. It takes long to import, so nothing here is imported until it is used."""
