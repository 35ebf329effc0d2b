"""HTML, plots and Netron."""
