"""Expert demonstrations and DAgger relabels."""
