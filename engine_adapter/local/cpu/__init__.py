"""The compute backend for a CPU, in plain torch. Each torch call has a fixed cost, so the code makes few of them."""
